"""Keeps a model's weights off ComfyUI's own card while the workers run it.

The model is loaded as with `--novram`: patched, and able to run, with each layer fetching its weights. So the layers
that ComfyUI runs once for a prompt, such as LTX-2's connectors, still work.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any
from unittest import mock
from uuid import UUID
from weakref import WeakSet

import torch
from comfy.hooks import HookGroup
from comfy.model_patcher import LowVramPatch, ModelPatcher
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ...parallel.common.patcher import NOTHING, Patcher, limited
from ...parallel.common.survey import find_blocks, is_linear
from ...parallel.dropin.client.foreign import is_foreign

_PLACED_BY_A_PACK: WeakSet[nn.Module] = WeakSet()


@dataclass(frozen=True)
class _Rested:
    """In the place of the id of the patches that a model has on. To ComfyUI, they are other patches."""

    patches: UUID


@contextmanager
def resting(patcher: Patcher, free_memory: float) -> Iterator[None]:
    """The sampler batches its conditions as if the card had `free_memory`."""

    def note_hooks(hooks: HookGroup | None) -> None:
        patcher.current_hooks = hooks

    model = patcher.model
    has_rested = model.current_weight_patches_uuid == _Rested(patcher.patches_uuid)
    own_way = partial(_load_resting, patcher) if has_rested or model in _PLACED_BY_A_PACK else patcher.partially_load
    with (
        nullcontext() if patcher.is_dynamic() else _loading_afresh_later(patcher),
        mock.patch.object(patcher, "partially_load", own_way),
        limited(patcher, 0),
        mock.patch.multiple(
            patcher,
            patch_hooks=note_hooks,
            pin_weight_to_device=lambda key: None,
            get_free_memory=lambda _: free_memory,
        ),
    ):
        yield


@contextmanager
def _loading_afresh_later(patcher: Patcher) -> Iterator[None]:
    """A pack's way to load, such as GGUF's or DisTorch's, would give a resting layer its LoRA a second time."""
    model = patcher.model
    if isinstance(model.current_weight_patches_uuid, _Rested):
        model.current_weight_patches_uuid = model.current_weight_patches_uuid.patches
    try:
        yield
    finally:
        if model.current_weight_patches_uuid is not None:
            model.current_weight_patches_uuid = _Rested(model.current_weight_patches_uuid)


def overrule_placing(patcher: Patcher) -> bool:
    """Comes after loading. Says whether a pack places this model itself, as DisTorch does, and undoes that."""
    blocks = find_blocks(patcher.model.diffusion_model)
    layers = [layer for _, block in islice(blocks, 1) for layer in block.modules() if is_linear(layer)]
    loaded = [getattr(x, "comfy_patched_weights", False) for x in layers if hasattr(x, "comfy_cast_weights")]
    if loaded and all(loaded) and is_foreign(type(patcher).partially_load):
        _PLACED_BY_A_PACK.add(patcher.model)
        patcher.unpatch_model(patcher.offload_device)
        _load_resting(patcher, patcher.load_device)
    return patcher.model in _PLACED_BY_A_PACK


def _load_resting(patcher: Patcher, device: torch.device, *_: Any) -> None:
    """In the place of `partially_load`. As ComfyUI does with a loaded model, it leaves resting weights as they are."""
    rests = patcher.model.current_weight_patches_uuid == patcher.patches_uuid and patcher.model.model_lowvram
    patcher.unpatch_model(patcher.offload_device, unpatch_weights=not rests)
    patcher.patch_model(device, NOTHING, load_weights=not rests)


@dataclass(frozen=True)
class _Merged:
    """Stands for ComfyUI's way to apply a LoRA to a resting weight, which does not round to the weight's own type."""

    patcher: Patcher
    key: str
    is_lowvram_patch = True

    def weight(self) -> Tensor:
        return self.patcher.patch_weight_to_device(self.key, self.patcher.load_device, return_weight=True)

    def __call__(self, unpatched: Tensor) -> Tensor:
        merged = self.weight().to(unpatched.device, unpatched.dtype)
        return merged.dequantize() if isinstance(merged, QuantizedTensor) else merged


@contextmanager
def with_loras_merged(patcher: Patcher) -> Iterator[None]:
    """The weights act as a loaded model's do: in layers that run here, and for a Control-LoRA, which copies them."""

    def merge(network: nn.Module, weights: dict[str, Tensor], prefix: str, metadata: Any) -> None:
        for name in () if prefix else weights:
            key = f"diffusion_model.{name}"
            if key in patcher.patches and key not in patcher.backup:
                weights[name] = _Merged(patcher, key).weight()

    with ExitStack() as stack:
        if type(patcher) is ModelPatcher and patcher.patches:  # dynamic VRAM and GGUF never merge them
            stack.enter_context(patcher.model.diffusion_model._register_state_dict_hook(merge))
            for layer in patcher.model.modules():
                for functions in (vars(layer).get("weight_function"), vars(layer).get("bias_function")):
                    if functions and type(functions[0]) is LowVramPatch:
                        stack.callback(functions.__setitem__, 0, functions[0])
                        functions[0] = _Merged(patcher, functions[0].key)
        yield


@contextmanager
def hooks_applied(patcher: Patcher) -> Iterator[None]:
    """For one forward of a resting model in ComfyUI's own process."""
    hooks = patcher.current_hooks
    type(patcher).patch_hooks(patcher, hooks)
    try:
        yield
    finally:
        patcher.unpatch_hooks()
        patcher.current_hooks = hooks
