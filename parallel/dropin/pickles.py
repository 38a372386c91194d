"""What our pickles are made of. ComfyUI's process names these in them, and a worker runs them to open one.

Beside them, a pickle may hold these references:

    ("known", number)          an object that the worker has from an earlier pickle of this run
    ("tensor", key, on_device) values that travel beside the pickle, or conditioning that the worker keeps
    ("storage", number)        memory that the worker maps
    ("patch tensor", key)      a tensor that an earlier forward has left on the worker
    ("part", number, name)     a weight or a table of hooks, of a known layer
    ("forward", number)        of a known layer, as the splitter runs it
    ("patcher", number)        of a known model
    ("device",)                ComfyUI's card, which becomes the rank's own
    ("ours", module, name)     Lockstep's own, which a worker imports under another name
"""

import builtins
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from cloudpickle import cloudpickle as internals
from torch import Tensor, nn

from ..common.aliases import Keywords
from ..common.package import PACKAGE

_OF_A_PROCESS = {"server", "nodes", "execution", "latent_preview", "comfy_execution", "app", "asyncio", "comfy_aimdo"}
Reference = tuple[str | int | bool, ...]


def is_ours(value: type | FunctionType) -> bool:
    return str(value.__module__).startswith(f"{PACKAGE}.")


def belongs_to_a_process(value: type | FunctionType | ModuleType) -> bool:
    """Whether it is of ComfyUI's server, or of dynamic VRAM, whose objects hold addresses."""
    if isinstance(value, type):
        homes = [str(base.__module__) for base in value.__mro__]
    else:
        homes = [value.__name__ if isinstance(value, ModuleType) else value.__globals__.get("__name__", "")]
    return any(home.partition(".")[0] in _OF_A_PROCESS for home in homes)


class UnsentError(RuntimeError):
    """Code on a worker has used something that it was not sent."""

    pack: str | None = None  # whose code that was


class Unsent:
    """Stands for what cannot be sent, such as a lock. Patches hold many such things that their forwards never use."""

    used: ClassVar[list[UnsentError]] = []  # a patch may catch one, and go on in another way than it would at home

    def __init__(self, what: str) -> None:
        object.__setattr__(self, "what", what)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        refuse(object.__getattribute__(self, "what"))

    __getattribute__ = __setattr__ = __call__ = __bool__ = __len__ = __iter__ = __next__ = _refuse
    __getitem__ = __setitem__ = __contains__ = __enter__ = __exit__ = __str__ = _refuse


def refuse(what: str) -> NoReturn:
    error = UnsentError(what)
    error.pack = pack_at_fault(frame for frame, _ in traceback.walk_stack(None))
    Unsent.used.append(error)
    raise error


def pack_at_fault(frames: Iterable[FrameType]) -> str | None:
    """The node pack that the innermost of them belong to, unless ComfyUI's own code comes first."""
    for frame in frames:
        top = frame.f_globals.get("__name__", "").partition(".")[0]
        if "__names__" in frame.f_globals or top == "comfy":
            return None if top == "comfy" else top
    return None


class Global:
    """One variable of a node pack's module. It holds one item, or none."""

    __slots__ = ("__name", "__variables")

    def __init__(self, variables: Keywords, name: str) -> None:
        self.__variables = variables
        self.__name = name

    def where(self) -> tuple[Keywords, str]:
        return self.__variables, self.__name

    def __iter__(self) -> Iterator[Any]:
        if self.__name in self.__variables:
            yield self.__variables[self.__name]

    def clear(self) -> None:
        self.__variables.pop(self.__name, None)

    def extend(self, items: Sequence[Any]) -> None:
        for item in items:
            self.__variables[self.__name] = item


class _PackModule(ModuleType):
    """Has those of the module's variables that some function names."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name not in vars(self)["__names__"]:
            raise AttributeError(f"module '{self.__name__}' has no attribute '{name}'")
        refuse(f"{self.__name__}.{name}")


PACK_MODULES: dict[tuple[int, str], ModuleType] = {}  # their variables may hold a model, so an unload empties this


def pack_module(key: int, name: str, names: Sequence[str], about: Keywords) -> ModuleType:
    """There is one for each of ComfyUI's, so that all functions of a module share its variables."""
    module = PACK_MODULES.setdefault((key, name), _PackModule(name))
    vars(module).update(about, __names__=names, __builtins__=builtins)
    return module


