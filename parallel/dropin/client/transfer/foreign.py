"""Tells node packs' code, which the workers never import, from other code."""

import sys
import sysconfig
import types
from collections.abc import Iterable
from functools import cache, partial
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

import folder_paths
from cloudpickle import cloudpickle as internals

from ....common.survey import SCALARS
from ...changes.contents import CLASS, Contents, Items


@cache
def is_foreign_module(name: str) -> bool:
    """ComfyUI imports packs, and its own extra nodes, under names made from their paths."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top == "comfy":
        return False
    if not top.isidentifier() or top in ("__main__", "comfy_extras"):
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None:
        return False
    path = Path(file)
    root = Path(folder_paths.__file__).parent
    installed = any(path.is_relative_to(sysconfig.get_path(kind)) for kind in ("purelib", "platlib"))
    in_comfyui = path.is_relative_to(root / top) or path == root / f"{top}.py"
    return not (installed or (in_comfyui and top != "custom_nodes") or top in _distributed_packages())


_distributed_packages = cache(packages_distributions)


def home_of(value: Any) -> str | None:
    """The module whose source holds a function, class or module. `functools.wraps` does not disguise it."""
    kind = type(value)
    if kind is types.FunctionType:
        return value.__globals__.get("__name__", "__main__")
    if issubclass(kind, types.ModuleType):
        return value.__name__
    return value.__module__ if issubclass(kind, type) else None


def is_foreign(value: Any) -> bool:
    """Whether it is a pack's function, class or module, or an object of a pack's class."""
    kind = type(value)
    if kind in SCALARS:
        return False
    if kind is partial:
        return any(map(is_foreign, (value.func, *value.args, *value.keywords.values())))
    if kind in (staticmethod, classmethod, types.MethodType):
        return is_foreign(value.__func__)
    return is_foreign_module(str(home_of(value) or kind.__module__))


def packs_of(code: Iterable[Any]) -> set[str]:
    """The top modules of those functions and classes that are node packs'."""
    return {home.partition(".")[0] for home in map(home_of, code) if home and is_foreign_module(home)}


def goes_by_name(value: type | types.FunctionType) -> bool:
    """Whether a worker can import it. Otherwise it travels whole."""
    foreign = is_foreign(value) or is_foreign_module(str(value.__module__))
    return not foreign and internals._lookup_module_and_qualname(value) is not None


def runs_node_code(contents: Contents, is_leaf: bool) -> bool:
    """Whether a node's code may run in a layer. A loader's own way to store and multiply a weight does not count."""
    kind = contents[CLASS]
    if is_foreign_module(str(home_of(kind.forward if is_leaf else kind))):
        return True
    for name, value in contents.items():
        if type(value) is Items:  # hooks
            return True
        if callable(value) and not isinstance(value, type) and (hasattr(kind, name) or is_foreign(value)):
            return True
    return False
