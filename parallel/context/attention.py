"""Attention over tokens that are spread across ranks: Ulysses, ring, gathering, and whole queries on sharded keys.

Inputs are [batch, heads, tokens, width] and hold this rank's tokens; outputs are [batch, tokens, heads, width].
`sizes` are the token counts of all shards, and `bias` covers all keys in shard order. A rank may have no tokens or
no heads. Heads are taken in groups, and while one group's exchange is under way another's attention runs.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.layout import split
from .exchange import Group, Team
from .kernels import Kernel
from .links import Arrival
from .wire import narrow_exchange

_NO_SUMS = torch.empty(0)
# A flow yields after it starts an exchange and before it waits for one. All ranks yield at the same places.
Flow = Generator[None, None, Tensor]


class _Heads(NamedTuple):
    """Some of the heads, each tensor as [tokens, batch, heads, width]."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor


@lru_cache(maxsize=256)
def _head_groups(heads: int, shares: tuple[float, ...], members: int, most: int) -> list[tuple[int, ...]]:
    """For each of up to `most` groups of heads, how many of them each Ulysses member computes."""
    owned = split(heads, [sum(shares[member::members]) for member in range(members)])
    groups = max(1, min(most, max(owned)))
    by_member = [split(count, [1] * groups) for count in owned]
    return list(zip(*by_member, strict=True))


