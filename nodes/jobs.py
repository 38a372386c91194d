"""Which of ComfyUI's prompts and nodes each of the engine's reports belongs to."""

from dataclasses import dataclass, replace

from ..parallel.common.report import Report
from .graph import Place, running_node

MAX_PROMPTS = 1000
_MAX_RUNS = 1000  # of one prompt, which may sample in a loop


@dataclass(frozen=True)
class NodeRun:
    report: Report
    title: str
    place: Place  # only the last prompt that sampled keeps its graph


class Jobs:
    def __init__(self) -> None:
        self.unlisted = ""  # the id of a prompt that is none of the user's
        self._runs: dict[str, list[NodeRun]] = {}  # by prompt, the latest last
        self._noted: Report | None = None

    def note(self, report: Report | None) -> None:
        """Call it from the job's own thread, before the job ends."""
        if report is None or report is self._noted or not (place := running_node()):
            return
        self._noted = report
        if place.prompt_id == self.unlisted:
            return
        earlier = self.last_sampled()
        if report.kind == "sampler" and earlier and earlier[0].place.prompt_id != place.prompt_id:
            earlier[:] = [replace(run, place=replace(run.place, prompt={})) for run in earlier]
        runs = [*self._runs.pop(place.prompt_id, ()), NodeRun(report, place.title, place)]
        self._runs[place.prompt_id] = runs[-_MAX_RUNS:]
        for oldest in list(self._runs)[:-MAX_PROMPTS]:
            del self._runs[oldest]

    def of(self, prompt_id: str) -> list[NodeRun]:
        return self._runs.get(prompt_id, [])

    def last(self) -> list[NodeRun]:
        return next(reversed(list(self._runs.values())), [])

    def last_sampled(self) -> list[NodeRun]:
        latest_first = reversed(list(self._runs.values()))
        return next((runs for runs in latest_first if any(run.report.kind == "sampler" for run in runs)), [])


JOBS = Jobs()
