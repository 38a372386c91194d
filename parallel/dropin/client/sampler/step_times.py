"""Tells the planner how long a run's steps have taken, whether on the workers or in ComfyUI.

They are timed from one callback of the sampler to the next, so they hold all of Lockstep's own work.
"""

import time

import torch

from ....common.work import Work
from ....pool.client.run import PlannedRun


class StepTimes:
    def __init__(self, run: PlannedRun, work: Work, device: torch.device) -> None:
        self._run = run
        self._work = work
        self._device = device
        self._ends = [self._now()]

    def _now(self) -> tuple[float, float]:
        """The seconds but for loading, and how many of them the busiest rank has spent waiting."""
        report = self._run.report
        waited = report.seconds.get("sample", 0) - sum(stage.busy_seconds for stage in report.stages)
        return time.perf_counter() - report.seconds.get("load", 0), waited

    def note_a_step(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._ends.append(self._now())

    def teach(self) -> None:
        """The first step is slow, and counts only if it is the only one. Such jobs are a kind of their own."""
        report = self._run.report
        ends = self._ends[1:] if len(self._ends) > 2 else self._ends
        if len(ends) > 1 and not (report.fallback or report.at_home):
            seconds, waited = ((last - first) / (len(ends) - 1) for first, last in zip(ends[0], ends[-1], strict=True))
            self._run.learn(self._run.plan.layouts[0], self._work, seconds, max(seconds - waited, seconds / 100))