@dataclass(frozen=True)
class Attention:
    team: Team
    kernel: Kernel
    sizes: Sequence[int]
    bias: Tensor | None
    scale: float

    def sharded(self, q: Tensor, k: Tensor, v: Tensor, meanwhile: Callable[[], None] | None = None) -> Tensor:
        """This rank's queries against every rank's keys.

        With `meanwhile`, all groups of heads start their exchanges, and then that runs. Otherwise each starts just
        before the group ahead of it attends, so that few hold their buffers at once.
        """
        batch, heads, tokens, width = q.shape
        team = self.team
        members = 1 if team.layout.gather else team.ulysses.size  # among whom a group's heads are divided
        groups = _head_groups(heads, tuple(team.shares), members, team.layout.chunks)
        out = q.new_empty(batch, tokens, heads, width)
        # Each part is [tokens, batch, heads, width], which is the order in which it travels.
        counts = [count for group in groups for count in group]
        parts = [x.permute(2, 0, 1, 3).split_with_sizes(counts, 2) for x in (q, k, v)]
        parts.append(out.transpose(0, 1).split_with_sizes(counts, 2))
        heads_of = [_Heads(*part) for part in zip(*parts, strict=True)]
        if team.layout.gather:
            flows = [self._gathering(part) for part in heads_of]
        else:
            flows = [self._ulysses(heads_of[first : first + members]) for first in range(0, len(heads_of), members)]
        started, waiting = (flows, []) if meanwhile else (flows[:1], flows[1:])
        started = _advanced(started)
        if meanwhile:
            meanwhile()
        while started or waiting:
            newly_started = _advanced(waiting[:1])
            started = _advanced(started) + newly_started
            waiting = waiting[1:]
        return out

    def whole_queries(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Queries that every rank has, against every rank's keys. Only the partial results travel."""
        partial = self._partial(q, k, v, [self.team.context.index])
        return _merged(self.team.context.gather(partial[None])).to(q.dtype).transpose(1, 2).contiguous()

    def _gathering(self, heads: _Heads) -> Generator[None, None, None]:
        """The ranks form a grid. Each attends from the queries of its row to the keys of its column.

        With a single column that is all keys. Otherwise the row then merges its partial results.
        """
        row = self.team.ulysses
        column = self.team.ring
        token_shape = heads.q.shape[1:]
        in_row = self.sizes[column.index * row.size :][: row.size]
        shards = range(row.index, len(self.sizes), row.size)  # of the column
        keys = gather(self.team, column, torch.stack((heads.k, heads.v), 1), [self.sizes[shard] for shard in shards])
        queries = gather(self.team, row, heads.q, in_row)
        yield
        q = queries().permute(1, 2, 0, 3)
        k, v = keys().permute(1, 2, 3, 0, 4)
        if row.size == 1:
            heads.out.copy_(self._local(q, k, v, shards, lse=False)[0].permute(2, 0, 1, 3))
            return
        partial = self._partial(q, k, v, shards).permute(2, 0, 1, 3)
        values = partial.shape[1:].numel()
        mine = in_row[row.index]
        arrival = row.exchange(partial.flatten(), [size * values for size in in_row], [mine * values] * row.size)
        del q, k, v, partial, keys, queries
        yield
        heads.out.copy_(_merged(arrival().view(row.size, mine, *token_shape[:-1], token_shape[-1] + 1)))

    def _ulysses(self, heads: Sequence[_Heads]) -> Generator[None, None, None]:
        """Fills the outputs of one group of heads, of which Ulysses member i computes `heads[i]`."""
        group = self.team.ulysses
        mine = heads[group.index]
        if group.size == 1:
            result = yield from self._ring(*(x.permute(1, 2, 0, 3) for x in (mine.q, mine.k, mine.v)))
            mine.out.copy_(result.permute(2, 0, 1, 3))
            return
        members = self.sizes[self.team.ring.index * group.size :][: group.size]
        token_shape = mine.q.shape[1:]
        width = mine.q.shape[-1]
        by_member = [part.q.numel() for part in heads]
        by_tokens = [size * token_shape.numel() for size in members]

        packed = mine.q.new_empty(3 * sum(by_member))
        for message, part in zip(packed.split_with_sizes([3 * n for n in by_member]), heads, strict=True):
            torch.stack((part.q, part.k, part.v), 1, out=message.view(part.q.shape[0], 3, *part.q.shape[1:]))
        arrival = _exchange(self.team, group, packed, [3 * n for n in by_member], [3 * n for n in by_tokens], width)
        del packed, message
        yield
        qkv = arrival().view(sum(members), 3, *token_shape).permute(1, 2, 3, 0, 4)
        del arrival  # it holds what was sent
        result = yield from self._ring(*qkv.unbind())
        arrival = _exchange(self.team, group, result.permute(2, 0, 1, 3).flatten(), by_tokens, by_member, width)
        del qkv, result
        yield
        for message, part in zip(arrival().split_with_sizes(by_member), heads, strict=True):
            part.out.copy_(message.view_as(part.out))

    def _ring(self, q: Tensor, k: Tensor, v: Tensor) -> Flow:
        """Attention of q against each ring member's keys in turn, the next block travelling meanwhile."""
        ring = self.team.ring
        members = self.team.ulysses.size
        if ring.size == 1:
            return self._local(q, k, v, range(members), lse=False)[0]
        batch, heads, _, width = q.shape
        blocks = [sum(self.sizes[i * members :][:members]) for i in range(ring.size)]
        block = torch.stack([k, v])
        for hop in range(ring.size):
            source = (ring.index - hop) % ring.size
            last = hop == ring.size - 1
            if not last:
                shape = (2, batch, heads, blocks[source - 1], width)
                send = [0] * ring.size
                receive = [0] * ring.size
                send[(ring.index + 1) % ring.size] = block.numel()
                receive[ring.index - 1] = math.prod(shape)
                arrival = _exchange(self.team, ring, block.flatten(), send, receive, width)
                yield
            shards = range(source * members, (source + 1) * members)
            part, part_sums = self._local(q, block[0], block[1], shards, lse=True)
            if hop == 0:
                out = part.float()
                sums = part_sums
            else:
                out.lerp_(part.float(), torch.sigmoid(part_sums - sums)[..., None])
                sums = torch.logaddexp(sums, part_sums)
            if not last:
                del part
                yield
                block = arrival().view(shape)
                del arrival
        return out.to(q.dtype)

    def _partial(self, q: Tensor, k: Tensor, v: Tensor, shards: Sequence[int]) -> Tensor:
        """The output in fp32, with its log-sum-exp as one more value of each vector."""
        out, sums = self._local(q, k, v, shards, lse=True)
        return torch.cat([out.float(), sums[..., None]], -1)

    def _local(self, q: Tensor, k: Tensor, v: Tensor, shards: Sequence[int], lse: bool) -> tuple[Tensor, Tensor]:
        """The keys are those of `shards`."""
        if not q.numel() or not k.numel():  # the kernels crash on these
            return torch.zeros_like(q), q.new_full(q.shape[:3], -1e30, dtype=torch.float32)
        bias = self.bias
        if bias is not None:
            by_shard = bias.split(list(self.sizes), -1)
            bias = torch.cat([by_shard[shard] for shard in shards], -1)
        out, sums = self.kernel(q, k, v, bias, self.scale, lse)
        return out, _NO_SUMS if sums is None else sums


def gather(team: Team, group: Group, mine: Tensor, sizes: Sequence[int]) -> Arrival:
    """Starts joining the members' vectors along their first dimension."""
    if group.size == 1:
        return lambda: mine
    shape = mine.shape[1:]
    lengths = [size * shape.numel() for size in sizes]
    to_all = mine.flatten().expand(group.size, -1)
    arrival = _exchange(team, group, to_all, [mine.numel()] * group.size, lengths, shape[-1])
    return lambda: arrival().view(sum(sizes), *shape)


def _exchange(team: Team, group: Group, source: Tensor, send: list[int], receive: list[int], width: int) -> Arrival:
    if team.layout.narrow:
        return narrow_exchange(group, source, send, receive, width)
    return group.exchange(source, send, receive)


def _advanced(flows: Sequence[Generator[None, None, None]]) -> list[Generator[None, None, None]]:
    """Runs each flow to its next yield, and gives those that have not ended."""
    return [flow for flow in flows if next(flow, True) is None]


def _merged(partials: Tensor) -> Tensor:
    """From results of `_partial` for different keys, along the first dimension."""
    return (partials[..., :-1] * partials[..., -1:].softmax(0)).sum(0)
