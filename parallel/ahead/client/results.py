"""Gives ComfyUI a helper's results when their job's turn has come, as a provider of its cache.

ComfyUI asks for every node that it has not cached itself, before it runs any. The first question about a node of the
helper's waits for it, while the page sees its progress. If there are no results, or they are no longer right, ComfyUI
just runs the job.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
from comfy.cli_args import args
from comfy_execution.cache_provider import CacheProvider, CacheValue
from comfy_execution.progress import get_progress_state
from PIL import Image

from ...common.aliases import Config
from ...pool.client.comfyui.graph import prompt_server
from ...pool.client.engine import Progress
from .. import packs
from ..messages import Graph, Worked
from ..values import changed_file, fingerprint, is_plain
from .helper import Assignment

_POLL_SECONDS = 0.05


class Results(CacheProvider):
    def __init__(self, assignment: Assignment, executor: Any, graph: Graph) -> None:
        """`graph` is the one that the executor runs, in which it notes what each IS_CHANGED gives."""
        self.assignment = assignment
        self.given_at: float | None = None  # when ComfyUI got them
        self._executor = executor
        self._graph = graph
        self._is_asked = False
        self._worked: Worked | None = None
        self._shown: dict[str, Config] = {}  # the `ui` of nodes that ComfyUI has skipped

    async def on_lookup(self, context: Any) -> CacheValue | None:
        node = context.node_id
        if not self._is_asked and node in self.assignment.job.ahead:
            self._is_asked = True
            self._worked = self._receive()
        worked = self._worked
        if worked is None:
            return None
        if node in worked.ui and node not in self._shown:
            self._shown[node] = worked.ui[node]
            self._tell("executed", node, output=worked.ui[node]["output"])
        return CacheValue(worked.outputs[node], worked.ui.get(node)) if node in worked.outputs else None

    async def on_store(self, context: Any, value: Any) -> None:
        return None

    def should_cache(self, context: Any, value: Any = None) -> bool:
        return value is None

    def close(self) -> None:
        """Call it when the first node runs, which may run a prompt of its own with the same ids."""
        self._is_asked = True
        self._worked = None

    def add_to_history(self) -> None:
        history = self._executor.history_result
        for part, key in (("outputs", "output"), ("meta", "meta")):
            history[part] = {node: ui[key] for node, ui in self._shown.items()} | history[part]

    def _receive(self) -> Worked | None:
        assignment = self.assignment
        self._wait()
        worked, assignment.worked = assignment.worked, None
        if worked is None:
            return None
        assignment.trouble = self._why_stale(worked)
        if assignment.trouble:
            return None
        for name, content in worked.previews.items():
            path = Path(folder_paths.get_temp_directory(), name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError), path.open("xb") as file:
                file.write(content)
        self.given_at = time.monotonic()
        return worked

    def _wait(self) -> None:
        """A cancel ends the wait. ComfyUI then sees it too, before its first node."""
        shown = Progress()
        while not self.assignment.ended.wait(_POLL_SECONDS):
            if comfy.model_management.processing_interrupted():
                self.assignment.cancel()
                return
            if (step := self.assignment.step) != shown:
                self._show(shown, step)
                shown = step
        self._show(shown, Progress())

    def _show(self, before: Progress, now: Progress) -> None:
        progress = get_progress_state()
        node = now.phase
        if before.phase and before.phase != node:
            progress.finish_progress(before.phase)
        if node and before.phase != node:
            progress.start_progress(node)
            self._tell("executing", node)
        if now.total:
            picture, self.assignment.picture = self.assignment.picture, None
            preview = picture and (picture[1], Image.fromarray(picture[0].numpy()), args.preview_size)
            progress.update_progress(node, now.done, now.total, preview)
            self._tell("progress", node, value=now.done, max=now.total)

    def _tell(self, event: str, node: str, **details: Any) -> None:
        server = prompt_server()
        if server.client_id is not None or event == "progress":  # as ComfyUI has it
            about = {"node": node, "display_node": node, "prompt_id": self.assignment.job.id}
            server.send_sync(event, about | details, server.client_id)

    def _why_stale(self, worked: Worked) -> str:
        """Why ComfyUI would now get other results. It completes "because", or is empty."""
        graph = self._graph
        for node, then in worked.fingerprints.items():
            if fingerprint(graph[node].get("is_changed")) != then:
                return f"what the node {graph[node]['class_type']} reads changes from job to job"
        if path := changed_file(worked.stamps):
            return f"a node reads {os.path.basename(path)}, which changes from job to job"
        for node, outputs in worked.outputs.items():
            own = self._executor.caches.outputs.get_local(node)
            if own and is_plain([own.outputs, outputs], with_tensors=False) and own.outputs != outputs:
                return f"the node {graph[node]['class_type']} gives another result each time that it runs"
        for edit, pack in packs.edits().items():
            if edit not in worked.edits:
                return f"{pack} has changed ComfyUI's code while it ran"
        return ""
