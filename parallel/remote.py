"""The drop-in route from the caller's side: a single file's transformer, called one step at a time.

A step sends its latents and whatever conditioning the workers do not hold yet. Planning and loading happen only when
something that they depend on has changed since the last step.
"""

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .catalog import SingleFile, describe_model
from .engine import ENGINE, Engine, resolve_devices
from .errors import InputError
from .finite import all_finite
from .layout import Layout, check_degrees
from .loading import compare_files, load_model, plan_job, pool_dtype
from .planner import Job
from .pool.startup import Pool
from .report import Report, StageReport
from .specs import MAX_BRANCHES, Model, Parallel
from .watcher import Watcher
from .weights.patches import Patch

log = logging.getLogger(__name__)
_CHANGING = ("latents", "audio", "time", "timestep", "audio_timestep", "control")  # new in every step
_KEPT_BYTES = 256 * 2**20


class _Kept:
    """Our copy of the conditioning that the workers hold. It goes by value: ComfyUI copies at each step."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}  # the most recently used last
        self._numbers = itertools.count()

    def refer(self, branches: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], dict[str, Tensor | None]]:
        """The branches with keys in place of their conditioning, and what the workers must add or drop for that."""
        changes: dict[str, Tensor | None] = {}
        used = set()

        def key_of(tensor: Tensor) -> str:
            like = (k for k, t in self._tensors.items() if (t.dtype, t.device) == (tensor.dtype, tensor.device))
            key = next((key for key in like if torch.equal(self._tensors[key], tensor)), None)
            if key is None:
                key = f"${next(self._numbers)}"
                self._tensors[key] = changes[key] = tensor.clone()
            self._tensors[key] = self._tensors.pop(key)
            used.add(key)
            return key

        branches = [
            {name: x if name in _CHANGING else tree_map_only(Tensor, key_of, x) for name, x in branch.items()}
            for branch in branches
        ]
        for key in [key for key in self._tensors if key not in used]:
            if len(self._tensors) > 64 or sum(tensor.nbytes for tensor in self._tensors.values()) > _KEPT_BYTES:
                del self._tensors[key]
                changes[key] = None
        return branches, changes


@dataclass
class _Ready:
    """The state that the workers are in."""

    key: Any
    pool: Pool
    model: Model
    layout: Layout
    kept: _Kept = field(default_factory=_Kept)


@dataclass(frozen=True)
class Patches:
    token: str  # differs whenever the patches do
    make: Callable[[], list[Patch]]


@dataclass(eq=False)
class RemoteModel:
    path: Path
    file: SingleFile
    quantize: str
    parallel: Parallel
    dtype: str = "auto"
    engine: Engine = ENGINE

    def __post_init__(self) -> None:
        self.devices = resolve_devices(self.parallel)
        check_degrees(self.parallel, len(self.devices), MAX_BRANCHES)
        self._run, self._report = 0, Report()

    def begin(self) -> None:
        """Starts a run of a sampler."""
        self._run, self._report = self._run + 1, Report(f"{self.file.family.name} ({self.path.name})", self.parallel)

    def end(self) -> None:
        """Ends a run, and leaves the workers with the weights alone."""
        if self._report.stages:
            log.info("Lockstep: %s", self._report)
            self._report = Report()
            self.engine.tidy()

    def predict(self, branches: Sequence[dict[str, Any]], patches: Patches, watcher: Watcher) -> list[list[Tensor]]:
        """Each branch's predictions, from its arguments to the family's `predict`."""
        with self.engine.job(self._report):
            if not all_finite(branch["latents"] for branch in branches):
                raise InputError("The latents hold NaN or infinite values before the model has run.")
            ready, start = self._prepare(branches, patches, watcher), time.perf_counter()
            referring, changes = ready.kept.refer(branches)
            names = [
                repr((self._run, index, [x.shape if isinstance(x, Tensor) else x for x in _steady(branch)]))
                for index, branch in enumerate(referring)
            ]
            replies = ready.pool.supervisor.call(
                "predict",
                "compile" if self.parallel.compile else "sample",
                watcher,
                model=ready.model,
                layout=ready.layout,
                branches=referring,
                keep=changes,
                threshold=self.parallel.step_cache,
                names=names,
            )
            self._account(ready.layout, replies, time.perf_counter() - start)
            results = {key: value for reply in replies for key, value in reply["predictions"].items()}
            if not all_finite(x for result in results.values() for x in result):
                raise InputError(
                    f"The model's output in {ready.model.dtype} is not finite, and would be a black picture. Start "
                    "ComfyUI with --bf16-unet or --fp32-unet, and check cfg and the LoRAs' strengths."
                )
            return [results[str(index)] for index in range(len(branches))]

    def _account(self, layout: Layout, replies: list[dict[str, Any]], seconds: float) -> None:
        stage = next((stage for stage in self._report.stages if stage.layout == layout), StageReport("sample", layout))
        stage.count(replies)
        if stage not in self._report.stages:
            self._report.stages.append(stage)
        self._report.add("sample", seconds)

    def _prepare(self, branches: Sequence[dict[str, Any]], patches: Patches, watcher: Watcher) -> _Ready:
        engine, family, report = self.engine, self.file.family, self._report
        pool = engine.pool_for(self.devices, watcher, report)
        work = replace(max(map(family.core_work, branches), key=lambda w: w.tokens * w.batch), branches=len(branches))
        last: _Ready | None = engine.ready if engine.ready and engine.ready.pool is pool else None
        key = self, self._run, patches.token, work
        if last and last.key == key:
            return last
        start, made = time.perf_counter(), patches.make()
        compare_files(pool, [self.path], watcher)
        model = describe_model(self.path, family, pool_dtype(pool, self.dtype), self.quantize)
        lora_bytes = sum(tensor.nbytes for patch in made for tensor in patch.tensors)
        job = Job(model, family.shape(self.file.source.config), [work], lora_bytes)
        plan, budgets = plan_job(engine, pool, job, self.parallel, watcher)
        placed = [replace(model, placement=plan.placement), patches.token]
        sent = [] if all(placed in rank["models"] for rank in engine.memory) else made
        model = load_model(
            engine, pool, model, plan, self.parallel, watcher, budgets=budgets, patches=sent, token=patches.token
        )
        engine.survey(pool, watcher)
        engine.ready = _Ready(key, pool, model, plan.layouts[0], last.kept if last else _Kept())
        engine.report, report.placement = report, str(plan)
        report.add("load", time.perf_counter() - start)
        return engine.ready


def _steady(branch: dict[str, Any]) -> list[Any]:
    """What tells one branch from another in every step."""
    return [value for name, value in branch.items() if name != "control"]
