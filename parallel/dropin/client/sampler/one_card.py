"""Where more cards would not help, ComfyUI runs the model itself."""

import math

import torch

from ....common.layout import Layout
from ....common.specs import Parallel
from ....common.work import LinkSpeed
from ....pool.client.devices import needs_a_worker, resolve_devices
from ....pool.client.early_start import USUAL_FLOPS, is_worth_waiting
from ....pool.client.engine import ENGINE
from ....pool.client.planner.cost import Costs, Hardware
from ....pool.client.planner.layouts import is_automatic
from ....pool.client.planner.plans import Job
from ....pool.client.run import PlannedRun
from ..entry import start_workers

_NO_GAIN = "more cards would be no faster for this job"
_STARTING = "the workers were still starting, and waiting for them would have taken longer"


class OneCard(Exception):
    """This is no fault. The message completes "because"."""

    def __init__(self, reason: str = _NO_GAIN, run: PlannedRun | None = None) -> None:
        super().__init__(reason)
        self.run = run


def _is_free_choice(parallel: Parallel, ranks: int) -> bool:
    return is_automatic(parallel) and not needs_a_worker(parallel) and ranks > 1 and ENGINE.timings.trial is None


def leave_to_comfyui_if_sooner(job: Job, parallel: Parallel, own: torch.device) -> None:
    """Raises OneCard if the job would not repay a wait for the workers. They then start beside it, for later jobs."""
    wait = ENGINE.seconds_to_wait(parallel)
    devices = resolve_devices(parallel)
    if not wait or not _is_free_choice(parallel, len(devices)) or str(own) not in devices:
        return
    link = LinkSpeed(math.inf, 0)
    costs = Costs(job.shape, job.itemsize, Hardware((USUAL_FLOPS[own.type],), ("",), link, link))
    if not is_worth_waiting(costs.job_seconds([Layout((0,))], job.works), len(devices), wait):
        start_workers(parallel)
        raise OneCard(_STARTING)


def leave_to_comfyui_if_alone(run: PlannedRun, own: torch.device) -> None:
    """Raises OneCard if the plan has a single rank, and ComfyUI's `own` card is as fast as that one."""
    ranks = run.plan.layouts[0].ranks
    devices = run.pool.supervisor.devices
    flops = run.plan.costs.hardware.flops
    if len(ranks) > 1 or not _is_free_choice(run.parallel, len(devices)):
        return
    if str(own) in devices and flops[devices.index(str(own))] >= flops[ranks[0]]:
        raise OneCard(run=run)
