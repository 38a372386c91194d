"""A limit on how much of a model ComfyUI's manager puts on the card."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..common.aliases import Function, Patcher
from ..common.swapping import swapped
from ..pool.seams import Seam

NOTHING = 0.1  # bytes. To ComfyUI, 0 means no limit


@contextmanager
def limited(patcher: Patcher, room: float) -> Iterator[None]:
    """Loading puts at most `room` bytes of weights on the device. The others are copied there as they are needed."""
    whole = patcher.model_size()
    room = max(room, NOTHING)

    def load_within(load: Function, device: torch.device, extra_memory: float = 0, *args: Any, **kwargs: Any) -> None:
        if patcher.is_dynamic() and patcher.loaded_size() > room:
            patcher.partially_unload(patcher.offload_device, patcher.loaded_size() - int(room))
        with swapped(patcher, "size", whole):
            load(device, min(extra_memory, room - patcher.loaded_size()), *args, **kwargs)
        if not patcher.is_dynamic():
            _load_plain_layers(patcher, device)

    size = min(room, whole)  # the manager clears the device for this much
    with Seam.LOAD.wrapped(load_within, on=patcher), swapped(patcher, "size", size):
        yield


def streaming_beyond(patcher: Patcher, room: float) -> AbstractContextManager[None]:
    """Dynamic VRAM fills the card as layers run. Within this, it finds no room past `room` bytes."""

    def fault_within(fault: Function, allocation: tuple[Any, int, int], *args: Any, **kwargs: Any) -> Any:
        vbar, address, size = allocation
        is_beyond = address + size - vbar.base_addr > room - patcher.model.model_loaded_weight_memory
        if is_beyond and vbar in patcher.model.dynamic_vbars.values():
            return None
        return fault(allocation, *args, **kwargs)

    return Seam.FAULT.wrapped(fault_within) if patcher.is_dynamic() else nullcontext()


def _load_plain_layers(patcher: Patcher, device: torch.device) -> None:
    """Layers that are not ComfyUI's own cannot fetch and patch their weights as they run."""
    for name, layer in patcher.model.diffusion_model.named_modules(prefix="diffusion_model"):
        handled = hasattr(layer, "comfy_cast_weights") or getattr(layer, "comfy_patched_weights", False)
        if layer._parameters and not layer._modules and not handled:
            for parameter, _ in list(layer.named_parameters()):
                patcher.patch_weight_to_device(f"{name}.{parameter}", device)
            layer.to(device).comfy_patched_weights = True