def make_global(module: ModuleType, name: str) -> Global:
    return Global(vars(module), name)


def fill_global(variable: Global, items: Sequence[Any]) -> None:
    variable.clear()
    variable.extend(items)


@lru_cache(maxsize=2**14)
def _same_code(code: CodeType) -> CodeType:
    return code


def make_code(arguments: Sequence[Any]) -> CodeType:
    """Equal code is one object, so that torch.compile knows it again."""
    return _same_code(CodeType(*arguments))


def make_function(code: CodeType, module: ModuleType, cells: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(module), None, None, cells)


def fill_function(function: FunctionType, state: tuple[Keywords, Sequence[Any]]) -> None:
    """Reading the rest of the state has filled the function's globals."""
    for name, value in state[0].items():
        setattr(function, name, value)


def make_cell() -> CellType:
    return CellType()


def fill_cell(cell: CellType, items: Sequence[Any]) -> None:
    (cell.cell_contents,) = items


def fill_class(kind: type, state: tuple[Keywords, Keywords]) -> None:
    """A class is made once, and may have attributes from an earlier pickle."""
    if not issubclass(kind, Enum):
        for name in vars(kind).keys() - state[0].keys():
            if not name.startswith(("__", "_abc_")) and name not in vars(kind).get("__slots__", ()):
                delattr(kind, name)
    internals._class_setstate(kind, state)


def rebuilt(what: str, make: Callable, *arguments: Any) -> Any:
    """What cannot be made in this process becomes a placeholder."""
    try:
        return make(*arguments)
    except Exception:
        return Unsent(what)


def with_state(make: Callable, arguments: Sequence[Any], state: Any) -> Any:
    """For an object that could not turn into a placeholder afterwards."""
    value = make(*arguments)
    value.__setstate__(state)
    return value


def fill_object(value: Any, state: Any) -> None:
    """As pickle would, but one that refuses its state becomes a placeholder."""
    kind = type(value)
    if kind is Unsent:
        return
    if issubclass(kind, Tensor) or not hasattr(kind, "__setstate__"):
        attributes, slots = state if type(state) is tuple else (state, {})
        getattr(value, "__dict__", {}).update(attributes or {})
        for name, item in slots.items():
            object.__setattr__(value, name, item)
    elif type(rebuilt("", value.__setstate__, state)) is Unsent:
        vars(value)["what"] = kind.__name__
        object.__setattr__(value, "__class__", Unsent)


def weak(value: Any) -> weakref.ref:
    """A dead reference for None."""
    return weakref.ref(set() if value is None else value)


def cached(function: Callable, parameters: Keywords) -> Callable:
    return lru_cache(**parameters)(function)


def view(kind: type[Tensor], storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> Tensor:
    """`geometry` is the offset, the shape and the strides."""
    return as_class(kind, torch.empty(0, dtype=dtype).set_(storage, *geometry))


def blank(kind: type[Tensor], shape: Sequence[int], dtype: torch.dtype, is_meta: bool) -> Tensor:
    return as_class(kind, torch.empty(shape, dtype=dtype, device="meta" if is_meta else "cpu"))


def as_class(kind: type[Tensor], plain: Tensor) -> Tensor:
    return plain if kind is Tensor else Tensor._make_subclass(kind, plain)


def unflattened(kind: Any, parts: dict[str, Tensor], rest: Sequence[Any], is_parameter: bool) -> Tensor:
    """A quantised tensor, from its values and their scales."""
    tensor = kind.__tensor_unflatten__(parts, *rest)
    return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


class LayerWeights(NamedTuple):
    """One module of a `Skeleton`."""

    children: dict[str, int | None]  # by their places among the skeleton's layers
    parameters: Mapping[str, Tensor | None]
    buffers: dict[str, Tensor | None]
    casts: bool | None  # its `comfy_cast_weights`, as the loader has left that


@dataclass(frozen=True)
class Skeleton:
    """A model's tree of modules with its weights, and nothing else. The root comes first."""

    layers: list[LayerWeights]
    patcher: type | None  # a node pack's own kind of ModelPatcher
    patcher_settings: Keywords
    merged: list[str]  # the keys of the weights that have their LoRAs in them already
    streams: bool  # whether ComfyUI runs it with dynamic VRAM, and so has left its weights in the file's dtype
