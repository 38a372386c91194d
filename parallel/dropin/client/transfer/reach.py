"""Finds what nodes have changed in the code of ComfyUI and of torch that a model can reach.

Code is not sent whole. Each name that the layers' methods use is followed to the function that it stands for, and so
on. Whatever differs from a worker's fresh import is an edit.
"""

import dis
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ....common.swapping import is_our_wrapper
from ...changes.code import Address, Edit, Owner, describe, names_in
from ...changes.contents import Holder
from ...pickles import Global, is_ours
from .foreign import goes_by_name, home_of, is_foreign, is_foreign_module

_FOLLOWED = ("comfy.", "torch.nn.", "comfy_kitchen.tensor")
_COMPARED = ("comfy", "torch", "comfy_kitchen", "einops", "math")
# These serve the process that they are in. Of the first, only the casts bear on a result.
_MANAGER = "comfy.model_management"
_OWN_TO_A_PROCESS = (
    _MANAGER,
    "comfy.memory_management",
    "comfy.pinned_memory",
    "comfy.model_prefetch",
    "comfy.model_patcher",
    "comfy.cli_args",
    "torch.cuda",
    "torch.ops",
    "torch._dynamo",
    "torch.distributed",
)
_NOT_IN_A_FORWARD = re.compile(r"__init__|__[gs]etstate__|_apply|reset_parameters|.*state_dict.*")  # of a layer
_MISSING = object()


def _reads(code: CodeType, name: str) -> bool:
    if name in code.co_consts or any(_reads(inner, name) for inner in code.co_consts if isinstance(inner, CodeType)):
        return True
    uses = dis.get_instructions(code) if name in code.co_names else ()
    return any(use.argval == name and use.opname in ("LOAD_ATTR", "LOAD_METHOD") for use in uses)


def _address(owner: Owner, name: str) -> Address:
    return (owner.__module__, owner.__qualname__, name) if isinstance(owner, type) else (owner.__name__, "", name)


def _members(kind: type) -> dict[str, Any]:
    is_layer = issubclass(kind, nn.Module)
    return {name: value for name, value in vars(kind).items() if not (is_layer and _NOT_IN_A_FORWARD.fullmatch(name))}


def _is_compared(module: str, name: str = "") -> bool:
    if module.startswith(_OWN_TO_A_PROCESS):
        return module == _MANAGER and name.startswith("cast_to")
    return module.partition(".")[0] in _COMPARED and not name.startswith("PROGRESS_BAR")


