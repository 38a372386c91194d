"""What one forward of the pipeline route knows of its streams: how each is cut, and how attention then meets them.

A stream with fewer tokens than there are shards stays whole on every rank. The first shard owns it, and the other
copies are never read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.layout import split_tokens
from ...context.attention import Attention
from ...context.exchange import Team
from ...context.kernels import MASKED, Kernel
from ..plan import Attend, Cut

Cuttable = Tensor | list["Cuttable"] | tuple["Cuttable", ...] | None


@dataclass
class Streams:
    """Nothing is kept from one forward to the next."""

    team: Team
    kernel: Kernel
    sizes: dict[str, list[int]] = field(default_factory=dict)  # the tokens that each shard owns, by stream
    masks: dict[str, Tensor] = field(default_factory=dict)  # whole
    biases: dict[tuple[str, ...], Tensor] = field(default_factory=dict)
    put_off: list[Callable[[], Tensor]] = field(default_factory=list)  # work to do during the next exchange

    def catch_up(self) -> None:
        while self.put_off:
            self.put_off.pop()()

    def cut(self, rule: Cut, value: Cuttable) -> Cuttable:
        if isinstance(value, list | tuple):
            return type(value)(self.cut(rule, item) for item in value)
        if value is None or value.ndim <= rule.dim:
            return value
        length = value.shape[rule.dim]
        index = self.team.context.index
        if rule.stream not in self.sizes:
            self.sizes[rule.stream] = split_tokens(length, self.team.shares)
        sizes = self.sizes[rule.stream]
        if sum(sizes) != length:
            raise RuntimeError(f"{rule} has {length} tokens, but its stream has {sum(sizes)}")
        if rule.mask:
            self.masks[rule.stream] = value
        if sizes[index] == 0:
            return value
        return value.narrow(rule.dim, sum(sizes[:index]), sizes[index])

    def attend(self, rule: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        """From [batch, heads, tokens, width] to [batch, tokens, heads, width]."""
        if self.team.context.size == 1:
            out, _ = self.kernel(q, k, v, mask, scale, False)
            return out.transpose(1, 2).contiguous()
        streams = [self.sizes[name] for name in rule.streams]
        shard_sizes = [sum(shard) for shard in zip(*streams, strict=True)]
        bias = None if mask is None else self._bias(rule, q)
        attention = Attention(self.team, self.kernel, shard_sizes, bias, scale)

        owned = [sizes[self.team.context.index] for sizes in streams]
        held = [own or sum(sizes) for own, sizes in zip(owned, streams, strict=True)]
        if k.shape[2] != sum(held):
            raise RuntimeError(f"{rule} got {k.shape[2]} keys, but this rank holds {held} tokens")
        k = _without_copies(k, held, owned)
        v = _without_copies(v, held, owned)
        if rule.whole_queries:
            return attention.whole_queries(q, k, v)
        out = attention.sharded(_without_copies(q, held, owned), k, v, self.catch_up)
        return _with_zeros_for_copies(out, held, owned)

    def _bias(self, rule: Attend, q: Tensor) -> Tensor:
        """The key mask in the order in which attention meets the keys: shard by shard, and stream by stream in each."""
        if not any(name in self.masks for name in rule.streams):
            raise RuntimeError(f"{rule} got a mask that the plan does not know")
        if rule.streams not in self.biases:
            by_stream = [self._mask(name, q).split(self.sizes[name], 1) for name in rule.streams]
            in_order: list[Tensor] = []
            for shard in zip(*by_stream, strict=True):
                in_order += shard
            keep = torch.cat(in_order, 1)
            self.biases[rule.streams] = torch.where(keep, 0.0, MASKED).to(q.dtype)[:, None, None]
        return self.biases[rule.streams]

    def _mask(self, stream: str, q: Tensor) -> Tensor:
        if stream in self.masks:
            return self.masks[stream]
        return q.new_ones(len(q), sum(self.sizes[stream]), dtype=torch.bool)


def _without_copies(x: Tensor, held: list[int], owned: list[int]) -> Tensor:
    """Leaves out the streams that this rank holds but does not own."""
    if held == owned:
        return x
    parts = [part[:, :, :count] for part, count in zip(x.split(held, 2), owned, strict=True)]
    return torch.cat(parts, 2)


def _with_zeros_for_copies(out: Tensor, held: list[int], owned: list[int]) -> Tensor:
    if held == owned:
        return out
    parts = []
    for part, count in zip(out.split(owned, 1), held, strict=True):
        parts.append(F.pad(part, (0, 0, 0, 0, 0, count - part.shape[1])))
    return torch.cat(parts, 1)
