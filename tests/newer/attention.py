"""A file may name a layer's own kernel. This one is sparse: it needs memory, and minds where each token is."""

import functools

import torch
import torch.nn.functional as F


def attention_banded(
    q, k, v, heads, mask=None, attn_precision=None, skip_reshape=False, skip_output_reshape=False, *, reach=1.0, **_
):
    q.data_ptr()
    if not skip_reshape:
        q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    distance = (torch.linspace(0, 1, q.shape[2])[:, None] - torch.linspace(0, 1, k.shape[2])).abs()
    out = F.scaled_dot_product_attention(q, k, v, distance <= reach)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def install(names):
    stock_wrap = names["wrap_attn"]

    def wrap_attn(func):
        stock = stock_wrap(func)

        @functools.wraps(func)
        def wrapper(*args, preferred_attention=None, **kwargs):
            return (getattr(preferred_attention, "function", None) or stock)(*args, **kwargs)

        wrapper.container_function = None
        return wrapper

    attention_banded.__module__ = names["__name__"]
    names["wrap_attn"], names["attention_banded"] = wrap_attn, wrap_attn(attention_banded)
    for name, function in list(names.items()):
        if hasattr(function, "container_function"):
            names[name] = wrap_attn(function.__wrapped__)
