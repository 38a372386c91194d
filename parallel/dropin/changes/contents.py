"""Reads and writes what a mutable object holds, in one form for all kinds.

ComfyUI's process and the workers both do, and so keep their copies of a model and its patches equal.
"""

import random
import re
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from operator import is_
from types import CellType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...common.survey import SCALARS
from ...common.swapping import is_our_wrapper
from ..pickles import Global, Unsent

Contents = dict[str, Any]  # the attributes by their names, and the entries below
ITEMS = "[]"  # those of a container or a variable. A dict's keys come first, and then its values
STATE = "="  # of a generator of random numbers, or the values of an array or a tensor
CLASS = "__class__"

CALL_OVERRIDE = (
    "_compiled_call_impl"  # torch calls this attribute, if a module has it, in place of its hooks and forward
)
_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)
_FUNCTIONS = ("weight_function", "bias_function")  # which ComfyUI's layers apply to their weights as they run
_TORCH_OWN = frozenset(vars(nn.Module())) - {"training"}
# What ComfyUI's memory manager, torch's compiler and we ourselves note on a layer. Each process has its own.
_MANAGED = re.compile(
    r"_v|_v_(signature|weight|bias|block.*)|_pins?|_pin_state|_prefetch|seed_key|_comfy_graph|dynamic_(vbars|pins|patchers)"
    r"|(prev_)?comfy_(force_)?(cast|patched)_weights|.*_lowvram_function|model_(loaded_weight|offload_buffer)_memory"
    rf"|model_lowvram|lowvram_patch_counter|current_weight_patches_uuid|_is_torch_compile|lockstep_lora|{CALL_OVERRIDE}"
)
_MANAGED_ON_ROOT = ("device", "current_patcher")
_CONTAINERS = (dict, list, set, deque, CellType, Global)
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)


class Items(list):
    """A copy of what a container holds. Two are the same if they hold the same objects."""


@dataclass(frozen=True)
class Change:
    """From one `Contents` to another."""

    new: Contents
    gone: list[str]

    def __bool__(self) -> bool:
        return bool(self.new or self.gone)

    @classmethod
    def between(cls, before: Contents, after: Contents) -> "Change":
        new = {
            name: value for name, value in after.items() if name not in before or not _same(name, before[name], value)
        }
        return cls(new, [name for name in before if name not in after])


