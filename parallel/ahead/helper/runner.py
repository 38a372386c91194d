"""Runs the part of a job that may run ahead, with ComfyUI's own executor. Its cache lasts from job to job."""

import asyncio
import copy
import gc
import time
from contextlib import ExitStack
from typing import Any

import comfy.model_management as management
import comfy.utils
import execution
import folder_paths
import numpy
import torch
from comfy_execution.cache_provider import CacheProvider, register_cache_provider
from comfy_execution.graph import DynamicPrompt
from server import PromptServer

import nodes

from ...common.aliases import Function, Keywords
from ...common.errors import Cancelled, InputError
from ...pool.messages import Advanced, Preview
from ...pool.seams import Seam
from ...pool.worker.connection import Connection
from .. import packs
from ..links import with_downstream, with_upstream
from ..messages import Graph, Stamps, StartComfyUI, WorkAhead, Worked
from ..values import changed_file, fingerprint, is_plain, runs_in_turn
from . import frontier
from .effects import Effects
from .pulse import Pulse

_TIDY_SECONDS = 10  # as in ComfyUI
_MAX_STAMPS = 200_000


class _AbsentNode:
    """Stands for the nodes of packs that are not imported, so that those which read the prompt get all of it."""

    RETURN_TYPES = ()

    @classmethod
    def INPUT_TYPES(cls) -> Keywords:
        return {}


