"""What one rank holds for the drop-in route: models, pickles, and the objects of the present run.

Trouble with a model or a patch is a reply and no error: the client then runs the model as stock ComfyUI does.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management as management
from torch import Tensor, nn

from ...common.heap import paused_collector, trim_heap
from ...pool.worker.rank import Rank
from ..lending import Lender
from ..messages import BeginRun, Deliver, OpenModel, Pickled, SetAttributes, Upload
from ..pickles import PACK_MODULES
from . import free_memory, streaming
from .forward import ForwardRunner
from .meeting import describe
from .received import PatcherView, ReceivedObjects, UnpackedCall
from .unpacking import Surroundings, Unpacker, map_storages
from .worker_model import WorkerModel

_MOST = {"model": 2, "vae": 1}  # Wan 2.2 has a pair of models. A helper stays until a sampler's run does not use it


class ModelStore:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._models: dict[str, WorkerModel] = {}  # by identity, with the most recently used last
        self.runners: dict[WorkerModel, ForwardRunner] = {}  # of the diffusion models
        self._delivered: dict[str, Any] = {}
        self._uploaded: dict[int, Tensor] = {}
        self.lender = Lender()
        self._used: set[str] = set()  # keys of delivered pickles, in this run
        self.opened: list[WorkerModel] = []  # in this run: the model or the VAE, and then its helpers
        self.received = ReceivedObjects(rank.device)
        self.placed: list[WorkerModel] = []  # those of `opened` that are on the device

    @property
    def models(self) -> list[WorkerModel]:
        return list(self._models.values())

    @property
    def pinned(self) -> int:
        return int(getattr(management, "TOTAL_PINNED_MEMORY", 0))

    def begin(self, call: BeginRun) -> list[str]:
        self.opened = []
        self.placed = []
        self.received = ReceivedObjects(self._rank.device, self.received)
        return [*self._delivered, *(model.key for model in self.models)]

    def upload(self, call: Upload) -> None:
        self._uploaded |= call.storages

    def deliver(self, call: Deliver) -> str:
        uploaded = self._uploaded
        self._uploaded = {}
        try:
            around = Surroundings(self._rank.device, map_storages(call.storages, uploaded))
            self._delivered[call.key] = Unpacker(call.pickled, around).load()
        except Exception as error:
            return f"the workers cannot read its weights or its patches ({describe(error)})"
        finally:
            self.received.restore()
        return ""

    def use(self, key: str) -> Any:
        self._used.add(key)
        return self._delivered[key]

    def open(self, call: OpenModel) -> str:
        skeleton = self._delivered.pop(call.skeleton, None)
        if call.identity not in self._models or self._models[call.identity].key != call.skeleton:
            alike = [identity for identity, model in self._models.items() if model.role == call.role]
            oldest = alike[: max(0, len(alike) + 1 - _MOST.get(call.role, len(alike) + 1))]
            self._evict([call.identity] if call.identity in self._models else oldest)
            try:
                self._models[call.identity] = WorkerModel(call, skeleton, self._rank.device)
            except Exception as error:
                return f"the workers cannot build it ({describe(error)})"
        model = self._models[call.identity] = self._models.pop(call.identity)
        self.opened.append(model)
        patcher = model.patcher
        if call.role == "model":
            if model not in self.runners:
                self.runners[model] = ForwardRunner(model, self._rank)
            splitter = self.runners[model].splitter
            self.received.around.forward_of = splitter.forward_of
            patcher = PatcherView(patcher, lambda own: free_memory.least(splitter.scope, own))
            vars(model.patcher.model)["current_patcher"] = patcher
        self.received.add_layers(model.layers, patcher)
        return ""

    def set_attributes(self, call: SetAttributes) -> str:
        def finish_setup(layers: list[nn.Module]) -> None:
            model = next(model for model in self.opened if model.layers[0] is layers[0])
            model.finish_setup(call.digest)
            if model in self.runners:
                self.runners[model].survey()

        try:
            with paused_collector():
                self.received.set_attributes(call.attributes, finish_setup)
        except Exception as error:
            self.forget_opened()
            return f"the workers cannot read what nodes have put on it ({describe(error)})"
        return ""

    @contextmanager
    def unpacked(self, pickled: Pickled) -> Iterator[UnpackedCall]:
        with self.received.unpacked(pickled) as call:
            if call.has_foreign_code:
                self.opened[0].watch_weights()
            yield call

    def forget_opened(self) -> None:
        """For models that are no longer what their keys say."""
        opened = self.opened
        self.opened = []
        self.placed = []
        self._evict([identity for identity, model in self._models.items() if model in opened])

    def end(self) -> None:
        for model in self.opened:
            model.end_run()
        if self.opened:
            wanted = self._used | {model.patches_key for model in self.models}
            self._delivered = {key: content for key, content in self._delivered.items() if key in wanted}
        if self.opened and self.opened[0].role == "model":
            self._evict(
                [key for key, model in self._models.items() if model.role == "helper" and model not in self.opened]
            )
        self.opened = []
        self.placed = []
        self._used = set()
        self.lender = Lender()
        self._uploaded = {}
        self.received = ReceivedObjects(self._rank.device)
        streaming.clean_up()
        management.soft_empty_cache()

    def free(self, size: float, spare: WorkerModel | None = None) -> None:
        """A VAE goes first, and then the least recently used model."""
        for model in sorted(self.models, key=lambda model: model.role != "vae"):
            if size > 0 and model is not spare:
                before = model.nbytes
                if model in self.runners:
                    self.runners[model].compiler.drop_graphs()
                model.free(size)
                size -= before - model.nbytes
                self.placed = [other for other in self.placed if other is not model]
        management.soft_empty_cache()

    def unload(self) -> None:
        management.free_memory(1e30, self._rank.device)  # unload_all_models would open every card
        self._delivered.clear()
        PACK_MODULES.clear()
        self._evict(list(self._models))

    def _evict(self, identities: list[str]) -> None:
        for identity in identities:
            if self._models[identity] in self.runners:  # no name here may keep either past the collection
                self.runners.pop(self._models[identity]).compiler.drop_graphs()
            self._models.pop(identity).unload()
        if identities:
            gc.collect()  # hooks make cycles
            management.soft_empty_cache()
            trim_heap()
