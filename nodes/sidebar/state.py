"""The one state that the sidebar draws, as JSON. It is worked out anew for each request, and the page keeps none."""

import time

from ...parallel.common.report import Report, StageReport
from ...parallel.pool.client.comfyui import notices, other_cards, prompts
from ...parallel.pool.client.comfyui.jobs import JOBS, NodeRun
from ...parallel.pool.client.comfyui.prompts import UserJob
from ...parallel.pool.client.engine import ENGINE
from ...parallel.pool.messages import About
from ...parallel.pool.protocol import Json
from .. import config
from . import summary
from .buttons import Buttons
from .controls import Controls
from .measure import PART_NAMES, Measurement

_TICK = 0.001  # ComfyUI rounds its times down to this
_SHOWN_RUNS = 8  # of one job
_STATES = {
    "stopped": "No workers are running. A job that needs them starts them.",
    "starting": "The workers are starting.",
    "working": "ComfyUI is running the job's other nodes.",
    "idle": "The workers are waiting for work.",
}
_AFTER_A_LOSS = {"stopped": "Press Start for new workers.", "starting": "New workers are starting."}
_PHASES = {
    "prepare": "Preparing",
    "start": "Starting the workers for",
    "download": "Downloading",
    "encode": "Encoding with",
    "load": "Loading",
    "sample": "Sampling",
    "decode": "Decoding with",
}


def _stage(report: Report, stage: StageReport) -> Json:
    branches: list[Json] = []
    for group in stage.layout.groups("ring", "ulysses"):
        branches.append([{"rank": rank, "tokens": stage.tokens[rank]} for rank in group])
    counts = {"bytes": max(stage.bytes_sent), "shortcuts": stage.shortcuts, "proofs": stage.proofs}
    words = {"layout": str(stage.layout), "way": summary.way(report, stage), "proved": stage.proved}
    return {"name": stage.name, "branches": branches, **words, **counts}


def _report(report: Report) -> dict[str, Json]:
    return {
        "model": report.model,
        "name": report.name,
        "outcome": report.outcome,
        "total": time.time() - report.began if report.outcome == "running" else report.total,
        "sharing": summary.sharing(report),
        "weights": summary.weights(report),
        "placement": report.placement,
        "stages": [_stage(report, stage) for stage in list(report.stages)],
        "tiles": list(report.tiles),
        "seconds": [[phase, seconds] for phase, seconds in list(report.seconds.items())],
        "notes": list(report.notes),
        "at_home": report.at_home,
    }


def _run(run: NodeRun) -> Json:
    return _report(run.report) | {"node": run.node, "title": run.title}


def job(prompt_id: str) -> dict[str, Json]:
    runs = JOBS.of(prompt_id)
    ran = other_cards.ran(prompt_id)
    return {
        "card": ran._asdict() if ran else None,
        "runs": [_run(run) for run in runs if run.report.kind == "sampler"],
        "vaes": [_run(run) for run in runs if run.report.kind == "vae"],
    }


def _badges(job: UserJob, runs: list[NodeRun]) -> Json:
    """By config node. The page shows one only on a node that still has those inputs."""
    reports: dict[str, list[Report]] = {}
    for run in runs:
        node = config.node_that_gave(run.report.parallel)
        if node in job.graph and run.report.kind == "sampler":
            reports.setdefault(node, []).append(run.report)
    return {node: {"text": summary.badge(own), "inputs": job.graph[node]["inputs"]} for node, own in reports.items()}


def _prompt(job: UserJob, was_on: bool, measurement: Measurement | None) -> dict[str, Json]:
    runs = JOBS.of(job.id)
    reports = [run.report for run in runs]
    headline = summary.headline(job, reports, was_on, measurement.remark_on(job) if measurement else "")
    notes = [
        summary.with_place(note, job, report)
        for report in reports
        for note in report.notes
        if not summary.repeats(note, headline)
    ]
    has_failed_here = reports and reports[-1].outcome == "failed"
    return {
        "id": job.id,
        "outcome": job.outcome,
        "total": job.seconds,
        "title": summary.title(job),
        "headline": headline,
        "error": summary.with_place(job.error, job, reports[-1]) if has_failed_here else job.error,
        "overruled": summary.overruled(job, reports),
        "notes": list(dict.fromkeys(notes)),
        "runs": [_run(run) for run in runs[-_SHOWN_RUNS:]],
        "earlier_runs": max(0, len(runs) - _SHOWN_RUNS),
        "workflow": job.workflow,
        "badges": _badges(job, runs),
    }


