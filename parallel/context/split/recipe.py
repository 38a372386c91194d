"""What a block gets in place of its arguments when it runs on plain tensors: of this rank's tokens, or of a part."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...common.aliases import Positionals
from ...common.layout import split
from ...common.survey import outline
from .halo import spans_between
from .rows import Rows, Runs
from .tensor import Form, Split, resolved


class Multiplications(NamedTuple):
    """Multiplications in one block's linear layers."""

    done: int = 0  # on this rank
    whole: int = 0  # on one GPU


class Ways(Protocol):
    """The ways in which one block can run, given its arguments."""

    @property
    def is_compiled(self) -> bool: ...

    def checking(self, arguments: Positionals) -> AbstractContextManager:
        """Surrounds a run that is thrown away. What it gives is true afterwards if the run had changed an object."""

    def split(self, arguments: Positionals) -> Any: ...

    def trial(self, arguments: Positionals) -> tuple[Any, Multiplications]:
        """On plain tensors, after `split`."""

    def count(self, work: Multiplications) -> None:
        """Hears that the block takes the shortcut."""

    def on_the_shortcut(self, arguments: Positionals, is_last: bool = True) -> AbstractContextManager:
        """Surrounds any stretch of `plain`. Unless it `is_last`, another part of the tokens will follow."""

    def plain(self, arguments: Positionals) -> Any:
        """Compiled, if that was asked for."""


def describe(value: Any, found: list[Tensor]) -> Hashable:
    """Adds the tensors in nested lists and tuples to `found`, and describes the whole."""
    if isinstance(value, Tensor):
        found.append(value := resolved(value))
        return value.form if isinstance(value, Split) else (value.shape, value.dtype)
    if type(value) in (list, tuple):
        return tuple([describe(item, found) for item in value])
    if type(value) is dict:  # ComfyUI's options, in which a model may tell its blocks where things lie
        return tuple([(name, outline(item, 2)) for name, item in value.items() if name != "block_index"])
    return outline(value)


def tensors_in(value: Any) -> list[Tensor]:
    """Those in nested lists and tuples."""
    if type(value) in (list, tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [resolved(value)] if isinstance(value, Tensor) else []


def replace_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """The same nested lists and tuples, with other tensors."""
    if isinstance(value, Tensor):
        return next(tensors)
    return type(value)([replace_tensors(item, tensors) for item in value]) if type(value) in (list, tuple) else value


def own(x: Tensor) -> Tensor:
    return x.local if isinstance(x, Split) else x


@dataclass(frozen=True)
class Part:
    """One of `count` parts of a rank's tokens. Where streams are joined, it has its part of each."""

    index: int = 0
    count: int = 1
    streams: frozenset[Runs] = frozenset()

    @lru_cache(maxsize=1024)  # noqa: B019  a part is a few numbers
    def spans(self, rows: Rows, member: int) -> list[range]:
        """Among that member's own tokens."""
        is_one = rows.runs in self.streams
        lengths = [rows.sizes[member]] if is_one else [length for owner, length in rows.runs if owner == member]
        sizes = [size for length in lengths for size in split(length, [1] * self.count)]
        return spans_between([0, *accumulate(sizes)])[self.index :: self.count]

    def of(self, local: Tensor, rows: Rows | None) -> Tensor:
        """A view, if it is of one stream."""
        if rows is None or self.count == 1:
            return local
        pieces = [local.narrow(rows.start, span.start, len(span)) for span in self.spans(rows, rows.division.index)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, rows.start)

    def position(self, whole: int, rows: Rows) -> int:
        """How many of its tokens lie before that position of a stream."""
        local = rows.owned_before(whole)
        spans = self.spans(rows, rows.division.index)
        return sum(len(range(span.start, min(span.stop, local))) for span in spans)


ALL = Part()


@dataclass
class Recipe:
    tables: dict[int, Rows] = field(default_factory=dict)  # tensors with an entry for each token, by their place
    takers: dict[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)  # for those
    segments: dict[int, Rows] = field(default_factory=dict)  # arguments that list (start, stop, ...) among the tokens
    written: list[int] = field(default_factory=list)  # the places of the streams that the block writes to
    attentions: list[list[Form | None]] = field(default_factory=list)  # of each one's q, k and v; None if whole
    outputs: list[Form | int | None] = field(default_factory=list)  # a number is the place of a tensor that it got
    nesting: Any = None  # the block's result, with empty tensors
    work: Multiplications = field(default_factory=Multiplications)
    parts: list[Part] = field(default_factory=list)  # if it can run in turns

    def plain(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self.takers.get(place, own)(tensor) for place, tensor in enumerate(tensors)]

    def cut(self, tensors: Sequence[Tensor], plain: Sequence[Tensor], part: Part) -> list[Tensor]:
        rows = [x.form.rows if isinstance(x, Split) else self.tables.get(place) for place, x in enumerate(tensors)]
        return list(map(part.of, plain, rows))

    def arguments(self, arguments: Positionals, plain: Sequence[Tensor], part: Part = ALL) -> Positionals:
        found = list(replace_tensors(arguments, iter(plain)))
        for place, rows in self.segments.items():
            found[place] = [(part.position(a, rows), part.position(b, rows), *rest) for a, b, *rest in found[place]]
        return tuple(found)
