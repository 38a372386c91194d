"""Where more cards would not help, ComfyUI runs the model itself, and the planner hears how long its steps take."""

import time
from typing import Any

import torch
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ...parallel.client.devices import needs_a_worker
from ...parallel.client.layouts import is_automatic
from ...parallel.client.run import PlannedRun
from ...parallel.common.work import Work

_NO_GAIN = "more cards would be no faster for this job"


class OneCard(Exception):
    """This is no fault. The message completes "because"."""

    def __init__(self, reason: str = _NO_GAIN, run: PlannedRun | None = None) -> None:
        super().__init__(reason)
        self.run = run


def leave_to_comfyui_if_alone(run: PlannedRun, own: torch.device) -> None:
    """Raises OneCard if the plan has a single rank, and ComfyUI's `own` card is as fast as that one."""
    ranks, devices, flops = run.plan.layouts[0].ranks, run.pool.supervisor.devices, run.plan.costs.hardware.flops
    is_free_choice = is_automatic(run.parallel) and not needs_a_worker(run.parallel) and len(devices) > 1
    if len(ranks) > 1 or not is_free_choice or run.engine.timings.trial is not None:
        return
    if str(own) in devices and flops[devices.index(str(own))] >= flops[ranks[0]]:
        raise OneCard(run=run)


class StepTimer:
    """ComfyUI's wrapper around a step. A run's first is slow, and teaches nothing."""

    def __init__(self, run: PlannedRun, work: Work, device: torch.device) -> None:
        self._run, self._work, self._device = run, work, device
        self._warm = False

    def __call__(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> list[Tensor]:
        start = time.perf_counter()
        result = executor(*args, **kwargs)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        seconds = time.perf_counter() - start
        if self._warm:
            self._run.learn(self._run.plan.layouts[0], self._work, seconds, seconds)
        self._warm = True
        return result
