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

    def _now(self) -> float:
        return time.perf_counter() - self._run.report.seconds.get("load", 0)

    def note_a_step(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._ends.append(self._now())

    def teach(self) -> None:
        """The first step is slow, and counts only if it is the only one."""
        report = self._run.report
        ends = self._ends[1:] if len(self._ends) > 2 else self._ends
        if len(ends) > 1 and not (report.fallback or report.at_home):
            seconds = (ends[-1] - ends[0]) / (len(ends) - 1)
            waited = report.seconds.get("sample", 0) - sum(stage.busy_seconds for stage in report.stages)
            busy = seconds * (1 - waited / (self._ends[-1] - self._ends[0]))
            self._run.learn(self._run.plan.layouts[0], self._work, seconds, max(busy, seconds / 100))
