"""Chooses where the weights live and how each stage is laid out: of all that fits in memory, what takes least time.

Jobs and `lockstep plan` use the same estimate: the weights as placed, the LoRAs, and the larger of a block's
activations and the VAE's smallest decode.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ....common.cards import GB
from ....common.layout import Layout
from ....common.specs import Parallel
from ....common.work import PLACEMENTS, Shape, Sizes, Work
from .cost import Costs, Fetching, Hardware
from .layouts import choose_layouts, is_automatic
from .timings import Timings

_SMALLER = 0.75  # a card with less than this part of the largest one's memory may be holding the others back
_WORTH_SHARDING = 1.03  # times as fast as streaming, which gives way to a VAE more cheaply
_SLACK = 0.5 * GB  # for fragmentation and the libraries' workspaces


@dataclass(frozen=True)
class Machine:
    """The pool's ranks, real or imagined."""

    devices: Sequence[str]
    hardware: Hardware
    budgets: Sequence[float]  # bytes that each rank may use
    timings: Timings = field(default_factory=Timings)
    ram: float = math.inf  # bytes that a job's weights may take of it

    @property
    def can_shard(self) -> bool:
        """Whether sharding saves memory at a speed worth having."""
        distinct = len(set(self.devices)) == len(self.devices) > 1
        return distinct and all(self.hardware.flops) and len(set(self.hardware.hosts)) == 1


@dataclass(frozen=True)
class Job:
    """All that planning needs to know of a model and a request."""

    sizes: Mapping[str, Sizes]  # for each of PLACEMENTS
    itemsize: int  # of the dtype that it computes in
    shape: Shape
    works: Sequence[Work]
    lora_bytes: int = 0
    decode_bytes: float = 0
    name: str = ""  # what `lockstep plan` calls it
    streams_the_rest: bool = False  # whether `auto` keeps on the card those offloaded weights that fit, as ComfyUI does
    margin: float = 0.0  # the part of the working memory that is kept free on top of it
    unfit: frozenset[int] = frozenset()  # the ranks whose cards cannot compute in its dtype
    reserved: Mapping[str, float] = field(default_factory=dict)  # by device, the bytes that others need there meanwhile

    @property
    def key(self) -> Hashable:
        """Equal for jobs whose blocks take about the same time."""
        return self.shape, self.sizes["replicate"], self.itemsize, round(2 * math.log2(self.works[0].tokens))


@dataclass(frozen=True)
class Plan:
    placement: str
    reason: str
    layouts: list[Layout]  # for each stage
    weights: float  # bytes on each rank between steps
    working: list[float]  # on top of those, at each rank's peak; 0 for one that is left out
    costs: Costs
    fewer: bool  # whether a layout may leave ranks out
    loras_resident: bool = False
    ram: float = 0  # bytes of weights that all processes together need there in every forward
    fits: bool = True

    def __str__(self) -> str:
        return f"{self.placement} ({self.reason})"

    def peaks(self, job: Job) -> list[float]:
        loras = job.lora_bytes if self.loras_resident else 0
        return [self.weights + working + loras for working in self.working]


def capped(budgets: Sequence[float], parallel: Parallel) -> list[float]:
    return [min(budget, parallel.memory_gb * GB or budget) for budget in budgets]


