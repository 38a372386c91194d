"""The sidebar's line for each card, with its job and progress."""

from comfy_execution.progress import NodeState, get_progress_state

from ...pool.client.comfyui.graph import GraphNode
from ...pool.client.engine import Progress
from ...pool.protocol import Json
from .cards import Place
from .dispatcher import Dispatcher
from .queued import QueuedJob

_DOING = {"starting": "Getting ready to take jobs", "freeing": "Freeing its memory"}
_RUNNING = "The running job"


def _line(place: Place, doing: str, job: QueuedJob | None = None, step: Progress | None = None) -> Json:
    node, done, total = step or Progress()
    title = GraphNode(job.id, job.graph, node).title if job and node in job.graph else ""
    prompt_id = job.id if job else None
    return {"card": place.label, "doing": doing, "job": prompt_id, "node": title, "done": done, "total": total}


def _own_step() -> Progress:
    for node, state in list(get_progress_state().nodes.items()):
        if state["state"] is NodeState.Running:
            return Progress(node, int(state["value"]), int(state["max"]) if state["max"] > 1 else 0)
    return Progress()


def _own_line(dispatcher: Dispatcher) -> Json:
    turn = dispatcher.turn
    if turn is None:
        return _line(dispatcher.own, "No job")
    awaited = dispatcher.assignments.get(turn.job.id)
    if awaited and not awaited.ended.is_set():
        return _line(dispatcher.own, f"Waiting for {awaited.place.label}")
    return _line(dispatcher.own, _RUNNING, turn.job, _own_step())


def _helpers_line(dispatcher: Dispatcher, place: Place) -> Json:
    helper = dispatcher.helpers.get(place)
    assignment = helper and helper.assignment
    turn = dispatcher.turn
    if assignment and not assignment.cancelled():
        order = [job.id for job in dispatcher.waiting]
        job = assignment.job
        doing = f"Waiting job {order.index(job.id) + 1}" if job.id in order else "A waiting job"
        return _line(place, _RUNNING if turn and turn.job.id == job.id else doing, job, assignment.step)
    if helper and helper.doing in _DOING:
        return _line(place, _DOING[helper.doing])
    return _line(place, _RUNNING, turn.job, _own_step()) if turn and turn.has_cards else _line(place, "No job")


def card_lines(dispatcher: Dispatcher) -> list[Json]:
    """None while there is no helper. It takes no lock, so that the page never waits."""
    if not dispatcher.helpers:
        return []
    return [_own_line(dispatcher), *(_helpers_line(dispatcher, place) for place in dispatcher.places)]
