"""The caller's side of loading, for both routes: measures free memory, plans, and brings the workers to that plan."""

import logging
import secrets
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from .engine import Engine
from .planner import GB, Job, Machine, Plan, estimate, make_plan
from .pool.startup import Pool
from .specs import Model, Parallel
from .watcher import Watcher
from .weights.checkpoint import fingerprint

log = logging.getLogger(__name__)
_HEADROOM = 1.5 * GB  # asked of the host on top of the estimate


def pool_dtype(pool: Pool, wanted: str) -> str:
    found = {rank["dtype"] for rank in pool.ranks}
    return wanted if wanted != "auto" else next(dtype for dtype in ("fp32", "fp16", "bf16") if dtype in found)


def plan_job(engine: Engine, pool: Pool, job: Job, parallel: Parallel, watcher: Watcher) -> tuple[Plan, list[float]]:
    """The plan and each rank's budget, after the host has freed what it can for the fastest placement."""
    cards = [rank["card"] for rank in pool.ranks]

    def total(values: Iterable[float], card: str) -> float:
        return sum(value for value, other in zip(values, cards, strict=True) if other == card)

    wanted = estimate(job, parallel, pool.hardware, "replicate" if parallel.weights == "auto" else parallel.weights)
    memory = engine.survey(pool, watcher)
    short = [peak + job.lora_bytes + _HEADROOM - m["ours"] for peak, m in zip(wanted.peaks(job), memory, strict=True)]
    local = zip(pool.supervisor.devices, cards, strict=True)
    if needs := {device: total(short, card) for device, card in local if device.startswith("cuda")}:
        watcher.make_room(needs)
        memory = engine.survey(pool, watcher)
    ours = [m["ours"] for m in memory]
    # Ranks on one GPU divide its memory. CPU ranks need not, for they share the weights' pages.
    sharing = [cards.count(rank["card"]) if rank["device"] != "cpu" else 1 for rank in pool.ranks]
    budgets = [(m["free"] + total(ours, card)) / n for m, card, n in zip(memory, cards, sharing, strict=True)]
    budgets = [min(budget, parallel.memory_gb * GB or budget) for budget in budgets]
    plan = make_plan(job, parallel, Machine(cards, pool.hardware, budgets))
    if (used := len(plan.layouts[0].ranks)) < len(cards):
        log.warning(
            "Using %d of %d ranks, which is faster on this link. Set ulysses to use them all.", used, len(cards)
        )
    return plan, budgets


def compare_files(pool: Pool, paths: Iterable[Path | str], watcher: Watcher) -> None:
    """Refuses a job whose files differ on another machine."""
    if remote := [peer.rank for peer in pool.supervisor.peers if peer.host]:
        files = {str(path): fingerprint(path) for path in paths}
        pool.supervisor.call("compare", "load", watcher, remote, files=files)


def load_model(
    engine: Engine, pool: Pool, model: Model, plan: Plan, parallel: Parallel, watcher: Watcher, **more: Any
) -> Model:
    """`more` is for Residents.load. Gives the model as placed."""
    model, call = replace(model, placement=plan.placement), pool.supervisor.call
    arguments = {"weights": plan.weights, "working": plan.working, "resident": plan.loras_resident} | more
    loaded = all(any(held == model for held, _ in rank["models"]) for rank in engine.survey(pool, watcher))
    if not loaded:
        log.info("Loading %s with weights: %s (%s).", model.path, plan.placement, plan.reason)
    if loaded or model.quantize == "none" or plan.placement != "offload":
        call("load", "load", watcher, model=model, parallel=parallel, scratch=None, **arguments)
        return model
    # Offloading ranks share one host copy, so one rank of each machine quantises into files that all of them map.
    scratch, leaders = secrets.token_hex(8), {peer.host: peer.rank for peer in pool.supervisor.peers}.values()
    try:
        call("quantize", "load", watcher, leaders, model=model, scratch=scratch)
        call("load", "load", watcher, model=model, parallel=parallel, scratch=scratch, **arguments)
    finally:
        if pool.supervisor.alive():
            call("discard", "load", Watcher(), leaders, scratch=scratch)
        shutil.rmtree(Path(tempfile.gettempdir()) / f"lockstep-{scratch}", ignore_errors=True)
    return model
