"""ComfyUI's kernels that need plain tensors: its attention functions, its fused products and its nvfp4 layers.

`install` replaces the first two throughout this process, which is ours, for some models call them without passing
their options on. Given plain tensors, they do what they did.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.ldm.modules.attention as comfy_attention
import comfy.quant_ops  # noqa: F401  it imports comfy-kitchen
import torch
from torch import Tensor, nn

from ...common.aliases import Keywords
from ...common.swapping import swapped
from ...context.compiling import attention_operator
from ...context.kernels import KERNELS, Kernel, sage_merges, sdpa
from ...context.split.attention import DETOUR, Kernels, attend
from ...context.split.model import Layer
from ...context.split.rowwise import by_rows
from ...context.split.tensor import Split, gathered
from ...pool.seams import PER_TOKEN, PRODUCTS
from ..changes.code import STANDS_FOR

Attention = Callable[..., Tensor]  # with the arguments of ComfyUI's `optimized_attention`
_EXACT = ("attention_basic", "attention_pytorch", "attention_split", "attention_sub_quad", "attention_xformers")
_OTHER_DENSE = (
    "attention_sage",
    "attention_flash",
    "attention3_sage",
    "attention_comfy_kitchen_int8",
    "attention_chunked",
)
_SETTINGS = ("scale", "attn_precision", "enable_gqa", "low_precision_attention")  # which those read
_UNREAD = ("transformer_options", "_inside_attn_wrapper")
_STOCK: dict[str, Attention] = {}  # ComfyUI's own functions, by name
_NVFP4_LARGEST = 448.0 * 6.0  # a block's scale times a value


@dataclass
class Choices:
    """For the present run."""

    kernel: Kernel | None = None  # the config's, in place of ComfyUI's
    override: int = 0  # what overrides.py has found the override to be
    in_kernel: bool = False  # while one runs on this rank's own part


CHOICES = Choices()


def install() -> None:
    replaced: dict[Attention, Attention] = {}
    for table in (vars(comfy_attention), comfy_attention.REGISTERED_ATTENTION_FUNCTIONS):
        for name, function in list(table.items()):
            if hasattr(function, "container_function") and hasattr(function, "__wrapped__"):
                if function not in replaced:
                    _STOCK[function.__name__] = function.__wrapped__
                    replaced[function] = comfy_attention.wrap_attn(split_attention(function.__wrapped__))
                    setattr(replaced[function], STANDS_FOR, function)
                table[name] = replaced[function]
    for module_name, module in list(sys.modules.items()):
        if module_name == "comfy_kitchen" or module_name.startswith("comfy_kitchen.tensor."):
            for name in vars(module).keys() & PRODUCTS:
                product = by_rows(vars(module)[name], PER_TOKEN)
                setattr(product, STANDS_FOR, vars(module)[name])
                setattr(module, name, product)


def is_rough() -> bool:
    """Whether attention quantises its keys, which it then does otherwise for each rank's part of them."""
    return CHOICES.kernel is KERNELS["sage"] or "sage" in comfy_attention.optimized_attention.__name__


def split_attention(function: Attention, is_override: bool = False, is_dense: bool = False) -> Attention:
    @functools.wraps(function)
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **options: Any,
    ) -> Tensor:
        options["attn_precision"] = attn_precision
        scope = next((x.scope for x in (q, k, v) if isinstance(x, Split)), None)
        is_ours = torch.compiler.is_compiling() or scope or DETOUR.attend or CHOICES.kernel
        if not is_ours or q.ndim != (4 if skip_reshape else 3):
            options |= {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
            return function(gathered(q), gathered(k), gathered(v), heads, mask=mask, **options)
        if not skip_reshape:
            width = q.shape[-1] // heads
            if len(k) != len(q):  # ComfyUI then deals the keys out among the queries' batch, which HyperTile relies on
                k, v = (x.reshape(len(q), -1, x.shape[-1]) for x in (k, v))
            q, k, v = (x.unflatten(-1, (-1, width)).transpose(1, 2) for x in (q, k, v))
        if torch.compiler.is_compiling() and _is_plain_call(function, is_override, options):
            out = _attend_operator(q, k, v, mask, function.__name__, *map(options.get, _SETTINGS)).transpose(1, 2)
            return out if skip_output_reshape else out.transpose(1, 2).flatten(2)
        kernels = _kernels(function, is_override, is_dense, options)
        detour = DETOUR.attend
        if detour:
            out = detour(q, k, v, mask, kernels)
        else:
            out = attend(q, k, v, mask, kernels, scope) if scope else kernels.plain(q, k, v, mask)
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)

    return attention


