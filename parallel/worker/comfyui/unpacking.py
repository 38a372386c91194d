"""Opens the parcels that ComfyUI's process sends, and notices when a forward has changed what was in one.

nodes/dropin/packing.py is the other end, and lists the references that a parcel may hold.
"""

import importlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from unittest import mock

import cloudpickle
import torch
from torch import Tensor, nn

from ...common.loose import Positionals
from ...common.messages import Parcel
from ...common.patcher import Edit, Patcher
from ...context.split.model import Splitter

_ENGINE_PACKAGE = __package__.rsplit(".", 2)[0]


@dataclass
class Surroundings:
    """What a parcel's references stand for on this rank."""

    device: torch.device
    layers: Mapping[str, nn.Module] = field(default_factory=dict)
    kept: Mapping[str, Tensor] = field(default_factory=dict)
    helper: Callable[[str], Patcher] | None = None


class _Unpickler(pickle.Unpickler):
    def __init__(self, parcel: Parcel, surroundings: Surroundings) -> None:
        super().__init__(io.BytesIO(parcel.pickle))
        self._parcel, self._around = parcel, surroundings
        self._tensors: dict[int, Tensor] = {}

    def persistent_load(self, reference: Positionals) -> Any:
        match reference:
            case "tensor", number, key, on_device, is_parameter:
                if number not in self._tensors:
                    self._tensors[number] = self._tensor(key, on_device, is_parameter)
                return self._tensors[number]
            case ("device",):
                return self._around.device
            case "layer", name:
                return self._around.layers[name]
            case "helper" | "helper's patcher" as kind, key if self._around.helper:
                patcher = self._around.helper(key)
                return patcher.model if kind == "helper" else patcher
            case "ours", module, name:
                return getattr(importlib.import_module(_ENGINE_PACKAGE + module), name)
        raise pickle.UnpicklingError(f"{reference[0]} cannot be referred to here")

    def _tensor(self, key: str, on_device: bool, is_parameter: bool) -> Tensor:
        kept = key in self._around.kept
        source = self._around.kept[key] if kept else self._parcel.tensors[key]
        with torch.inference_mode(False):  # so that it counts the writes to it
            tensor = source.to(self._around.device if on_device else "cpu", copy=kept or source.is_inference())
            return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def unpack(parcel: Parcel, surroundings: Surroundings) -> Any:
    return _Unpickler(parcel, surroundings).load()


@contextmanager
def edited(edits: list[Edit]) -> Iterator[None]:
    """Gives layers, classes and modules the attributes that nodes have given them in ComfyUI's process."""
    with ExitStack() as undo:
        for owner, name, value in edits:
            if isinstance(owner, nn.Module) and name in owner._modules | owner._parameters | owner._buffers:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            else:
                undo.enter_context(mock.patch.object(owner, name, value, create=True))
        yield


class Fingerprint(cloudpickle.Pickler):
    """Equal for the same objects as long as nothing in them has changed. Models and patchers are not looked into."""

    def __init__(self, objects: Positionals, layers: Mapping[str, nn.Module]) -> None:
        self._bytes = io.BytesIO()
        super().__init__(self._bytes)
        self._layers = set(map(id, layers.values()))
        self._alive: list[
            Tensor | nn.Module | ModuleType | Patcher
        ] = []  # so that no other object can get one of their ids
        self.dump(objects)

    def persistent_id(self, value: Any) -> tuple[int, int] | None:
        managed = id(value) in self._layers or hasattr(type(value), "partially_load")
        managed = managed or isinstance(value, Splitter)  # a patch that keeps a layer's forward keeps ours
        if isinstance(value, nn.Module):
            managed = managed or hasattr(value, "model_loaded_weight_memory")
        if not (managed or isinstance(value, Tensor | ModuleType)):
            return None
        self._alive.append(value)
        return id(value), value._version if isinstance(value, Tensor) and not value.is_inference() else 0

    def differs_from(self, other: "Fingerprint") -> bool:
        return self._bytes.getvalue() != other._bytes.getvalue()
