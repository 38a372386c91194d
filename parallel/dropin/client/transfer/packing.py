"""Packs objects for the workers: cloudpickle, with node packs' code by value. dropin/pickles.py lists the references.

The objects that a pickle holds are numbered, in the same order at both ends. Later pickles and replies then speak of an
object by its number.
"""

import builtins
import functools
import importlib
import io
import logging
import pickle
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import cloudpickle
import torch
from cloudpickle import cloudpickle as internals
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ....common.aliases import Keywords, Positionals
from ....common.errors import LockstepError, Trouble
from ....common.survey import SCALARS, is_linear
from ... import pickles
from ...changes.contents import Holder, holder_of, without_the_managers
from ...messages import Pickled
from ...pickles import Global, Reference, Unsent
from .conditioning import ConditioningCache
from .foreign import goes_by_name, home_of, is_foreign, is_foreign_module
from .patch_tensors import StandIn
from .reach import names_in
from .storages import Storages

log = logging.getLogger(__name__)
_RAM = "Close other programs, or on Windows let the system manage the size of the page file"
_WORTH_KEEPING = 256  # values
_BUILT_IN = frozenset(vars(builtins))
_MADE_AT_RUN_TIME = 1 << 9  # among the flags of a class
_PLAIN = frozenset([*SCALARS, bytes])
_OF_A_FUNCTION = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")
_OF_A_TENSOR_AT_HOME = {"_model_dtype", "_is_param"}


@dataclass(frozen=True)
class _Referred:
    reference: Reference


@dataclass(frozen=True, eq=False)
class _Variables:
    """The globals of a pack's module."""

    of: Keywords


class Table:
    """The objects that both ends know."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.references: dict[int, Reference] = {}  # by an object's id
        self.variables: dict[tuple[int, str], Global | _Variables] = {}

    def add(self, objects: list[Any]) -> range:
        numbers = range(len(self.objects), len(self.objects) + len(objects))
        self.objects += objects
        self.references |= {id(value): ("known", number) for number, value in zip(numbers, objects, strict=True)}
        return numbers


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its storage and its geometry are all there is to it."""
    is_bare = type(tensor) in (Tensor, nn.Parameter) and vars(tensor).keys() <= _OF_A_TENSOR_AT_HOME
    return is_bare and not tensor.is_meta and tensor.numel() > 0


def _is_model(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, ModelPatcher) or (issubclass(kind, nn.Module) and "model_lowvram" in vars(value))


def _pack_module(variables: Keywords) -> Positionals:
    about = {name: variables.get(name) for name in ("__package__", "__file__")}
    return pickles.pack_module, (id(variables), variables.get("__name__", ""), tuple(variables), about)


def _is_compiled(kind: type) -> bool:
    """Whether it was written in another language, so that it cannot travel whole."""
    is_static = kind.__module__ == "builtins" or not kind.__flags__ & _MADE_AT_RUN_TIME
    methods = [member for member in vars(kind).values() if callable(member)]
    return is_static or any(
        type(x).__name__ == "instancemethod" or (getattr(x, "__objclass__", 0) is kind and not isinstance(x, kind))
        for x in methods
    )


@functools.cache
def _module_with(kind: type) -> ModuleType | None:
    """A compiled class may claim to live in `builtins`, as `safetensors.safe_open` does."""
    holders = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    return next((x for x in holders if vars(x).get(kind.__name__) is kind and not is_foreign(x)), None)


@contextmanager
def packing(what: str, packs: Collection[str] | None = None) -> Iterator[None]:
    """Turns a failure into Trouble. `packs` are those that may be at fault."""
    try:
        yield
    except LockstepError:
        raise
    except OSError as error:
        raise Trouble(f"its weights cannot be shared with the workers ({error}). {_RAM}") from error
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError, LookupError) as error:
        log.info("Packing %s failed", what, exc_info=True)
        raise Trouble(f"{what} holds something that cannot be sent to another process", packs) from error