def _same(name: str, one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is Items:
        return len(one) == len(other) and all(map(partial(_same, ""), one, other))
    if name != STATE:
        return type(one) in SCALARS and one == other
    if isinstance(one, Tensor):
        alike = one.shape == other.shape and one.dtype == other.dtype
        return alike and torch.equal(bytes_in(one), bytes_in(other).to(one.device))
    if isinstance(one, np.ndarray):
        return one.shape == other.shape and one.tobytes() == other.tobytes()
    return one == other


def same_objects(ones: Collection[Any], others: Collection[Any]) -> bool:
    return len(ones) == len(others) and all(map(is_, ones, others))


def bytes_in(x: Tensor) -> Tensor:
    """Tensors are compared as bytes, so that NaN equals itself."""
    return x.contiguous().as_strided([x.numel()], [1]).view(torch.uint8)


class Holder:
    """Any object, by its attributes and its items."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def marks(self) -> list[Any] | None:
        """Quicker than `read`. While it gives the same objects, nothing has changed. None if it cannot tell."""
        own = getattr(self.value, "__dict__", {})
        return None if _slots(type(self.value)) else [type(self.value), *own, *own.values(), *self._items()]

    def read(self) -> Contents:
        contents = {CLASS: type(self.value), **getattr(self.value, "__dict__", {})}
        for name in _slots(type(self.value)):
            if hasattr(self.value, name):
                contents[name] = getattr(self.value, name)
        contents.pop("__slotnames__", None)  # pickle notes this on a class
        if isinstance(self.value, _CONTAINERS):
            contents[ITEMS] = Items(self._items())
        return contents

    def write(self, change: Change) -> None:
        plain = type if isinstance(self.value, type) else object  # its own __setattr__ has run in the other process
        for name in change.gone:
            plain.__delattr__(self.value, name)
        for name, value in change.new.items():
            if name == ITEMS:
                self._fill(value)
            elif name != CLASS or value is not type(self.value):
                plain.__setattr__(self.value, name, value)

    def _items(self) -> Any:
        value = self.value
        if isinstance(value, dict):
            return *value, *value.values()
        if type(value) is CellType:
            return () if value == CellType() else (value.cell_contents,)
        return value if isinstance(value, _CONTAINERS) else ()

    def _fill(self, items: list[Any]) -> None:
        value = self.value
        if type(value) is CellType:
            value.cell_contents = items[0] if items else None
            if not items:
                del value.cell_contents
            return
        value.clear()
        if isinstance(value, dict):
            value.update(pairs(items))
        elif isinstance(value, set):
            value.update(items)
        else:
            value.extend(items)


def pairs(items: list[Any]) -> dict[Any, Any]:
    half = len(items) // 2
    return dict(zip(items[:half], items[half:], strict=True))


def _slots(kind: type) -> list[str]:
    if not hasattr(kind, "__slots__"):
        return []
    declared = [vars(base).get("__slots__", ()) for base in kind.__mro__]
    names = [name for slots in declared for name in ([slots] if isinstance(slots, str) else slots)]
    return [name for name in names if not name.startswith("__")]


class _StateHolder(Holder):
    """A generator of random numbers, an array or a tensor."""

    def marks(self) -> None:
        return None

    def read(self) -> Contents:
        match value := self.value:
            case Tensor():
                state: Any = value.detach().clone()
            case np.ndarray():
                state = value.copy()
            case torch.Generator():
                state = value.device.type, value.get_state().numpy().tobytes()
            case random.Random():
                state = value.getstate()
            case _:
                arrays = value.get_state(legacy=False) if isinstance(value, np.random.RandomState) else value.state
                state = tree_map_only(np.ndarray, np.ndarray.tolist, arrays)
        return {STATE: state}

    def write(self, change: Change) -> None:
        state = change.new[STATE]
        match value := self.value:
            case Tensor() if (value.shape, value.dtype) == (state.shape, state.dtype):
                value.copy_(state)
            case Tensor():
                value.data = state.to(value.device, copy=True)
            case np.ndarray():
                value[...] = state
            case torch.Generator():
                if state[0] == value.device.type:
                    value.set_state(torch.tensor(np.frombuffer(state[1], np.uint8)))
            case random.Random():
                value.setstate(state)
            case np.random.RandomState():
                value.set_state(state)
            case _:
                value.state = state


@cache
def is_sent(name: str) -> bool:
    """Whether a layer's attribute of that name is the model's own, and so travels as it is."""
    return name not in _TORCH_OWN and name not in _FUNCTIONS and not _MANAGED.fullmatch(name)


def without_the_managers(attributes: Contents) -> Contents:
    """Drops the memory manager's attributes, for a layer of another model that a patch holds."""
    kept = ("comfy_cast_weights", "lockstep_lora")
    return {name: value for name, value in attributes.items() if name in kept or not _MANAGED.fullmatch(name)}


@cache
def _sent_among(names: tuple[str, ...]) -> list[str]:
    return list(filter(is_sent, names))


def _is_leftover(layer: nn.Module, name: str, value: Any) -> bool:
    """Ours, or the layer's own method, which ComfyUI leaves on it when it takes an object patch off."""
    is_bound_here = type(value) is MethodType and value.__self__ is layer
    return is_our_wrapper(value) or (is_bound_here and value.__func__ is getattr(type(layer), name, None))


def is_lowvram_patch(function: Any) -> bool:
    """ComfyUI's way to apply a LoRA to a weight that is not on the card."""
    return getattr(function, "is_lowvram_patch", False)


def tables_of(layer: nn.Module) -> list[Iterable[Any]]:
    """Live views of all that may change in it. The first shows when one of the others is replaced."""
    own = vars(layer)
    tables = own, own["_modules"], own["_forward_hooks"], own["_forward_pre_hooks"]
    return [*map(dict.values, tables), own.get("weight_function", ()), own.get("bias_function", ())]


class LayerHolder(Holder):
    """One of a model's modules, without its weights, its children and what the memory manager has noted on it."""

    def __init__(self, layer: nn.Module, is_root: bool = False, children: Collection[str] | None = None) -> None:
        """Children other than those named count as attributes."""
        super().__init__(layer)
        self._is_root = is_root
        self._children = children

    def marks(self) -> list[Any]:
        return [type(self.value), *chain.from_iterable(tables_of(self.value))]

    def read(self) -> Contents:
        layer = self.value
        own = vars(layer)
        contents = {name: own[name] for name in _sent_among(tuple(own))}
        if any(map(callable, contents.values())):
            contents = {name: value for name, value in contents.items() if not _is_leftover(layer, name, value)}
        contents[CLASS] = type(layer)
        for name in _HOOKS:
            if own[name]:
                contents[name] = Items([*own[name], *own[name].values()])
        for name in _FUNCTIONS:
            if own.get(name) and not all(map(is_lowvram_patch, own[name])):
                contents[name] = Items(function for function in own[name] if not is_lowvram_patch(function))
        if self._is_root:
            for name in _MANAGED_ON_ROOT:
                contents.pop(name, None)
        if self._children is not None:
            contents |= {name: child for name, child in layer._modules.items() if name not in self._children}
        return contents

    def write(self, change: Change) -> None:
        own = vars(self.value)
        for name in change.gone:
            if name in _HOOKS or name in _FUNCTIONS:
                self._set(name, Items())
            else:
                own.pop(name, None)
        for name, value in change.new.items():
            if name == CLASS or type(value) is Items or name in own["_modules"]:
                self._set(name, value)
            else:
                own[name] = value

    def _set(self, name: str, value: Any) -> None:
        own = vars(self.value)
        if name == CLASS:
            object.__setattr__(self.value, CLASS, value)
        elif name in _HOOKS:
            own[name].clear()
            own[name].update(pairs(value))
        elif name in _FUNCTIONS:
            own[name] = [*filter(is_lowvram_patch, own.get(name, ())), *value]
        else:
            own["_modules"][name] = value


def holder_of(value: Any) -> Holder | None:
    """None for what cannot change."""
    kind = type(value)
    if kind in (Unsent, Items, Change, tuple) or issubclass(kind, ModuleType | MethodType):
        return None
    if issubclass(kind, Tensor):
        return _StateHolder(value) if kind in (Tensor, nn.Parameter) and not value.is_meta else None
    if issubclass(kind, (np.ndarray, *_GENERATORS)):
        return None if kind is random.SystemRandom else _StateHolder(value)
    return Holder(value) if issubclass(kind, _CONTAINERS) or kind.__dictoffset__ or _slots(kind) else None
