"""The caller's side of loading, for both routes: measures free memory, plans, and brings the workers to that plan."""

import logging
import secrets
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..common.specs import Model, Parallel
from ..common.watcher import Watcher
from ..files.checkpoint import fingerprint
from .engine import Engine
from .planner import GB, Job, Machine, Plan, capped, estimate, make_plan
from .startup import Pool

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
    budgets = capped(budgets, parallel)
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
    engine: Engine,
    pool: Pool,
    model: Model,
    plan: Plan,
    parallel: Parallel,
    watcher: Watcher,
    **more: Any,
) -> Model:
    """`more` is for Residents.load. Gives the model as placed.

    What the ranks of a machine would otherwise each hold a copy of goes into scratch files, which they all map.
    """
    model, supervisor, name = replace(model, placement=plan.placement), pool.supervisor, secrets.token_hex(4)
    leaders = {peer.host: peer.rank for peer in supervisor.peers}.values()
    loaded = all(model in rank["models"] for rank in engine.survey(pool, watcher))
    if not loaded:
        log.info("Loading %s with weights: %s.", model.path, plan)
    quantized = name if not loaded and model.quantize != "none" and plan.placement == "offload" else ""
    more |= {"weights": plan.weights, "working": plan.working, "resident": plan.loras_resident}
    try:
        if quantized:
            supervisor.call("quantize", "load", watcher, leaders, model=model, folder=quantized)
        supervisor.call("load", "load", watcher, model=model, parallel=parallel, quantized=quantized, **more)
    finally:
        if quantized and supervisor.alive():
            supervisor.call("discard", "load", Watcher(), leaders)
    return model
