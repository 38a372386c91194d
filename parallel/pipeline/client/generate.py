"""The pipeline route from the caller's side: checks a job, then takes the workers through it phase by phase."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from ...common.aliases import Keywords
from ...common.checkpoint import Checkpoint, stamp
from ...common.dependencies import warn_of_untested_versions
from ...common.errors import Cancelled, InputError
from ...common.layout import check_degrees
from ...common.report import Report, Result, StageReport
from ...common.specs import APPLY_TO, MAX_SIDE, Lora, Model, Pipeline, Request
from ...common.watcher import Watcher
from ...common.work import Work
from ...pool.client.devices import resolve_devices
from ...pool.client.engine import ENGINE, Engine
from ...pool.client.loading import compare_files, plan_job, pool_dtype
from ...pool.client.planner.plans import Job
from ...pool.client.run import PlannedRun, Run
from ...pool.client.startup import check_agreement
from ..families import Family
from ..families.catalog import describe_model, folder_family, model_sizes
from ..files.blame import blame
from ..files.folder import Folder, find_folder
from ..files.lora import patches_for, read_lora
from ..files.peft import lora_files
from ..files.routing import for_another_model
from ..files.source import TORCH_DTYPES
from ..messages import Begin, Decode, Decoded, DecodeTiles, Encode, Finish, ImportDiffusers, PartsSpec, RunStage
from .loading import load_model

log = logging.getLogger(__name__)


def _picture(image: PIL.Image.Image | Tensor) -> Tensor:
    """uint8 [height, width, 3] from a PIL image, or from a tensor of that shape in 0..1 or 0..255."""
    if isinstance(image, PIL.Image.Image):
        deep = image.mode.startswith("I")  # grey in 16 bits, which `convert` would clip
        image = torch.from_numpy(np.array(image, np.int32)[:, :, None] >> 8 if deep else np.array(image.convert("RGB")))
    if not isinstance(image, Tensor) or image.ndim != 3 or image.shape[2] not in (1, 3, 4):
        raise InputError(f"An image must be a PIL image or [height, width, 3], not {getattr(image, 'shape', image)!r}.")
    height, width = image.shape[:2]
    if not 2 <= min(height, width) <= max(height, width) <= min(2 * MAX_SIDE, 32 * min(height, width)):
        raise InputError(f"An image is {width} × {height}. Sides run from 2 to {2 * MAX_SIDE}, at most 32 to 1.")
    if image.is_floating_point():
        if not image.isfinite().all():
            raise InputError("An image holds NaN or infinite values.")
        image = (image * 255).round().clamp(0, 255)
    elif not torch.equal(image.long(), image.long().clamp(0, 255)):
        raise InputError("An image holds whole numbers outside 0..255. Give it as floats in 0..1.")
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
    def of(cls, pipeline: Pipeline, folder: Folder, settings: Keywords, video: bool | None = None) -> "Outline":
        family = folder_family(folder)
        if video not in (None, family.video):
            made, node = ("video", "Video") if family.video else ("images", "Image")
            hint = (
                " If this is ChronoEdit, put that word in its folder's name."
                if "image_encoder" in folder.components and family.video
                else ""
            )
            raise InputError(f"{family.name} makes {made}. Connect it to Lockstep {node} Sampler.{hint}")
        if unknown := settings.keys() - {setting.name for setting in fields(Request)}:
            raise InputError(f"{min(unknown)} is not a setting. Known: {', '.join(f.name for f in fields(Request))}.")
        images = [_picture(image) for image in settings.get("images", ())]
        with blame(folder.index.path):
            request = Request(**{**family.defaults, **folder.index.get("_lockstep", {}), **settings, "images": images})
        family.check_settings(request)
        outline = cls(pipeline, folder, family, request, family.outline(folder, request))
        for lora in outline.loras:
            if lora.apply_to != "all" and "transformer_2" not in folder.components:
                raise InputError(f"apply_to is {lora.apply_to}, but this model has one transformer. Choose all.")
            if missing := read_lora(lora).keys() - set(folder.components):
                raise for_another_model(Path(lora.path).name, f"it has no {min(missing)}")
        return outline

    @property
    def loras(self) -> list[Lora]:
        return [*self.pipeline.loras, *(lora for work in self.works for lora in work.loras)]

    def decode_bytes(self, dtype: str, tiled: bool) -> float:
        itemsize = 2 if dtype == "bf16" else 4
        tensors = Checkpoint(self.folder.files("vae")).tensors
        decoder = sum(tensor.numel() for key, tensor in tensors.items() if not key.startswith("encoder."))
        most = self.family.decode_tile if tiled else MAX_SIDE
        sides = min(self.request.height, most), min(self.request.width, most)
        return (decoder + self.family.vae_values(self.folder.config("vae"), self.request.frames, *sides)) * itemsize

    def model(self, transformer: str, dtype: str) -> Model:
        return describe_model(self.folder.path / transformer, self.family, dtype, self.pipeline.quantize)

    def job(self, dtype: str) -> Job:
        itemsize = TORCH_DTYPES[dtype].itemsize
        lora_values = 0
        for patch in patches_for("transformer", self.loras):
            lora_values += sum(tensor.numel() for tensor in patch.tensors)
        return Job(
            sizes=model_sizes(self.model("transformer", dtype)),
            itemsize=itemsize,
            shape=self.family.shape(self.folder.config("transformer")),
            works=self.works,
            lora_bytes=lora_values * itemsize,
            decode_bytes=self.decode_bytes(dtype, tiled=self.pipeline.parallel.decode != "whole"),
            name=f"{self.family.name} in {dtype}",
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
    watcher = watcher or Watcher()
    report = Report(parallel=pipeline.parallel)

    def downloading(done: int, total: int) -> None:
        watcher.progress("download", done, total)
        if watcher.cancelled():
            raise Cancelled

    with engine.job(report):
        warn_of_untested_versions()
        devices = resolve_devices(pipeline.parallel)
        folder = find_folder(pipeline.model, downloading)
        outline = Outline.of(pipeline, folder, settings | {"prompt": prompt}, video)
        check_degrees(pipeline.parallel, len(devices), max(work.branches for work in outline.works))
        report.model = f"{outline.family.name} ({Path(pipeline.model).name})"
        run = Run(engine, engine.pool_for(pipeline.parallel, watcher, report), pipeline.parallel, watcher, report)
        result = _prepare(run, outline).result()
        log.info("Lockstep: %s", report)
        return result


def _prepare(run: Run, outline: Outline) -> "_Phases":
    """All that comes before the first phase: the workers' imports, the check of their files, and the plan."""
    start = time.perf_counter()
    check_agreement(run.pool.ranks, run.pool.supervisor, ("diffusers", "transformers"))
    if any(run.call(ImportDiffusers())):
        run.report.add("start", time.perf_counter() - start)
    folder = outline.folder
    files = sorted(file for file in folder.path.glob("*/*") if file.is_file())
    shared = [file for file in files if "encoder" not in file.parent.name and file.suffix in (".json", ".safetensors")]
    compare_files(run, [*shared, *lora_files(outline.loras)])
    dtype = pool_dtype(run.pool, outline.pipeline.dtype)
    parts = PartsSpec(str(folder.path), dtype, outline.pipeline.quantize, stamp([*files, folder.index.path]))
    return _Phases(plan_job(run, outline.job(dtype)), outline, parts)


