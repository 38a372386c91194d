"""A worker's calls for one job of the pipeline route, in the order in which they come."""

import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..common.errors import InputError
from ..common.finite import all_finite
from ..common.layout import Layout
from ..common.specs import Lora, Model, Request
from ..families.base import Stage
from ..families.catalog import folder_family
from ..families.solvers import Latents
from .decode import Tiles, decode_frames, decode_share
from .loop import my_branches, run_stage
from .rank import Rank
from .step_cache import StepCache
from .stopwatch import Stopwatch


class PipelineCalls:
    def __init__(self, rank: Rank) -> None:
        self.rank, self.residents = rank, rank.residents
        self._stages: list[Stage] = []
        self._inputs: dict[str, Any] = {}
        self._tiles: Tiles = {}
        self._previewing = threading.Lock()

    def encode(self, folder: dict[str, Any], request: Request, loras: list[Lora], budget: float) -> dict[str, Any]:
        self.residents.budget = budget
        parts = self.residents.open(**folder)
        parts.loras, parts.reclaim = loras, self.residents.evict_for
        try:
            return folder_family(parts.folder).encode(parts, request)
        finally:
            parts.reclaim = None

    def begin(self, folder: dict[str, Any], request: Request, inputs: dict[str, Any]) -> list[int]:
        """Works the stages out, and gives the number of steps in each."""
        parts = self.residents.open(**folder)
        self._family, self._inputs = folder_family(parts.folder), self.rank.here(inputs)
        self._stages = self._family.stages(parts, request, self._inputs)
        return [len(stage.steps) for stage in self._stages]

    def stage(
        self,
        index: int,
        model: Model,
        layout: Layout,
        loras: list[Lora],
        threshold: float,
        steps: list[int],
        previews: bool,
    ) -> dict[str, Any]:
        """`loras` are on for this stage alone. `steps` are those before it and those of the whole job."""
        if (team := self.rank.groups.team(layout)) is None:
            return self.rank.counts(0, 0)
        stage, denoiser, watch = self._stages[index], self.residents.denoisers[model], Stopwatch(self.rank.device)
        lead, latents = self.rank.number == layout.ranks[0], self._inputs["latents"]
        turns = len(my_branches(team, len(stage.branches)))
        caches = {turn: StepCache(threshold, self._family.main) for turn in range(turns) if threshold}

        def on_step(step: int, latents: Latents, velocity: Latents) -> None:
            if lead:
                self.rank.connection.send(
                    "progress", phase="sample", done=steps[0] + step - stage.steps[0] + 1, total=steps[1]
                )
                if previews:
                    self._preview(latents[0][:1] - stage.solver.sigmas[step] * velocity[0][:1])

        if stage.enter:
            with watch.phase(stage.entering):
                latents = stage.enter(latents)
            self.residents.make_room(self.residents.working)
        with self.residents.also_bound(model, loras, watch), watch.phase("steps"):
            latents = run_stage(denoiser, stage, latents, team, caches, self.rank.connection.cancelled, on_step)
        self._inputs["latents"] = latents
        _check_finite(latents, f"sampling in {model.dtype}")
        skipped = sum(cache.skipped for cache in caches.values())
        return self.rank.counts(turns * len(stage.steps), denoiser.tokens) | {
            "seconds": watch.seconds(),
            "skipped": skipped,
        }

    def _preview(self, clean: Tensor) -> None:
        """A thread waits for the copy and sends it. While one is under way, later ones are dropped."""
        if not self._previewing.acquire(blocking=False):
            return
        parts, kind = self.residents.parts, self._family.latent_format
        if parts.folder.index.get("_lockstep_preview_by_vae"):
            vae = parts.vae("decoder")
            clean, kind = vae.decode(self._family.finish(parts, [clean])[0].to(vae.dtype)).sample, "RGB"
        frame = (clean[:, :, clean.shape[2] // 2] if clean.ndim == 5 else clean).float().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if clean.is_cuda else None

        def send() -> None:
            if copied:
                copied.synchronize()
            self.rank.connection.send("preview", latents=frame, format=kind)
            self._previewing.release()

        threading.Thread(target=send, daemon=True).start()

    def finish(self) -> Latents:
        return self._family.finish(self.residents.parts, self._inputs["latents"])

    def decode_tiles(self, latents: Latents, need: float) -> Tiles:
        """Rank 0 keeps its own tiles."""
        self.residents.make_room(need)
        vae = self.residents.parts.vae("decoder")
        arguments = self._family.vae_arguments(vae, self.rank.here(latents))
        self._tiles = decode_share(vae, arguments, self.rank.number, dist.get_world_size(), self.rank.check)
        return self._tiles if self.rank.number else {}

    def decode(self, latents: Latents, tiles: Tiles | None, need: float) -> dict[str, Any]:
        self.residents.make_room(need)
        parts, latents = self.residents.parts, self.rank.here(latents)
        if tiles is not None:
            tiles, self._tiles = tiles | self._tiles, {}
        vae = parts.vae("decoder")
        frames = decode_frames(vae, self._family.vae_arguments(vae, latents), tiles)
        outputs = self._family.outputs(parts, frames, latents)
        _check_finite([value for value in outputs.values() if isinstance(value, Tensor)], "the VAE")
        return outputs


def _check_finite(tensors: list[Tensor], source: str) -> None:
    if not all_finite(tensors):
        raise InputError(
            f"The result of {source} is not finite, and would be a black picture. Choose the dtype bf16 or fp32, "
            "and check cfg and the LoRAs' strengths."
        )
