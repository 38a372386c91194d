"""Groups of ranks, and the only collective that moves tensors: an uneven all-to-all.

Callers work out every size from lengths that they already know, so no size is ever sent. A failure is a LinkError.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TypeVar

from torch import Tensor

from ..common.errors import LinkError
from ..common.layout import Layout
from .links import Arrival, Carrier, Link

Result = TypeVar("Result")
_TEAM_AXES = (("ring", "ulysses"), ("ulysses",), ("ring",), ("cfg",))


@dataclass
class Traffic:
    """What this rank has sent to other ranks in the present call, and how long it has waited for them."""

    exchanges: int = 0
    bytes: int = 0
    waited: float = 0.0  # seconds
    waiting: bool = False  # tells the supervisor that this rank is not the one that stalls
    since: float = 0.0  # when the present wait began
    largest: int = 0  # bytes of any one exchange, sent and received

    def wait_for(self, others: Callable[[], Result]) -> Result:
        start = self.since = time.perf_counter()
        self.waiting = True
        try:
            return others()
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        finally:
            self.waiting = False
            self.waited += time.perf_counter() - start


@dataclass(frozen=True)
class Group:
    size: int
    index: int  # this rank's place in the group
    traffic: Traffic
    carrier: Carrier | None = None  # None for a rank that is alone

    def exchange(self, source: Tensor, send: Sequence[int], receive: Sequence[int]) -> Arrival:
        """Starts sending `send[i]` elements to member i. Calling the result waits for what arrives, as one flat tensor.

        `source` is flat, with the members' parts one after another. To send all the same, expand that to [members, n].
        It must not be written to until the wait has ended.
        """
        if self.carrier is None:
            return partial(source.reshape, -1)
        self.traffic.exchanges += 1
        self.traffic.bytes += (sum(send) - send[self.index]) * source.element_size()
        self.traffic.largest = max(self.traffic.largest, (sum(send) + sum(receive)) * source.element_size())
        return partial(self.traffic.wait_for, self.carrier.start(source, send, receive))

    def share(self, flat: Tensor, sizes: Sequence[int]) -> Arrival:
        """Starts sending `flat` to all members, whose own have the lengths `sizes`."""
        return self.exchange(flat.expand(self.size, -1), [len(flat)] * self.size, sizes)

    def gather(self, part: Tensor, dim: int = 0, sizes: Sequence[int] | None = None) -> Tensor:
        """Every member's part, joined along `dim`. `sizes` are the parts' lengths there, if they differ."""
        if self.size == 1:
            return part
        sizes = sizes or [part.shape[dim]] * self.size
        rows = part.movedim(dim, 0)
        row = rows.shape[1:].numel()
        flat = rows[: sizes[self.index]].flatten()
        whole = self.share(flat, [size * row for size in sizes])()
        return whole.view(sum(sizes), *rows.shape[1:]).movedim(0, dim).contiguous()

    def any(self, flag: bool) -> bool:
        """Whether any member's flag is set. For groups on the host, where it costs no device sync."""
        return bool(self.largest([flag])[0])

    def largest(self, values: Sequence[int], patience: timedelta | None = None) -> list[int]:
        """The largest of each value among the members. For groups on the host."""
        if self.carrier is None:
            return list(values)
        return self.traffic.wait_for(partial(self.carrier.largest, values, patience))


@dataclass(frozen=True)
class Team:
    """One rank's place in a layout."""

    layout: Layout
    shares: list[float]  # of each shard, in the order of `context`
    context: Group  # the ranks that share one branch's tokens
    ulysses: Group
    ring: Group
    cfg: Group
    host: Group  # all of the layout's ranks, for flags that stay on the host
    part: int = 0  # of the batch
    context_on_host: Group | None = None

    def agree(self, values: Sequence[int]) -> list[int]:
        """The largest of each value among the ranks that share a branch. It costs no sync with the device.

        Whatever selects an exchange, and could differ from one rank to another, must pass through here.
        """
        return (self.context_on_host or self.context).largest(values)

    def my_branches(self, count: int) -> list[int]:
        """Ranks with no branch left repeat the last one, because sharded weights need all ranks in every forward."""
        return [min(first + self.cfg.index, count - 1) for first in range(0, count, self.cfg.size)]


class Groups:
    """Gives this rank's groups. Every rank of the pool must ask for the same, in the same order."""

    def __init__(self, rank: int = 0, size: int = 1, link: Link | None = None) -> None:
        self.rank = rank
        self.size = size
        self._link = link
        self._made: set[tuple[int, ...]] = set()  # the groups that move tensors
        self.traffic = Traffic()

    def mine(self, groups: Sequence[tuple[int, ...]], on_host: bool = False) -> Group:
        """The one of `groups` that this rank is in, or a group of itself alone."""
        found = Group(1, 0, self.traffic)
        for ranks in groups:
            carrier = self._link.carrier(ranks, on_host) if self._link and len(ranks) > 1 else None
            if not on_host:
                self._made.add(ranks)
            if carrier:
                found = Group(len(ranks), ranks.index(self.rank), self.traffic, carrier)
        return found

    def bytes_for(self, layout: Layout) -> int:
        """Of the card's memory, which the link will take for those of the layout's groups that are new."""
        groups = {ranks for axes in _TEAM_AXES for ranks in layout.groups(*axes) if self.rank in ranks}
        new = [ranks for ranks in groups - self._made if len(ranks) > 1]
        return len(new) * self._link.group_bytes if self._link else 0

    def everyone(self) -> Group:
        return self.mine([tuple(range(self.size))])

    def team(self, layout: Layout) -> Team | None:
        """None if the layout leaves this rank out."""
        contexts = layout.groups("ring", "ulysses")
        context, ulysses, ring, cfg = (self.mine(layout.groups(*axes)) for axes in _TEAM_AXES)
        host = self.mine([layout.ranks], on_host=True)
        context_on_host = self.mine(contexts, on_host=True)
        if self.rank not in layout.ranks:
            return None
        shares = layout.shares_of(next(ranks for ranks in contexts if self.rank in ranks))
        return Team(layout, shares, context, ulysses, ring, cfg, host, layout.part_of(self.rank), context_on_host)
