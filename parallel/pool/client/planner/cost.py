"""A model of how long a step takes, corrected by the steps that have run. No torch.

A step is the blocks' matrix products and attention, divided among the ranks by their measured speed, plus whatever
part of each attention's exchange, and of fetching the block's weights, is not hidden behind that work.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from ....common.layout import ONE_RANK, Layout
from ....common.work import LinkSpeed, Shape, Work
from .timings import Timing, Timings

# With its norms and activations, a block reaches this part of the speed of a bare matrix product.
_EFFICIENCY = 0.75
# Packing and unpacking for Ulysses, or merging a hop of the ring, costs about this many operations for each element.
_PASSES = 400
# A block reads its weights however few tokens it gets, which takes as long as this many more would.
_READING_TOKENS = 40
_RANKS_HOST = 1.7  # times stock's, as benchmarks/host_time.py finds at best
_ROUND_TRIP = 0.004  # seconds, from ComfyUI to the workers and back
_START = 3  # a run's, in forwards of the host
# A layout that has not been timed must promise this much more than one that has, or each would get its turn.
_UNTRIED = 1.1
_UNTRIED_AFTER_A_LOSS = 1.5  # once one card has beaten the splits that were timed
# One card gets the benefit of the doubt. Its estimate comes from the times of several, which include splitting.
_UNTRIED_ALONE = 0.75
_DOUBTED_SECONDS = 0.025  # of each call, which may all have been Lockstep's own


@dataclass(frozen=True)
class Hardware:
    flops: tuple[float, ...]  # each rank's matrix operations a second, or 0 for one that is left out
    hosts: tuple[str, ...]
    near: LinkSpeed  # inside one machine
    far: LinkSpeed  # across all of them
    upload: float = math.inf  # bytes a second from RAM to the slowest card
    name: str = ""  # of the cards and the link, under which their timings are kept

    @property
    def able(self) -> list[int]:
        """The ranks that may take part."""
        return [rank for rank, flops in enumerate(self.flops) if flops]

    def only(self, ranks: Collection[int]) -> "Hardware":
        return replace(self, flops=tuple(flops if rank in ranks else 0 for rank, flops in enumerate(self.flops)))

    def link(self, groups: Sequence[Sequence[int]]) -> LinkSpeed:
        return self.far if self.crosses(groups) else self.near

    def crosses(self, groups: Sequence[Sequence[int]]) -> bool:
        return any(self._machines(group) > 1 for group in groups)

    def _machines(self, group: Sequence[int]) -> int:
        return len({self.hosts[rank] for rank in group})


@dataclass(frozen=True)
class Fetching:
    """Bytes of one block's weights, and how many of them a rank must fetch in each forward."""

    size: float = 0
    from_ranks: float = 0
    from_ram: float = 0