class Packer(cloudpickle.Pickler):
    """For one pickle, which may have several parts. Raises whatever an object raises as it is pickled."""

    def __init__(
        self,
        device: torch.device,
        table: Table | None = None,
        model_of: Callable[[Any], Reference | None] = lambda _: None,
        conditioning: ConditioningCache | None = None,
        storages: Storages | None = None,
    ) -> None:
        """Tensors on `device` land on the rank's own, and the others in its RAM. With `storages`, none travels.

        `model_of` gives the reference for a patcher, or for a model that one has loaded.
        """
        self._bytes = io.BytesIO()
        super().__init__(self._bytes)
        self._table = table or Table()
        self._device = device
        self._model_of = model_of
        self._conditioning = conditioning
        self._storages = storages
        self._tensors: dict[str, Tensor] = {}
        self._seen: dict[int, Any] = {}
        self._numbering = False
        self._by_name: set[int] = set()
        self.passing: set[int] = set()  # the ids of objects that get no number
        self.changing: set[int] = set()  # the ids of tensors that are new in every step
        self.code: list[type | FunctionType] = []  # that has travelled whole

    def dump_and_number(self, value: Any) -> None:
        self._numbering = True
        self.dump(value)
        self._numbering = False

    def dump_numbered(self) -> tuple[list[Any], list[tuple[int, Holder]]]:
        """Packs and gives the objects that have got a number, and the places of those that can change."""
        objects = [item for key, item in self._seen.items() if key not in self.passing]
        holders = [None if id(item) in self._by_name else holder_of(item) for item in objects]
        watched = [(place, holder) for place, holder in enumerate(holders) if holder]
        self.dump((objects, [place for place, _ in watched]))
        return objects, watched

    def pickled(self) -> Pickled:
        return Pickled(self._bytes.getvalue(), self._tensors)

    def persistent_id(self, value: Any) -> Reference | None:
        kind = type(value)
        if kind in _PLAIN:
            return None
        if kind is _Referred:
            return value.reference
        if reference := self._table.references.get(id(value)):
            return reference
        if kind is StandIn:
            return "patch tensor", value.key
        if kind is torch.device:
            return ("device",) if value == self._device else None
        if kind in (type, FunctionType) and pickles.is_ours(value) and "<locals>" not in value.__qualname__:
            return "ours", value.__module__.removeprefix(pickles.PACKAGE), value.__qualname__
        if _is_model(value):
            return self._model_of(value)
        if self._numbering:
            self._seen[id(value)] = value
        return self._own_forward(value) if kind is MethodType else None

    def _own_forward(self, method: MethodType) -> Reference | None:
        layer = method.__self__
        known = self._table.references.get(id(method.__self__))
        if known and isinstance(layer, nn.Module) and is_linear(layer) and method.__func__ is type(layer).forward:
            return "forward", known[1]
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._tensor(value)
        if kind is FunctionType or issubclass(kind, type | ModuleType):
            return self._code(value)
        if kind is CodeType:
            return pickles.make_code, (internals._code_reduce(value)[1],)
        if kind is MethodType:
            return MethodType, (value.__func__, value.__self__)
        if kind is CellType and value != CellType():  # filled later, for it may hold the function that it belongs to
            return pickles.make_cell, (), (value.cell_contents,), None, None, pickles.fill_cell
        if kind is weakref.ref:
            return pickles.weak, (value(),)
        if kind is Global:
            variables, name = value.where()
            return (
                pickles.make_global,
                (self._variables(variables), name),
                tuple(value),
                None,
                None,
                pickles.fill_global,
            )
        if kind is _Variables:
            self._by_name.add(id(value))
            return _pack_module(value.of)
        if kind is functools._lru_cache_wrapper and is_foreign(value.__wrapped__):
            return pickles.cached, (value.__wrapped__, value.cache_parameters())
        if kind is super:
            return pickles.rebuilt, ("super", super, value.__thisclass__, value.__self__)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if _is_model(value) or issubclass(kind, Iterator) or pickles.belongs_to_a_process(kind):
            return self._unsent(value, kind.__name__)
        try:
            reduced = (
                self.dispatch_table[kind](value) if kind in self.dispatch_table else value.__reduce_ex__(self.proto)
            )
        except Exception:
            return self._unsent(value, kind.__name__)
        if isinstance(reduced, str):  # the name under which its module has it
            self._by_name.add(id(value))
            is_packs = is_foreign_module(str(getattr(value, "__module__", "builtins")))
            return self._unsent(value, reduced) if is_packs else reduced
        make, arguments, state, items, pairs, fill = cast(Positionals, (*reduced, None, None, None, None))[:6]
        if issubclass(kind, nn.Module) and type(state) is dict:
            state = without_the_managers(state)
        if state is not None and hasattr(kind, "__setstate__") and not (kind.__dictoffset__ or items or pairs):
            return pickles.rebuilt, (kind.__name__, pickles.with_state, make, arguments, state)
        return pickles.rebuilt, (kind.__name__, make, *arguments), state, items, pairs, fill or pickles.fill_object

    def _unsent(self, value: Any, what: str) -> Positionals:
        self._by_name.add(id(value))
        return Unsent, (what,)

    def _code(self, value: Any) -> Any:
        if pickles.belongs_to_a_process(value):
            return self._unsent(value, value.__name__)
        if isinstance(value, torch._ops._OpNamespace):
            return getattr, (torch.ops, value.name)
        if isinstance(value, ModuleType):
            importing = value.__name__, importlib.import_module, value.__name__
            return _pack_module(vars(value)) if is_foreign(value) else (pickles.rebuilt, importing)
        if goes_by_name(value):
            self._by_name.add(id(value))
            return NotImplemented
        if isinstance(value, FunctionType):
            self.code.append(value)
            return self._function(value)
        if not _is_compiled(value):
            self.code.append(value)
            return *internals._dynamic_class_reduce(value)[:-1], pickles.fill_class
        self._by_name.add(id(value))
        if value in internals._BUILTIN_TYPE_NAMES:
            return super().reducer_override(value)
        module = _module_with(value)
        name = value.__name__
        return (pickles.rebuilt, (name, getattr, module, name)) if module else self._unsent(value, name)

    def _function(self, function: FunctionType) -> Positionals:
        """Unlike cloudpickle's way, this keeps shared what functions share: their cells and their module's globals."""
        code = function.__code__
        variables = function.__globals__
        module = sys.modules.get(str(home_of(function)))
        used = []
        values = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        if module is None or vars(module) is not variables or is_foreign(module):
            names = [
                name for name in internals._extract_code_globals(code) if name in variables or name not in _BUILT_IN
            ]
            module = self._variables(variables)
            used = [self._variable(variables, name) for name in names]
            values += [variables.get(name) for name in names]
        modules = _modules_among(values, names_in(code))
        for pack in filter(is_foreign, modules):
            used += [self._variable(vars(pack), name) for name in names_in(code) if not name.startswith("__")]
        state = {name: getattr(function, name) for name in _OF_A_FUNCTION}, (*used, *modules)
        self.passing.add(id(state[0]))
        return pickles.make_function, (code, module, function.__closure__), state, None, None, pickles.fill_function

    def _variables(self, variables: Keywords) -> Any:
        return self._table.variables.setdefault((id(variables), ""), _Variables(variables))

    def _variable(self, variables: Keywords, name: str) -> Any:
        return self._table.variables.setdefault((id(variables), name), Global(variables, name))

    def _tensor(self, tensor: Tensor) -> Positionals:
        kind = type(tensor)
        if kind not in (Tensor, nn.Parameter) and is_traceable_wrapper_subclass(tensor):
            names, context = tensor.__tensor_flatten__()
            parts = {name: getattr(tensor, name) for name in names}
            rest = (context, tensor.shape, tensor.stride())
            return pickles.unflattened, (kind, parts, rest, isinstance(tensor, nn.Parameter))
        attributes = {name: value for name, value in vars(tensor).items() if name not in _OF_A_TENSOR_AT_HOME}
        with torch._C.DisableTorchFunctionSubclass():
            make, *arguments = self._values(tensor)
        return make, (kind, *arguments), attributes or None, None, None, pickles.fill_object

    def _values(self, tensor: Tensor) -> Positionals:
        """A function that makes the tensor, and its arguments after the class."""
        shape = tuple(tensor.size())
        if tensor.is_meta or (self._storages and not tensor.numel()):
            return pickles.blank, shape, tensor.dtype, tensor.is_meta
        if self._storages:
            storage = _Referred(("storage", self._storages.number_of(tensor)))
            return pickles.view, storage, tensor.dtype, tensor.storage_offset(), shape, tensor.stride()
        plain = Tensor._make_subclass(Tensor, tensor)
        if self._conditioning and plain.numel() >= _WORTH_KEEPING and id(tensor) not in self.changing:
            key = self._conditioning.key_of(plain)
        else:
            key = str(len(self._tensors))
            self._tensors[key] = plain
        return pickles.as_class, _Referred(("tensor", key, plain.device == self._device))


def _modules_among(values: list[Any], names: Sequence[str]) -> list[ModuleType]:
    """With the modules that those have under any of the names."""
    modules = [value for value in values if issubclass(type(value), ModuleType)]
    for module in modules:
        for inner in map(vars(module).get, names):
            if issubclass(type(inner), ModuleType) and inner not in modules:
                modules.append(inner)
    return modules
