"""What can be told of a job in ComfyUI's queue before it runs."""

import copy
import math
import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import folder_paths
from comfy_execution.graph import get_input_info

import nodes

from ...common.cards import GB
from ...pool.client.comfyui.prompts import BUTTON_MARK
from ..links import sources, with_downstream, with_upstream
from ..messages import Graph, WorkAhead
from ..packs import pack_of_node
from ..values import runs_in_turn

_SHARED_EXTRAS = ("extra_pnginfo", "preview_method")
_MODEL_SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")
_DIMENSIONS = ("steps", "width", "height", "length", "frames", "num_frames", "batch_size")
_NAMES_A_CARD = re.compile(r"(cuda|gpu):[1-9]\d*")


class QueuedJob:
    def __init__(self, item: Sequence[Any]) -> None:
        """`item` is ComfyUI's own, and is never changed here."""
        self.id: str = item[1]
        self.graph: Graph = item[2]
        self._extra = item[3]
        self._outputs = list(item[4])

    @cached_property
    def _needed(self) -> list[str]:
        return with_upstream(self.graph, self._outputs)

    def _class(self, node: str) -> type:
        return nodes.NODE_CLASS_MAPPINGS[self.graph[node]["class_type"]]

    @cached_property
    def _inputs(self) -> list[tuple[str, Any]]:
        return [pair for node in self._needed for pair in self.graph[node]["inputs"].items()]

    @cached_property
    def _texts(self) -> list[str]:
        return [value for _, value in self._inputs if isinstance(value, str)]

    @cached_property
    def form(self) -> tuple[str, ...]:
        """The same for all jobs of one workflow."""
        return tuple(sorted(self.graph[node]["class_type"] for node in self._needed))

    @cached_property
    def size(self) -> tuple[int, ...]:
        """Its steps, sides and so on. Jobs of one form and size take about the same time."""
        numbers = [value for name, value in self._inputs if type(value) is int and "seed" not in name]
        return sum(self.files.values()) // GB, *numbers

    @cached_property
    def bulk(self) -> int:
        """What its time is guessed to be in proportion to, among jobs of one form."""
        numbers = [(name, value) for name, value in self._inputs if name in _DIMENSIONS and type(value) is int]
        return math.prod(max(1, value) for value in dict(sorted(numbers)).values())  # the largest of each name

    @cached_property
    def in_turn(self) -> list[str]:
        return with_downstream(self.graph, [node for node in self._needed if runs_in_turn(self._class(node))])

    @cached_property
    def ahead(self) -> frozenset[str]:
        """The nodes that a helper may run, as far as their classes tell."""
        return frozenset(self._needed).difference(self.in_turn)

    @cached_property
    def packs(self) -> frozenset[str]:
        """Those that a helper needs for it."""
        return frozenset(filter(None, (pack_of_node(self._class(node)) for node in self.ahead)))

    @cached_property
    def files(self) -> dict[str, int]:
        """The bytes of each model's file that it names."""
        folders = [folder for paths, _ in list(folder_paths.folder_names_and_paths.values()) for folder in paths]
        names = [text for text in self._texts if text.lower().endswith(_MODEL_SUFFIXES)]
        paths = [(name, os.path.join(folder, name)) for name in names for folder in folders]
        return {name: os.path.getsize(path) for name, path in paths if os.path.isfile(path)}

    @cached_property
    def has_sampler(self) -> bool:
        """Whether it seems to use one of ComfyUI's own, which the workers may split."""
        return any("MODEL" in getattr(self._class(node), "RETURN_TYPES", ()) for node in self._needed)

    @cached_property
    def uses_other_cards(self) -> bool:
        """Whether it does so by itself: through Lockstep's nodes or buttons, or through another pack's."""
        has_node = any(name.startswith("Lockstep") or "multigpu" in name.lower() for name in self.form)
        return has_node or BUTTON_MARK in self._extra or any(map(_NAMES_A_CARD.fullmatch, self._texts))

    def as_call(self) -> WorkAhead:
        """With copies, for ComfyUI writes in the graph when its turn comes."""
        may_be_lazy = [node for node in self._needed if hasattr(self._class(node), "check_lazy_status")]
        links = [(node, name) for node in may_be_lazy for name in sources(self.graph, node)]
        lazy = [(node, name) for node, name in links if (get_input_info(self._class(node), name)[2] or {}).get("lazy")]
        extra = {name: self._extra[name] for name in _SHARED_EXTRAS if name in self._extra}
        folders = list(folder_paths.folder_names_and_paths.items())
        listed = {name: ([str(path) for path in paths], list(suffixes)) for name, (paths, suffixes) in folders}
        return WorkAhead(self.id, copy.deepcopy(self.graph), extra, self._outputs, self.in_turn, lazy, listed)
