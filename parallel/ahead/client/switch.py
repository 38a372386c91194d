"""This feature's part of Use all GPUs, and all that the rest of Lockstep sees of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...common.aliases import Function
from ...common.specs import Parallel
from ...pool.client.comfyui.features import sparing_the_queue
from ...pool.client.comfyui.graph import prompt_server
from ...pool.client.comfyui.other_cards import OtherCards
from ...pool.client.engine import ENGINE
from ...pool.protocol import Json
from ...pool.seams import Seam
from . import cards
from .dispatcher import Dispatcher
from .lines import card_lines
from .times import Times
from .turns import Turns

_TIMES = Times()  # they outlast a change of the settings


def _status(lines: list[Json], ready: int, reason: str) -> Json:
    is_waiting = prompt_server().prompt_queue.get_tasks_remaining() > 1
    note = f"Jobs go one at a time, because {reason}." if reason and is_waiting else ""
    return {"cards": lines, "ready": ready, "note": note} if lines or note else None


class _RuledOut(OtherCards):
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def status(self) -> Json:
        return _status([], 0, self._reason)


class _WorkingAhead(OtherCards):
    def __init__(self, places: list[cards.Place]) -> None:
        self._told: Json = None
        self.dispatcher = Dispatcher(places, _TIMES, self._tell_of_change)
        self.turns = Turns(self.dispatcher, _TIMES)

    def may_split(self) -> bool:
        with sparing_the_queue("tell whether the other cards are free"):
            return self.turns.may_split()
        return not self.dispatcher.is_working()

    def unload(self) -> None:
        self.dispatcher.free(with_cache=True)

    def stop(self) -> None:
        with self.dispatcher.lock:
            if (turn := self.dispatcher.turn) and self.dispatcher.is_working():
                turn.is_kept = True  # or it would ask for the stopped workers, and fail
            self.dispatcher.halt("Stop was pressed")

    def status(self) -> Json:
        ready = sum(assignment.worked is not None for assignment in list(self.dispatcher.assignments.values()))
        return _status(card_lines(self.dispatcher), ready, self.dispatcher.reason)

    def set_flag(self, stock: Function, name: str, data: Any, *args: Any, **kwargs: Any) -> Any:
        """How /free speaks to the thread of ComfyUI's queue."""
        if data and name in ("unload_models", "free_memory"):
            self.dispatcher.free(with_cache=name == "free_memory")
        return stock(name, data, *args, **kwargs)

    def _tell_of_change(self) -> None:
        if (status := self.status()) != self._told:
            self._told = status
            ENGINE.changed()


@contextmanager
def switched_on(parallel: Parallel) -> Iterator[OtherCards]:
    """Its end is the helpers' end. Raises Outdated."""
    places = cards.places(parallel)
    if len(places) < 2:
        yield OtherCards()
    elif reason := cards.why_no_helpers(parallel):
        yield _RuledOut(reason)
    else:
        Seam.RUN_NODE.check()
        with ExitStack() as stack:
            ahead = _WorkingAhead(places)
            stack.callback(ahead.dispatcher.close)
            stack.enter_context(Seam.RUN_PROMPT.wrapped(ahead.turns.run_prompt))
            stack.enter_context(Seam.SET_FLAG.wrapped(ahead.set_flag, on=prompt_server().prompt_queue))
            ENGINE.listeners.append(ahead.turns.hear_engine)
            stack.callback(ENGINE.listeners.remove, ahead.turns.hear_engine)
            yield ahead
