"""The sentences in which the sidebar tells of a job, for someone who has never heard of ranks or layouts."""

from collections.abc import Sequence

from ...parallel.common.report import Report, count_cards, name_cards
from ...parallel.pool.client.comfyui import host
from ...parallel.pool.client.comfyui.prompts import UserJob
from ...parallel.pool.protocol import Json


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
    return "more would be no faster for this job" if count_cards(report.cards) > 1 else "devices has no other"


def title(job: UserJob) -> str:
    if job.outcome == "running":
        return "This job"
    outcome = "" if job.outcome == "done" else f", {job.outcome}"
    return f"Last job{outcome}: {job.seconds:.1f} s"


def headline(job: UserJob, reports: Sequence[Report], speedup: float | None) -> str:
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
        return f"{verb}{partly} on {_one_card(alone[0])}, because {_why_alone(alone[0])}."
    if job.outcome == "running":
        return f"Running on {name_cards(cards)}." if cards else "Running."
    if not cards:
        return "Ran without Lockstep. Use all GPUs was off, or ComfyUI answered from its cache: change the seed."
    gain = f" Measure found its sampling {speedup:.2f}× as fast as on one." if speedup else ""
    return f"Ran on {name_cards(cards)} in {job.seconds:.1f} s.{gain}"


def repeats(note: str, headline: str) -> bool:
    """Whether the headline has given that warning's reason already."""
    reason = note.partition(", because ")[2]
    return bool(reason) and reason in headline


def toast(report: Report) -> Json:
    return {"summary": "Lockstep", "detail": f"{report.name} runs on {_one_card(report)}, because {report.fallback}"}


def badge(reports: Sequence[Report]) -> str:
    """What has run under one Parallel Config, in order."""
    ways = []
    for report in reports:
        ways += [str(stage.layout) for stage in list(report.stages)]
        if report.fallback or report.one_card:
            ways.append(f"ComfyUI on {_one_card(report)}")
    return ", then ".join(dict.fromkeys(ways))