class Reach:
    """For one model. It holds nothing of the model, and nothing of a node pack between runs."""

    def __init__(self) -> None:
        self._followed: set[Any] = set()  # ComfyUI's and torch's own classes and code
        self._values: dict[tuple[Owner, str], Any] = {}  # as last compared
        self._sizes: dict[type, int] = {}  # so that a new attribute shows
        self._edits: dict[tuple[Owner, str], Any] = {}
        self._followed_in_run: set[Any] = set()
        self._read: dict[str, bool] = {}
        self._new: list[tuple[Owner, str]] = []

    def end_run(self) -> None:
        self._values |= dict.fromkeys(self._edits, _MISSING)
        self._edits.clear()
        self._followed_in_run.clear()
        self._read.clear()

    def edits(self, roots: Iterable[Any], fresh: Callable[[Sequence[Address]], list[str]]) -> list[Edit]:
        """`roots` are classes and functions. `fresh` describes what the workers have."""
        self._new = [slot for slot, value in self._values.items() if vars(slot[0]).get(slot[1], _MISSING) is not value]
        for kind in [kind for kind, size in self._sizes.items() if len(vars(kind)) != size]:
            self._note_class(kind)
        waiting = [Tensor, *roots]
        while waiting or self._new:
            while waiting:
                waiting += self._follow(waiting.pop())
            slots = self._new
            self._new = []
            values = [vars(owner).get(name, _MISSING) for owner, name in slots]
            for slot, value, known in zip(slots, values, fresh([_address(*slot) for slot in slots]), strict=True):
                self._compare(slot, value, known)
                if slot in self._edits:
                    waiting.append(value)
        return [(owner, name, value) for (owner, name), value in self._edits.items()]

    def holders(self) -> list[Holder]:
        """Of all that an edit could replace, as far as it has been followed."""
        variables = [Global(vars(owner), name) for owner, name in self._values if not isinstance(owner, type)]
        return list(map(Holder, [*self._sizes, *variables]))

    def is_read(self, name: str) -> bool:
        """Whether any of ComfyUI's or torch's code that has been reached reads an attribute of that name."""
        if name not in self._read:
            self._read[name] = any(_reads(key[0], name) for key in self._followed if type(key) is tuple)
        return self._read[name]

    def _compare(self, slot: tuple[Owner, str], value: Any, known: str) -> None:
        self._values[slot] = value
        self._edits.pop(slot, None)
        is_dynamos = str(home_of(value)).startswith("torch._dynamo")
        by_compiler = is_dynamos and not is_foreign(getattr(value, "__wrapped__", 0))
        is_the_users = value is not _MISSING and not is_our_wrapper(value) and not by_compiler
        if is_the_users and (is_foreign(value) or describe(value) != known):
            self._edits[slot] = value

    def _follow(self, value: Any) -> list[Any]:
        """Notes the names that it uses, and gives what they stand for."""
        kind = type(value)
        if kind in (staticmethod, classmethod, MethodType):
            return [value.__func__]
        if kind is property:
            return [value.fget]
        if kind is partial:
            return [value.func, *value.args, *value.keywords.values()]
        if kind is FunctionType:
            return self._follow_function(value)
        if issubclass(kind, type):
            return self._follow_class(value)
        return [kind] if callable(value) and is_foreign(kind) else []

    def _is_first_visit(self, key: Any, lasting: bool) -> bool:
        followed = self._followed if lasting else self._followed_in_run
        is_first = key not in followed
        followed.add(key)
        return is_first

    def _follow_function(self, function: FunctionType) -> list[Any]:
        home = str(home_of(function))
        foreign = is_foreign_module(home)
        if not (foreign or (home.startswith(_FOLLOWED) and _is_compared(home, function.__name__))) or is_ours(function):
            return []
        # A decorator's wrappers share their code, and differ in their cells.
        if not self._is_first_visit((function.__code__, function.__qualname__, home), lasting=not foreign):
            return []
        found = [cell.cell_contents for cell in function.__closure__ or () if cell != type(cell)()]
        names = names_in(function.__code__)
        found += [function.__globals__[name] for name in names if name in function.__globals__]
        modules = [sys.modules[home]] if home in sys.modules else []
        modules += [value for value in found if issubclass(type(value), ModuleType)]
        for module in modules:
            for name in vars(module).keys() & names:
                value = vars(module)[name]
                if not issubclass(type(value), ModuleType):
                    self._note(module, name)
                    found.append(value)
                elif value not in modules:
                    modules.append(value)
        return found

    def _follow_class(self, kind: type) -> list[Any]:
        module = str(kind.__module__)
        by_value = not goes_by_name(kind)
        followed = is_foreign_module(module) or module.startswith(_FOLLOWED)
        if not (followed or kind is Tensor) or module.startswith(_OWN_TO_A_PROCESS) or is_ours(kind):
            return []
        if not self._is_first_visit(kind, lasting=not by_value):
            return []
        if not by_value:
            self._note_class(kind)
        return [*kind.__bases__, *_members(kind).values()] if followed else []

    def _note_class(self, kind: type) -> None:
        self._sizes[kind] = len(vars(kind))
        for name, value in _members(kind).items():
            if callable(value) or not name.startswith("_") or isinstance(value, staticmethod | classmethod):
                self._note(kind, name)

    def _note(self, owner: Owner, name: str) -> None:
        is_new = (owner, name) not in self._values
        if is_new and not name.startswith("_global_") and _is_compared(_address(owner, name)[0], name):
            self._values[owner, name] = _MISSING
            self._new.append((owner, name))
