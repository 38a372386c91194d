"""What one rank holds for the drop-in route: models, parcels, and the objects of the present run.

Trouble with a model or a patch is a reply and no error: the client then runs the model as stock ComfyUI does.
"""

import gc
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import comfy.model_management as management
from torch import Tensor, nn

from ...common.errors import Trouble
from ...common.heap import paused_collector, trim_heap
from ...pool.worker.rank import Rank
from ..messages import BeginRun, Deliver, OpenModel, SetAttributes, Upload
from ..parcels import UnsentError
from . import free_memory, streaming
from .forward import ForwardRunner
from .held_model import HeldModel
from .reflection import PatcherView, Reflection, Visit
from .unpacking import Surroundings, Unpacker, map_storages

log = logging.getLogger(__name__)
_MOST = {"model": 2, "vae": 1}  # Wan 2.2 has a pair of models. A helper stays until a sampler's run does not use it


def describe(error: BaseException) -> str:
    log.info("%s", "".join(traceback.format_exception(error)))
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def trouble_from(error: Exception) -> str:
    if isinstance(error, Trouble):
        return str(error)
    if isinstance(error, UnsentError):
        return f"one of its patches uses something that cannot be sent to another process ({error})"
    return f"it does not run on the workers ({describe(error)})"


@dataclass
class WeightGuard:
    changed: bool = False


class ModelStore:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._held: dict[str, HeldModel] = {}  # by identity, with the most recently used last
        self.runners: dict[HeldModel, ForwardRunner] = {}  # of the diffusion models
        self._delivered: dict[str, Any] = {}
        self._uploaded: dict[int, Tensor] = {}
        self._used: set[str] = set()  # keys of delivered parcels, in this run
        self.opened: list[HeldModel] = []  # in this run: the model or the VAE, and then its helpers
        self.reflection = Reflection(rank.device)
        self.placed: list[HeldModel] = []  # those of `opened` that are on the device

    @property
    def held(self) -> list[HeldModel]:
        return list(self._held.values())

    @property
    def pinned(self) -> int:
        return int(getattr(management, "TOTAL_PINNED_MEMORY", 0))

    def begin(self, call: BeginRun) -> list[str]:
        self.opened = []
        self.placed = []
        self.reflection = Reflection(self._rank.device, self.reflection)
        return [*self._delivered, *(held.key for held in self.held)]

    def upload(self, call: Upload) -> None:
        self._uploaded |= call.storages

    def deliver(self, call: Deliver) -> str:
        uploaded = self._uploaded
        self._uploaded = {}
        try:
            around = Surroundings(self._rank.device, map_storages(call.storages, uploaded))
            self._delivered[call.key] = Unpacker(call.parcel, around).load()
        except Exception as error:
            return f"the workers cannot read its weights or its patches ({describe(error)})"
        finally:
            self.reflection.restore()
        return ""

    def use(self, key: str) -> Any:
        self._used.add(key)
        return self._delivered[key]

    def open(self, call: OpenModel) -> str:
        skeleton = self._delivered.pop(call.skeleton, None)
        if call.identity not in self._held or self._held[call.identity].key != call.skeleton:
            alike = [identity for identity, held in self._held.items() if held.role == call.role]
            oldest = alike[: max(0, len(alike) + 1 - _MOST.get(call.role, len(alike) + 1))]
            self._evict([call.identity] if call.identity in self._held else oldest)
            try:
                self._held[call.identity] = HeldModel(call, skeleton, self._rank.device)
            except Exception as error:
                return f"the workers cannot build it ({describe(error)})"
        held = self._held[call.identity] = self._held.pop(call.identity)
        self.opened.append(held)
        patcher = held.patcher
        if call.role == "model":
            if held not in self.runners:
                self.runners[held] = ForwardRunner(held, self._rank)
            splitter = self.runners[held].splitter
            self.reflection.around.forward_of = splitter.forward_of
            patcher = PatcherView(patcher, lambda own: free_memory.least(splitter.scope, own))
            vars(held.patcher.model)["current_patcher"] = patcher
        self.reflection.add_layers(held.layers, patcher)
        return ""

    def set_attributes(self, call: SetAttributes) -> str:
        def finish_setup(layers: list[nn.Module]) -> None:
            held = next(held for held in self.opened if held.layers[0] is layers[0])
            held.finish_setup(call.digest)
            if held in self.runners:
                self.runners[held].survey()

        try:
            with paused_collector():
                self.reflection.set_attributes(call.attributes, finish_setup)
        except Exception as error:
            self.forget_opened()
            return f"the workers cannot read what nodes have put on it ({describe(error)})"
        return ""

    @contextmanager
    def guarding_weights(self, visit: Visit) -> Iterator[WeightGuard]:
        """A patch may write to a weight as it runs. ComfyUI's own would lack that, so this copy is then given up."""
        guard = WeightGuard()
        held = self.opened[0]
        watch = held.watch if visit.has_foreign_code else None
        try:
            yield guard
        finally:
            if watch and watch.changed():
                guard.changed = True
                held.key = ""

    def forget_opened(self) -> None:
        """For models that are no longer what their keys say."""
        opened = self.opened
        self.opened = []
        self.placed = []
        self._evict([identity for identity, held in self._held.items() if held in opened])

    def end(self) -> None:
        for held in self.opened:
            held.end_run()
        if self.opened:
            wanted = self._used | {held.patches_key for held in self.held}
            self._delivered = {key: content for key, content in self._delivered.items() if key in wanted}
        if self.opened and self.opened[0].role == "model":
            self._evict([key for key, held in self._held.items() if held.role == "helper" and held not in self.opened])
        self.opened = []
        self.placed = []
        self._used = set()
        self._uploaded = {}
        self.reflection = Reflection(self._rank.device)
        streaming.clean_up()
        management.soft_empty_cache()

    def free(self, size: float, spare: HeldModel | None = None) -> None:
        """A VAE goes first, and then the least recently used model."""
        for held in sorted(self.held, key=lambda held: held.role != "vae"):
            if size > 0 and held is not spare:
                before = held.nbytes
                if held in self.runners:
                    self.runners[held].compiler.drop_graphs()
                held.free(size)
                size -= before - held.nbytes
                self.placed = [other for other in self.placed if other is not held]
        management.soft_empty_cache()

    def unload(self) -> None:
        management.free_memory(1e30, self._rank.device)  # unload_all_models would open every card
        self._delivered.clear()
        self._evict(list(self._held))

    def _evict(self, identities: list[str]) -> None:
        for identity in identities:
            if runner := self.runners.pop(self._held[identity], None):
                runner.compiler.drop_graphs()
            self._held.pop(identity).unload()
        if identities:
            gc.collect()  # hooks make cycles
            management.soft_empty_cache()
            trim_heap()
