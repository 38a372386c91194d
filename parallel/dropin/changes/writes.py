"""What a forward has changed in the objects that it was sent, as plain data. A reply never holds a pickle.

A worker describes the changes, and ComfyUI's process makes them in its own objects. A value is a scalar, or a list that
opens with its kind. An object that both ends know goes by its number, and no new code is ever made from a reply.
"""

import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...common.aliases import Positionals
from ...common.survey import SCALARS
from ...context.split.tensor import Split, settled
from ..pickles import weak
from .contents import CLASS, STATE, Change, Holder, Items, holder_of

_SMALL = 2**12  # values. A larger tensor stays on the workers
_LARGE = 2**24  # values. To send a larger one back after every forward would take longer than one GPU does
_CLASSES = {
    kind.__name__: kind
    for kind in (list, dict, set, deque, OrderedDict, defaultdict, SimpleNamespace, CellType, int, float, Tensor)
}
_FROZEN = {kind.__name__: kind for kind in (tuple, frozenset, torch.Size, Items)}
_OPERATIONS = {
    name: getattr(torch._C._VariableFunctions, name) for name in dir(torch._C._VariableFunctions) if name[0] != "_"
}
Description = Any


class UnsendableChange(Exception):
    """A change cannot be described. The message names what was in the way."""


class ChangeDescriber:
    """For one forward on a worker."""

    def __init__(
        self, number_of: Callable[[Any], int | None], store: Callable[[Tensor], str], device: torch.device
    ) -> None:
        """`store` keeps a tensor for later forwards, and gives its key."""
        self._number_of = number_of
        self._store = store
        self._device = device
        self._made: dict[int, tuple[int, Any]] = {}

    def changes(self, changes: Mapping[int, Change]) -> list[Description]:
        return [[number, self._contents(change.new), change.gone] for number, change in changes.items()]

    def _contents(self, contents: Mapping[str, Any]) -> dict[str, Description]:
        return {name: self._state(value) if name == STATE else self._value(value) for name, value in contents.items()}

    def _state(self, state: Any) -> Description:
        if isinstance(state, Tensor) and state.numel() > _LARGE:
            raise UnsendableChange("a large tensor")
        return self._array(state) if isinstance(state, np.ndarray) else ["plain", state]

    def _array(self, value: np.ndarray | np.generic) -> Description:
        if value.dtype.kind not in "biuf":
            raise UnsendableChange("an array")
        return ["array", value.tobytes(), value.dtype.str, list(value.shape), isinstance(value, np.generic)]

    def _value(self, value: Any) -> Description:
        kind = type(value)
        if kind in SCALARS or kind is bytes:
            return value
        number = self._number_of(value)
        if number is not None:
            return ["known", number]
        if id(value) in self._made:
            return ["made", self._made[id(value)][0]]
        if kind in _FROZEN.values():
            return ["frozen", kind.__name__, [self._value(item) for item in value]]
        if kind is torch.dtype:
            return ["dtype", str(value).removeprefix("torch.")]
        if kind is torch.device:
            return ["device", value == self._device]
        if kind is BuiltinFunctionType and value in _OPERATIONS.values():
            return ["operation", value.__name__]
        if kind is weakref.ref:  # what it refers to ends with the forward, unless ComfyUI's process has that too
            return ["weak", self._value(value()) if self._number_of(value()) is not None else None]
        if kind is slice:
            return ["slice", self._value((value.start, value.stop, value.step))]
        if kind is MethodType:
            return ["method", self._value(value.__func__), self._value(value.__self__)]
        if issubclass(kind, type):
            return self._class(value)
        made = len(self._made)
        self._made[id(value)] = made, value
        return ["new", made, *self._new(value)]

    def _class(self, kind: type) -> Description:
        if kind in _CLASSES.values():
            return ["class", "", kind.__name__]
        if kind.__module__.startswith("comfy.") and vars(sys.modules[kind.__module__]).get(kind.__name__) is kind:
            return ["class", kind.__module__, kind.__name__]
        raise UnsendableChange(f"a {kind.__name__}")

    def _new(self, value: Any) -> Description:
        kind = type(value)
        if kind in (Tensor, nn.Parameter, Split):
            on_device = value.device == self._device
            if type(settled(value)) is Split or value.numel() > _SMALL:
                return "patch tensor", self._store(value), list(value.shape), self._value(value.dtype), on_device
            return "tensor", settled(value).clone(), on_device
        if issubclass(kind, np.ndarray | np.generic):
            return self._array(value)
        if kind is FunctionType:
            code = self._number_of(value.__code__)
            module = self._number_of(value.__globals__)
            if code is None or module is None:
                raise UnsendableChange("a function")
            return "function", code, module, self._value((value.__closure__, value.__defaults__, value.__kwdefaults__))
        if kind is partial:
            return "partial", self._value((value.func, value.args, value.keywords))
        holder = holder_of(value)
        compiled = [base for base in kind.__mro__[:-1] if base.__module__ == "builtins" or "__new__" in vars(base)]
        if holder is None or not set(compiled) <= set(_CLASSES.values()) or issubclass(kind, Tensor | int | float):
            raise UnsendableChange(f"a {kind.__name__}")
        contents = holder.read()
        arguments: Positionals = ()
        if kind is deque:
            arguments = (), value.maxlen
        elif kind is defaultdict:
            arguments = (value.default_factory,)
        return "object", self._value(contents.pop(CLASS)), self._value(arguments), self._contents(contents)


