"""What the sidebar and the API show of the engine and its jobs, as JSON."""

import time

from ..parallel.client.engine import ENGINE
from ..parallel.common.protocol import Json
from ..parallel.common.report import Report, StageReport
from ..parallel.common.specs import Parallel
from . import notices
from .jobs import JOBS, NodeRun
from .measure import MEASUREMENT

CONFIGS: dict[str, Parallel] = {}  # what each config node last gave, by its id
_SHOWN_RUNS = 8  # of one job


def _stage(stage: StageReport) -> Json:
    branches: list[Json] = []
    for group in stage.layout.groups("ring", "ulysses"):
        branches.append([{"rank": rank, "tokens": stage.tokens[rank]} for rank in group])
    counts = {"bytes": max(stage.bytes_sent), "shortcuts": stage.shortcuts, "proofs": stage.proofs}
    return {"name": stage.name, "layout": str(stage.layout), "branches": branches, **counts}


def _seconds(report: Report) -> float:
    return time.time() - report.began if report.outcome == "running" else report.total


def _report(report: Report) -> dict[str, Json]:
    return {
        "model": report.model,
        "outcome": report.outcome,
        "total": _seconds(report),
        "placement": report.placement,
        "stages": [_stage(stage) for stage in list(report.stages)],
        "tiles": list(report.tiles),
        "seconds": [[phase, seconds] for phase, seconds in list(report.seconds.items())],
        "notes": list(report.notes),
        "at_home": report.at_home,
        "configs": [node for node, parallel in list(CONFIGS.items()) if parallel == report.parallel],
    }


def _run(run: NodeRun) -> Json:
    return _report(run.report) | {"node": run.place.node, "title": run.title}


def job(prompt_id: str) -> dict[str, Json]:
    runs = JOBS.of(prompt_id)
    return {
        "runs": [_run(run) for run in runs if run.report.kind == "sampler"],
        "vaes": [_run(run) for run in runs if run.report.kind == "vae"],
    }


def _last_prompt(runs: list[NodeRun]) -> Json:
    """Its time runs from the start of its first run to the end of its last."""
    first, last = runs[0].report, runs[-1].report
    return {
        "id": runs[0].place.prompt_id,
        "outcome": last.outcome,
        "total": last.began - first.began + _seconds(last),
        "runs": [_run(run) for run in runs[-_SHOWN_RUNS:]],
        "earlier_runs": max(0, len(runs) - _SHOWN_RUNS),
    }


def status() -> dict[str, Json]:
    state, pool, report = ENGINE.state, ENGINE.pool, ENGINE.report
    pool = None if pool is None or pool.supervisor.closed else pool
    ranks: list[Json] = []
    memories, runs = list(ENGINE.memory), JOBS.last()
    for number, about in enumerate(pool.ranks if pool else ()):
        rank: dict[str, Json] = {"device": about.device, "name": about.name}
        if number < len(memories):
            memory = memories[number]
            rank |= {"held": memory.held, "total": memory.total, "models": list(memory.models)}
        ranks.append(rank)
    running = report and report.outcome == "running"
    return {
        "state": state,
        "progress": ENGINE.progress._asdict() | {"model": report.model} if report and running else None,
        "measuring": MEASUREMENT.progress,
        "transport": pool.transport.name if pool else "",
        "ranks": ranks,
        "job": _report(report) if report and report.kind != "start" else None,
        "prompt": _last_prompt(runs) if runs else None,
        "error": ENGINE.error,
        "notices": [*notices.texts()],
    }
