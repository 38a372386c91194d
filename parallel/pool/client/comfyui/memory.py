"""Shares the cards with ComfyUI, which cannot see the workers' memory.

The pool stands in ComfyUI's list of loaded models, once for each of its cards that ComfyUI sees. When ComfyUI
needs room on one, the ranks there free what it asks for. On Unload Models or /free, all ranks let go of their weights.
While it is listed, ComfyUI's figure for free memory counts the workers', which on Windows it would not. ComfyUI also
lends them part of the RAM that it may pin.

ComfyUI goes through its list by number and without a lock, so only the thread of its queue may change the list.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher

from ....common.cards import counting_other_processes
from ....common.ram import ram
from ....common.swapping import swapped
from ...seams import Seam
from ..engine import ENGINE
from .features import sparing_the_queue

_EVERYTHING = 1e29  # bytes. ComfyUI asks for more than this to unload all models
_SPARE_RAM = 2 * 2**30  # which ComfyUI leaves when it pins
_LISTED = ExitStack()  # what lasts while the pool is in ComfyUI's list
_LENT = ExitStack()


class LockstepPool(torch.nn.Module):
    """Only its name shows, in ComfyUI's log."""


class _PoolPatcher(ModelPatcher):
    def loaded_size(self, *_: Any, **__: Any) -> int:
        ranks = zip(ENGINE.devices, ENGINE.memory, strict=False)
        return sum(rank.held for device, rank in ranks if device == str(self.load_device))

    model_size = loaded_size

    def current_loaded_device(self) -> torch.device:
        return self.load_device

    def partially_load(self, *_: Any, **__: Any) -> int:
        return 0

    partially_unload = partially_load

    def detach(self, *_: Any, **__: Any) -> torch.nn.Module:
        return self.model


class _PoolEntry(management.LoadedModel):
    def model_unload(self, memory_to_free: float | None = None, *args: Any, **kwargs: Any) -> bool:
        """Whether the entry is to leave ComfyUI's list."""
        if memory_to_free is not None and memory_to_free < _EVERYTHING:
            ENGINE.free(str(self.device), memory_to_free)
            management.soft_empty_cache()
            return False
        if ENGINE.state == "working":  # with --disable-smart-memory, every load asks for this, also our own job's
            return False
        with sparing_the_queue("unload the workers' models"):
            ENGINE.unload()
        _LISTED.close()
        _LENT.close()
        return super().model_unload(None, *args, **kwargs)


@cache
def _patcher_on(device: torch.device) -> _PoolPatcher:
    """ComfyUI's list holds it only weakly."""
    return _PoolPatcher(LockstepPool(), device, torch.device("cpu"))


def _entries() -> list[management.LoadedModel]:
    return [loaded for loaded in management.current_loaded_models if isinstance(loaded, _PoolEntry)]


def _is_visible(device: torch.device) -> bool:
    return device.type == "cuda" and device.index < torch.cuda.device_count()


def register_pool() -> None:
    """It is always listed on ComfyUI's own device too, so that it hears of Unload Models."""
    own = management.get_torch_device()
    cards = set(filter(_is_visible, (torch.device(name) for name in ENGINE.devices if name.startswith("cuda"))))
    listed = {entry.device for entry in _entries()}
    for device in (cards | {own}) - listed:
        # Not by load_models_gpu, which would unload other models to make room for this one.
        entry = _PoolEntry(_patcher_on(device))
        entry.model_load()
        management.current_loaded_models.insert(0, entry)
    if own not in listed:
        _LISTED.close()
        if cards:
            _LISTED.enter_context(Seam.OWN_FREE_MEMORY.wrapped(partial(counting_other_processes, own)))
    _lend(sum(rank.pinned for rank in ENGINE.memory))


def unregister_pool() -> None:
    for entry in _entries():
        management.current_loaded_models.remove(entry)
    _LISTED.close()
    _LENT.close()


def lend_pinning(model_size: float) -> float:
    """The bytes that all workers together may pin for one run: at most one copy of the model, and what RAM there is."""
    _LENT.close()
    allowed = management.MAX_PINNED_MEMORY - management.TOTAL_PINNED_MEMORY
    available = ram().available - _SPARE_RAM + sum(rank.pinned for rank in ENGINE.memory)
    size = max(0, min(allowed, available, model_size))
    _lend(size)
    return size


def _lend(size: float) -> None:
    _LENT.close()
    if size:
        _LENT.enter_context(swapped(management, "MAX_PINNED_MEMORY", management.MAX_PINNED_MEMORY - size))


def free_core_models(needs: Mapping[str, float]) -> None:
    """Comes before a sampler has loaded models of its own, so none need stay."""
    for device, need in needs.items():
        if _is_visible(torch.device(device)):  # ComfyUI has nothing on a card that it hides
            management.free_memory(need, torch.device(device), keep_loaded=_entries())
    management.soft_empty_cache()  # what torch has cached is free to ComfyUI, but not to another process