@dataclass(frozen=True)
class _Phases:
    """Encode, then load and sample for each stage, then decode."""

    run: PlannedRun
    outline: Outline
    parts: PartsSpec

    def result(self) -> Result:
        run = self.run
        with run.timed("encode"):
            steps = self.encode()
        for index, count in enumerate(steps):
            if count:
                self.sample(index, self.load(index), steps)
        with run.timed("decode"):
            parts = run.call(Finish(), run.plan.layouts[0].groups("batch")[0])
            latents = [torch.cat(stream) for stream in zip(*parts, strict=True)]
            decoded = self.decode(latents)
        run.engine.tidy()
        return Result(
            images=decoded.images.float(),
            latents=latents[0].float(),
            report=run.report,
            audio=None if decoded.audio is None else decoded.audio.float(),
            audio_latents=latents[1] if len(latents) > 1 else None,
            sample_rate=decoded.sample_rate,
            fps=self.outline.request.fps if self.outline.family.video else 0.0,
        )

    def encode(self) -> list[int]:
        """Gives the number of steps in each stage."""
        run = self.run
        request = self.outline.request
        (inputs,) = run.call(Encode(self.parts, request, self.outline.pipeline.loras, run.budgets[0]), [0])
        return run.call(Begin(self.parts, request, inputs))[0]

    def load(self, index: int) -> Model:
        outline = self.outline
        transformer = outline.works[index].transformer
        loras = [lora for lora in outline.pipeline.loras if transformer in APPLY_TO[lora.apply_to]]
        later = [lora for work in outline.works[index + 1 :] for lora in work.loras]
        with self.run.timed("load"):
            return load_model(self.run, outline.model(transformer, self.parts.dtype), loras, later)

    def sample(self, index: int, model: Model, steps: list[int]) -> None:
        run = self.run
        work = self.outline.works[index]
        layout = self.run.plan.layouts[index]
        call = RunStage(
            index=index,
            model=model,
            layout=layout,
            parallel=run.parallel,
            loras=work.loras,
            steps_before=sum(steps[:index]),
            total_steps=sum(steps),
            previews=run.watcher.wants_previews,
        )
        run.engine.advance("sample", call.steps_before, call.total_steps)
        replies = run.call(call)
        lead = replies[layout.ranks[0]]
        for phase, seconds in lead.seconds.items():
            run.report.add(work.name if phase == "steps" else phase, seconds)
        stage = StageReport(work.name, layout, skipped=lead.skipped, step_seconds=lead.seconds["steps"] / steps[index])
        stage.count([reply.counts for reply in replies])
        busy = min(stage.step_seconds, stage.busy_seconds / steps[index])
        run.learn(layout, work, stage.step_seconds, busy)
        run.report.stages.append(stage)
        run.engine.show(run.report)

    def decode(self, latents: list[Tensor]) -> Decoded:
        run = self.run
        dtype = self.parts.dtype
        room = run.budgets[0] - run.plan.weights
        tiled = run.parallel.decode == "tiled"
        if run.parallel.decode == "auto" and self.outline.decode_bytes(dtype, tiled=False) > room:
            tiled = True
            log.warning("Decoding by tiles, which differs slightly from decoding whole, because that would not fit.")
        need = self.outline.decode_bytes(dtype, tiled)
        tiles: dict[str, Tensor] | None = None
        if tiled:
            tiles = {}
            for share in run.call(DecodeTiles(latents, need)):
                tiles |= share
        return run.call(Decode(latents, tiles, need), [0])[0]
