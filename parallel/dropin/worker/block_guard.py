"""Lets a patched model's blocks take the shortcut, as long as no patch reaches inside them.

Many patches run before, between or around the blocks. One that runs inside could mind which tokens it gets, and could
do so only in some steps, so one trial says nothing of it. Each call of a block is therefore looked at.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch import nn

from ...common.aliases import Positionals
from ..changes.code import names_in
from ..changes.contents import same_objects
from ..changes.snapshots import Snapshot

OVERRIDE = "optimized_attention_override"
_PATCHES = ("patches", "patches_replace")  # in ComfyUI's options
_FOLLOWED = ("comfy.", "torch.nn.")


class PatchInside(Exception):
    """A block has looked for a patch that is there."""


class BlockCode:
    """What the methods of a block's classes can reach."""

    def __init__(self, kinds: Iterable[type]) -> None:
        classes = {base for kind in kinds for base in kind.__mro__ if base not in (object, nn.Module)}
        self.names: set[Any] = set()  # of the attributes and globals that they use
        self._slots: dict[tuple[int, str], Mapping[str, Any]] = {}
        self._classes = [vars(kind).values() for kind in classes]
        waiting = [value for kind in classes for name, value in vars(kind).items() if name != "__init__"]
        seen = set()
        while waiting:
            function = waiting.pop()
            if type(function) is FunctionType and function not in seen:
                seen.add(function)
                waiting += self._follow(function)
        self._tables = list(self._slots.values())
        self._keys = [name for _, name in self._slots]

    def _follow(self, function: FunctionType) -> list[Any]:
        names = names_in(function.__code__)
        self.names.update(names, (text for text in function.__code__.co_consts if type(text) is str))
        tables = [function.__globals__]
        found = []
        for table in tables if function.__module__.startswith(_FOLLOWED) else ():
            for name in table.keys() & names:
                value = table[name]
                if isinstance(value, ModuleType):
                    tables += [] if any(vars(value) is other for other in tables) else [vars(value)]
                elif callable(value):
                    self._slots[id(table), name] = table
                    found.append(value)
        return found

    def marks(self) -> list[Any]:
        """While it gives the same objects, nothing of that code has been replaced."""
        return [*map(dict.get, self._tables, self._keys), *chain.from_iterable(self._classes)]  # type: ignore[arg-type]


class BlockGuard:
    """For one forward. It remembers the blocks' code as it is before any patch has run."""

    def __init__(self, code: Mapping[nn.Module, BlockCode], layers: Mapping[nn.Module, Snapshot]) -> None:
        """`layers` has each block as it was sent."""
        self._code = code
        self._layers = layers
        self._marks = {own: own.marks() for own in set(code.values())}
        self._modes = _modes()

    def is_untouched(self, block: nn.Module, arguments: Positionals) -> bool:
        if any(type(x) is dict and OVERRIDE in x for x in arguments) or _modes() != self._modes:
            return False
        code = self._code[block]
        return same_objects(code.marks(), self._marks[code]) and not self._layers[block].changes()


def _modes() -> tuple[int, ...]:
    """The other ways to get code into every layer or operation."""
    hooks = vars(sys.modules["torch.nn.modules.module"])
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return *modes, len(hooks["_global_forward_hooks"]), len(hooks["_global_forward_pre_hooks"])


class _Tripwire(dict):
    """Stands for a table of patches. It raises when asked for one that the table has."""

    def __init__(self, patches: Mapping[str, Any]) -> None:
        self._names = {name for name, found in patches.items() if found}

    def __bool__(self) -> bool:
        return True  # so that a block goes on to ask

    def __iter__(self) -> NoReturn:
        raise PatchInside("a block goes through all patches")

    keys = values = items = __iter__

    def __contains__(self, name: object) -> bool:
        if name in self._names:
            raise PatchInside(f"a block uses the patch {name}")
        return False

    def get(self, name: str, default: Any = None) -> Any:
        return name in self or default


@contextmanager
def without_patches(arguments: Positionals) -> Iterator[None]:
    """For a block that runs on plain tensors: within this, looking a patch up raises PatchInside."""
    with ExitStack() as undo:
        for options in (value for value in arguments if type(value) is dict):
            for name in filter(options.get, _PATCHES):
                undo.callback(options.__setitem__, name, options[name])
                options[name] = _Tripwire(options[name])
        yield
