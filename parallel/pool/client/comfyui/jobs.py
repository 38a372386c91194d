"""Which of ComfyUI's prompts and nodes each of the engine's reports belongs to."""

from dataclasses import dataclass

from ....common.report import Report
from . import prompts
from .graph import running_node

MAX_PROMPTS = 1000
_MAX_RUNS = 1000  # of one prompt, which may sample in a loop


@dataclass(frozen=True)
class NodeRun:
    report: Report
    node: str
    title: str


class Jobs:
    def __init__(self) -> None:
        self.stopped = ""  # the id of a prompt during which Stop was pressed
        self._runs: dict[str, list[NodeRun]] = {}  # by prompt, the latest last
        self._noted: Report | None = None
        self._told: set[str] = set()  # the reasons for falling back that the user has heard of

    def note(self, report: Report | None) -> None:
        """Files the report under the running node. Call it from the job's own thread, before the job ends."""
        place = running_node()
        if report is None or report is self._noted or place is None:
            return
        self._noted = report
        if prompts.running() is None:  # the prompt is a button's
            return
        if place.prompt_id not in self._runs:  # a reason that the job before did not have is news again
            self._told &= {run.report.fallback for run in self._last()}
        runs = [*self._runs.pop(place.prompt_id, ()), NodeRun(report, place.node, place.title)]
        self._runs[place.prompt_id] = runs[-_MAX_RUNS:]
        for oldest in list(self._runs)[:-MAX_PROMPTS]:
            del self._runs[oldest]

    def of(self, prompt_id: str) -> list[NodeRun]:
        return self._runs.get(prompt_id, [])

    def new_fallback(self) -> Report | None:
        """The latest report if it has fallen back, but only once for as long as job after job has that reason."""
        runs = self._last()
        report = runs[-1].report if runs else None
        if report is None or not report.fallback or report.fallback in self._told:
            return None
        self._told.add(report.fallback)
        return report

    def _last(self) -> list[NodeRun]:
        return next(reversed(self._runs.values()), [])


JOBS = Jobs()
