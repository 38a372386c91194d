"""A model of how long a step takes, and the choice of layout by it. No torch.

A step is the blocks' matrix products and attention, divided among the ranks by their measured speed, plus whatever
part of each attention's exchange is not hidden behind that attention.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..common.layout import Layout, check_degrees, degrees
from ..common.specs import Parallel
from ..common.work import Link, Shape, Work

_CHUNKS = (1, 2, 3, 4, 6, 8)
# With its norms and activations, a block reaches this part of the speed of a bare matrix product.
_EFFICIENCY = 0.75
# Ranks are left out only for a gain that someone would notice.
_WORTH_FEWER_RANKS = 0.9
_WORTH_SECONDS_A_STEP = 0.05
# Ulysses merges nothing, so its rounding is closest to one GPU's. It wins a near tie.
_RING_SECONDS_A_STEP, _RING_SHARE = 0.003, 0.01
# Packing and unpacking for Ulysses, or merging a hop of the ring, costs about this many operations for each element.
_PASSES = 400


@dataclass(frozen=True)
class Hardware:
    flops: tuple[float, ...]  # each rank's matrix operations a second
    hosts: tuple[str, ...]
    near: Link  # inside one machine
    far: Link  # across all of them

    def link(self, groups: Sequence[Sequence[int]]) -> Link:
        return self.far if self.crosses(groups) else self.near

    def crosses(self, groups: Sequence[Sequence[int]]) -> bool:
        return any(len({self.hosts[rank] for rank in group}) > 1 for group in groups)


def step_seconds(layout: Layout, work: Work, shape: Shape, itemsize: int, hardware: Hardware) -> float:
    shards = layout.ring * layout.ulysses
    speed = _EFFICIENCY * min(sum(hardware.flops[rank] for rank in group) for group in layout.groups("ring", "ulysses"))
    values = work.batch * work.tokens * shape.width
    matrices = 2 * shape.matrices * shape.width * values / speed
    busiest = math.ceil(shape.heads / layout.ulysses) * layout.ulysses / shape.heads
    attention = 4 * work.tokens * values / speed * busiest
    block = matrices + attention

    total = layout.attention_bytes(values * itemsize)
    ring = 2 * (layout.ring - 1) * values * itemsize / shards
    ulysses_link, ring_link = hardware.link(layout.groups("ulysses")), hardware.link(layout.groups("ring"))
    ulysses_time, ring_time = (total - ring) / ulysses_link.bandwidth, ring / ring_link.bandwidth
    # The first group of heads must arrive before anything starts, and the last block of keys before the last part.
    hidden = attention * (1 - 1 / (layout.chunks * layout.ring))
    beside, part = matrices * shape.beside / shape.matrices, ulysses_time / layout.chunks
    block += max(part / 4, part - beside, ulysses_time + ring_time - hidden - beside)
    if layout.ulysses > 1:
        block += 2 * layout.chunks * ulysses_link.latency + _PASSES * values / speed
    block += (layout.ring - 1) * (layout.chunks * ring_link.latency + _PASSES * values / speed)
    return math.ceil(work.branches / layout.cfg) * shape.blocks * block


def _stages(base: Layout, works: Sequence[Work], shape: Shape, itemsize: int, hardware: Hardware) -> list[Layout]:
    layouts = []
    for work in works:
        layout = base.fold(work.branches)
        if hardware.crosses(layout.groups("ulysses")):
            layout = base.fold(work.branches, into="ring")
        choices = [replace(layout, chunks=n) for n in _CHUNKS if n == 1 or n <= shape.heads / layout.ulysses]
        layouts.append(min(choices, key=lambda choice: step_seconds(choice, work, shape, itemsize, hardware)))
    return layouts


def choose_layouts(
    parallel: Parallel, works: Sequence[Work], shape: Shape, itemsize: int, hardware: Hardware, fewer: bool
) -> list[Layout]:
    """A layout for each stage: the fastest that the config allows. With `fewer`, slow ranks may be left out."""
    everyone, branches = len(hardware.flops), max(work.branches for work in works)
    steps = sum(work.steps for work in works)
    check_degrees(parallel, everyone, branches)

    def seconds(layouts: list[Layout]) -> float:
        stages = zip(layouts, works, strict=True)
        return sum(work.steps * step_seconds(layout, work, shape, itemsize, hardware) for layout, work in stages)

    def handicapped(layouts: list[Layout]) -> float:
        plain = seconds(layouts)
        return plain + (layouts[0].ring - 1) * max(_RING_SECONDS_A_STEP * steps, _RING_SHARE * plain)

    def best(count: int) -> list[Layout]:
        ranks = sorted(sorted(range(everyone), key=lambda rank: -hardware.flops[rank])[:count])
        shares = tuple(hardware.flops[rank] / max(hardware.flops) for rank in ranks)
        bases = [Layout(tuple(ranks), *choice, shares) for choice in degrees(parallel, count, branches)]
        bases = [base for base in bases if not hardware.crosses(base.groups("ulysses"))] or bases
        return min((_stages(base, works, shape, itemsize, hardware) for base in bases), key=handicapped)

    chosen = best(everyone)
    if fewer and everyone > 1 and (parallel.ulysses, parallel.ring, parallel.cfg_parallel) == (0, 0, "auto"):
        small = min((best(count) for count in range(everyone - 1, 0, -1)), key=seconds)
        if seconds(small) < min(_WORTH_FEWER_RANKS * seconds(chosen), seconds(chosen) - _WORTH_SECONDS_A_STEP * steps):
            return small
    return chosen
