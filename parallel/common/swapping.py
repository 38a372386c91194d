"""Replaces an attribute for a while, in a way that other node packs may do too."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from .aliases import Function

_ABSENT = object()


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets the attribute, and restores it afterwards unless someone else has replaced it meanwhile."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name, _ABSENT) is value:
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


def _passing(stock: Function, wrappers: list[Function]) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrappers[0](stock, *args, **kwargs) if wrappers else stock(*args, **kwargs)

    return call


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Function) -> Iterator[None]:
    """Calls of the function go to `wrapper`, with the function itself before their arguments.

    A pack that has wrapped ours meanwhile keeps its wrapper, and ours then only passes calls on.
    """
    stock = getattr(owner, name)
    wrappers = [wrapper]
    try:
        with swapped(owner, name, functools.update_wrapper(_passing(stock, wrappers), stock, updated=())):
            yield
    finally:
        wrappers.clear()
        while _is_spent(vars(owner).get(name)):  # one of ours that ended while this one lay over it
            setattr(owner, name, vars(owner)[name].__wrapped__)


def _is_spent(value: Any) -> bool:
    return is_our_wrapper(value) and not inspect.getclosurevars(value).nonlocals["wrappers"]


def is_our_wrapper(value: Any) -> bool:
    return type(value) is FunctionType and value.__code__ is _PASSING


_PASSING = _passing(print, []).__code__
