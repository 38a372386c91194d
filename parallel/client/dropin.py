"""The drop-in route from the client's side: one run of a sampler, on a model that the workers load for themselves.

The weights are placed once. Each call of the model then gets the layout that suits its size and its branches.
"""

import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from ..common.errors import InputError
from ..common.layout import Layout, degrees
from ..common.messages import Deliver, Discard, Forward, Forwarded, OpenModel, Parcel, PlaceModel
from ..common.protocol import savable
from ..common.report import StageReport
from ..common.watcher import Watcher
from ..common.work import Work
from .layouts import choose_layouts
from .loading import compare_files, plan_job
from .planner import Job
from .run import PlannedRun, Run

log = logging.getLogger(__name__)
_WORTH_A_FILE = 16 * 2**20  # bytes


class Trouble(Exception):
    """The model cannot run on the ranks. The message completes "because", in the user's words."""

    def __init__(self, reason: str, source: Literal["", "loader", "patch"] = "") -> None:
        """`source` is the kind of node that it may come from."""
        super().__init__(reason)
        self.source = source


def _raise_any(troubles: Sequence[str], source: Literal["loader", "patch"]) -> None:
    for trouble in filter(None, troubles):
        raise Trouble(trouble, source)


class Sent(NamedTuple):
    """One forward."""

    layout: Layout
    busy: float  # seconds of work on the busiest rank


@dataclass
class RemoteModel:
    run: PlannedRun
    job: Job
    settings: dict[str, dict[str, str]]  # of the model as the workers have loaded it
    _delivered: set[str]
    sent: list[Sent] = field(default_factory=list)  # in the present step
    _layouts: dict[tuple[Work, bool], Layout] = field(default_factory=dict)

    @classmethod
    def open(cls, run: Run, call: OpenModel, files: Sequence[str], job: Job) -> "RemoteModel":
        try:
            compare_files(run, files if call.files_unchanged else ())
        except InputError as error:
            raise Trouble(str(error)) from None
        planned = plan_job(run, job)
        if planned.plan.placement == "shard":  # dynamic VRAM would go on streaming the whole weights
            call = replace(call, dynamic=False)
        replies = run.call(call)
        _raise_any([reply.trouble for reply in replies], "loader")
        delivered = set.intersection(*(set(reply.delivered) for reply in replies))
        return cls(planned, job, replies[0].settings, delivered)

    def deliver(self, key: str, pack: Callable[[], Parcel]) -> None:
        """Sends a large parcel, unless the workers hold it. Ranks in one machine map one file of its tensors."""
        if key in self._delivered:
            return
        parcel, supervisor = pack(), self.run.pool.supervisor
        large = sum(tensor.nbytes for tensor in parcel.tensors.values()) > _WORTH_A_FILE
        file = f"{secrets.token_hex(4)}.safetensors" if large and not any(p.host for p in supervisor.peers) else ""
        try:
            if file:
                _write(parcel, supervisor.scratch / file)
            _raise_any(self.run.call(Deliver(key, replace(parcel, tensors={}) if file else parcel, file)), "patch")
        except InputError as error:
            raise Trouble(str(error)) from None
        finally:
            if file and supervisor.alive():
                supervisor.call(Discard(), Watcher(), [0])  # a fresh watcher, for this must outlast a cancel
        self._delivered.add(key)

    def place(self, patches: str, edits: Parcel) -> None:
        run = self.run
        call = PlaceModel(patches, edits, run.parallel, run.plan.placement, run.budgets, tuple(run.plan.working))
        _raise_any(run.call(call), "patch")
        run.survey()

    def layout(self, work: Work, whole_batch: bool = True) -> Layout:
        """It stays the same for a whole run, whatever is learnt meanwhile."""
        if (work, whole_batch) not in self._layouts:
            plan, parallel = self.run.plan, self.run.parallel
            allowed = any(degrees(parallel, len(self.run.budgets), work.branches))  # areas may make more than planned
            works = [work if allowed else replace(work, branches=1)]
            (layout,) = choose_layouts(parallel, works, plan.costs, plan.fewer, whole_batch)
            self._layouts[work, whole_batch] = layout
        return self._layouts[work, whole_batch]

    def forward(self, call: Forward) -> list[Forwarded]:
        try:
            with self.run.timed("sample"):
                replies = self.run.call(call)
        except InputError as error:  # a message that is too large
            raise Trouble(str(error)) from None
        _raise_any([reply.trouble for reply in replies], "patch")
        if not any(reply.changed_state for reply in replies):
            busy = max(reply.counts.busy_seconds for reply in replies)
            self.sent.append(Sent(call.layout, busy))
            self._count(call.layout, replies)
        return replies

    def learn(self, layout: Layout, work: Work, seconds: float) -> None:
        """From the step that has ended, if all of it ran in that layout. `seconds` include the client's own work."""
        if {sent.layout for sent in self.sent} == {layout}:
            self.run.learn(layout, work, seconds, sum(sent.busy for sent in self.sent))

    def _count(self, layout: Layout, replies: list[Forwarded]) -> None:
        stages = self.run.report.stages
        known = [stage for stage in stages if stage.layout == layout]
        stage = known[0] if known else StageReport("sample", layout)
        stage.count([reply.counts for reply in replies])
        stage.skipped += replies[layout.ranks[0]].skipped
        if not known:
            stages.append(stage)
            self.run.engine.changed()


def _write(parcel: Parcel, path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        save_file(savable(parcel.tensors), path)
    except (OSError, SafetensorError) as error:
        raise Trouble(
            f"its patches cannot be written to {path.parent} ({error}). Set TMPDIR to a larger disk"
        ) from None
