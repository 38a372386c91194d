"""ComfyUI's kernels that need plain tensors: its attention functions, its int8 product and its nvfp4 layers.

`install` replaces the first two throughout this process, which is ours, for some models call them without passing
their options on. Given plain tensors, they do what they did.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.ldm.modules.attention as comfy_attention
import comfy_kitchen
import torch
from torch import Tensor, nn

from ...common.errors import LockstepError
from ...common.loose import Keywords
from ...context.kernels import KERNELS, Kernel, sdpa
from ...context.split.attention import Kernels, attend
from ...context.split.model import Layer
from ...context.split.shortcut import DETOUR
from ...context.split.tensor import Scope, Split, gathered, on_rows
from ...dropin.code import STANDS_FOR

Attention = Callable[..., Tensor]  # with the arguments of ComfyUI's `optimized_attention`
# For a ring, which needs a log-sum-exp that ComfyUI's functions do not give. Others use Ulysses in its place.
_MERGING = {"attention_sage": KERNELS["sage"], "attention_flash": KERNELS["flash"]}
_EXACT = ("attention_basic", "attention_pytorch", "attention_split", "attention_sub_quad", "attention_xformers")
_NVFP4_LARGEST = 448.0 * 6.0  # a block's scale times a value


@dataclass
class Choices:
    """For the present run."""

    kernel: Kernel | None = None  # the config's, in place of ComfyUI's
    override_is_kernel: bool = False


CHOICES = Choices()


def install() -> None:
    replaced: dict[Attention, Attention] = {}
    for table in (vars(comfy_attention), comfy_attention.REGISTERED_ATTENTION_FUNCTIONS):
        for name, function in list(table.items()):
            if hasattr(function, "container_function") and hasattr(function, "__wrapped__"):
                if function not in replaced:
                    replaced[function] = comfy_attention.wrap_attn(_spread(function.__wrapped__))
                    setattr(replaced[function], STANDS_FOR, function)
                table[name] = replaced[function]
    int8_linear = comfy_kitchen.int8_linear

    @functools.wraps(int8_linear)
    def int8_on_rows(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return on_rows(lambda rows: int8_linear(rows, *args, **kwargs), x)

    setattr(int8_on_rows, STANDS_FOR, int8_linear)
    comfy_kitchen.int8_linear = int8_on_rows


def is_rough() -> bool:
    """Whether attention quantises its keys, which it then does otherwise for each rank's part of them."""
    return CHOICES.kernel is KERNELS["sage"] or "sage" in comfy_attention.optimized_attention.__name__


def _spread(function: Attention, is_override: bool = False) -> Attention:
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
        detour = DETOUR.attend
        if not (scope or detour or CHOICES.kernel) or q.ndim != (4 if skip_reshape else 3):
            options |= {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
            return function(gathered(q), gathered(k), gathered(v), heads, mask=mask, **options)
        if not skip_reshape:
            width = q.shape[-1] // heads
            if len(k) != len(q):  # ComfyUI then deals the keys out among the queries' batch, which HyperTile relies on
                k, v = (x.reshape(len(q), -1, x.shape[-1]) for x in (k, v))
            q, k, v = (x.unflatten(-1, (-1, width)).transpose(1, 2) for x in (q, k, v))
        kernels = _kernels(function, is_override, options)
        if detour:
            out = detour(q, k, v, mask, kernels)
        else:
            out = attend(q, k, v, mask, kernels, scope) if scope else kernels.plain(q, k, v, mask)
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)

    return attention


def _kernels(function: Attention, is_override: bool, options: Keywords) -> Kernels:
    chosen, scale = None if is_override else CHOICES.kernel, options.get("scale")
    if options.get("low_precision_attention") is False and chosen is KERNELS["sage"]:
        chosen = sdpa

    def plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if chosen and mask is None and q.shape[1] == k.shape[1]:
            return chosen(q, k, v, None, scale or q.shape[-1] ** -0.5, False)[0]
        return function(q, k, v, q.shape[1], mask=mask, skip_reshape=True, skip_output_reshape=True, **options)

    if is_override:
        return Kernels(plain, None, scale, ordered=True)
    exact = function.__name__ in _EXACT or options.get("low_precision_attention") is False
    return Kernels(plain, chosen or (sdpa if exact else _MERGING.get(function.__name__)), scale)


def guard_override(override: Attention, scope: Scope) -> Attention:
    """A node's attention override, made to work on split tensors.

    It gets the split tensors themselves, so whatever it does with tokens or heads is right. One that cannot take
    them is a kernel, such as Sage. That gets whole sequences, in order, for some of the heads.
    """

    def guarded(function: Attention, *args: Any, **kwargs: Any) -> Tensor:
        if not CHOICES.override_is_kernel:
            scope.refuses_kernels = True
            try:
                return override(function, *args, **kwargs)
            except (LockstepError, torch.OutOfMemoryError):
                raise
            except Exception:
                CHOICES.override_is_kernel = True
            finally:
                scope.refuses_kernels = False
        return _spread(functools.partial(override, function), is_override=True)(*args, **kwargs)

    return guarded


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
