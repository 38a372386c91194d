"""Notices what has changed in a number of objects, and puts them back as they were."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...common.survey import SCALARS
from ...context.split.tensor import Split
from ..pickles import Global, belongs_to_a_process, is_ours
from .code import names_in
from .contents import ITEMS, STATE, Change, Contents, Holder, LayerHolder, holder_of, same_objects, tables_of

_GROUP = 64  # layers


def generators(device: torch.device) -> list[Any]:
    """The default generators of random numbers: torch's, the card's, Python's and numpy's."""
    on_card = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.Generator()
    return [torch.default_generator, on_card, random._inst, np.random.mtrand._rand]


class _Layers:
    """A model has a thousand layers, and few ever change. Comparing many at once takes a fifth of the time."""

    def __init__(self, numbers: list[int], layers: list[nn.Module]) -> None:
        self.numbers = numbers
        self._layers = layers
        self.remember()

    def remember(self) -> None:
        self._tables = [table for layer in self._layers for table in tables_of(layer)]
        self._marks = self._present_marks()

    def may_have_changed(self) -> bool:
        return not same_objects(self._present_marks(), self._marks)

    def _present_marks(self) -> list[Any]:
        return [*map(type, self._layers), *chain.from_iterable(self._tables)]


class Snapshot:
    """What some objects held at one moment. Each has a number."""

    def __init__(self, holders: Iterable[tuple[int, Holder]] = ()) -> None:
        self.holders: dict[int, Holder] = {}
        self.contents: dict[int, Contents] = {}
        self._marks: dict[int, list[Any] | None] = {}
        self._groups: list[_Layers] = []
        self._single: list[int] = []  # the numbers that are in no group
        self.add(holders)

    def add(self, holders: Iterable[tuple[int, Holder]]) -> None:
        layers: list[int] = []
        for number, holder in holders:
            self.holders[number] = holder
            self._marks[number] = holder.marks()
            self.contents[number] = holder.read()
            (layers if type(holder) is LayerHolder else self._single).append(number)
        for first in range(0, len(layers), _GROUP):
            numbers = layers[first : first + _GROUP]
            self._groups.append(_Layers(numbers, [self.holders[number].value for number in numbers]))

    def changes(self) -> dict[int, Change]:
        return {number: change for number, _, change in self._changed()}

    def restore(self, numbers: Iterable[int] | None = None) -> list[int]:
        """Puts the objects of those numbers back as they were, or all of them. Gives those that had changed."""
        changed = self._changed() if numbers is None else list(self._changed_among(numbers))
        for number, now, _ in changed:
            self.holders[number].write(Change.between(now, self.contents[number]))
        return [number for number, _, _ in changed]

    def _changed(self) -> list[tuple[int, Contents, Change]]:
        found = list(self._changed_among(self._single))
        for group in self._groups:
            if group.may_have_changed():
                changed = list(self._changed_among(group.numbers))
                found += changed
                if not changed:
                    group.remember()
        return found

    def _changed_among(self, numbers: Iterable[int]) -> Iterator[tuple[int, Contents, Change]]:
        for number in numbers:
            holder = self.holders[number]
            marks = holder.marks()
            known = self._marks[number]
            if marks and known and same_objects(marks, known):
                continue
            now = holder.read()
            if change := Change.between(self.contents[number], now):
                yield number, now, change
            else:
                self._marks[number] = marks


def reachable(
    roots: Iterable[Any],
    known: Collection[int],
    skipping: tuple[type, ...] = (),
    with_tensors: bool = False,
    is_packs: Callable[[Any], bool] = lambda _: False,
) -> Iterator[Holder]:
    """What code that is given the roots could change, but for weights and for objects of those ids or classes.

    Where `is_packs` says so, that includes the attributes of a class, and the globals that a function names.
    """
    waiting = list(roots)
    seen = {}
    variables: dict[tuple[int, str], Global] = {}
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if kind in SCALARS or id(value) in known or id(value) in seen:
            continue
        if kind is Split and with_tensors:
            waiting.append(value.local if value.origin.whole is None else value.origin.whole)
        is_left_out = issubclass(kind, Tensor) and not (kind is Tensor and with_tensors)
        is_left_out = is_left_out or (issubclass(kind, type) and not is_packs(value)) or issubclass(kind, skipping)
        if is_left_out or (is_ours(kind) and kind is not Global) or belongs_to_a_process(kind):
            continue
        seen[id(value)] = value
        if issubclass(kind, tuple):
            waiting += value
        elif kind is FunctionType:
            waiting += value.__closure__ or ()
            own = value.__globals__
            for name in own.keys() & names_in(value.__code__) if is_packs(value) else ():
                waiting.append(variables.setdefault((id(own), name), Global(own, name)))
        elif kind is MethodType:
            waiting += value.__self__, value.__func__
        elif kind is partial:
            waiting += value.func, value.args, value.keywords
        if holder := holder_of(value):
            contents = holder.read()
            waiting += *contents.pop(ITEMS, ()), *(item for name, item in contents.items() if name != STATE)
            yield holder
