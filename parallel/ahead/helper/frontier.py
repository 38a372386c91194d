"""A job's frontier: the last nodes that may run ahead and whose outputs are plain data."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import folder_paths

import nodes

from ...common.aliases import Config
from ..links import reached, sources
from ..messages import Graph, WorkAhead
from ..values import is_plain

_NEVER_PLAIN = {"MODEL", "CLIP", "VAE", "CLIP_VISION", "CONTROL_NET", "UPSCALE_MODEL", "GUIDER", "SAMPLER", "VIDEO"}


def targets(job: WorkAhead, in_turn: Collection[str]) -> list[str]:
    """The nodes to run, as far as their classes tell. What a lazy input may never ask for is left to ComfyUI."""

    def is_target(node: str) -> bool:
        kind = nodes.NODE_CLASS_MAPPINGS[job.graph[node]["class_type"]]
        return node not in in_turn and _NEVER_PLAIN.isdisjoint(map(str, kind.RETURN_TYPES))

    def needed_by(node: str) -> list[str]:
        links = {} if is_target(node) else sources(job.graph, node)
        return [source for name, source in links.items() if (node, name) not in job.lazy]

    return list(filter(is_target, reached(job.outputs, needed_by)))


def plain_outputs(graph: Graph, targets: list[str], entries: dict[str, Any]) -> dict[str, list]:
    """From the cache's entries, by node. Numbers and text are small, so every node's go along."""

    def is_sendable(node: str) -> bool:
        return node in entries and is_plain(entries[node].outputs)

    visited = reached(targets, lambda node: () if is_sendable(node) else sources(graph, node).values())
    frontier = filter(is_sendable, visited)
    small = [node for node, entry in entries.items() if is_plain(entry.outputs, with_tensors=False)]
    return {node: entries[node].outputs for node in (*frontier, *small)}


def previews(ui: dict[str, Config]) -> dict[str, bytes]:
    """The files in the temp folder that those results name."""
    found = {}
    for item in _items(ui):
        if item.get("type") == "temp":
            name = os.path.join(item.get("subfolder", ""), item.get("filename", ""))
            with suppress(OSError):
                found[name] = Path(folder_paths.get_temp_directory(), name).read_bytes()
    return found


def _items(ui: dict[str, Config]) -> Iterator[Config]:
    for result in ui.values():
        for values in result["output"].values():
            yield from (value for value in values if isinstance(value, dict))
