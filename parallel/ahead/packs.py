"""Which node pack a piece of code is from, and what packs have put into ComfyUI's own code.

A helper imports only the packs that it needs. One that has changed ComfyUI is needed even without a node in the graph.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from ..common.package import ROOT

_COMPUTING = ("nodes", "node_helpers", "folder_paths", "torch", "torch.nn.functional")  # and all of `comfy`
_NOT_CODE = ("PROGRESS_BAR_HOOK", "NODE_CLASS_MAPPINGS", "__builtins__", "__annotations__", "__all__")
_MANAGER = "comfyui-manager"  # its import installs and updates other packs
_LONG = 256  # items. A longer list is no table of functions


@cache
def _packs() -> dict[Path, str]:
    """Their names, by each path that their files may have."""
    found: dict[Path, str] = {}
    for folder in sys.modules["folder_paths"].get_folder_paths("custom_nodes"):
        with suppress(OSError):
            for path in Path(folder).iterdir():
                found |= {path.resolve(): path.name, path: path.name}
    return found


@cache
def _pack_at(file: str) -> str:
    path = Path(file)
    pack = next((folder for folder in (path, *path.parents) if folder in _packs()), None)
    if pack is None or pack.resolve() == ROOT.resolve() or pack.name.lower() == _MANAGER:
        return ""
    return _packs()[pack]


def pack_of(value: Any) -> str:
    """The name of the file or folder in custom_nodes that has its code. Empty for any other, and for Lockstep's."""
    kind = type(value)
    if kind is FunctionType:
        return _pack_at(value.__code__.co_filename)
    if kind in (staticmethod, classmethod, MethodType):
        return pack_of(value.__func__)
    if kind is partial:
        return pack_of(value.func)
    if not callable(value):
        return ""
    module = sys.modules.get(str((value if issubclass(kind, type) else kind).__module__))
    return _pack_at(str(vars(module).get("__file__"))) if module else ""


def pack_of_node(kind: type) -> str:
    """Goes by who has registered the node, for its class may come from an installed package."""
    parent, _, name = vars(kind).get("RELATIVE_PYTHON_MODULE", "").partition(".")
    registered = [pack for pack in _packs().values() if parent == "custom_nodes" and pack in (name, f"{name}.py")]
    return registered[0] if registered else pack_of(kind)


def _owners() -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if name in _COMPUTING or name.startswith("comfy."):
            yield name, module
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and value.__module__ == name:
                    yield f"{name}.{value.__name__}", value
    for name, kind in list(sys.modules["nodes"].NODE_CLASS_MAPPINGS.items()):
        if str(vars(kind).get("RELATIVE_PYTHON_MODULE")).startswith("comfy_extras"):
            yield name, kind


def _is_table(value: Any) -> bool:
    return type(value) in (list, dict) and len(value) <= _LONG


def _items(table: Any) -> list:
    return list(table.values() if isinstance(table, dict) else table)


class _Survey(NamedTuple):
    """What a module or class held when it was last looked through. That takes too long to do for every job."""

    ids: tuple[int, ...]
    tables: list[str]  # which may change without getting another id
    edits: dict[str, str]


_SURVEYS: dict[str, _Survey] = {}


def _edits_of(address: str, members: dict[str, Any]) -> dict[str, str]:
    ids = tuple(map(object.__hash__, members.values()))  # `id` would call a helper's audit hooks each time
    if address not in _SURVEYS or _SURVEYS[address].ids != ids:
        code = {name: value for name, value in members.items() if name not in _NOT_CODE}
        found = {f"{address}.{name} by {pack}": pack for name, value in code.items() if (pack := pack_of(value))}
        _SURVEYS[address] = _Survey(ids, [name for name, value in code.items() if _is_table(value)], found)
    _, tables, found = _SURVEYS[address]
    for name in tables:
        if _is_table(table := members.get(name)):
            found = found | {f"{address}.{name} by {pack}": pack for pack in map(pack_of, _items(table)) if pack}
    return found


def edits() -> dict[str, str]:
    """The pack whose code stands under a name of ComfyUI's or torch's, by that name."""
    return {edit: pack for name, owner in _owners() for edit, pack in _edits_of(name, vars(owner).copy()).items()}
