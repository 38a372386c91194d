"""The sentences in which the sidebar tells of a job, for someone who has never heard of ranks or layouts."""

import re
from collections.abc import Sequence
from dataclasses import fields

from ...parallel.common.report import Report, StageReport, count_cards, name_cards
from ...parallel.common.specs import Parallel
from ...parallel.pool.client.comfyui import host, other_cards
from ...parallel.pool.client.comfyui.prompts import UserJob
from ...parallel.pool.protocol import Json
from .. import config
from .bypassed import own_sampler, why_bypassed

_ADVICE = re.compile(rf"\b([Ss]et|lower|out of) ({'|'.join(setting.name for setting in fields(Parallel))})\b")
_WEIGHTS = {
    "replicate": "Each worker holds the whole model",
    "shard": "Each worker holds a part of the model, and fetches the rest from the others as it goes",
    "offload": "The model is kept in RAM, and goes to the workers piece by piece",
}


def place_of_settings(job: UserJob, report: Report) -> str:
    """Where the settings that counted for a run can be changed. It completes "in"."""
    giver = config.node_that_gave(report.parallel)
    if giver == config.SIDEBAR:
        return "the sidebar's Settings"
    if giver in job.graph:
        return f"the node “{job.place(giver).title}”"
    return "a Lockstep Parallel Config node, once you connect one to this graph's Lockstep node"


def with_place(text: str, job: UserJob, report: Report) -> str:
    """Adds to any advice about a setting where to follow it."""
    return (
        f"{text} The settings for this job are in {place_of_settings(job, report)}." if _ADVICE.search(text) else text
    )


def overruled(job: UserJob, reports: Sequence[Report]) -> str:
    """Says so if a node's settings have counted in place of the sidebar's."""
    for report in reports:
        if config.node_that_gave(report.parallel) != config.SIDEBAR:
            place = place_of_settings(job, report)
            return f"A node in this job's graph overrules the switch and these settings. Change them in {place}."
    return ""


def _used(report: Report) -> list[str]:
    """The cards of the ranks that have worked on it."""
    if report.kind == "vae" and not (report.fallback or report.one_card):
        return report.cards
    ranks = {rank for stage in list(report.stages) for rank in stage.layout.ranks}
    return [report.cards[rank] for rank in sorted(ranks)]


def _one_card(report: Report) -> str:
    return name_cards(report.cards[:1] or [host.own_device()])


def _why_alone(report: Report) -> str:
    """Empty unless one card did all or a part of it."""
    if report.fallback or report.one_card:
        return (report.fallback or report.one_card).rstrip(".")
    if count_cards(_used(report)) != 1:
        return ""
    if count_cards(report.cards) > 1:
        return "more cards would be no faster for this job"
    if report.parallel and report.parallel.devices != "auto":
        return "the setting devices names only that one. To use more, set devices to auto"
    return "Lockstep has found no other that can help"


def title(job: UserJob) -> str:
    if job.outcome == "running":
        return "This job"
    outcome = "" if job.outcome == "done" else f", {job.outcome}"
    return f"Last job{outcome}: {job.seconds:.1f} s"


def headline(job: UserJob, reports: Sequence[Report], was_on: bool, remark: str) -> str:
    """`was_on` is the switch as the job began, and `remark` what Measure has to say of the job."""
    if job.outcome == "cancelled":
        return "It was cancelled."
    if job.outcome == "failed":
        return f"It failed in “{job.failed_node.title}”." if job.failed_node else "It failed."
    verb = "Running" if job.outcome == "running" else "Ran"
    cards = max(map(_used, reports), key=count_cards, default=[])
    # A VAE that is better off on one card is worth no word.
    alone = [report for report in reports if _why_alone(report) and (report.kind == "sampler" or report.fallback)]
    if alone:
        partly = " partly" if count_cards(cards) > 1 else ""
        text = f"{verb}{partly} on {_one_card(alone[0])}, because {_why_alone(alone[0])}. {remark}".strip()
        return with_place(text, job, alone[0])
    if job.outcome == "running":
        return f"Running on {name_cards(cards)}." if cards else "Running."
    if not cards and (ran := other_cards.ran(job.id)):
        return f"Ran on {ran.card}{' ahead of its turn' if ran.ahead else ''}, while other cards ran other jobs."
    if not cards:
        return f"Ran without Lockstep, because {why_bypassed(job, was_on)}."
    if all(report.kind != "sampler" for report in reports) and (reason := own_sampler(job)):
        return f"Only its VAE ran on {name_cards(cards)}, because {reason}."
    return f"Ran on {name_cards(cards)} in {job.seconds:.1f} s. {remark}".strip()


def sharing(report: Report) -> str:
    """Who did a run's work, unless its stages tell all of that."""
    if report.fallback and (report.stages or report.tiles):
        return f"The workers began it, and ComfyUI finished it on {_one_card(report)}."
    if report.stages:
        return ""
    if report.tiles:
        return f"{name_cards(report.cards)} share its tiles."
    if report.fallback or report.one_card or report.outcome == "done":
        return f"ComfyUI {'runs' if report.outcome == 'running' else 'ran'} it on {_one_card(report)}."
    return ""


def way(report: Report, stage: StageReport) -> str:
    """What the workers did in a stage, and whether their result was checked."""
    if report.fallback:
        return ""
    check = f" The result was {stage.check}." if stage.check else ""
    return report.way(stage) + check


def weights(report: Report) -> str:
    """Where they were. The planner's own account, with its figures, is `report.placement`."""
    placement, _, reason = report.placement.partition(" ")
    if not placement or report.fallback:
        return ""
    is_forced = placement != "replicate" and report.parallel and report.parallel.weights == "auto"
    risk = " Even so, memory may run out." if "out of memory" in reason else ""
    return f"{_WEIGHTS[placement]}{', because the whole does not fit on one card' if is_forced else ''}.{risk}"


def repeats(note: str, headline: str) -> bool:
    """Whether the headline has given that warning's reason already."""
    reason = note.partition(", because ")[2]
    return bool(reason) and reason in headline


def toast(job: UserJob, report: Report) -> Json:
    text = f"{report.name} runs on {_one_card(report)}, because {report.fallback}"
    return {"summary": "Lockstep", "detail": with_place(text, job, report)}


def badge(reports: Sequence[Report]) -> str:
    """What has run under one Parallel Config, in order."""
    ways = []
    for report in reports:
        ways += [str(stage.layout) for stage in list(report.stages)]
        if report.fallback or report.one_card:
            ways.append(f"ComfyUI on {_one_card(report)}")
    return ", then ".join(dict.fromkeys(ways))
