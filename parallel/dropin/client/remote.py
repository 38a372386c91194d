"""The drop-in route's calls to the pool: those that bring a model to the workers, and those of one sampler's run.

The weights are placed once. Each call of the model then gets the layout that suits its size and its branches.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...common.errors import InputError, TooLarge, Trouble, WorkerError
from ...common.layout import Layout, degrees
from ...common.report import StageReport
from ...common.watcher import Watcher
from ...common.work import Work
from ...pool.client.loading import compare_files
from ...pool.client.planner.layouts import choose_layouts
from ...pool.client.planner.plans import Job
from ...pool.client.run import PlannedRun, Run
from ...pool.client.startup import even_out
from ...pool.messages import Call, Reply
from .. import messages
from ..abilities import unfit_dtypes
from ..code import Address

if TYPE_CHECKING:
    from .transfer.storages import Storages

_UPLOAD = 256 * 2**20  # bytes in one message, about


def _raise_any(troubles: Iterable[str]) -> None:
    for trouble in filter(None, troubles):
        raise Trouble(trouble, "patch")


class Workers:
    """The pool as a `Mirror` needs it."""

    def __init__(self, run: Run, device: torch.device) -> None:
        """`device` is ComfyUI's own."""
        self._run = run
        self.delivered: set[str] = set()
        self._device = device
        if device.type == "cuda":
            self.draws_alike = {rank.name for rank in run.pool.ranks} == {torch.cuda.get_device_name(device)}
        else:
            self.draws_alike = {rank.device for rank in run.pool.ranks} == {device.type}
        for trouble in filter(None, run.call(messages.ImportComfyUI())):
            raise Trouble(trouble)

    def unfit_for(self, dtype: torch.dtype) -> frozenset[int]:
        """The ranks whose cards ComfyUI would not give that dtype, unless the user has forced it on its own."""
        pool = self._run.pool
        if not pool.unfit_dtypes:
            pool.unfit_dtypes.extend(self.call(messages.UnfitDtypes()))
        unfit = frozenset(rank for rank, dtypes in enumerate(pool.unfit_dtypes) if str(dtype) in dtypes)
        return frozenset() if str(dtype) in unfit_dtypes(self._device) else unfit

    def call(self, call: Call[Reply], ranks: Iterable[int] | None = None) -> list[Reply]:
        try:
            return self._run.call(call, ranks)
        except TooLarge as error:
            raise Trouble(str(error)) from None

    def tell(self, call: Call[str]) -> None:
        _raise_any(self.call(call))

    def begin(self) -> None:
        self.delivered = set.intersection(*map(set, self.call(messages.BeginRun())))

    def deliver(self, key: str, parcel: messages.Parcel, storages: "Storages") -> None:
        stretches = storages.stretches()
        if remote := [peer.rank for peer in self._run.pool.supervisor.peers if peer.host]:
            self._upload(stretches, storages, remote)
        self.tell(messages.Deliver(key, parcel, stretches))
        self.delivered.add(key)

    def _upload(self, stretches: Sequence[messages.StoragePlace], storages: "Storages", ranks: Sequence[int]) -> None:
        """Other machines map a file if they have the same under the same path. They are sent all else."""
        files = {stretch.source for stretch in stretches if stretch.source.is_file}
        theirs = {source for source in files if self._all_have(source.name)}
        waiting: dict[int, Tensor] = {}
        for number, stretch in enumerate(stretches):
            if stretch.source not in theirs:
                waiting[number] = storages.bytes_of(number)
            if number == len(stretches) - 1 or sum(map(len, waiting.values())) > _UPLOAD:
                self.call(messages.Upload(waiting), ranks)
                waiting = {}

    def _all_have(self, path: str) -> bool:
        try:
            compare_files(self._run, [path])
        except InputError:
            return False
        return True

    def describe(self, addresses: Sequence[Address]) -> list[str]:
        known = self._run.pool.fresh_code
        if new := [address for address in addresses if address not in known]:
            known.update(zip(new, self.call(messages.DescribeCode(new))[0], strict=True))
        return [known[address] for address in addresses]


class Sent(NamedTuple):
    """One forward."""

    layout: Layout
    busy: float  # seconds of work on the busiest rank


@dataclass
class RemoteModel:
    run: PlannedRun
    job: Job
    workers: Workers
    sent: list[Sent] = field(default_factory=list)  # in the present step
    kept: int = 0  # forwards whose results were used
    last_layout: Layout | None = None  # of the last forward that counted, in which any stored tensor is split
    _layouts: dict[tuple[Work, bool], Layout] = field(default_factory=dict)

    def place(self, patches: str, edits: messages.Parcel, pinnable: float) -> None:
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

    def forward(self, call: messages.Forward) -> list[messages.Forwarded]:
        with self.run.timed("sample"):
            replies = self.workers.call(call)
        _raise_any(reply.trouble for reply in replies)
        return replies

    def fetch(self, key: str) -> Tensor:
        """Fetches a stored tensor. It uses a fresh watcher, because a patch needs its state after a cancel too."""
        assert self.last_layout, "a forward has stored it"
        if not self.run.pool.supervisor.alive():
            raise WorkerError("They have ended.")
        speaker = self.last_layout.ranks[0]
        tensor = self.run.pool.supervisor.call(messages.FetchStored(key, speaker), Watcher())[speaker]
        assert tensor is not None
        return tensor

    def learn(self, layout: Layout, work: Work, seconds: float) -> None:
        """Tells the planner the last step's time, our own work included, if all of it ran in that layout."""
        if {sent.layout for sent in self.sent} == {layout}:
            self.run.learn(layout, work, seconds, sum(sent.busy for sent in self.sent))

    def count(self, layout: Layout, replies: list[messages.Forwarded]) -> None:
        """Adds a forward to the report. Call it only if its result is used."""
        self.last_layout = layout
        self.kept += 1
        self.sent.append(Sent(layout, max(reply.counts.busy_seconds for reply in replies)))
        stages = self.run.report.stages
        known = [stage for stage in stages if stage.layout == layout]
        stage = known[0] if known else StageReport("sample", layout)
        stage.count([reply.counts for reply in replies])
        stage.skipped += replies[layout.ranks[0]].skipped
        if not known:
            stages.append(stage)
            self.run.engine.changed()