def _measurement(measurement: Measurement) -> Json:
    comparison = measurement.comparison
    rows: list[Json] = [
        {
            "label": contender.label,
            "way": contender.way,
            "seconds": contender.seconds,
            "speedup": comparison.speedup(contender),
            "weights": contender.weights,
        }
        for contender in comparison.contenders
    ]
    return {
        "job": {"id": measurement.job, "ended": measurement.job_ended},
        "verdict": comparison.verdict,
        "outlook": measurement.outlook,
        "omissions": [*comparison.omissions],
        "disturbed": bool(comparison.doubt),
        "rows": rows,
        "parts": list(PART_NAMES),
        "whole_job": [{"label": name, "seconds": list(parts)} for name, parts in measurement.whole_job()],
        "setup": {**comparison.setup()},
        "tables": [[[*row] for row in table] for table in (comparison.table(), measurement.table())],
        "markdown": measurement.markdown(),
    }


def _rank(number: int, about: About) -> Json:
    label = f"CPU {number}" if about.device == "cpu" else about.device.replace("cuda:", "GPU ")
    rank: dict[str, Json] = {"device": about.device, "label": label, "name": about.name, "pid": about.pid}
    for memory in ENGINE.memory[number : number + 1]:
        rank |= {"held": memory.held, "total": memory.total, "models": list(memory.models)}
    return rank


def _state(job: UserJob | None, buttons: Buttons) -> str:
    """The workers count as working from a job's first sampler to its end, and while a button is at work."""
    state = ENGINE.state
    if state != "starting" and any(task.doing for task in buttons.tasks.values()):
        return "working"
    if state == "idle" and job and job.outcome == "running" and JOBS.of(job.id):
        return "working"
    return state


def _hint(state: str, report: Report | None, buttons: Buttons) -> str:
    """One line on what is going on, unless a button says that."""
    phase, done, total = ENGINE.progress
    if any(task.doing for task in buttons.tasks.values()):
        return ""
    if state != "working" or report is None or not phase:
        return _STATES[state]
    doing = f"{_PHASES.get(phase, phase)} {report.name or 'the model'}"
    if not total:
        return doing
    return f"{doing}: {done} of {total} steps done" if phase == "sample" else f"{doing}: {100 * done // total}%"


def _loss(state: str, told: str) -> str:
    """Of workers, until a later job has ended. It is left out if the page has `told` of it already."""
    loss = ENGINE.loss
    ended = next((job for job in prompts.latest_first() if job.outcome != "running"), None)
    if loss is None or (ended and ended.began > loss.time) or str(loss.error).rstrip(".") in told:
        return ""
    return f"A worker was lost. {loss.error} {_AFTER_A_LOSS.get(state, 'New workers have taken over.')}"


def status(controls: Controls, buttons: Buttons) -> dict[str, Json]:
    job = next(prompts.latest_first(), None)
    state = _state(job, buttons)
    report = ENGINE.report
    pool = ENGINE.pool
    if pool and pool.supervisor.closed:
        pool = None
    is_running = report and report.outcome == "running"
    checked = buttons.checked
    prompt = _prompt(job, controls.was_on(job.began + _TICK), buttons.measurement) if job else None
    told = f"{prompt['headline']} {prompt['error']} {buttons.message}" if prompt else buttons.message
    return {
        "state": state,
        "hint": _hint(state, report, buttons),
        "progress": ENGINE.progress._asdict() | {"model": report.model} if report and is_running else None,
        "transport": pool.transport.name if pool else "",
        "ranks": [_rank(number, about) for number, about in enumerate(pool.ranks if pool else ())],
        "job": _report(report) if report and report.kind != "start" else None,
        "prompt": prompt,
        "queue": other_cards.now().status(),
        "loss": _loss(state, told),
        "error": job.error if job else ENGINE.error,
        "notices": [*notices.texts()],
        "settings": controls.settings.as_json(),
        "refused": {name: refusal._asdict() for name, refusal in controls.refused.items()},
        "buttons": {action: task.doing or "waiting its turn" for action, task in buttons.tasks.items()},
        "message": buttons.message,
        "measurement": _measurement(buttons.measurement) if buttons.measurement else None,
        "check": {"text": checked.text, "time": checked.time} if checked else None,
    }
