"""A sampler's model on the workers. Its weights are placed once, and each call then gets the layout that suits it."""

import math
from dataclasses import dataclass, field, replace

from ....common.layout import Layout, degrees
from ....common.report import StageReport
from ....common.work import Work
from ....pool.client.planner.layouts import choose_layouts
from ....pool.client.planner.plans import Job
from ....pool.client.run import PlannedRun
from ....pool.client.startup import even_out
from ... import messages
from ..transfer.workers import Workers

_MOSTLY_WHOLE = 0.98  # of the linear layers' work, on one rank


@dataclass
class RemoteModel:
    run: PlannedRun
    job: Job
    workers: Workers
    values: int  # in one item of the planned latent
    last_layout: Layout | None = None  # of the last forward that counted, in which any patch tensor is split
    _layouts: dict[tuple[Work, bool], Layout] = field(default_factory=dict)

    def place(self, patches: str, edits: messages.Pickled, pinnable: float) -> None:
        """`pinnable` is the bytes of RAM that the workers may pin together."""
        run = self.run
        plan = run.plan
        working = tuple(size * (1 + self.job.margin) for size in plan.working)
        each = pinnable / len(plan.costs.hardware.able)
        room = tuple(map(self._room, run.pool.supervisor.devices, run.budgets, working))
        self.workers.tell(
            messages.PlaceModel(
                patches, edits, run.parallel, plan.placement, run.budgets, working, room, plan.layouts[0], each
            )
        )
        if run.pool.has_unlike_cards and self.job.key not in run.pool.speeds:
            self._time_blocks()
        run.survey()

    def _room(self, device: str, budget: float, working: float) -> float:
        """The bytes of weights that a rank may keep. Left to itself it fills its card, also ComfyUI's own."""
        parallel = self.run.parallel
        if parallel.weights == "offload":
            return 0
        return budget - working if parallel.memory_gb or device in self.job.reserved else math.inf

    def _time_blocks(self) -> None:
        """From then on, each card's share of this model's tokens goes by its time for one of the model's blocks."""
        run = self.run
        shape = self.job.shape
        hardware = run.plan.costs.hardware
        seconds = run.call(messages.TimeBlock(self.job.works[0].tokens, shape.heads, shape.head_width), hardware.able)
        speeds = list(run.pool.hardware.flops)
        if all(seconds):
            fastest = max(speeds[rank] for rank in hardware.able)
            for rank, own in zip(hardware.able, seconds, strict=True):
                speeds[rank] = fastest * min(seconds) / own
        timed = run.pool.speeds[self.job.key] = even_out(run.pool.ranks, speeds)
        hardware = replace(hardware, flops=timed).only(hardware.able)
        self.run = replace(run, plan=replace(run.plan, costs=replace(run.plan.costs, hardware=hardware)))
        self._layouts.clear()

    def layout(self, work: Work, whole_batch: bool = True) -> Layout:
        """The layout for that work. It stays the same for a whole run, whatever the planner learns meanwhile."""
        if (work, whole_batch) not in self._layouts:
            plan = self.run.plan
            parallel = self.run.parallel
            allowed = any(degrees(parallel, len(self.run.budgets), work.branches))  # areas may make more than planned
            works = [work if allowed else replace(work, branches=1)]
            (layout,) = choose_layouts(parallel, works, plan.costs, plan.fewer, whole_batch)
            self._layouts[work, whole_batch] = layout
        return self._layouts[work, whole_batch]

    def count(self, layout: Layout, replies: list[messages.Forwarded]) -> None:
        """Adds a forward to the report. Call it only if its result is used."""
        self.last_layout = layout
        self.workers.speaker = layout.ranks[0]
        stages = self.run.report.stages
        known = [stage for stage in stages if stage.layout == layout]
        stage = known[0] if known else StageReport("sample", layout)
        stage.count([reply.counts for reply in replies])
        stage.skipped += replies[layout.ranks[0]].skipped
        if not known:
            stages.append(stage)
            self.run.engine.changed()
            if layout.ring * layout.ulysses > 1 and stage.busiest_share > _MOSTLY_WHOLE:
                text = "The tokens of this model or size cannot be split, so it runs no faster than on one GPU."
                self.run.engine.warn(self.run.report, text)