class Runner(CacheProvider):
    """It provides nothing. As a provider it hears of a prompt's end while the cache still knows that prompt's nodes."""

    def __init__(self, start: StartComfyUI, connection: Connection, pulse: Pulse) -> None:
        cache = {"cache_type": execution.CacheType[start.cache_type], "cache_args": start.cache_args}
        self._executor = execution.PromptExecutor(PromptServer.instance, **cache)
        self._connection = connection
        self._pulse = pulse
        self._effects = Effects()
        self._with_effects: set[str] = set()  # the classes whose nodes have had to be stopped
        self._read: dict[str, Stamps] = {}  # by what a node was given, for as long as its result may be cached
        self._graph: Graph = {}
        self._node = ""  # that runs, or ran last
        self._entries: dict[str, Any] = {}  # of the cache, by node
        self._tidied = time.monotonic()
        self._seams = ExitStack()
        self._seams.enter_context(Seam.RUN_NODE.wrapped(self._run_node))
        comfy.utils.set_progress_bar_global_hook(self._advance)
        register_cache_provider(self)

    def work(self, job: WorkAhead) -> Worked:
        """Raises Cancelled, or InputError if ComfyUI must run the job itself."""
        folder_paths.folder_names_and_paths |= {
            name: (paths, set(suffixes)) for name, (paths, suffixes) in job.folders.items()
        }
        self._graph = job.graph
        self._pulse.progressed()
        self._pulse.is_working = True
        try:
            ahead = self._nodes_ahead(job)
            if changed_file(self._stamps(ahead)) or sum(map(len, self._read.values())) > _MAX_STAMPS:
                self.free(with_cache=True)
            return self._run(job, ahead)
        finally:
            self._pulse.is_working = False
            self._entries = {}

    def _nodes_ahead(self, job: WorkAhead) -> list[str]:
        """Leaves out those that ComfyUI would never cache: their IS_CHANGED gives NaN, or never the same twice."""
        ahead = [node for node in with_upstream(job.graph, job.outputs) if node not in job.in_turn]
        for node in job.graph.values():
            nodes.NODE_CLASS_MAPPINGS.setdefault(node["class_type"], _AbsentNode)
        for name in (job.graph[node]["class_type"] for node in ahead):
            if nodes.NODE_CLASS_MAPPINGS[name] is _AbsentNode:
                raise InputError(f"the node {name} did not load on another card")
        first = asyncio.run(_fingerprints(job.prompt_id, copy.deepcopy(job.graph), ahead))
        second = asyncio.run(_fingerprints(job.prompt_id, job.graph, ahead))
        return _without(job.graph, ahead, [node for node in ahead if not first[node] or first[node] != second[node]])

    def _run(self, job: WorkAhead, ahead: list[str]) -> Worked:
        graph = job.graph
        ahead = _without(graph, ahead, [node for node in ahead if graph[node]["class_type"] in self._with_effects])
        targets = frontier.targets(job, graph.keys() - ahead)
        if not targets:
            raise InputError("the whole workflow must run in its turn")
        asyncio.run(_validate(job.prompt_id, graph, targets))
        before = repr((_inputs_of(graph), job.extra))
        self._effects.has_stopped = False
        self._executor.execute(graph, job.prompt_id, job.extra, targets)
        if self._connection.cancelled():
            raise Cancelled
        if repr((_inputs_of(graph), job.extra)) != before:
            raise InputError("a node changes the workflow that is saved with the result")
        if self._effects.has_stopped:
            return self._run(job, ahead)
        if not self._executor.success:
            raise InputError(f"the node {graph.get(self._node, {}).get('class_type')} failed on another card")
        entries = {node: self._entries[node] for node in with_upstream(graph, targets) if node in self._entries}
        ui = {node: entry.ui for node, entry in entries.items() if entry.ui}
        if not is_plain(ui, with_tensors=False):
            raise InputError("a node shows something that cannot be sent")
        fingerprints = {node: fingerprint(graph[node].get("is_changed")) for node in ahead}
        outputs = frontier.plain_outputs(graph, targets, entries)
        return Worked(outputs, ui, frontier.previews(ui), fingerprints, self._stamps(ahead), packs.edits())

    def _key(self, node: str) -> str:
        return repr([self._graph[node].get(part) for part in ("class_type", "inputs", "is_changed")])

    def _stamps(self, ahead: list[str]) -> Stamps:
        return {path: then for node in ahead for path, then in self._read.get(self._key(node), {}).items()}

    async def _run_node(
        self, stock: Function, prompt_id: str, node: str, instance: Any, inputs: Keywords, *args: Any, **kwargs: Any
    ) -> Any:
        if (maker := node.partition(".")[0]) in self._graph:  # a node that another has made stands for its maker
            self._node = maker
        self._advance(0, 0)
        try:
            if runs_in_turn(instance):
                self._effects.stop_node()
            with self._effects.of_node(inputs, self._read.setdefault(self._key(self._node), {})):
                return await stock(prompt_id, node, instance, inputs, *args, **kwargs)
        finally:
            if self._effects.has_stopped:
                self._with_effects.add(self._graph[self._node]["class_type"])

    def _advance(self, done: float, total: float, preview: Any = None, *_: Any, **__: Any) -> None:
        management.throw_exception_if_processing_interrupted()
        self._pulse.progressed()
        if preview:
            self._connection.send(Preview(torch.from_numpy(numpy.array(preview[1].convert("RGB"))), preview[0]))
        self._connection.send(Advanced(self._node, int(done), int(total)))

    async def on_lookup(self, context: Any) -> None:
        return None

    async def on_store(self, context: Any, value: Any) -> None:
        return None

    def should_cache(self, *_: Any, **__: Any) -> bool:
        return False

    def on_prompt_end(self, prompt_id: str) -> None:
        cache = self._executor.caches.outputs
        self._entries = {node: entry for node in self._graph if (entry := cache.get_local(node))}

    def free(self, with_cache: bool) -> None:
        management.unload_all_models()
        if with_cache:
            self._executor.reset()
            self._read.clear()
        self._tidied = -_TIDY_SECONDS
        self.tidy()

    def tidy(self) -> None:
        if time.monotonic() - self._tidied >= _TIDY_SECONDS:
            gc.collect()
            management.soft_empty_cache()
            self._tidied = time.monotonic()


def _without(graph: Graph, ahead: list[str], in_turn: list[str]) -> list[str]:
    later = set(with_downstream(graph, in_turn))
    return [node for node in ahead if node not in later]


def _inputs_of(graph: Graph) -> Graph:
    return {name: {key: value for key, value in node.items() if key != "is_changed"} for name, node in graph.items()}


async def _fingerprints(prompt_id: str, graph: Graph, ahead: list[str]) -> dict[str, str | None]:
    """ComfyUI notes each answer in the graph, and does not ask again."""
    cache = execution.IsChangedCache(prompt_id, DynamicPrompt(graph), None)
    return {node: fingerprint(await cache.get(node)) for node in ahead}


async def _validate(prompt_id: str, graph: Graph, targets: list[str]) -> None:
    """A sampler would silently take another scheduler in the place of one that a missing pack adds."""
    validated: Keywords = {}
    for node in targets:
        try:
            is_valid = (await execution.validate_inputs(prompt_id, graph, node, validated))[0]
        except Exception:
            is_valid = False
        if not is_valid:
            raise InputError("an input is not valid on another card")
