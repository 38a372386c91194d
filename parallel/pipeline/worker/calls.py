"""The pipeline route in a worker: the handlers of its calls, in the order in which they come, and a job's state.

pipeline/messages.py describes each call. The first one imports diffusers and transformers.
"""

import importlib
import math
import threading
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ...common.errors import InputError
from ...common.finite import all_finite
from ...pool.messages import Advanced, Handler, Preview
from ...pool.worker.rank import Rank
from .. import messages
from ..families.base import Family, Stage
from ..families.catalog import folder_family
from ..families.solvers import Latents
from ..files.folder import model_name
from .components import Components
from .decode import Tiles, decode_frames, decode_share
from .loop import run_stage
from .residents import Residents
from .step_cache import ShardedCache
from .stopwatch import Stopwatch


@dataclass
class _OpenJob:
    """Lives from `Begin` until the job ends."""

    family: Family
    parts: Components
    stages: list[Stage]
    latents: Latents
    tiles: Tiles = field(default_factory=dict)  # this rank's own
    items: slice = field(default_factory=lambda: slice(None))  # those of the batch whose latents are right here


class PipelineCalls:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.residents = Residents(rank.device, rank.connection.tick)
        self.pinned = 0
        self._imported = False
        self._job: _OpenJob | None = None
        self._previewing = threading.Lock()

    def handlers(self) -> list[Handler]:
        return [
            messages.ImportDiffusers.answered_by(self.import_diffusers),
            messages.Encode.answered_by(self.encode),
            messages.Begin.answered_by(self.begin),
            messages.Holds.answered_by(self.holds),
            messages.Quantize.answered_by(self.quantize),
            messages.Load.answered_by(self.load),
            messages.RunStage.answered_by(self.stage),
            messages.Finish.answered_by(self.finish),
            messages.DecodeTiles.answered_by(self.decode_tiles),
            messages.Decode.answered_by(self.decode),
        ]

    @property
    def nbytes(self) -> int:
        return self.residents.nbytes

    @property
    def models(self) -> list[str]:
        return [model_name(Path(model.path)) for model in self.residents.denoisers]

    @property
    def job(self) -> _OpenJob:
        if self._job is None:
            raise RuntimeError("no job has begun")
        return self._job

    def end(self) -> None:
        self._job = None
        self.residents.trim()

    def free(self, size: float) -> None:
        self.residents.free(size)

    def unload(self) -> None:
        self.residents.unload()

    def import_diffusers(self, call: messages.ImportDiffusers) -> bool:
        if self._imported:
            return False
        with self.rank.importing():
            for library in ("diffusers", "transformers"):
                importlib.import_module(f"{library}.utils.logging").disable_progress_bar()
            importlib.import_module("diffusers.pipelines.pipeline_utils")  # slow, so not left to a later phase
        self._imported = True
        return True

    def encode(self, call: messages.Encode) -> messages.Inputs:
        self._job = None  # a job that was given up between two calls may still hold another folder's parts
        self.rank.free(math.inf, spare=self)  # the budget counts the other route's memory as free
        self.residents.budget = call.budget
        parts = self.residents.open(call.parts)
        parts.loras = call.loras
        parts.reclaim = self.residents.evict_for
        try:
            return folder_family(parts.folder).encode(parts, call.request)
        finally:
            parts.reclaim = None

    def begin(self, call: messages.Begin) -> list[int]:
        self._job = None
        parts = self.residents.open(call.parts)
        family = folder_family(parts.folder)
        inputs = self.rank.here(call.inputs)
        self._job = _OpenJob(family, parts, family.stages(parts, call.request, inputs), inputs.pop("latents"))
        return [len(stage.steps) for stage in self._job.stages]

    def holds(self, call: messages.Holds) -> bool:
        return call.model in self.residents.denoisers

    def quantize(self, call: messages.Quantize) -> None:
        self.residents.write_quantized(call.model, self.rank.connection.scratch / call.folder, self.rank.check)

    def load(self, call: messages.Load) -> None:
        def progress(done: int, total: int) -> None:
            self.rank.check()
            if self.rank.number == 0:
                self.rank.connection.send(Advanced("load", done, total))

        shared = self.rank.connection.scratch / call.quantized if call.quantized else None
        self.rank.free(math.inf, spare=self)
        self.residents.load(call, self.rank.groups.everyone(), shared, progress)

    def stage(self, call: messages.RunStage) -> messages.StageDone:
        rank = self.rank
        job = self.job
        team = rank.groups.team(call.layout)
        if team is None:
            return messages.StageDone(rank.counts(forwards=0, tokens=0), seconds={}, skipped=0)
        stage = job.stages[call.index]
        denoiser = self.residents.denoisers[call.model]
        watch = Stopwatch(rank.device)
        turns = len(team.my_branches(len(stage.branches)))
        threshold = call.parallel.step_cache
        caches = {turn: ShardedCache(threshold, job.family.main) for turn in range(turns)} if threshold else {}

        def on_step(step: int, latents: Latents, velocity: Latents) -> None:
            if rank.number != call.layout.ranks[0]:
                return
            done = call.steps_before + step - stage.steps[0] + 1
            rank.connection.send(Advanced("sample", done, call.total_steps))
            if call.previews:
                self._preview(latents[0][:1] - stage.solver.sigmas[step] * velocity[0][:1])

        if stage.enter:
            with watch.phase(stage.entering):
                job.latents = stage.enter(job.latents)
            self.residents.make_room(self.residents.working)
        with self.residents.also_bound(call.model, call.loras, watch), watch.phase("steps"):
            job.latents = run_stage(denoiser, stage, job.latents, team, caches, rank.connection.cancelled, on_step)
        job.items = call.layout.items(team.part, len(job.latents[0]))
        _check_finite([stream[job.items] for stream in job.latents], f"sampling in {call.model.dtype}")
        counts = rank.counts(forwards=turns * len(stage.steps), tokens=denoiser.tokens)
        return messages.StageDone(counts, watch.seconds(), skipped=sum(cache.skipped for cache in caches.values()))

    def _preview(self, clean: Tensor) -> None:
        """A thread waits for the copy and sends it. While one is under way, later ones are dropped."""
        if not self._previewing.acquire(blocking=False):
            return
        parts = self.job.parts
        kind = self.job.family.latent_format
        if parts.folder.index.get("_lockstep_preview_by_vae"):
            vae = parts.vae("decoder")
            clean = vae.decode(self.job.family.finish(parts, [clean])[0].to(vae.dtype)).sample
            kind = "RGB"
        frame = (clean[:, :, clean.shape[2] // 2] if clean.ndim == 5 else clean).float().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if clean.is_cuda else None

        def send() -> None:
            if copied:
                copied.synchronize()
            self.rank.connection.send(Preview(frame, kind))
            self._previewing.release()

        threading.Thread(target=send, daemon=True).start()

    def finish(self, call: messages.Finish) -> Latents:
        job = self.job
        return job.family.finish(job.parts, [stream[job.items] for stream in job.latents])

    def decode_tiles(self, call: messages.DecodeTiles) -> Tiles:
        rank = self.rank
        job = self.job
        self.residents.make_room(call.need)
        vae = job.parts.vae("decoder")
        arguments = job.family.vae_arguments(vae, rank.here(call.latents))
        job.tiles = decode_share(vae, arguments, rank.number, rank.groups.size, rank.check)
        return job.tiles if rank.number else {}

    def decode(self, call: messages.Decode) -> messages.Decoded:
        self.residents.make_room(call.need)
        job = self.job
        latents = self.rank.here(call.latents)
        tiles = None
        if call.tiles is not None:
            tiles = call.tiles | job.tiles
            job.tiles = {}
        vae = job.parts.vae("decoder")
        frames = decode_frames(vae, job.family.vae_arguments(vae, latents), tiles)
        decoded = job.family.outputs(job.parts, frames, latents)
        _check_finite([decoded.images] if decoded.audio is None else [decoded.images, decoded.audio], "the VAE")
        return decoded


def _check_finite(tensors: list[Tensor], source: str) -> None:
    if not all_finite(tensors):
        raise InputError(
            f"The result of {source} is not finite, and would be a black picture. Choose the dtype bf16 or fp32, "
            "and check cfg and the LoRAs' strengths."
        )


ROUTE = PipelineCalls
