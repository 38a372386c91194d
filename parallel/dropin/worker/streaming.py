"""What a worker must know of dynamic VRAM, under which a layer brings its weights to the card as it runs.

A layer with a LoRA merges that as the weights arrive, and keeps the result in the weights' own type. Its first call
uses the result as it is, though, and later calls the one that was rounded. In fp8 those differ by several percent.
"""

from collections.abc import Iterable
from typing import Any

import comfy.memory_management
import comfy.model_management as management
import comfy.model_prefetch
import comfy.ops
import torch
from torch import Tensor, nn

from ...common.aliases import Function


def is_streamed(layer: nn.Module) -> bool:
    return "_v" in vars(layer)


def _stored_dtype(weight: Tensor) -> torch.dtype:
    return getattr(weight, "_model_dtype", weight.dtype)


class FirstCalls:
    """Makes the layers' next calls what they would have been without the calls since this was made."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        merging = [own for own in map(vars, layers) if any(map(own.get, _LORA_FUNCTIONS))]
        self._signatures = [(own, own.get("_v_signature")) for own in merging]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        self.undo()

    def undo(self) -> None:
        """A layer without a signature brings its weights anew."""
        for own, signature in self._signatures:
            if own.get("_v_signature") is not signature:
                own["_v_signature"] = None


_LORA_FUNCTIONS = ("weight_lowvram_function", "bias_lowvram_function")


def drop_prefetched(block: nn.Module) -> None:
    """A prefetched weight gets its LoRA in place, and so would get it once more each time that the block runs."""
    if layers := [layer for layer in block.modules() if "_prefetch" in vars(layer)]:
        comfy.model_prefetch.cleanup_prefetched_modules(block, layers)


def merged_weights(layer: nn.Module, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """A copy of what a streamed layer would keep on the card. `dtype` is the one that the model computes in."""
    if isinstance(layer, comfy.ops.fp8_ops.Linear):
        dtype = management.lora_compute_dtype(device)
    weight, bias, stream = comfy.ops.cast_bias_weight(
        layer,
        dtype=_stored_dtype(layer.weight),  # type: ignore[arg-type]
        bias_dtype=None if layer.bias is None else _stored_dtype(layer.bias),  # type: ignore[arg-type]
        device=device,
        offloadable=True,
        compute_dtype=dtype,
        want_requant=True,
    )
    copies = {name: value.clone() for name, value in {"weight": weight, "bias": bias}.items() if value is not None}
    comfy.ops.uncast_bias_weight(layer, weight, bias, stream)
    return copies


def pin_from_files_only(patcher: Any, fast_disk: bool) -> None:
    """Newer versions keep `--fast-disk` for each model, and note it with its pins as they build its patcher."""
    if hasattr(patcher, "fast_disk"):
        patcher.fast_disk = fast_disk
        for pins in getattr(patcher.model, "dynamic_pins", {}).values():
            pins["fast_disk"] = fast_disk


def limit_pinning(size: float) -> None:
    """Pins that an earlier run made beyond the limit are given up."""
    management.MAX_PINNED_MEMORY = size
    if size < management.TOTAL_PINNED_MEMORY:
        management.free_pins(management.TOTAL_PINNED_MEMORY - size, evict_active=True)


def within_the_pin_limit(stock: Function, size: float, *_: Any, **__: Any) -> bool:
    """Replaces ComfyUI's way to make room for a pin, which unpins another and leaves that in this process's RAM."""
    excess = management.TOTAL_PINNED_MEMORY + size - management.MAX_PINNED_MEMORY
    return excess <= 0 or management.free_pins(excess) >= excess


def clean_up() -> None:
    """As ComfyUI does after each node."""
    if comfy.memory_management.aimdo_enabled:
        import comfy_aimdo.model_vbar

        comfy.model_prefetch.cleanup_prefetch_queues()
        management.reset_cast_buffers()
        comfy_aimdo.model_vbar.vbars_reset_watermark_limits()
