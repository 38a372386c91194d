"""Attention over tokens that are spread across ranks: Ulysses, ring, both, and whole queries against sharded keys.

Inputs are [batch, heads, tokens, width] and hold this rank's tokens; outputs are [batch, tokens, heads, width].
`sizes` are the token counts of all shards, and `bias` covers all keys in shard order. A rank may have no tokens or
no heads. Heads are taken in groups, and while one group's exchange is under way another's attention runs.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from einops import rearrange
from torch import Tensor

from ..common.layout import split
from .exchange import Team
from .kernels import Kernel

# A flow yields after it starts an exchange and before it waits for one. All ranks yield at the same places.
Flow = Generator[None, None, Tensor]


@dataclass(frozen=True)
class Attention:
    team: Team
    kernel: Kernel
    sizes: Sequence[int]
    bias: Tensor | None
    scale: float

    def sharded(self, q: Tensor, k: Tensor, v: Tensor, meanwhile: Callable[[], None] = lambda: None) -> Tensor:
        """This rank's queries against every rank's keys. `meanwhile` runs once the first exchanges have started."""
        batch, heads, tokens, width = q.shape
        team, count = self.team, self.team.ulysses.size
        owned = split(heads, [sum(team.shares[member::count]) for member in range(count)])
        chunks = max(1, min(team.layout.chunks, max(owned)))
        edges = [0, *accumulate(part for total in owned for part in split(total, [1] * chunks))]
        out = q.new_empty(batch, tokens, heads, width)
        flows = [
            self._heads(q, k, v, out, [slice(edges[at], edges[at + 1]) for at in range(chunk, count * chunks, chunks)])
            for chunk in range(chunks)
        ]
        for flow in flows:
            next(flow, None)
        meanwhile()
        while flows:
            flows = [flow for flow in flows if next(flow, True) is None]
        return out

    def whole_queries(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Queries that every rank has, against every rank's keys. Only the partial results travel."""
        start = sum(self.sizes[: self.team.context.index])
        out, sums = self._local(q, k, v, start, lse=True)
        parts = self.team.context.gather(torch.cat([out.float(), sums[..., None]], -1)[None])
        merged = (parts[..., :-1] * parts[..., -1:].softmax(0)).sum(0)
        return merged.to(q.dtype).transpose(1, 2).contiguous()

    def _heads(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, heads: list[slice]) -> Generator[None, None, None]:
        """Fills `out` for one group of heads, of which Ulysses member i computes `heads[i]`."""
        group = self.team.ulysses
        if group.size == 1:
            result = yield from self._ring(q[:, heads[0]], k[:, heads[0]], v[:, heads[0]])
            out[:, :, heads[0]] = result.transpose(1, 2)
            return
        batch, _, tokens, width = q.shape
        members = self.sizes[self.team.ring.index * group.size :][: group.size]
        counts = [part.stop - part.start for part in heads]
        by_member = [tokens * batch * count * width for count in counts]
        by_tokens = [size * batch * counts[group.index] * width for size in members]

        packed = q.new_empty(3 * sum(by_member))
        for message, part, count in zip(packed.split([3 * n for n in by_member]), heads, counts, strict=True):
            for slot, x in zip(message.view(tokens, 3, batch, count, width).unbind(1), (q, k, v), strict=True):
                slot.copy_(x[:, part].permute(2, 0, 1, 3))
        arrival = group.exchange(packed, [3 * n for n in by_member], [3 * n for n in by_tokens])
        del packed, message, slot
        yield
        qkv = arrival().view(sum(members), 3, batch, counts[group.index], width)
        result = yield from self._ring(*rearrange(qkv, "t qkv b h d -> qkv b h t d").unbind())
        arrival = group.exchange(result.permute(2, 0, 1, 3).flatten().contiguous(), by_tokens, by_member)
        del qkv, result
        yield
        for message, part, count in zip(arrival().split(by_member), heads, counts, strict=True):
            out[:, :, part] = message.view(tokens, batch, count, width).transpose(0, 1)

    def _ring(self, q: Tensor, k: Tensor, v: Tensor) -> Flow:
        """Attention of q against each ring member's keys in turn, the next block travelling meanwhile."""
        ring, members = self.team.ring, self.team.ulysses.size
        if ring.size == 1:
            return self._local(q, k, v, 0, lse=False)[0]
        batch, heads, _, width = q.shape
        blocks = [sum(self.sizes[i * members :][:members]) for i in range(ring.size)]
        block = torch.stack([k, v])
        for hop in range(ring.size):
            source, last = (ring.index - hop) % ring.size, hop == ring.size - 1
            if not last:
                shape = (2, batch, heads, blocks[source - 1], width)
                send, receive = [0] * ring.size, [0] * ring.size
                send[(ring.index + 1) % ring.size], receive[ring.index - 1] = block.numel(), math.prod(shape)
                arrival = ring.exchange(block.flatten(), send, receive)
                yield
            part, part_sums = self._local(q, block[0], block[1], sum(blocks[:source]), lse=True)
            if hop == 0:
                out, sums = part.float(), part_sums
            else:
                out.lerp_(part.float(), torch.sigmoid(part_sums - sums)[..., None])
                sums = torch.logaddexp(sums, part_sums)
            if not last:
                yield
                block = arrival().view(shape)
        return out.to(q.dtype)

    def _local(self, q: Tensor, k: Tensor, v: Tensor, start: int, lse: bool) -> tuple[Tensor, Tensor]:
        if not q.numel() or not k.numel():  # the kernels crash on these
            return torch.zeros_like(q), q.new_full(q.shape[:3], -1e30, dtype=torch.float32)
        bias = None if self.bias is None else self.bias[..., start : start + k.shape[2]].contiguous()
        return self.kernel(q, k, v, bias, self.scale, lse)
