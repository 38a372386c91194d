"""The pipeline route from the caller's side: checks a job, then takes the workers through it phase by phase."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from ..common.errors import Cancelled, InputError
from ..common.layout import check_degrees
from ..common.report import Report, Result, StageReport
from ..common.specs import APPLY_TO, MAX_SIDE, Lora, Pipeline, Request
from ..common.watcher import Watcher
from ..common.work import Work
from ..families import Family
from ..families.catalog import describe_model, folder_family
from ..files.checkpoint import Checkpoint, stamp
from ..files.folder import Folder, find_folder
from ..files.lora import patches_for, read_lora
from ..files.source import TORCH_DTYPES
from .engine import ENGINE, Engine, resolve_devices
from .loading import compare_files, load_model, plan_job, pool_dtype
from .planner import Job, Plan
from .startup import Pool

log = logging.getLogger(__name__)


def _picture(image: Any) -> Tensor:
    """uint8 [height, width, 3] from a PIL image, or from a tensor of that shape in 0..1 or 0..255."""
    if isinstance(image, PIL.Image.Image):
        image = torch.from_numpy(np.array(image.convert("RGB")))
    if not isinstance(image, Tensor) or image.ndim != 3 or image.shape[2] not in (1, 3, 4):
        raise InputError(f"An image must be a PIL image or [height, width, 3], not {getattr(image, 'shape', image)!r}.")
    height, width = image.shape[:2]
    if not 2 <= min(height, width) <= max(height, width) <= min(2 * MAX_SIDE, 32 * min(height, width)):
        raise InputError(f"An image is {width} × {height}. Sides run from 2 to {2 * MAX_SIDE}, at most 32 to 1.")
    if image.is_floating_point():
        if not image.isfinite().all():
            raise InputError("An image holds NaN or infinite values.")
        image = (image * 255).round().clamp(0, 255)
    return image[:, :, :3].expand(-1, -1, 3).to("cpu", torch.uint8).contiguous()


@dataclass(frozen=True)
class Outline:
    """A job that has passed every check that needs no worker."""

    pipeline: Pipeline
    folder: Folder
    family: Family
    request: Request
    works: list[Work]

    @classmethod
    def of(cls, pipeline: Pipeline, folder: Folder, settings: dict[str, Any], video: bool | None = None) -> "Outline":
        family = folder_family(folder)
        if video not in (None, family.video):
            made, node = ("video", "Video") if family.video else ("images", "Image")
            raise InputError(f"{family.name} makes {made}. Connect it to Lockstep {node} Sampler.")
        if unknown := settings.keys() - {setting.name for setting in fields(Request)}:
            raise InputError(f"{min(unknown)} is not a setting. Known: {', '.join(f.name for f in fields(Request))}.")
        images = [_picture(image) for image in settings.get("images", ())]
        request = Request(**{**family.defaults, **folder.index.get("_lockstep", {}), **settings, "images": images})
        family.check_settings(request)
        outline = cls(pipeline, folder, family, request, family.outline(folder, request))
        for lora in outline.loras:
            if lora.apply_to != "all" and "transformer_2" not in folder.components:
                raise InputError(f"apply_to is {lora.apply_to}, but this model has one transformer. Choose all.")
            if missing := read_lora(lora).keys() - set(folder.components):
                raise InputError(f"{Path(lora.path).name} was made for another model: it patches a {min(missing)}.")
        return outline

    @property
    def loras(self) -> list[Lora]:
        return [*self.pipeline.loras, *(lora for work in self.works for lora in work.loras)]

    def decode_bytes(self, dtype: str, tiled: bool) -> float:
        itemsize = 2 if dtype == "bf16" else 4
        tensors = Checkpoint(self.folder.files("vae")).tensors
        decoder = sum(tensor.numel() for key, tensor in tensors.items() if not key.startswith("encoder."))
        request, most = self.request, self.family.decode_tile if tiled else MAX_SIDE
        sides = min(request.height, most), min(request.width, most)
        return (decoder + self.family.vae_values(self.folder.config("vae"), request.frames, *sides)) * itemsize

    def job(self, dtype: str) -> Job:
        model = describe_model(self.folder.path / "transformer", self.family, dtype, self.pipeline.quantize)
        patches = patches_for("transformer", self.loras)
        lora_bytes = sum(t.numel() for patch in patches for t in patch.tensors) * TORCH_DTYPES[dtype].itemsize
        shape = self.family.shape(self.folder.config("transformer"))
        return Job(
            model, shape, self.works, lora_bytes, self.decode_bytes(dtype, self.pipeline.parallel.decode != "whole")
        )


def generate(
    pipeline: Pipeline,
    prompt: str | Sequence[str] = "",
    *,
    watcher: Watcher | None = None,
    engine: Engine = ENGINE,
    video: bool | None = None,
    **settings: Any,
) -> Result:
    """Samples an image or a video. `settings` are Request's fields; those left out are the model's usual ones.

    `video` says which of the two the caller expects. Raises InputError, WorkerError or Cancelled.
    """
    watcher, report = watcher or Watcher(), Report(parallel=pipeline.parallel)

    def downloading(done: int, total: int) -> None:
        watcher.progress("download", done, total)
        if watcher.cancelled():
            raise Cancelled

    with engine.job(report):
        devices = resolve_devices(pipeline.parallel)
        folder = find_folder(pipeline.model, downloading)
        outline = Outline.of(pipeline, folder, settings | {"prompt": prompt}, video)
        check_degrees(pipeline.parallel, len(devices), max(work.branches for work in outline.works))
        report.model = f"{outline.family.name} ({Path(pipeline.model).name})"
        result = _Run(engine, engine.pool_for(devices, watcher, report), outline, watcher, report).result()
        log.info("Lockstep: %s", report)
        return result


class _Run:
    def __init__(self, engine: Engine, pool: Pool, outline: Outline, watcher: Watcher, report: Report) -> None:
        self.engine, self.pool, self.outline, self.watcher, self.report = engine, pool, outline, watcher, report
        self.parallel, self.dtype = outline.pipeline.parallel, pool_dtype(pool, outline.pipeline.dtype)

    def call(self, method: str, phase: str, ranks: Sequence[int] | None = None, /, **arguments: Any) -> list[Any]:
        return self.pool.supervisor.call(method, phase, self.watcher, ranks, **arguments)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.report.add(phase, time.perf_counter() - start)

    def result(self) -> Result:
        folder, pipeline, request = self.outline.folder, self.outline.pipeline, self.outline.request
        files = sorted(file for file in folder.path.glob("*/*") if file.is_file())
        shared = [
            file for file in files if "encoder" not in file.parent.name and file.suffix in (".json", ".safetensors")
        ]
        compare_files(self.pool, [*shared, *(lora.path for lora in self.outline.loras)], self.watcher)
        plan, budgets = plan_job(self.engine, self.pool, self.outline.job(self.dtype), self.parallel, self.watcher)
        self.report.placement, self.engine.report = str(plan), self.report
        parts = {"path": str(folder.path), "dtype": self.dtype, "quantize": pipeline.quantize, "stamp": stamp(files)}
        with self.timed("encode"):
            job = {"folder": parts, "request": request}
            (inputs,) = self.call("encode", "encode", [0], loras=pipeline.loras, budget=budgets[0], **job)
            steps = self.call("begin", "encode", inputs=inputs, **job)[0]
        for index in (index for index, count in enumerate(steps) if count):
            self.stage(index, plan, budgets, [sum(steps[:index]), sum(steps)])
        with self.timed("decode"):
            (latents,) = self.call("finish", "decode", plan.layouts[0].ranks[:1])
            outputs = self.decode(latents, budgets[0] - plan.weights)
        self.engine.tidy()
        outputs = {name: value.float() if isinstance(value, Tensor) else value for name, value in outputs.items()}
        audio, fps = latents[1] if len(latents) > 1 else None, request.fps if self.outline.family.video else 0.0
        return Result(latents=latents[0].float(), audio_latents=audio, fps=fps, report=self.report, **outputs)

    def stage(self, index: int, plan: Plan, budgets: list[float], steps: list[int]) -> None:
        outline, layout = self.outline, plan.layouts[index]
        work, pipeline = outline.works[index], outline.pipeline
        model = describe_model(outline.folder.path / work.transformer, outline.family, self.dtype, pipeline.quantize)
        loras = [lora for lora in pipeline.loras if work.transformer in APPLY_TO[lora.apply_to]]
        later = [lora for work in outline.works[index + 1 :] for lora in work.loras]
        with self.timed("load"):
            where = (self.engine, self.pool, model, plan, self.parallel, self.watcher)
            model = load_model(*where, budgets=budgets, loras=loras, later=later)
        results = self.call(
            "stage",
            "compile" if self.parallel.compile else "sample",
            index=index,
            model=model,
            layout=layout,
            loras=work.loras,
            threshold=self.parallel.step_cache,
            steps=steps,
            previews=self.watcher.wants_previews,
        )
        lead = results[layout.ranks[0]]
        for phase, seconds in lead["seconds"].items():
            self.report.add(work.name if phase == "steps" else phase, seconds)
        stage = StageReport(work.name, layout, skipped=lead["skipped"])
        stage.count(results)
        self.report.stages.append(stage)
        self.engine.changed()

    def decode(self, latents: list[Tensor], room: float) -> dict[str, Any]:
        tiled = self.parallel.decode == "tiled"
        if self.parallel.decode == "auto" and self.outline.decode_bytes(self.dtype, tiled=False) > room:
            tiled = True
            log.warning("Decoding by tiles, which differs slightly from decoding whole, because that would not fit.")
        need, tiles = self.outline.decode_bytes(self.dtype, tiled), None
        if tiled:
            shares = self.call("decode_tiles", "decode", latents=latents, need=need)
            tiles = {number: tile for share in shares for number, tile in share.items()}
        return self.call("decode", "decode", [0], latents=latents, tiles=tiles, need=need)[0]
