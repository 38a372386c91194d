"""What one rank holds in memory between jobs: up to two transformers, and one folder's other parts.

When a job needs room, the text encoders go first and then the transformer that the job does not use.
"""

import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from ...common.checkpoint import stamp
from ...common.heap import trim_heap
from ...common.ram import ram
from ...common.specs import Lora, Model
from ...context.exchange import Group
from ..families import FAMILIES
from ..families.catalog import open_source
from ..files.folder import Folder
from ..files.lora import patches_for
from ..files.patch import Patch
from ..files.peft import lora_files
from ..files.source import TORCH_DTYPES
from ..messages import Load, PartsSpec
from .components import Components
from .denoiser import Denoiser
from .placement import write_quantized
from .stopwatch import Stopwatch

_MAX_TRANSFORMERS = 2


class Residents:
    def __init__(self, device: torch.device, tick: Callable[[], None]) -> None:
        self.device = device
        self._tick = tick
        self.budget = float("inf")
        self.denoisers: dict[Model, Denoiser] = {}  # the most recently used last
        self.working = 0.0  # what the job's steps need beside the weights
        self.parts: Components | None = None
        self._opened: PartsSpec | None = None
        self._rehearsed: set[PartsSpec] = set()  # the folders that have passed their rehearsal
        self._base: Sequence[Patch] = ()  # the job's own patches, routed
        self._resident = False

    @property
    def nbytes(self) -> int:
        return sum(denoiser.nbytes for denoiser in self.denoisers.values()) + (self.parts.nbytes if self.parts else 0)

    def open(self, spec: PartsSpec) -> Components:
        if self.parts is None or self._opened != spec:
            if self.parts and self._opened and self.parts.rehearsed:
                self._rehearsed.add(self._opened)
            folder = Folder.open(spec.path)
            dtype = TORCH_DTYPES[spec.dtype]
            self.parts = Components(folder, dtype, spec.quantize, self.device, lambda: self.budget - self.nbytes)
            self._opened = spec
            self.parts.rehearsed = spec in self._rehearsed
            self._collect()
        return self.parts

    def make_room(self, need: float, spare: int = 1) -> None:
        """Frees what it can until `need` more bytes fit. The last `spare` transformers stay."""
        host = ram()  # an encoder that runs layer by layer takes RAM instead
        if self.parts and (self.nbytes + need > self.budget or host.available < host.total / 8):
            self.parts.drop(keep=("scheduler",))
            self._collect()
        self.evict_for(need, spare)

    def evict_for(self, need: float, spare: int = 0) -> None:
        while len(self.denoisers) > spare and self.nbytes + need > self.budget:
            self._evict(next(iter(self.denoisers)))

    def free(self, size: float) -> None:
        self.make_room(self.budget - self.nbytes + size, spare=0)

    def unload(self) -> None:
        for denoiser in self.denoisers.values():
            denoiser.compiler.drop_graphs()
        self.denoisers = {}
        self._base = ()
        if self.parts:
            self.parts.drop()
        self._collect()

    def trim(self) -> None:
        """Gives the memory that a job worked in back to the card, for ComfyUI cannot see into our allocator."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _evict(self, model: Model) -> None:
        self.denoisers.pop(model).compiler.drop_graphs()
        self._collect()

    def _collect(self) -> None:
        gc.collect()  # hooks and wrapped forwards make cycles
        self.trim()
        trim_heap()

    def write_quantized(self, model: Model, folder: Path, tick: Callable[[], None]) -> None:
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir()
        write_quantized(open_source(Path(model.path), FAMILIES[model.family]), model, self.device, folder, tick)

    def load(self, call: Load, everyone: Group, shared: Path | None, progress: Callable[[int, int], None]) -> None:
        """Loads the model and its LoRAs, unless they are there. `shared` holds the files of `write_quantized`."""
        rank = everyone.index
        model = call.model
        self.budget = call.budgets[rank]
        self.working = call.working[rank]
        denoiser = self.denoisers.get(model) or Denoiser(model, self.device, self._tick)
        denoiser.configure(call.parallel)
        denoiser.route(patches_for("transformer", call.later_loras))
        self._base = denoiser.route(patches_for("transformer", call.loras))
        self._resident = call.loras_resident
        if self.denoisers.pop(model, None):
            self.denoisers[model] = denoiser
            self.make_room(self.working)
        else:
            stale = [other for other in self.denoisers if other.path == model.path]
            for other in stale or list(self.denoisers)[: 1 - _MAX_TRANSFORMERS]:
                self._evict(other)
            self.make_room(call.weights + self.working, spare=0)
            done = itertools.count(1)
            denoiser.load(everyone, shared, lambda: progress(next(done), denoiser.block_count + 1))
            self.denoisers[model] = denoiser
        key = repr((call.loras, stamp(lora_files(call.loras)), self._resident))
        if denoiser.bound != key:
            denoiser.bind(key, self._base, self._resident)

    @contextmanager
    def also_bound(self, model: Model, loras: Sequence[Lora], watch: Stopwatch) -> Iterator[None]:
        """Adds LoRAs to the job's own, and takes them off again however the stage ends."""
        if not loras:
            yield
            return
        denoiser = self.denoisers[model]
        key = denoiser.bound
        try:
            with watch.phase("LoRA bind"):
                denoiser.bind(None, [*self._base, *denoiser.route(patches_for("transformer", loras))], self._resident)
            yield
        finally:
            denoiser.bind(key, self._base, self._resident)