def estimate(
    job: Job, parallel: Parallel, machine: Machine, placement: str, room: float = 0, fewer: bool = True
) -> Plan:
    """`room` is the bytes of offloaded weights that stay on each card all the same."""
    sizes = job.sizes[placement]
    count = len(machine.devices)
    shape = job.shape
    block = sizes.blocks / shape.blocks
    from_ranks = block * (count - 1) / count if placement == "shard" else 0
    from_ram = max(0, block - room / shape.blocks) if placement == "offload" else 0
    costs = Costs(shape, job.itemsize, machine.hardware, Fetching(block, from_ranks, from_ram), machine.timings)
    fewer = fewer and placement != "shard"  # sharded weights need every rank in every forward
    layouts = choose_layouts(parallel, job.works, costs, fewer)
    held = {"replicate": sizes.blocks, "shard": sizes.blocks / count, "offload": 0}[placement]
    # The running block and the next. Offloading frees the last one only once the device has finished with it.
    moving = {"replicate": 0, "shard": 2, "offload": 3}[placement] * sizes.largest_block

    def activations(rank: int, layout: Layout, work: Work) -> float:
        widths = layout.tokens(work.tokens).get(rank, 0) * (shape.activations + work.activations)
        return (widths + work.tokens * shape.whole) * math.ceil(work.batch / layout.batch) * shape.width * job.itemsize

    stages = list(zip(layouts, job.works, strict=True))
    steps = [max(activations(rank, *stage) for stage in stages) for rank in range(count)]
    working = [max(moving + sizes.largest_unpacked * job.itemsize + step, job.decode_bytes) for step in steps]
    working = [size if flops else 0 for size, flops in zip(working, machine.hardware.flops, strict=True)]
    ram = from_ram * shape.blocks
    return Plan(placement, "as configured", layouts, sizes.outside + held, working, costs, fewer, ram=ram)


def make_plan(job: Job, parallel: Parallel, machine: Machine) -> Plan:
    """Where ComfyUI streams the weights, a card that is too small or too full to help is left out."""
    plans = [_best_placement(job, parallel, machine)]
    may_leave_out = job.streams_the_rest and is_automatic(parallel) and parallel.weights != "shard"
    if may_leave_out and not (plans[0].fits and plans[0].placement == "replicate"):
        plans += [_best_placement(job, parallel, fewer) for fewer in _without_small_cards(machine)]
    return min((plan for plan in plans if plan.fits), key=lambda plan: _seconds(plan, job), default=plans[0])


def _without_small_cards(machine: Machine) -> Iterator[Machine]:
    ranks = sorted(machine.hardware.able, key=machine.budgets.__getitem__)
    while machine.budgets[ranks[0]] < _SMALLER * machine.budgets[ranks[-1]]:
        ranks = ranks[1:]
        yield replace(machine, hardware=machine.hardware.only(ranks))


def _seconds(plan: Plan, job: Job) -> float:
    return plan.costs.job_seconds(plan.layouts, job.works)


def _best_placement(job: Job, parallel: Parallel, machine: Machine) -> Plan:
    able = machine.hardware.able

    def needs(plan: Plan) -> list[float]:
        return [peak + job.margin * size + _SLACK for peak, size in zip(plan.peaks(job), plan.working, strict=True)]

    def spare(plan: Plan) -> float:
        return min(machine.budgets[rank] - needs(plan)[rank] for rank in able)

    def drawbacks(plan: Plan) -> tuple[bool, float]:
        handicap = _WORTH_SHARDING if plan.placement == "shard" and job.streams_the_rest else 1
        return plan.ram > machine.ram, handicap * _seconds(plan, job)

    choices = [placement for placement in PLACEMENTS if placement != "shard" or machine.can_shard]
    plans = []
    reasons = []
    for placement in choices if parallel.weights == "auto" else [parallel.weights]:
        plan = estimate(job, parallel, machine, placement)
        if spare(plan) < 0:  # with every rank at work, each holds fewer tokens
            plan = estimate(job, parallel, machine, placement, fewer=False)
        if placement == "offload" and job.streams_the_rest and parallel.weights == "auto":
            plan = estimate(job, parallel, machine, placement, max(0, spare(plan)), plan.fewer)
        reasons.append(f"{placement} needs {max(needs(plan)) / GB:.1f} GB")
        if spare(plan) >= 0:
            plans.append(plan)
            if placement == "replicate":  # nothing is faster
                break
    plan = min(plans, key=drawbacks, default=plan)
    reason = f"{', '.join(reasons)}, and a rank has {min(machine.budgets[rank] for rank in able) / GB:.1f} GB"
    if len(plans) > 1:
        reason += "; " + ", ".join(f"{other.placement} should take {_seconds(other, job):.1f} s" for other in plans)
    if spare(plan) < 0:
        reason += ", so it may run out of memory"
    if plan.ram > machine.ram:
        reason += f"; it needs {plan.ram / GB:.0f} GB of RAM, so it may wait for the disk"
    return replace(plan, reason=reason, loras_resident=spare(plan) >= job.lora_bytes, fits=spare(plan) >= 0)
