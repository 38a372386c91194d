"""Describes what a name in ComfyUI's or torch's code stands for, so that two processes can compare theirs."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ...common.survey import SCALARS

Owner = type | ModuleType
Edit = tuple[Owner, str, Any]  # the name and the value of an attribute that a node has set
Address = tuple[str, str, str]  # a module, the path of a class in it or nothing, and an attribute of that
ABSENT = "absent"
STANDS_FOR = "lockstep_stands_for"  # an attribute of each function that a worker puts in the place of ComfyUI's
_LONG = 64  # items


@cache
def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and the attributes that it uses."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def describe(value: Any, depth: int = 3) -> str:
    kind = type(value)
    if kind in SCALARS:
        return repr(value)
    if kind is FunctionType:
        value = vars(value).get(STANDS_FOR, value)
        inner = [cell.cell_contents for cell in value.__closure__ or () if _holds_function(cell)] if depth else []
        where = f"{value.__globals__.get('__name__')}.{value.__code__.co_name} as {value.__qualname__}"
        return where + "".join(f"({describe(function, depth - 1)})" for function in inner)
    if kind in (staticmethod, classmethod, MethodType):
        return f"{kind.__name__} {describe(value.__func__, depth)}"
    if kind is property:
        return f"property {describe(value.fget, depth)}"
    if kind is partial:
        return f"partial {describe([value.func, value.args, value.keywords], depth)}"
    if issubclass(kind, type | BuiltinFunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    if issubclass(kind, ModuleType):
        return value.__name__
    if kind in (list, tuple, dict) and len(value) <= _LONG and depth:
        items = [item for pair in value.items() for item in pair] if kind is dict else value
        if all(callable(item) or type(item) in (*SCALARS, list, tuple, dict) for item in items):
            return f"[{', '.join(describe(item, depth - 1) for item in items)}]"
    return "[]" if kind in (list, tuple, dict) else f"a {kind.__qualname__}"  # it may be a cache, and so empty


def _holds_function(cell: Any) -> bool:
    return cell != type(cell)() and type(cell.cell_contents) is FunctionType


def describe_at(address: Address) -> str:
    module, path, name = address
    try:
        owner = reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError):
        return ABSENT
    return describe(vars(owner)[name]) if name in vars(owner) else ABSENT


@contextmanager
def edited(edits: Sequence[Edit]) -> Iterator[None]:
    """Gives classes and modules the attributes that nodes have given them in ComfyUI's process."""
    with ExitStack() as undo:
        for owner, name, value in edits:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield
