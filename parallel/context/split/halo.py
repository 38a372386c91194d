"""Bands, and the rows that a rank borrows from the others' bands to work on its own.

A tensor is in bands when it has one token axis, such as a picture's height, and each rank owns one run of that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ..exchange import Group
from .rows import Rows, Shape, joined

Piece = tuple[range, Tensor]  # some rows, and where they are in the whole tensor


def bands_of(rows: Rows | None) -> list[range] | None:
    """Each member's rows, or None if the tensor is not in bands."""
    if rows is None or len(rows.tokens) > 1 or not rows.in_order:
        return None
    return spans_between([0, *accumulate(rows.sizes)])


def spans_between(edges: Sequence[int]) -> list[range]:
    return [range(first, last) for first, last in pairwise(edges)]


def with_bands(rows: Rows, bands: Sequence[range]) -> Rows:
    """The same axis, with other bands and maybe another length."""
    lengths = [len(band) for band in bands]
    return Rows(rows.start, (sum(lengths),), joined(enumerate(lengths)), rows.division)


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


@dataclass(frozen=True)
class RowsAtHand:
    """Pieces of a tensor that do not overlap."""

    rows: Rows
    order: Shape  # of the tensor's dimensions in memory
    pieces: list[Piece]

    def take(self, *spans: range) -> Tensor:
        """A copy of those rows, one span after another. Rows past the tensor's edges are 0."""
        axis = self.rows.start
        model = self.pieces[0][1]
        shape = list(model.shape)
        shape[axis] = sum(map(len, spans))
        result = torch.empty_permuted(shape, self.order, dtype=model.dtype, device=model.device)
        done = 0
        for span in spans:
            for outside in (range(span.start, 0), range(self.rows.tokens[0], span.stop)):
                if shared := overlap(outside, span):
                    result.narrow(axis, done + shared.start - span.start, len(shared)).zero_()
            for place, piece in self.pieces:
                if shared := overlap(place, span):
                    source = piece if shared == place else piece.narrow(axis, shared.start - place.start, len(shared))
                    result.narrow(axis, done + shared.start - span.start, len(shared)).copy_(source)
            done += len(span)
        return result


class Halo:
    """One exchange. All ranks plan it from the same figures, and all must start it."""

    def __init__(self, whole: Tensor, rows: Rows, wanted: Sequence[Sequence[range]]) -> None:
        """`whole` is a meta tensor. `wanted` has the spans that each member needs, which may reach past its edges."""
        bands = bands_of(rows)
        assert bands is not None

        def lent(owner: int, borrower: int) -> list[range]:
            shared = [overlap(span, bands[owner]) for span in wanted[borrower]]
            return [span for span in shared if span and owner != borrower]

        me = rows.division.index
        members = range(len(bands))
        row = whole.numel() // rows.tokens[0]
        self._rows = rows
        self._order = whole.dim_order()
        self._band = bands[me]
        self._lent = [span for member in members for span in lent(me, member)]
        self._borrowed = [span for member in members for span in lent(member, me)]
        self._send = [row * sum(map(len, lent(me, member))) for member in members]
        self._receive = [row * sum(map(len, lent(member, me))) for member in members]
        self._sizes = [row * len(span) for span in self._borrowed]
        self.is_needed = any(lent(owner, borrower) for owner in members for borrower in members)

    def start(self, local: Tensor, group: Group) -> Callable[[], RowsAtHand]:
        """Calling the result waits for the borrowed rows, and gives them with this rank's own."""
        pieces = [(self._band, local)]
        at_hand = RowsAtHand(self._rows, self._order, pieces)
        if not self.is_needed:
            return lambda: at_hand
        axis = self._rows.start
        parts = [local.narrow(axis, span.start - self._band.start, len(span)).reshape(-1) for span in self._lent]
        arrival = group.exchange(torch.cat(parts) if parts else local.new_empty(0), self._send, self._receive)

        def wait() -> RowsAtHand:
            arrived = arrival()
            for span, flat in zip(self._borrowed, arrived.split(self._sizes) if self._sizes else (), strict=True):
                pieces.append((span, flat.view(*local.shape[:axis], len(span), *local.shape[axis + 1 :])))
            return at_hand

        return wait