@dataclass(frozen=True)
class Costs:
    """Estimates the time of one model's steps on one pool, under one placement."""

    shape: Shape
    itemsize: int
    hardware: Hardware
    weights: Fetching = Fetching()
    timings: Timings = field(default_factory=Timings)

    def job_seconds(self, layouts: Sequence[Layout], works: Sequence[Work], trusted: bool = False) -> float:
        """Unless they are `trusted`, splits that have not been timed count as slower than they promise."""
        stages = zip(layouts, works, strict=True)
        seconds = sum(work.steps * self._corrected_seconds(layout, work, trusted) for layout, work in stages)
        is_started = len(layouts[0].ranks) > 1 and self.is_known(works[0])  # a first job finds out what a split gains
        return seconds + (_START * (self.shape.blocks * self.shape.host + self._round_trip) if is_started else 0)

    def step_seconds(self, layout: Layout, work: Work) -> float:
        """The estimate, uncorrected by any timing. A card waits if its host needs longer for a block than it does."""
        forwards = math.ceil(work.branches / layout.cfg)
        is_split = layout.ring * layout.ulysses > 1
        host = self.shape.host * (_RANKS_HOST + layout.turns - 1 if is_split else 1)
        round_trip = self._round_trip if len(layout.ranks) > 1 else 0
        return forwards * (self.shape.blocks * max(self._block_seconds(layout, work), host) + round_trip)

    @property
    def _round_trip(self) -> float:
        return _ROUND_TRIP if self.shape.host else 0

    def timed(self, layout: Layout, work: Work, seconds: float, busy: float) -> tuple[str, str, Timing]:
        """What `Timings` keeps of a step. `busy` is its time without the waits, or all of it if those are unknown."""
        instant = LinkSpeed(math.inf, 0)
        unhindered = replace(self, hardware=replace(self.hardware, near=instant, far=instant))
        estimate = (unhindered if busy < seconds else self).step_seconds(layout, work)
        return self._case(work), self._name(layout), Timing(seconds, busy / estimate)

    def wanted(self, work: Work) -> str:
        """The name of the layout that Measure asks for, if any."""
        return self.timings.wanted(self._case(work))

    def is_timed(self, layout: Layout, work: Work) -> bool:
        return self._name(layout) in self.timings.of(self._case(work))

    def is_known(self, work: Work) -> bool:
        return bool(self.timings.of(self._case(work)))

    def was_last(self, layout: Layout, work: Work) -> bool:
        return self.timings.last(self._case(work)) == self._name(layout)

    def _corrected_seconds(self, layout: Layout, work: Work, trusted: bool) -> float:
        known = self.timings.of(self._case(work))
        if not known:
            return self.step_seconds(layout, work)
        if timing := known.get(self._name(layout)):
            return timing.seconds
        fastest = min(known, key=known.__getitem__)
        slowness = known[fastest].slowness
        hardware = replace(self.hardware, flops=tuple(flops / slowness for flops in self.hardware.flops))
        shape = replace(self.shape, host=slowness * self.shape.host)
        estimate = replace(self, hardware=hardware, shape=shape).step_seconds(layout, work)
        if len(layout.ranks) == 1:
            return _UNTRIED_ALONE * estimate - (_DOUBTED_SECONDS * work.branches if self.shape.host else 0)
        has_lost = fastest.startswith(ONE_RANK) and len(known) > 1
        return estimate * (_UNTRIED_AFTER_A_LOSS if has_lost else 1 if trusted else _UNTRIED)

    def _case(self, work: Work) -> str:
        size = round(16 * math.log2(work.tokens))  # so that a few more words in the prompt make no new case
        model = self.shape.heads, self.shape.head_width, self.shape.blocks, self.itemsize, round(self.weights.size)
        return repr((self.hardware.name, *model, size, work.batch, work.branches, work.kind))

    def _name(self, layout: Layout) -> str:
        placement = "shard" if self.weights.from_ranks else "offload" if self.weights.from_ram else "replicate"
        return f"{layout}, {placement}"

    def _block_seconds(self, layout: Layout, work: Work) -> float:
        shape = self.shape
        speed = _EFFICIENCY * self._slowest_branch_flops(layout)
        batch = math.ceil(work.batch / layout.batch)
        values = batch * work.tokens * shape.width
        matrices = 2 * shape.matrices * shape.width * values / speed
        reading = matrices * _READING_TOKENS * layout.turns * layout.ring * layout.ulysses / (batch * work.tokens)
        members = 1 if layout.gather else layout.ulysses
        attention = 4 * work.tokens * values / speed * math.ceil(shape.heads / members) * members / shape.heads
        beside = (matrices + reading) * (shape.beside / shape.matrices + 1 - 1 / layout.turns)
        size = values * (1 if layout.narrow else self.itemsize)
        exchanging, waiting = self._exchange_seconds(layout, size, attention, beside)
        handling = self._handling_seconds(layout, _PASSES * values / speed)
        context = layout.turns * self._context_seconds(layout, batch, speed)
        running = matrices + reading + attention + waiting + handling + context
        # The next block's weights come while this one runs, over the wires that the exchange uses too.
        fetching = self.weights.from_ranks / self.hardware.far.bandwidth + self.weights.from_ram / self.hardware.upload
        return max(running, fetching + exchanging)

    def _slowest_branch_flops(self, layout: Layout) -> float:
        totals = []
        for group in layout.groups("ring", "ulysses"):
            totals.append(sum(self.hardware.flops[rank] for rank in group))
        return min(totals)

    def _exchange_seconds(self, layout: Layout, size: float, attention: float, beside: float) -> tuple[float, float]:
        """A block's exchanges, and the part of them that neither its attention nor the work `beside` that can hide."""
        ring_bytes = 2 * (layout.ring - 1) * size / (layout.ring * layout.ulysses)
        ulysses_bytes = layout.attention_bytes(size) - ring_bytes
        ring = ring_bytes / self.hardware.link(layout.groups("ring")).bandwidth
        ulysses = ulysses_bytes / self.hardware.link(layout.groups("ulysses")).bandwidth
        # The first group of heads must arrive before anything starts, and the last block of keys before the last part.
        parts = layout.chunks * (1 if layout.gather else layout.ring)
        hidden = attention * (1 - 1 / parts)
        one_group = (ulysses + ring if layout.gather else ulysses) / layout.chunks
        last_output = ulysses / layout.chunks / 4
        if layout.turns > 1:  # the last part's keys have only the attention to travel behind
            return ring, max(one_group / layout.turns, ring / layout.turns - hidden, ring - hidden - beside)
        return ulysses + ring, max(last_output, one_group - beside, ulysses + ring - hidden - beside)

    def _handling_seconds(self, layout: Layout, copying: float) -> float:
        """Starting the exchanges, and packing or merging what they carry."""
        seconds = 0.0
        if layout.ulysses > 1:
            merging = (layout.ulysses - 1) * copying if layout.gather else 0
            seconds += 2 * layout.chunks * self.hardware.link(layout.groups("ulysses")).latency + copying + merging
        hop = layout.turns * layout.chunks * self.hardware.link(layout.groups("ring")).latency
        return seconds + (layout.ring - 1) * (hop + copying / 2 if layout.gather else hop + copying)

    def _context_seconds(self, layout: Layout, batch: int, speed: float) -> float:
        """The keys and values of a whole prompt: on every rank, or in parts that are then exchanged."""
        ranks = layout.ring * layout.ulysses
        values = 2 * batch * self.shape.context * self.shape.width
        shared = 2 * values * self.shape.width / speed
        if not layout.share_context:
            return ranks * shared
        link = self.hardware.link(layout.groups("ring", "ulysses"))
        return shared + 2 * link.latency + values * self.itemsize * (ranks - 1) / ranks / link.bandwidth
