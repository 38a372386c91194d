"""Watches ComfyUI's queue, starts helpers and gives them jobs. It never changes the queue.

The other cards are either the helpers' or the workers'. While a node has them for the workers, no job is handed out,
and while a helper works, no node gets them.
"""

import heapq
import logging
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...pool.client.comfyui.features import sparing_the_queue
from ...pool.client.comfyui.graph import prompt_server
from ...pool.client.early_start import START_SECONDS
from .. import packs
from ..messages import StartComfyUI
from . import cards
from .cards import Place
from .choice import HORIZON, LEAD, Estimate, choose
from .helper import Assignment, Helper, workers_hold_models
from .queued import QueuedJob
from .times import Times, load_seconds, new_bytes
from .troubles import Troubles

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1
_FILLING_SECONDS = 0.2  # between the jobs that one press of Run queues, at the most
_REST_SECONDS = 5  # between looks while the queue is empty
_IDLE_SECONDS = 600  # after which a helper gives its RAM back


@dataclass
class Turn:
    """The job that ComfyUI is running."""

    job: QueuedJob
    executor: Any
    began: float = field(default_factory=time.monotonic)
    has_cards: bool = False  # for the workers, now
    is_kept: bool = False  # on ComfyUI's own card, from the first time that the others were taken
    had_company: bool = False  # whether a helper has worked meanwhile


