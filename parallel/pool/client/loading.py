"""Comes before loading, on both routes: measures free memory, has the host make room, and plans."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ...common.cards import GB
from ...common.checkpoint import fingerprint
from ...common.errors import Trouble
from ...common.ram import ram
from ..messages import Compare, DeviceMemory
from .planner.layouts import is_automatic, weigh_layouts
from .planner.plans import Job, Machine, capped, estimate, make_plan
from .run import PlannedRun, Run
from .startup import Pool

log = logging.getLogger(__name__)
_HEADROOM = 1.5 * GB  # asked of the host on top of the estimate
_SYSTEM_RAM = 8 * GB  # for the system, a browser, and our processes' own code


def pool_dtype(pool: Pool, wanted: str) -> str:
    found = {rank.dtype for rank in pool.ranks}
    return wanted if wanted != "auto" else next(dtype for dtype in ("fp32", "fp16", "bf16") if dtype in found)


def compare_files(run: Run, paths: Iterable[Path | str]) -> None:
    """Refuses a job whose files differ on another machine."""
    if remote := [peer.rank for peer in run.pool.supervisor.peers if peer.host]:
        run.call(Compare({str(path): fingerprint(path) for path in paths}), remote)


def plan_on_empty_cards(run: Run, job: Job) -> PlannedRun:
    """Plans as if the cards were empty, and unloads nothing."""
    budgets = [rank.total for rank in run.engine.memory or run.survey()]
    plan = make_plan(job, run.parallel, replace(_machine_for(run, job), budgets=budgets))
    return PlannedRun(run.engine, run.pool, run.parallel, run.watcher, run.report, plan, tuple(budgets))


def plan_job(run: Run, job: Job) -> PlannedRun:
    """Plans once the host has freed what it can for the fastest placement, and shows the run's report."""
    pool = run.pool
    memory = run.survey()
    machine = _machine_for(run, job)
    if needs := _needs(run, job, machine, memory):
        run.watcher.make_room(needs)
        memory = run.survey()
    reserved = [job.reserved.get(device, 0) for device in pool.supervisor.devices]
    budgets = capped([max(0, a - b) for a, b in zip(_budgets(pool, memory), reserved, strict=True)], run.parallel)
    plan = make_plan(job, run.parallel, replace(machine, budgets=budgets))
    used = len(plan.layouts[0].ranks)
    everyone = len(pool.ranks)
    if used < everyone and machine.timings.trial is None:
        able = len(plan.costs.hardware.able)
        why = "more seem no faster here" if used < able else "the others are too small or too old for this model"
        log.warning("Using %d of %d ranks, as %s. Set ulysses to use them all.", used, everyone, why)
    run.report.placement = str(plan)
    if machine.timings.trial is not None:
        choices = weigh_layouts(run.parallel, job.works, plan.costs, plan.fewer)
        run.report.choices = list(dict.fromkeys(str(choice[0]) for choice in choices))
    run.engine.show(run.report)
    return PlannedRun(run.engine, pool, run.parallel, run.watcher, run.report, plan, tuple(budgets))


def _machine_for(run: Run, job: Job) -> Machine:
    """With the speeds that this model's blocks have shown, and without cards that are too old for its dtype."""
    pool = run.pool
    hardware = replace(pool.hardware, flops=pool.speeds.get(job.key, pool.hardware.flops))
    may_leave_out = is_automatic(run.parallel) and run.parallel.weights != "shard"
    if job.unfit and not (may_leave_out and len(job.unfit) < len(pool.ranks)):
        card = pool.ranks[min(job.unfit)].name
        raise Trouble(
            f"the {card} is too old for its dtype, and the settings ask for that card. Leave it out of devices"
        )
    hardware = hardware.only(set(hardware.able) - job.unfit)
    return Machine([rank.card for rank in pool.ranks], hardware, [], run.engine.timings, ram().total - _SYSTEM_RAM)


def _needs(run: Run, job: Job, machine: Machine, memory: list[DeviceMemory]) -> dict[str, float]:
    """The bytes that the fastest placement wants free on each CUDA device of this machine."""
    if not any(device.startswith("cuda") for device in run.pool.supervisor.devices):
        return {}
    placement = "replicate" if run.parallel.weights == "auto" else run.parallel.weights
    peaks = estimate(job, run.parallel, machine, placement).peaks(job)
    short = [peak + job.lora_bytes + _HEADROOM - rank.ours for peak, rank in zip(peaks, memory, strict=True)]
    devices = zip(run.pool.supervisor.devices, _card_totals(run.pool, short), strict=True)
    return {device: need + job.reserved.get(device, 0) for device, need in devices if device.startswith("cuda")}


def _budgets(pool: Pool, memory: list[DeviceMemory]) -> list[float]:
    """Ranks on one GPU divide its memory. CPU ranks need not, for they share the weights' pages."""
    cards = [rank.card for rank in pool.ranks]
    reusable = _card_totals(pool, [rank.ours for rank in memory])
    budgets = []
    for number, rank in enumerate(pool.ranks):
        sharers = 1 if rank.device == "cpu" else cards.count(rank.card)
        budgets.append((memory[number].free + reusable[number]) / sharers)
    return budgets


def _card_totals(pool: Pool, values: Iterable[float]) -> list[float]:
    """For each rank, the sum of the values of all ranks on its card."""
    totals: dict[str, float] = {}
    for rank, value in zip(pool.ranks, values, strict=True):
        totals[rank.card] = totals.get(rank.card, 0) + value
    return [totals[rank.card] for rank in pool.ranks]
