"""Packs objects for the workers: cloudpickle, with node packs' code by value and with references for the rest.

("tensor", number, key, on_device, is_parameter)   travels beside the pickle, or is already kept by the workers
("device",)                                        ComfyUI's card, which becomes the rank's own
("layer", name)                                    a part of the model, of which each worker has its own
("helper", key), ("helper's patcher", key)         another model that a patch runs, which is sent once
("ours", module, name)                             Lockstep's own, which a worker imports under another name
"""

import importlib
import io
import itertools
import pickle
import re
import secrets
import types
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import cloudpickle
import torch
from cloudpickle import cloudpickle as internals
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ... import parallel
from ...parallel.common.messages import Parcel
from .foreign import STREAMING_STATE, home_of, is_foreign

Reference = tuple[str | int | bool, ...]
_KEPT_BYTES = 256 * 2**20
_KEPT_OF_A_SHAPE = 4
_WORTH_KEEPING = 256  # values
# What the memory manager writes on a model. Each worker's own manager starts afresh.
_LOADING_STATE = re.compile(
    rf"{STREAMING_STATE}|dynamic_|model_(loaded|lowvram|offload)|current_weight|comfy_patched|.*_lowvram_f"
)
_HELPER_KEYS: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


class Kept:
    """Our copy of the conditioning that the workers hold. It goes by value, for ComfyUI copies it at each step."""

    def __init__(self) -> None:
        self._by_kind: dict[tuple[torch.Size, torch.dtype, torch.device], dict[str, Tensor]] = defaultdict(
            dict
        )  # the most recently used last
        self._numbers = itertools.count()
        self._used: set[str] = set()
        self._new: dict[str, Tensor] = {}

    def key_of(self, tensor: Tensor) -> str:
        alike = self._by_kind[tensor.shape, tensor.dtype, tensor.device]
        key = next((key for key, other in alike.items() if torch.equal(other, tensor)), None)
        if key is None:
            key = f"kept {next(self._numbers)}"
            alike[key] = self._new[key] = tensor.detach().clone()
        alike[key] = alike.pop(key)
        self._used.add(key)
        return key

    def changes(self) -> tuple[dict[str, Tensor], list[str]]:
        """What the workers must add and drop before the calls that have been packed since this was last asked."""
        if not self._used:  # a later round of the same calls
            return {}, []
        dropped, total = [], sum(tensor.nbytes for alike in self._by_kind.values() for tensor in alike.values())
        for alike in self._by_kind.values():
            for key in [key for key in alike if key not in self._used]:
                if len(alike) > _KEPT_OF_A_SHAPE or total > _KEPT_BYTES:
                    total -= alike.pop(key).nbytes
                    dropped.append(key)
        new, self._new, self._used = self._new, {}, set()
        return new, dropped


class Packer(cloudpickle.Pickler):
    """For one parcel. Raises whatever an object raises that cannot be pickled."""

    def __init__(
        self,
        layers: Mapping[str, nn.Module] | None = None,
        device: torch.device | None = None,
        kept: Kept | None = None,
    ) -> None:
        """Tensors on `device` land on the rank's own, and the others in its RAM."""
        self._bytes = io.BytesIO()
        super().__init__(self._bytes)
        self._names = {id(layer): name for name, layer in (layers or {}).items()}
        self._device, self._kept = device, kept
        self._references: dict[int, Reference] = {}
        self._tensors: dict[str, Tensor] = {}
        self._alive: list[Tensor] = []  # so that no other tensor can get one of their ids
        self._root: nn.Module | None = None  # if a whole model is being packed
        self.changing: set[int] = set()  # the ids of tensors that are new in every step
        self.helpers: dict[str, nn.Module] = {}
        self.has_foreign_code = False

    def pack(self, value: Any) -> Parcel:
        self._root = value if isinstance(value, nn.Module) else None
        self.dump(value)
        return Parcel(self._bytes.getvalue(), self._tensors)

    def persistent_id(self, value: Any) -> Reference | None:
        kind = type(value)
        if kind in (Tensor, nn.Parameter):
            return self._tensor(value)
        if kind is torch.device:
            return ("device",) if value == self._device else None
        if id(value) in self._names:
            return "layer", self._names[id(value)]
        if isinstance(value, ModelPatcher):
            if id(value.model) in self._names or value.patches or value.object_patches:
                raise pickle.PicklingError("a patch holds on to a patched MODEL")
            return "helper's patcher", self._helper(value.model)
        if isinstance(value, nn.Module) and hasattr(value, "model_loaded_weight_memory") and value is not self._root:
            return "helper", self._helper(value)
        home = home_of(value) if kind in (type, types.FunctionType) else None
        if home and home.startswith(f"{parallel.__name__}."):
            return "ours", home.removeprefix(parallel.__name__), value.__qualname__
        return None

    def reducer_override(self, value: Any) -> Any:
        if is_foreign(value):
            self.has_foreign_code = True
            if isinstance(value, types.FunctionType):
                return self._dynamic_function_reduce(value)
            if isinstance(value, type):
                return internals._dynamic_class_reduce(value)
            if isinstance(value, types.ModuleType):
                content = {name: item for name, item in vars(value).items() if not name.startswith("__")}
                return internals.dynamic_subimport, (value.__name__, content)
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # such as torch.ops
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.MethodType) and id(value.__self__) in self._names:
            own_method = getattr(type(value.__self__), value.__name__, None) is value.__func__
            if own_method and not is_foreign(value.__func__):
                return getattr, (value.__self__, value.__name__)
        if isinstance(value, nn.Module) and self._root is not None:
            state = {name: item for name, item in vars(value).items() if not _LOADING_STATE.match(name)}
            return object.__new__, (type(value),), state
        return super().reducer_override(value)

    def _tensor(self, tensor: Tensor) -> Reference:
        if id(tensor) not in self._references:
            number = len(self._references)
            if self._kept and tensor.numel() >= _WORTH_KEEPING and id(tensor) not in self.changing:
                key = self._kept.key_of(tensor)
            else:
                key = str(number)
                self._tensors[key] = tensor
            is_parameter = isinstance(tensor, nn.Parameter)
            self._references[id(tensor)] = "tensor", number, key, tensor.device == self._device, is_parameter
            self._alive.append(tensor)
        return self._references[id(tensor)]

    def _helper(self, model: nn.Module) -> str:
        key = _HELPER_KEYS.setdefault(model, f"helper {secrets.token_hex(8)}")
        self.helpers[key] = model
        return key
