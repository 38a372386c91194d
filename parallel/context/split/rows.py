"""Who owns which tokens of a split tensor, and how a rank takes its own from a whole tensor. No collective.

The token axes are one or more neighbouring dimensions, such as (frames, height, width), counted in row-major order.
A rank holds its tokens in that order along the first of those axes, and the others have size 1 there.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from ...common.layout import split_tokens

Runs = tuple[tuple[int, int], ...]  # (member of the group, number of tokens), in the tokens' order
Shape = tuple[int, ...]
_MAX_RUNS = 10_000  # past this, working out who owns what costs more than a gather


@dataclass(frozen=True)
class Division:
    """This rank's place among those that share the tokens."""

    index: int
    shares: tuple[float, ...]

    def deal(self, tokens: int) -> Runs:
        return joined(enumerate(split_tokens(tokens, self.shares)))


def joined(runs: Iterable[tuple[int, int]]) -> Runs:
    """Without empty runs, and with neighbours of one owner made one."""
    result: list[tuple[int, int]] = []
    for owner, length in runs:
        if result and result[-1][0] == owner:
            result[-1] = owner, result[-1][1] + length
        elif length:
            result.append((owner, length))
    return tuple(result)


def between(runs: Runs, first: int, last: int) -> Runs:
    """The runs of the tokens from `first` up to, but not including, `last`."""
    pieces = []
    position = 0
    for owner, length in runs:
        pieces.append((owner, max(0, min(position + length, last) - max(position, first))))
        position += length
    return joined(pieces)


@dataclass(frozen=True)
class Rows:
    start: int  # the first token axis
    tokens: Shape  # the sizes of the token axes
    runs: Runs
    division: Division

    @classmethod
    def simplest(cls, start: int, tokens: Sequence[int], runs: Runs, division: Division) -> "Rows":
        """With as few token axes as can describe these owners, so that equal owners compare equal."""
        tokens = tuple(tokens)
        while len(tokens) > 1:
            period = between(runs, 0, math.prod(tokens[1:]))
            if joined(period * tokens[0]) == runs:
                start += 1
                tokens = tokens[1:]
                runs = period
            elif all(length % tokens[-1] == 0 for _, length in runs):
                runs = tuple((owner, length // tokens[-1]) for owner, length in runs)
                tokens = tokens[:-1]
            else:
                break
        return cls(start, tokens, runs, division)

    @cached_property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @cached_property
    def sizes(self) -> list[int]:
        """How many tokens each member owns."""
        sizes = [0] * len(self.division.shares)
        for owner, length in self.runs:
            sizes[owner] += length
        return sizes

    @cached_property
    def mine(self) -> int:
        return self.sizes[self.division.index]

    @cached_property
    def in_order(self) -> bool:
        """Whether the members' tokens, put one member after another, are in the tokens' own order."""
        owners = [owner for owner, _ in self.runs]
        return owners == sorted(owners)

    def owned_before(self, position: int) -> int:
        return sum(length for owner, length in between(self.runs, 0, position) if owner == self.division.index)

    def local_shape(self, whole: Sequence[int]) -> Shape:
        return (*whole[: self.start], self.mine, *[1] * (len(self.tokens) - 1), *whole[self.stop :])

    def moved(self, by: int) -> "Rows":
        return Rows(self.start + by, self.tokens, self.runs, self.division)

    def reshaped(self, old: Shape, new: Shape) -> "Rows | None":
        """The owners of the same values under another shape. Axes that mix with the tokens become token axes."""
        outer = math.prod(old[: self.start])
        inner = math.prod(old[self.stop :])
        start = max(axis for axis in range(len(new) + 1) if outer % math.prod(new[:axis]) == 0)
        if start == len(new):
            return None
        stop = min(axis for axis in range(start + 1, len(new) + 1) if inner % math.prod(new[axis:]) == 0)
        repeats = outer // math.prod(new[:start])
        stretch = inner // math.prod(new[stop:])
        if repeats * len(self.runs) > _MAX_RUNS:
            return None
        stretched = [(owner, length * stretch) for owner, length in self.runs]
        return Rows.simplest(start, new[start:stop], joined(stretched * repeats), self.division)

    def taker(self, shape: Shape, ndim: int) -> Callable[[Tensor], Tensor] | None:
        """What takes this rank's tokens from a whole operand that broadcasts to `ndim` dimensions, if one does."""
        shape = (1,) * (ndim - len(shape)) + shape
        own = shape[self.start : self.stop]
        if len(shape) != ndim or any(size not in (1, full) for size, full in zip(own, self.tokens, strict=True)):
            return None
        if math.prod(own) == 1 and math.prod(self.tokens) > 1:
            return unchanged
        start = self.start
        local = self.local_shape(shape)
        flat = (*shape[:start], math.prod(own), *local[start + 1 :])
        if own == self.tokens and self.in_order:
            first = sum(self.sizes[: self.division.index])
            count = self.mine
            return lambda whole: whole.reshape(flat).narrow(start, first, count)
        return lambda whole: whole.reshape(flat).index_select(start, _my_positions(self, own, whole.device))


def unchanged(value: Tensor) -> Tensor:
    return value


def _owners(rows: Rows) -> Tensor:
    owners, lengths = zip(*rows.runs, strict=True)
    return torch.tensor(owners).repeat_interleave(torch.tensor(lengths))


@lru_cache(maxsize=64)
def _my_positions(rows: Rows, own: Shape, device: torch.device) -> Tensor:
    """Where this rank's tokens are in an operand whose token axes have the sizes `own`, some of which may be 1."""
    positions = torch.arange(math.prod(own)).view(own).expand(rows.tokens).flatten()
    return positions[_owners(rows) == rows.division.index].to(device)


@lru_cache(maxsize=64)
def orders(rows: Rows, device: torch.device) -> tuple[Tensor, Tensor]:
    """Indices that put tokens member after member, and indices that put them back."""
    by_member = _owners(rows).argsort(stable=True)
    return by_member.to(device), by_member.argsort().to(device)
