"""Surrounds each job that ComfyUI runs: gives it a helper's results, decides whether it may split, and times it.

All of this runs in the thread of ComfyUI's queue.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.model_management as management
from comfy_execution.cache_provider import register_cache_provider, unregister_cache_provider

from ...common.aliases import Function
from ...common.swapping import swapped
from ...pool.client.comfyui import other_cards
from ...pool.client.comfyui.features import sparing_the_queue
from ...pool.client.comfyui.graph import prompt_server
from ...pool.client.comfyui.jobs import JOBS
from ...pool.client.comfyui.other_cards import Ran
from ...pool.client.engine import ENGINE
from ...pool.seams import Seam
from ..messages import Graph
from ..values import runs_in_turn
from .dispatcher import Dispatcher, Turn
from .helper import workers_hold_models
from .queued import QueuedJob
from .results import Results
from .times import ALONE, REST, SPLIT, Times, is_loaded

log = logging.getLogger(__name__)


class Turns:
    def __init__(self, dispatcher: Dispatcher, times: Times) -> None:
        self._dispatcher = dispatcher
        self._times = times
        self._refusals = 0  # of the other cards, to samplers and VAEs
        self._was_split: bool | None = None  # the last job that ComfyUI ran itself
        self._is_unloading = False

    async def run_prompt(self, stock: Function, executor: Any, graph: Graph, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            with sparing_the_queue("work ahead beside this job"):
                items = list(prompt_server().prompt_queue.currently_running.values())
                if items and self._dispatcher.turn is None:  # else a node runs a prompt of its own
                    stack.enter_context(self._turn(Turn(QueuedJob(items[0]), executor), graph))
            return await stock(executor, graph, *args, **kwargs)

    def may_split(self) -> bool:
        dispatcher = self._dispatcher
        turn = dispatcher.turn
        if turn is None or turn.has_cards:
            return True
        if not turn.is_kept:
            dispatcher.look_once_filled()
        with dispatcher.lock:
            dispatcher.look()
            if turn.is_kept or dispatcher.is_working():
                self._refusals += 1
                turn.is_kept = True
                return False
            turn.has_cards = True
        dispatcher.take_cards(turn)
        return True

    @contextmanager
    def _turn(self, turn: Turn, graph: Graph) -> Iterator[None]:
        dispatcher = self._dispatcher
        with ExitStack() as stack:
            needs_all_cards = dispatcher.needs_all_cards(turn.job)
            with dispatcher.lock:
                dispatcher.turn = turn
                assignment = dispatcher.assignments.get(turn.job.id)
            results = None
            if assignment and assignment.job.graph == graph:
                results = Results(assignment, turn.executor, graph)
                register_cache_provider(results)
                stack.callback(unregister_cache_provider, results)
            stack.callback(self._end, turn, results)
            stack.enter_context(Seam.RUN_NODE.wrapped(partial(self._run_node, turn, results)))
            if needs_all_cards:
                dispatcher.take_cards(turn)
            dispatcher.wake()
            yield

    async def _run_node(self, turn: Turn, results: Results | None, stock: Function, *args: Any, **kwargs: Any) -> Any:
        """A node that one card cannot hold runs again on all, as it would have without a queue."""
        if results:
            results.close()
        dispatcher = self._dispatcher
        refusals = self._refusals
        try:
            try:
                return await stock(*args, **kwargs)
            except Exception as error:
                if refusals == self._refusals or not management.is_oom(error) or runs_in_turn(args[2]):
                    raise
            log.info("Lockstep runs this job on all cards, for it does not fit on one.")
            dispatcher.too_large.add((turn.job.form, turn.job.size))
            dispatcher.take_cards(turn)
            management.unload_all_models()
            management.soft_empty_cache()
            return await stock(*args, **kwargs)
        finally:
            self._give_cards_back(turn)

    def _give_cards_back(self, turn: Turn) -> None:
        if turn.has_cards and not self._dispatcher.needs_all_cards(turn.job):
            turn.has_cards = False
            self._dispatcher.wake()

    def hear_engine(self) -> None:
        """A sampler that has got the cards may find that they would not help. They are then free while it runs."""
        turn = self._dispatcher.turn
        report = ENGINE.report
        if turn and ENGINE.busy_here and report and report.one_card and report.outcome == "running":
            self._give_cards_back(turn)
            self._dispatcher.look()
            if self._dispatcher.is_working() and workers_hold_models() and not self._is_unloading:
                with swapped(self, "_is_unloading", True):  # for it tells the listeners again
                    ENGINE.unload()

    def _end(self, turn: Turn, results: Results | None) -> None:
        dispatcher = self._dispatcher
        with dispatcher.lock, sparing_the_queue("note how this job has run"):
            dispatcher.turn = None
            dispatcher.wake()
            if assignment := dispatcher.assignments.pop(turn.job.id, None):
                assignment.cancel()
                dispatcher.judge(assignment, is_used=bool(results and results.given_at))
            if results and results.given_at:
                self._end_after_helper(turn, results, results.given_at)
                return
            if turn.is_kept or (turn.had_company and not JOBS.of(turn.job.id)):
                other_cards.note(turn.job.id, Ran(dispatcher.own.label, ahead=False))
            if turn.executor.success and assignment is None:
                self._learn(turn)

    def _end_after_helper(self, turn: Turn, results: Results, given_at: float) -> None:
        assignment = results.assignment
        other_cards.note(turn.job.id, Ran(assignment.place.label, ahead=True))
        results.add_to_history()
        if turn.executor.success:
            self._times.learn(turn.job, assignment.place.label, assignment.seconds, assignment.is_warm)
            self._times.learn(turn.job, REST, time.monotonic() - given_at)

    def _learn(self, turn: Turn) -> None:
        """A job that had the cards and did not use them has shown both of its times."""
        job = turn.job
        seconds = time.monotonic() - turn.began
        was_split = any(run.report.stages or run.report.tiles for run in JOBS.of(job.id))
        is_warm = was_split == self._was_split and is_loaded(job, self._dispatcher.loaded)
        self._was_split = was_split
        self._dispatcher.loaded = job.files
        if not was_split:
            self._times.learn(job, ALONE, seconds, is_warm)
        if not turn.is_kept:
            self._times.learn(job, SPLIT, seconds, is_warm)