class Dispatcher:
    def __init__(self, places: Sequence[Place], times: Times, after_look: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self.own, *self.places = places
        self.helpers: dict[Place, Helper] = {}
        self.assignments: dict[str, Assignment] = {}  # by job, until its turn has ended
        self.turn: Turn | None = None
        self.waiting: list[QueuedJob] = []  # the first few, in order
        self.reason = ""  # why they go one at a time against the user's wish. It completes "because"
        self.loaded: dict[str, int] = {}  # the files of the last job that ComfyUI ran itself
        self.too_large: set[Hashable] = set()  # the forms and sizes of jobs that one card could not hold
        self._times = times
        self._after_look = after_look
        self._count = 0  # of all waiting jobs
        self._is_empty = True  # the queue, at the last look
        self._grown = 0.0  # when that last rose
        self._troubles = Troubles()  # of jobs by their form, and of starts by their place
        self._halt = ""  # a reason that lasts until the queue is empty
        self._freeing: dict[Place, bool] = {}  # whether with the cache
        self._is_closed = False
        self._wake = threading.Event()
        threading.Thread(target=self._watch, name="Lockstep's dispatcher", daemon=True).start()

    def wake(self) -> None:
        self._wake.set()

    def needs_all_cards(self, job: QueuedJob) -> bool:
        return job.uses_other_cards or (job.form, job.size) in self.too_large

    def is_working(self) -> bool:
        assignments = [helper.assignment for helper in self.helpers.values()]
        return any(one and not (one.cancelled() or one.ended.is_set()) for one in assignments)

    def take_cards(self, turn: Turn) -> None:
        """Takes them for the workers, and waits until the helpers have left. A job that one gives up waits again."""
        with self.lock:
            turn.has_cards = True
            turn.is_kept = False
            helpers = list(self.helpers.values())
            for job, assignment in list(self.assignments.items()):
                if not assignment.ended.is_set():
                    self.assignments.pop(job).cancel()
        for helper in helpers:
            helper.leave_card()

    def free(self, with_cache: bool) -> None:
        """Has each helper free its card once its job has ended, as ComfyUI does."""
        self._freeing = {place: with_cache or self._freeing.get(place, False) for place in self.places}
        self.wake()

    def halt(self, reason: str) -> None:
        """Ends the helpers at once. No others start until the queue has been empty."""
        with self.lock:
            self._halt = reason
            while self.helpers:
                self.helpers.popitem()[1].end()
        self.wake()

    def close(self) -> None:
        self._is_closed = True
        self.halt("")

    def judge(self, assignment: Assignment, is_used: bool) -> None:
        """Hears of how a job has ended. Each trouble counts once."""
        form = assignment.job.form
        if is_used:
            self._troubles.forget(form)
        elif assignment.trouble and not assignment.is_judged:
            assignment.is_judged = True
            self._troubles.add(form, assignment.trouble)

    def _watch(self) -> None:
        while not self._is_closed:
            self._wake.wait(_LOOK_SECONDS if self.turn or not self._is_empty else _REST_SECONDS)
            self._wake.clear()
            with sparing_the_queue("work ahead in the queue"):
                self.look()
                self._after_look()

    def _is_filling(self) -> bool:
        """Whether more jobs may be just about to come, so that a helper need not take one of the very next."""
        return 0 < self._count <= LEAD and time.monotonic() - self._grown < _FILLING_SECONDS

    def look_once_filled(self) -> None:
        self.look()
        while self.helpers and self._is_filling():
            time.sleep(_FILLING_SECONDS / 10)
            self.look()

    def look(self) -> None:
        with self.lock:
            self._follow_queue()
            self._look_after_helpers()
            turn = self.turn
            if turn is None or self._is_closed or self.needs_all_cards(turn.job):
                return
            if self._is_filling():
                return
            self.reason = self._halt
            for place in self.places:
                helper = self.helpers.get(place)
                if trouble := self._troubles.against(place):
                    self.reason = trouble
                elif not (self._halt or (helper and helper.doing)):
                    self._employ(place, turn)
            turn.had_company |= self.is_working()

    def _follow_queue(self) -> None:
        running, waiting = prompt_server().prompt_queue.get_current_queue_volatile()
        present = {item[1] for item in (*running, *waiting)}
        for job, assignment in list(self.assignments.items()):
            self.judge(assignment, is_used=False)
            if job not in present:
                self.assignments.pop(job).cancel()
        known = {id(job.graph): job for job in self.waiting}
        first = heapq.nsmallest(HORIZON + len(self.assignments), waiting, key=lambda item: item[:2])
        self.waiting = [known.get(id(item[2])) or QueuedJob(item) for item in first]
        if len(waiting) > self._count:
            self._grown = time.monotonic()
        self._count = len(waiting)
        self._is_empty = not present
        if self._is_empty:
            self._halt = self.reason = ""
            self._troubles.clear()

    def _look_after_helpers(self) -> None:
        for place, helper in list(self.helpers.items()):
            if helper.doing:
                continue
            if helper.failed_start:
                self._troubles.add(place, helper.failed_start)
            else:
                self._troubles.forget(place)
            if helper.has_ended or time.monotonic() - helper.idle_since > _IDLE_SECONDS:
                self.helpers.pop(place).end()
            elif place in self._freeing and not (self.turn and self.turn.has_cards and helper.uses_card):
                helper.free(self._freeing.pop(place))

    def _employ(self, place: Place, turn: Turn) -> None:
        jobs = self._open_jobs()
        if not jobs:
            return
        estimates = [self._estimate(job, turn) for job in jobs]
        chosen = self._choose(place, jobs, estimates, turn)
        if chosen is None:
            self.reason = next(filter(None, (self._troubles.against(job.form) for job in jobs)), self.reason)
            return
        helper = self.helpers.get(place)
        outlasts_a_start = self._count * sum(estimate.split for estimate in estimates) / len(jobs) > START_SECONDS
        if helper and chosen.packs <= helper.packs:
            if not turn.has_cards and self._has_room(chosen, turn, helper):
                self.assignments[chosen.id] = helper.take(chosen)
        elif outlasts_a_start and self._has_room(chosen, turn, None):
            self._start(place, jobs, turn)

    def _open_jobs(self) -> list[QueuedJob]:
        """Those that no helper has, up to the first that needs all cards."""
        jobs = []
        for job in self.waiting:
            if self.needs_all_cards(job):
                break
            if job.id not in self.assignments or self.assignments[job.id].trouble:
                jobs.append(job)
        return jobs[:HORIZON]

    def _estimate(self, job: QueuedJob, turn: Turn) -> Estimate:
        can_go = job.id not in self.assignments and not self._troubles.against(job.form)
        unknown = max(1.0, 2 * (time.monotonic() - turn.began))
        return self._times.estimate(job, [place.label for place in self.places], can_go, unknown)

    def _choose(self, place: Place, jobs: list[QueuedJob], estimates: list[Estimate], turn: Turn) -> QueuedJob | None:
        share = len(jobs) / max(self._count, len(jobs))  # of a load, that the jobs in sight must repay
        clocks = []
        for other in self.places:
            helper = self.helpers.get(other)
            if helper and (assignment := helper.assignment):
                clocks.append(self._left_on_helper(assignment))
            else:
                starting = START_SECONDS if other != place and (helper is None or helper.doing == "starting") else 0
                clocks.append(share * (starting + load_seconds(jobs[0], helper.loaded if helper else {})))
        running = self._estimate(turn.job, turn)
        own = _left(running.alone, turn.began)
        if (awaited := self.assignments.get(turn.job.id)) and not awaited.trouble:
            own = self._left_on_helper(awaited) + running.rest
        splitting = own if turn.is_kept or awaited else own * running.split / running.alone
        if self.is_working():
            splitting = max(own, *clocks)
        if estimates[0].split < estimates[0].alone and not workers_hold_models():
            splitting += share * load_seconds(jobs[0], {})
        chosen = choose(self.places.index(place), estimates, own, clocks, splitting)
        return None if chosen is None else jobs[chosen]

    def _left_on_helper(self, assignment: Assignment) -> float:
        if assignment.ended.is_set():
            return 0
        labels = [place.label for place in self.places]
        estimate = self._times.estimate(assignment.job, labels, True, 2 * (time.monotonic() - assignment.began))
        return _left(estimate.helpers[self.places.index(assignment.place)], assignment.began)

    def _has_room(self, job: QueuedJob, turn: Turn, helper: Helper | None) -> bool:
        """In RAM, beside what ComfyUI and the other helpers are about to load."""
        held = sum(assignment.size for assignment in self.assignments.values())
        if held >= cards.results_limit():
            self.reason = "the results that wait for their turn fill an eighth of the RAM"
            return False
        others = list(self.helpers.values())
        loading = [(other.assignment.job, other.loaded) for other in others if other.assignment]
        loading += [(turn.job, self.loaded), (job, helper.loaded if helper else {})]
        starting = [other.place for other in others if other.doing == "starting"] + ([] if helper else self.places[:1])
        self.reason = cards.ram_shortage(starting, sum(new_bytes(*pair) for pair in loading))
        if helper and self.reason and cards.ram_shortage([], 0):
            self.halt(self.reason)
        return not self.reason

    def _start(self, place: Place, jobs: list[QueuedJob], turn: Turn) -> None:
        needed = set(packs.edits().values()).union(*(job.packs for job in jobs))
        if before := self.helpers.pop(place, None):
            needed |= before.packs
            before.end()
        environment = cards.environment_at(place, 1 + len(self.places))
        cache = turn.executor.cache_type.name, turn.executor.cache_args
        start = StartComfyUI(sys.argv, environment, sorted(needed), *cache, cards.pinnable(len(self.places)))
        self._freeing.pop(place, None)
        self.helpers[place] = Helper(place, start, self.wake)
        log.info("Lockstep starts a helper on %s, to work ahead in the queue.", place.label)


def _left(seconds: float, began: float) -> float:
    """One that is overdue is not thought to be about to end."""
    passed = time.monotonic() - began
    return max(seconds - passed, 0.1 * passed)
