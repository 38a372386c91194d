"""The work of a button, and how it takes its turn in ComfyUI's queue.

As a prompt, it never runs beside a job, ComfyUI's own Cancel reaches it, and it gets a job's models and inputs without
our keeping them.
"""

import asyncio
import copy
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any

from ...parallel.common.aliases import Function, Keywords
from ...parallel.common.errors import Cancelled, LockstepError
from ...parallel.common.watcher import Watcher
from ...parallel.pool.client.comfyui import prompts
from ...parallel.pool.client.comfyui.graph import Prompt, prompt_server
from ...parallel.pool.client.engine import ENGINE
from ...parallel.pool.seams import Feature, Seam, leaning_on

RunNode = Callable[[Keywords], Awaitable[Any]]  # takes the node's inputs, each as a list, and gives its outputs
Visit = Callable[[str, RunNode, Keywords], Awaitable[Any]]  # runs a node in ComfyUI's place, given its id first
_POLL_SECONDS = 0.05


class ButtonTask(Watcher):
    """One press of a button, until its work has ended."""

    def __init__(self, client: str = "") -> None:
        """`client` is the id of the page that has asked, if any."""
        self.doing = ""  # empty while it waits
        self._client = client
        self._prompt_id = str(uuid.uuid4())
        self._number = prompt_server().number  # its place in the queue
        prompt_server().number += 1
        self._is_cancelled = False
        self._visits: dict[str, Visit] = {}  # by node
        self._error: LockstepError | None = None

    def cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        import comfy.model_management

        self._is_cancelled = True
        queue = prompt_server().prompt_queue
        with queue.mutex:
            queue.delete_queue_item(lambda item: item[1] == self._prompt_id)
            if any(item[1] == self._prompt_id for item in queue.currently_running.values()):
                comfy.model_management.interrupt_current_processing()

    def tell(self, doing: str) -> None:
        """Shows in the sidebar what the task is doing. Raises Cancelled."""
        if self._is_cancelled:
            raise Cancelled
        self.doing = doing
        ENGINE.changed()

    async def wait_for_earlier_jobs(self) -> None:
        """For those that are in the queue now. Raises Cancelled."""
        earlier = prompts.queued()
        while earlier & prompts.queued() and not self._is_cancelled:
            await asyncio.sleep(_POLL_SECONDS)
        if self._is_cancelled:
            raise Cancelled

    async def after_the_queue(self, doing: str, work: Callable[[], None]) -> None:
        """For work that needs nothing of ComfyUI's. It runs in a thread, once the queue is empty."""
        while prompt_server().prompt_queue.get_tasks_remaining() and not self._is_cancelled:
            await asyncio.sleep(_POLL_SECONDS)
        self.tell(doing)
        await asyncio.to_thread(work)

    async def in_the_queue(self, graph: Prompt, nodes: Sequence[str], visit: Visit) -> None:
        """Queues the graph as far as those nodes, which `visit` runs. Raises Cancelled, or the error that ended it."""
        graph = copy.deepcopy(graph)
        for node in graph.values():
            node.pop("is_changed", None)  # ComfyUI's note from the graph's last run
        for name in nodes:
            graph[name]["inputs"][prompts.BUTTON_MARK] = self._prompt_id  # no node reads it, but caches do
        self._visits = dict.fromkeys(nodes, visit)
        extra = {prompts.BUTTON_MARK: True, "create_time": int(time.time() * 1000)}
        page = {"client_id": self._client} if self._client else {}
        _QUEUED.add(self._prompt_id, self)
        try:
            prompt_server().prompt_queue.put((self._number, self._prompt_id, graph, extra | page, list(nodes), {}))
            while self._prompt_id in prompts.queued():
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            _QUEUED.remove(self._prompt_id)
        job = prompts.take_out(self._prompt_id)
        if self._error:
            raise self._error
        if job is None or job.outcome == "cancelled":
            raise Cancelled
        if job.outcome == "failed":
            raise LockstepError(job.error)

    async def run_node(self, node: str, run: RunNode, inputs: Keywords) -> Any:
        """Lockstep's own errors are for the sidebar. ComfyUI sees a cancel, and so blames no node of the user's."""
        import comfy.model_management

        try:
            self.tell(self.doing or "preparing")
            visit = self._visits.get(node)
            return await (visit(node, run, inputs) if visit else run(inputs))
        except LockstepError as error:
            self._error = error
            raise comfy.model_management.InterruptProcessingException from None


class _Queued:
    """The buttons' tasks in ComfyUI's queue. ComfyUI's function that runs a node is wrapped while there are any."""

    def __init__(self) -> None:
        self._tasks: dict[str, ButtonTask] = {}
        self._wrapping = ExitStack()

    def add(self, prompt_id: str, task: ButtonTask) -> None:
        if not self._tasks:
            with leaning_on(Feature.MEASURE):
                self._wrapping.enter_context(Seam.RUN_NODE.wrapped(self._run_node))
        self._tasks[prompt_id] = task

    def remove(self, prompt_id: str) -> None:
        del self._tasks[prompt_id]
        if not self._tasks:
            self._wrapping.close()

    async def _run_node(
        self, stock: Function, prompt_id: str, node: str, instance: Any, inputs: Keywords, *args: Any, **kwargs: Any
    ) -> Any:
        def run(inputs: Keywords) -> Awaitable[Any]:
            return stock(prompt_id, node, instance, inputs, *args, **kwargs)

        task = self._tasks.get(prompt_id)
        return await (task.run_node(node, run, inputs) if task else run(inputs))


_QUEUED = _Queued()