class ChangeReader:
    """For one reply, in ComfyUI's process."""

    def __init__(self, known: Callable[[int], Any], stand_in: Callable[..., Tensor], device: torch.device) -> None:
        """`stand_in` takes the key, the shape, the dtype and the device of a patch tensor."""
        self._known = known
        self._stand_in = stand_in
        self._device = device
        self._made: dict[int, Any] = {}

    def changes(self, described: list[Description]) -> dict[int, Change]:
        return {number: Change(self._contents(new), gone) for number, new, gone in described}

    def _contents(self, described: Mapping[str, Description]) -> dict[str, Any]:
        return {name: self._value(value) for name, value in described.items()}

    def _on(self, is_the_device: bool) -> torch.device:
        return self._device if is_the_device else torch.device("cpu")

    def _value(self, described: Description) -> Any:
        match described:
            case ["plain", value]:
                return value
            case ["known", number]:
                return self._known(number)
            case ["made", number] if number in self._made:
                return self._made[number]
            case ["frozen", kind, items]:
                return _FROZEN[kind](list(map(self._value, items)))
            case ["dtype", name] if isinstance(getattr(torch, name), torch.dtype):
                return getattr(torch, name)
            case ["device", is_the_device]:
                return self._on(is_the_device)
            case ["operation", name]:
                return _OPERATIONS[name]
            case ["weak", value]:
                return weak(self._value(value))
            case ["slice", parts]:
                return slice(*self._value(parts))
            case ["method", function, owner]:
                return MethodType(self._value(function), self._value(owner))
            case ["class", "", name]:
                return _CLASSES[name]
            case ["class", module, name] if module.startswith("comfy.") and module in sys.modules:
                return vars(sys.modules[module])[name]
            case ["array", data, dtype, shape, is_scalar]:
                array = np.frombuffer(data, dtype).reshape(shape).copy()
                return array[()] if is_scalar else array
            case ["new", number, *rest]:
                self._made[number] = self._new(number, rest)
                return self._made[number]
            case list():
                raise UnsendableChange("an object that holds itself")
        return described

    def _new(self, number: int, described: Description) -> Any:
        match described:
            case ["patch tensor", key, shape, dtype, on_device]:
                return self._stand_in(key, shape, self._value(dtype), self._on(on_device))
            case ["tensor", values, on_device]:
                return values.to(self._on(on_device), copy=True)
            case ["function", code, module, parts]:
                cells, defaults, keyword_defaults = self._value(parts)
                function = FunctionType(self._known(code), self._known(module).__globals__, None, defaults, cells)
                function.__kwdefaults__ = keyword_defaults
                return function
            case ["partial", parts]:
                function, arguments, keywords = self._value(parts)
                return partial(function, *arguments, **keywords)
            case ["object", kind, arguments, contents]:
                kind = self._value(kind)
                value = self._made[number] = (
                    kind(*self._value(arguments)) if kind in _CLASSES.values() else kind.__new__(kind)
                )
                Holder(value).write(Change(self._contents(contents), []))
                return value
        return self._value(described)
