"""The facts of one job, which travel together through the client's steps on either route."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...common.layout import Layout
from ...common.report import Report
from ...common.specs import Parallel
from ...common.watcher import Watcher
from ...common.work import Work
from ..messages import Call, DeviceMemory, Reply
from .engine import Engine
from .planner.plans import Plan
from .startup import Pool


@dataclass(frozen=True)
class Run:
    """A job that has its pool. Use it only inside `Engine.job`."""

    engine: Engine
    pool: Pool
    parallel: Parallel
    watcher: Watcher
    report: Report

    def call(self, call: Call[Reply], ranks: Iterable[int] | None = None) -> list[Reply]:
        """The replies of those ranks, or of all."""
        return self.pool.supervisor.call(call, self.watcher, ranks)

    def survey(self) -> list[DeviceMemory]:
        return self.engine.survey(self.pool, self.watcher)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        if self.engine.progress.phase != phase:
            self.engine.advance(phase)
        start = time.perf_counter()
        yield
        self.report.add(phase, time.perf_counter() - start)


@dataclass(frozen=True)
class PlannedRun(Run):
    """The same job, once `plan_job` has measured the memory and chosen placement and layouts."""

    plan: Plan
    budgets: tuple[float, ...]  # bytes that each rank may use

    def learn(self, layout: Layout, work: Work, seconds: float, busy: float) -> None:
        """Hears how long a step took, and how much of that the busiest host did not spend waiting."""
        if self.parallel.step_cache or (self.parallel.compile and self.engine.timings.trial is None):  # unlike steps
            return
        on_cards = self.pool.ranks[0].device != "cpu"  # where a host also waits for its own card
        self.engine.timings.learn(*self.plan.costs.timed(layout, work, seconds, seconds if on_cards else busy))
