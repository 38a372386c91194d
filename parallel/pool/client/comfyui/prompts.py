"""The user's jobs, as ComfyUI's queue and history have them. Nothing is kept here, so nothing can go stale."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ....common.aliases import Config
from .graph import GraphNode, Prompt, prompt_server

BUTTON_MARK = "lockstep_errand"  # marks, in a prompt's extra data and its nodes' inputs, the work of a button
_OUTCOMES = {"execution_success": "done", "execution_interrupted": "cancelled"}


@dataclass(frozen=True)
class UserJob:
    id: str
    graph: Prompt
    extra: Config
    outputs: Sequence[str]
    events: dict[str, Config] = field(default_factory=dict)  # ComfyUI's, by name and in order. None while it runs

    @property
    def outcome(self) -> str:
        return _OUTCOMES.get(list(self.events)[-1], "failed") if self.events else "running"

    @property
    def began(self) -> float:
        """It and `ended` are 0 while the job runs."""
        return next((event["timestamp"] / 1000 for event in self.events.values()), 0.0)

    @property
    def ended(self) -> float:
        return next((event["timestamp"] / 1000 for event in reversed(self.events.values())), 0.0)

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    @property
    def error(self) -> str:
        return self.events.get("execution_error", {}).get("exception_message", "").strip()

    @property
    def failed_node(self) -> GraphNode | None:
        node = self.events.get("execution_error", {}).get("node_id")
        return self.place(node) if node in self.graph else None

    @property
    def workflow(self) -> str | None:
        """The id of the page's workflow. The caller of /prompt may have put anything in its place."""
        try:
            return str(self.extra["extra_pnginfo"]["workflow"]["id"])
        except (LookupError, TypeError):
            return None

    def place(self, node: str) -> GraphNode:
        return GraphNode(self.id, self.graph, node)

    def needed(self) -> list[GraphNode]:
        """Its outputs, and the nodes that they depend on."""
        needed = {place.node for output in self.outputs for place in self.place(output).upstream()}
        needed.update(self.outputs)
        return [self.place(node) for node in self.graph if node in needed]

    def uncached(self) -> list[GraphNode]:
        """The nodes that it needed, and that ComfyUI's cache did not answer for."""
        cached = self.events.get("execution_cached", {}).get("nodes", ())
        return [place for place in self.needed() if place.node not in cached]


def _job(item: Sequence[Any], messages: Sequence[tuple[str, Config]] = ()) -> UserJob:
    return UserJob(item[1], item[2], item[3], item[4], dict(messages))


def latest_first() -> Iterator[UserJob]:
    """The running job, and then those in the history."""
    server = prompt_server()
    if server is None:
        return
    queue = server.prompt_queue
    with queue.mutex:
        running = list(queue.currently_running.values())
        history = list(queue.history.values())
    for item in running:
        if BUTTON_MARK not in item[3]:
            yield _job(item)
    for entry in reversed(history):
        if BUTTON_MARK not in entry["prompt"][3]:
            yield _job(entry["prompt"], entry["status"]["messages"])


def running() -> UserJob | None:
    job = next(latest_first(), None)
    return job if job and job.outcome == "running" else None


def last_ended() -> str:
    """The id of the last job that has ended, in whichever way."""
    return next((job.id for job in latest_first() if job.outcome != "running"), "")


def queued() -> set[str]:
    """The ids of the prompts that are running or waiting."""
    return {item[1] for items in prompt_server().prompt_queue.get_current_queue_volatile() for item in items}


def take_out(prompt_id: str) -> UserJob | None:
    """Removes a prompt from the history, and gives it. None if it never ran."""
    queue = prompt_server().prompt_queue
    entry = queue.get_history(prompt_id).get(prompt_id)
    queue.delete_history_item(prompt_id)
    return _job(entry["prompt"], entry["status"]["messages"]) if entry else None
