"""Opens the pickles that ComfyUI's process sends. ../pickles.py lists the references that they may hold."""

import importlib
import io
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any

import comfy.memory_management
import comfy.utils
import torch
from torch import Tensor, UntypedStorage

from ...common.aliases import Positionals
from ..changes import pages
from ..messages import MemorySource, Pickled, StoragePlace
from ..pickles import PACKAGE, Unsent, rebuilt


@dataclass
class Surroundings:
    """What a pickle's references stand for on this rank."""

    device: torch.device
    storages: Sequence[UntypedStorage] = ()
    known: list[Any] = field(default_factory=list)
    conditioning: dict[str, Tensor] = field(default_factory=dict)
    patch_tensors: dict[str, Tensor] = field(default_factory=dict)
    patchers: dict[int, Any] = field(default_factory=dict)  # by the number of the model
    forward_of: Callable[[Any], Any] = lambda layer: type(layer).forward.__get__(layer)


class Unpacker(pickle.Unpickler):
    """Each call of `load` gives the pickle's next part."""

    def __init__(self, pickled: Pickled, surroundings: Surroundings) -> None:
        super().__init__(io.BytesIO(pickled.pickle))
        self._tensors = pickled.tensors
        self._around = surroundings

    def find_class(self, module: str, name: str) -> Any:
        return rebuilt(name, super().find_class, module, name)

    def persistent_load(self, reference: Positionals) -> Any:
        around = self._around
        match reference:
            case "known", number:
                return around.known[number]
            case "tensor", key, on_device:
                source = around.conditioning[key] if key in around.conditioning else self._tensors[key]
                return source.to(around.device if on_device else "cpu", copy=True)
            case "storage", number:
                return around.storages[number]
            case "patch tensor", key:
                return (
                    around.patch_tensors[key] if key in around.patch_tensors else Unsent("a tensor of an earlier step")
                )
            case "part", number, name:
                return getattr(around.known[number], name)
            case "forward", number:
                return around.forward_of(around.known[number])
            case "patcher", number:
                return around.patchers[number]
            case ("device",):
                return around.device
            case "ours", module, name:
                return attrgetter(name)(importlib.import_module(PACKAGE + module))
        raise pickle.UnpicklingError(f"{reference[0]} cannot be referred to here")


def map_storages(stretches: Sequence[StoragePlace], uploaded: Mapping[int, Tensor]) -> list[UntypedStorage]:
    sources = {stretch.source for number, stretch in enumerate(stretches) if number not in uploaded}
    streamed = {source: _as_comfyui_maps(source) for source in sources}
    mapped = cache(pages.map_source)

    def storage(number: int, stretch: StoragePlace) -> UntypedStorage:
        source = stretch.source
        if number in uploaded:
            return uploaded[number].untyped_storage()
        if (stretch.offset, stretch.size) in streamed[source]:
            return streamed[source][stretch.offset, stretch.size]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            flat = torch.frombuffer(mapped(source), dtype=torch.uint8, offset=stretch.offset, count=stretch.size)
        return flat.untyped_storage()

    return [storage(number, stretch) for number, stretch in enumerate(stretches)]


def _as_comfyui_maps(source: MemorySource) -> dict[tuple[int, int], UntypedStorage]:
    """Dynamic VRAM streams a weight straight from its file, if ComfyUI's own reader has opened that."""
    if not comfy.memory_management.aimdo_enabled or not source.name.lower().endswith((".safetensors", ".sft")):
        return {}
    found = {}
    for tensor in comfy.utils.load_torch_file(source.name).values():
        storage = tensor.untyped_storage()
        if place := getattr(storage, "_comfy_tensor_file_slice", None):
            found[place.offset, place.size] = storage
    return found