def _is_plain_call(function: Attention, is_override: bool, options: Keywords) -> bool:
    is_known = not is_override and function.__name__ in (*_EXACT, *_OTHER_DENSE)
    return is_known and all(name in _SETTINGS or name in _UNREAD for name in options)


def _attend_by_name(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    name: str,
    scale: float | None,
    attn_precision: torch.dtype | None,
    enable_gqa: bool | None,
    low_precision_attention: bool | None,
) -> Tensor:
    """What a compiled block calls. It takes the `_SETTINGS` last."""
    values = scale, attn_precision, enable_gqa, low_precision_attention
    options = {setting: value for setting, value in zip(_SETTINGS, values, strict=True) if value is not None}
    kernels = _kernels(_STOCK[name], False, False, options | {"_inside_attn_wrapper": True})
    out = DETOUR.attend(q, k, v, mask, kernels) if DETOUR.attend else kernels.plain(q, k, v, mask)
    return out.transpose(1, 2).contiguous()


_attend_operator = attention_operator("lockstep::comfyui_attention", _attend_by_name)


def _kernels(function: Attention, is_override: bool, is_dense: bool, options: Keywords) -> Kernels:
    chosen = None if is_override else CHOICES.kernel
    scale = options.get("scale")
    if options.get("low_precision_attention") is False and chosen is KERNELS["sage"]:
        chosen = sdpa

    def plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if chosen and mask is None and q.shape[1] == k.shape[1]:
            return chosen(q, k, v, None, scale or q.shape[-1] ** -0.5, False)[0]
        with swapped(CHOICES, "in_kernel", True):
            return function(q, k, v, q.shape[1], mask=mask, skip_reshape=True, skip_output_reshape=True, **options)

    name = "" if is_override else function.__name__
    if name not in (*_EXACT, *_OTHER_DENSE):  # it may be sparse, and so mind where a token is
        chosen = None
        return Kernels(plain, None, scale, ordered=True, dense=is_dense)
    exact = name in _EXACT or options.get("low_precision_attention") is False
    return Kernels(plain, chosen or (sdpa if exact else _merging(name)), scale)


def _merging(name: str) -> Kernel | None:
    """For a ring, which needs a log-sum-exp that ComfyUI's functions do not give. Others use Ulysses in its place."""
    kernel = name.removeprefix("attention_")
    return KERNELS[kernel] if kernel == "flash" or (kernel == "sage" and sage_merges()) else None


def with_agreed_scale(layer: nn.Module, forward: Layer, x: Split) -> Layer:
    """An nvfp4 layer that has no input scale takes one from its input's largest value, which only one rank holds."""
    if vars(layer).get("quant_format") != "nvfp4" or getattr(layer, "input_scale", None) is not None:
        return forward
    smoothing = getattr(layer, "pre_quant_scale", None)
    values = x.local if smoothing is None else x.local * smoothing.to(x.local)
    largest = values.abs().amax()[None] if values.numel() else values.new_zeros(1)
    scale = x.scope.team.context.gather(largest).amax() / _NVFP4_LARGEST

    def scaled(rows: Tensor) -> Tensor:
        vars(layer)["input_scale"] = scale
        try:
            return forward(rows)
        finally:
            del vars(layer)["input_scale"]

    return scaled
