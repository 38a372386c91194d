"""Bands, and the rows that a rank borrows from the others' bands to work on its own.

A tensor is in bands when it has one token axis, such as a picture's height, and each rank owns one run of that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ..exchange import Group
from .rows import Rows, joined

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
    return Rows(rows.start, (sum(lengths),), joined(enumerate(lengths)), rows.seat)


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


@dataclass(frozen=True)
class RowsAtHand:
    """Pieces of a tensor that do not overlap."""

    axis: int
    pieces: list[Piece]

    def take(self, *spans: range) -> Tensor:
        """A copy of those rows, one span after another, in the first piece's layout. Rows that no piece has are 0."""
        model = self.pieces[0][1]
        shape = list(model.shape)
        shape[self.axis] = sum(map(len, spans))
        result = torch.empty_permuted(shape, model.dim_order(), dtype=model.dtype, device=model.device)
        for span, target in zip(spans, result.split(list(map(len, spans)), self.axis), strict=True):
            self._fill(target, span)
        return result

    def _fill(self, target: Tensor, span: range) -> None:
        missing = set(span)
        for place, piece in self.pieces:
            if shared := overlap(place, span):
                source = piece.narrow(self.axis, shared.start - place.start, len(shared))
                target.narrow(self.axis, shared.start - span.start, len(shared)).copy_(source)
                missing.difference_update(shared)
        for row in missing:
            target.select(self.axis, row - span.start).zero_()


class Halo:
    """One exchange. All ranks plan it from the same figures, and all must start it."""

    def __init__(self, rows: Rows, wanted: Sequence[Sequence[range]]) -> None:
        """`wanted` has the spans that each member needs. They may reach past the tensor's edges."""
        bands = bands_of(rows)
        assert bands is not None

        def lent(owner: int, borrower: int) -> list[range]:
            shared = [overlap(span, bands[owner]) for span in wanted[borrower]]
            return [span for span in shared if span and owner != borrower]

        me = rows.seat.index
        members = range(len(bands))
        self._axis = rows.start
        self._band = bands[me]
        self._lent = [lent(me, member) for member in members]
        self._borrowed = [lent(member, me) for member in members]
        self.is_needed = any(lent(owner, borrower) for owner in members for borrower in members)

    def start(self, local: Tensor, group: Group) -> Callable[[], RowsAtHand]:
        """Calling the result waits for the borrowed rows, and gives them with this rank's own."""
        own = [(self._band, local)]
        if not self.is_needed:
            return lambda: RowsAtHand(self._axis, own)
        by_rows = local.movedim(self._axis, 0)
        row_shape = by_rows.shape[1:]
        first = self._band.start
        parts = [by_rows[span.start - first : span.stop - first] for spans in self._lent for span in spans]
        outgoing = torch.cat([part.reshape(-1) for part in parts]) if parts else local.new_empty(0)
        send = [sum(map(len, spans)) * row_shape.numel() for spans in self._lent]
        receive = [sum(map(len, spans)) * row_shape.numel() for spans in self._borrowed]
        arrival = group.exchange(outgoing, send, receive)

        def wait() -> RowsAtHand:
            spans = [span for spans in self._borrowed for span in spans]
            lengths = [len(span) for span in spans]
            arrived = arrival().view(sum(lengths), *row_shape).movedim(0, self._axis)
            return RowsAtHand(self._axis, [*own, *zip(spans, arrived.split(lengths, self._axis), strict=True)])

        return wait
