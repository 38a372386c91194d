"""Keeps a model's weights off ComfyUI's own card while the workers run it.

The model is loaded as with `--novram`: patched, and able to run, with each layer fetching its weights. So the layers
that ComfyUI runs once for a prompt, such as LTX-2's connectors, still work.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any
from uuid import UUID, uuid4
from weakref import WeakKeyDictionary, WeakSet

import torch
from comfy.cli_args import args
from comfy.hooks import HookGroup
from comfy.model_patcher import LowVramPatch, ModelPatcher
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ....common.aliases import Patcher
from ....common.survey import find_blocks, is_linear
from ....common.swapping import swapped
from ....pool.seams import NO_RECORDING, Seam
from ...limits import NOTHING, limited
from ..transfer.foreign import is_foreign

_PLACED_BY_A_PACK: WeakSet[nn.Module] = WeakSet()
# For each model that was kept off the card: the made-up id of patches that we left on it, and the real one.
_LEFT_OFF_CARD: WeakKeyDictionary[nn.Module, tuple[UUID, UUID]] = WeakKeyDictionary()


@contextmanager
def off_card(patcher: Patcher, free_memory: float) -> Iterator[None]:
    """Within this, loading puts no weights on the card, and the sampler batches as if the card had `free_memory`."""

    def note_hooks(hooks: HookGroup | None, *_: Any, **__: Any) -> None:
        patcher.current_hooks = hooks

    model = patcher.model
    is_off_card = _LEFT_OFF_CARD.get(model) == (model.current_weight_patches_uuid, patcher.patches_uuid)
    with ExitStack() as stack:
        if not patcher.is_dynamic():
            stack.enter_context(_loading_afresh_later(model))
        if is_off_card or model in _PLACED_BY_A_PACK:
            stack.enter_context(Seam.LOAD.replaced(partial(_load_off_card, patcher), on=patcher))
        for flag in vars(args).keys() & NO_RECORDING:
            stack.enter_context(swapped(args, flag, True))
        stack.enter_context(limited(patcher, 0))
        stack.enter_context(Seam.HOOKS.replaced(note_hooks, on=patcher))
        stack.enter_context(Seam.PIN.replaced(lambda *_, **__: None, on=patcher))
        stack.enter_context(Seam.FREE_MEMORY.replaced(lambda *_, **__: free_memory, on=patcher))
        yield


@contextmanager
def _loading_afresh_later(model: nn.Module) -> Iterator[None]:
    """Makes the next load start afresh, or a pack's loader, such as GGUF's, would apply a LoRA a second time."""
    state = vars(model)
    name = "current_weight_patches_uuid"
    if model in _LEFT_OFF_CARD and _LEFT_OFF_CARD[model][0] == state[name]:
        state[name] = _LEFT_OFF_CARD[model][1]
    try:
        yield
    finally:
        if state[name] is not None:
            _LEFT_OFF_CARD[model] = uuid4(), state[name]
            state[name] = _LEFT_OFF_CARD[model][0]


def overrule_placing(patcher: Patcher) -> bool:
    """Call it after loading. Says whether a pack places this model itself, as DisTorch does, and undoes that."""
    blocks = find_blocks(patcher.model.diffusion_model)
    layers = [layer for _, block in islice(blocks, 1) for layer in block.modules() if is_linear(layer)]
    loaded = [getattr(x, "comfy_patched_weights", False) for x in layers if hasattr(x, "comfy_cast_weights")]
    if loaded and all(loaded) and is_foreign(type(patcher).partially_load):
        _PLACED_BY_A_PACK.add(patcher.model)
        patcher.unpatch_model(patcher.offload_device)
        _load_off_card(patcher, patcher.load_device)
    return patcher.model in _PLACED_BY_A_PACK


def _load_off_card(patcher: Patcher, device: torch.device, *_: Any, **__: Any) -> None:
    """Replaces `partially_load`. Weights that are patched and off the card already are left as they are."""
    is_off_card = patcher.model.current_weight_patches_uuid == patcher.patches_uuid and patcher.model.model_lowvram
    patcher.unpatch_model(patcher.offload_device, unpatch_weights=not is_off_card)
    patcher.patch_model(device, NOTHING, load_weights=not is_off_card)


@dataclass(frozen=True)
class _Merged:
    """Replaces ComfyUI's LoRA patch for a weight off the card, which does not round to the weight's own type."""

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
    """Applies the hook LoRAs, for one forward in ComfyUI's own process while the model is off the card."""
    hooks = patcher.current_hooks
    type(patcher).patch_hooks(patcher, hooks)
    try:
        yield
    finally:
        patcher.unpatch_hooks()
        patcher.current_hooks = hooks
