"""The calls that a worker answers. Each names the state that it needs, and only `stage` and `predict` use collectives,
so any other may be refused or cancelled on one rank alone."""

import gc
import importlib
import os
import platform
import shutil
import threading
from importlib.metadata import version
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from ..catalog import folder_family
from ..context.exchange import Groups
from ..errors import Cancelled, InputError
from ..families.base import Stage
from ..families.solvers import Latents
from ..layout import Layout
from ..sampling.decode import Tiles, decode_frames, decode_share
from ..sampling.loop import my_branches, run_stage
from ..sampling.residents import Residents
from ..sampling.step_cache import StepCache
from ..sampling.stopwatch import Stopwatch
from ..specs import Lora, Model, Parallel, Request
from ..version import VERSION
from ..weights.checkpoint import fingerprint
from . import link
from .worker import Worker

_MAX_CACHES = 8


class Service:
    def __init__(self, worker: Worker, rank: int) -> None:
        self.worker, self.rank, self.groups = worker, rank, Groups()
        found = f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if worker.remote and torch.cuda.is_available() else "cpu"
        self.device = torch.device(os.environ.get("LOCKSTEP_DEVICE", found))
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.address = worker.channel.socket.getsockname()[0]
        self.residents = Residents(self.device, worker.tick)
        self._store: Any = None
        self._stages: list[Stage] = []
        self._inputs: dict[str, Any] = {}
        self._tiles: Tiles = {}
        self._kept: dict[str, Tensor] = {}
        self._caches: dict[Any, StepCache] = {}
        self._previewing = threading.Lock()

    @property
    def waiting(self) -> bool:
        return self.groups.traffic.waiting

    def run(self, method: str, arguments: dict[str, Any]) -> Any:
        self.groups.traffic.exchanges = self.groups.traffic.bytes = 0
        try:
            with torch.no_grad():
                return getattr(self, method)(**arguments)
        except (Cancelled, InputError):
            self.end()
            raise

    def _check(self) -> None:
        self.worker.tick()
        if self.worker.cancelled():
            raise Cancelled

    def _here(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), tree)

    def introduce(self) -> dict[str, Any]:
        import diffusers
        import transformers

        for library in (diffusers, transformers):
            library.utils.logging.disable_progress_bar()
        importlib.import_module("diffusers.pipelines.pipeline_utils")  # slow, so not left to a phase with a deadline
        gc.freeze()  # later collections, which free models, then pass over the libraries
        gc.enable()
        versions = {name: version(name).split("+")[0] for name in ("torch", "diffusers", "transformers")}
        about = {"device": str(self.device), "pid": os.getpid(), "versions": versions | {"lockstep": VERSION}}
        if self.device.type != "cuda":
            name = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
            return about | {"name": name, "card": self.address, "nccl": False, "dtype": "fp32"}
        card = torch.cuda.get_device_properties(self.device)
        dtype = "bf16" if card.major >= 8 else "fp16"
        return about | {"name": card.name, "card": str(card.uuid), "nccl": dist.is_nccl_available(), "dtype": dtype}

    def open_store(self, size: int) -> tuple[str, int]:
        self._store = link.open_store(self.address, size)
        return self.address, self._store.port

    def connect(self, store: list[Any], hosts: list[str], backend: str, environment: dict[str, str]) -> dict[str, Any]:
        os.environ.update(environment)
        self._store = self._store or dist.TCPStore(store[0], store[1], len(hosts), use_libuv=False)
        link.join(self._store, self.rank, len(hosts), backend, self.address)
        everyone = tuple(range(len(hosts)))
        machines = [tuple(rank for rank in everyone if hosts[rank] == host) for host in dict.fromkeys(hosts)]
        far = link.check_link(self.groups.mine([everyone]), self.device)
        near = link.check_link(self.groups.mine(machines), self.device) if len(machines) > 1 else far
        return {"flops": link.measure_flops(self.device), "near": near, "far": far}

    def status(self) -> dict[str, Any]:
        """`ours` is memory that is not free but that this rank could use again."""
        if self.device.type == "cuda":
            (free, total), ours = torch.cuda.mem_get_info(self.device), torch.cuda.memory_reserved(self.device)
        else:
            free, total, ours = psutil.virtual_memory().available, psutil.virtual_memory().total, self.residents.nbytes
        models = [[model, denoiser.bound] for model, denoiser in self.residents.denoisers.items()]
        return {"free": free, "total": total, "ours": ours, "held": self.residents.nbytes, "models": models}

    def compare(self, files: dict[str, str]) -> None:
        for path, expected in files.items():
            if not os.path.isfile(path) or fingerprint(path) != expected:
                raise InputError(f"{path} is missing or different on {self.address}. Copy it there, to the same path.")

    def unload(self) -> None:
        self.end()
        self.residents.unload()

    def quantize(self, model: Model, scratch: str) -> None:
        self.residents.write_quantized(model, self._scratch(scratch), self._check)

    def discard(self, scratch: str) -> None:
        shutil.rmtree(self._scratch(scratch), ignore_errors=True)

    def _scratch(self, name: str) -> Any:
        folder = Residents.scratch_folder(name)
        self.worker.scratch.append(str(folder))
        return folder

    def load(self, model: Model, parallel: Parallel, scratch: str | None, **needs: Any) -> None:
        def progress(done: int, total: int) -> None:
            self._check()
            if self.rank == 0:
                self.worker.send("progress", phase="load", done=done, total=total)

        shared = self._scratch(scratch) if scratch else None
        self.residents.load(model, parallel, shared, progress, **needs)

    def encode(self, folder: dict[str, Any], request: Request, loras: list[Lora], budget: float) -> dict[str, Any]:
        self.residents.budget = budget
        parts = self.residents.open(**folder)
        parts.loras = loras
        return folder_family(parts.folder).encode(parts, request)

    def begin(self, folder: dict[str, Any], request: Request, inputs: dict[str, Any]) -> list[int]:
        """Works the stages out, and gives the number of steps in each."""
        parts = self.residents.open(**folder)
        self._family, self._inputs = folder_family(parts.folder), self._here(inputs)
        self._stages = self._family.stages(parts, request, self._inputs)
        return [len(stage.steps) for stage in self._stages]

    def end(self) -> None:
        self._stages, self._inputs, self._tiles, self._caches, self._kept = [], {}, {}, {}, {}
        self.residents.trim()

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
        if (team := self.groups.team(layout)) is None:
            return self._counts(0, 0)
        stage, denoiser, watch = self._stages[index], self.residents.denoisers[model], Stopwatch(self.device)
        lead, latents = self.rank == layout.ranks[0], self._inputs["latents"]
        turns = len(my_branches(team, len(stage.branches)))
        caches = {turn: StepCache(threshold, self._family.main) for turn in range(turns) if threshold}

        def on_step(step: int, latents: Latents, velocity: Latents) -> None:
            if lead:
                self.worker.send("progress", phase="sample", done=steps[0] + step - stage.steps[0] + 1, total=steps[1])
                if previews:
                    self._preview(latents[0][:1] - stage.solver.sigmas[step] * velocity[0][:1])

        if stage.enter:
            with watch.phase(stage.entering):
                latents = stage.enter(latents)
            self.residents.make_room(self.residents.working)
        with self.residents.also_bound(model, loras, watch), watch.phase("steps"):
            latents = run_stage(denoiser, stage, latents, team, caches, self.worker.cancelled, on_step)
        self._inputs["latents"] = latents
        _check_finite(latents, f"sampling in {model.dtype}")
        skipped = sum(cache.skipped for cache in caches.values())
        return self._counts(turns * len(stage.steps), denoiser.tokens) | {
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
            clean, kind = vae.decode(self._family.finish(parts, self._inputs, [clean])[0].to(vae.dtype)).sample, "RGB"
        frame = (clean[:, :, clean.shape[2] // 2] if clean.ndim == 5 else clean).float().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if clean.is_cuda else None

        def send() -> None:
            if copied:
                copied.synchronize()
            self.worker.send("preview", latents=frame, format=kind)
            self._previewing.release()

        threading.Thread(target=send, daemon=True).start()

    def finish(self) -> Latents:
        return self._family.finish(self.residents.parts, self._inputs, self._inputs["latents"])

    def decode_tiles(self, latents: Latents, need: float) -> Tiles:
        """Rank 0 keeps its own tiles."""
        self.residents.make_room(need)
        vae = self.residents.parts.vae("decoder")
        arguments = self._family.vae_arguments(vae, self._here(latents))
        self._tiles = decode_share(vae, arguments, self.rank, dist.get_world_size(), self._check)
        return self._tiles if self.rank else {}

    def decode(self, latents: Latents, tiles: Tiles | None, need: float) -> dict[str, Any]:
        self.residents.make_room(need)
        parts, latents = self.residents.parts, self._here(latents)
        if tiles is not None:
            tiles, self._tiles = tiles | self._tiles, {}
        vae = parts.vae("decoder")
        frames = decode_frames(vae, self._family.vae_arguments(vae, latents), tiles)
        outputs = self._family.outputs(parts, frames, latents)
        _check_finite([value for value in outputs.values() if isinstance(value, Tensor)], "the VAE")
        return outputs

    def predict(
        self,
        model: Model,
        layout: Layout,
        branches: list[Any],
        keep: dict[str, Any],
        threshold: float,
        names: list[str],
    ) -> dict[str, Any]:
        """One step of the drop-in route.

        `keep` has conditioning to hold for later steps, or None to drop it; `branches` refer to it by its key. A
        branch has the same name in each step of a run, and no other branch has that name.
        """
        self._kept = {key: tensor for key, tensor in (self._kept | self._here(keep)).items() if tensor is not None}
        if (team := self.groups.team(layout)) is None:
            return self._counts(0, 0) | {"predictions": {}}
        denoiser, results = self.residents.denoisers[model], {}
        self._caches = dict(list(self._caches.items())[-_MAX_CACHES:])
        for turn, index in enumerate(my_branches(team, len(branches))):
            arguments = tree_map(lambda x: self._kept.get(x, x) if isinstance(x, str) else x, branches[index])
            fresh = StepCache(threshold, denoiser.family.main)
            cache = self._caches.setdefault((names[index], layout, turn), fresh) if threshold else None
            results[str(index)] = denoiser.predict(team, self._here(arguments), cache)
        predictions = results if team.context.index == 0 else {}
        return self._counts(len(results), denoiser.tokens) | {"predictions": predictions}

    def _counts(self, forwards: int, tokens: int) -> dict[str, Any]:
        traffic = self.groups.traffic
        return {"exchanges": traffic.exchanges, "bytes": traffic.bytes, "forwards": forwards, "tokens": tokens}


def _check_finite(tensors: list[Tensor], source: str) -> None:
    if not all(tensor.sum(dtype=torch.float32).isfinite() for tensor in tensors):
        raise InputError(
            f"The result of {source} is not finite, and would be a black picture. Choose the dtype bf16 or fp32, "
            "and check cfg and the LoRAs' strengths."
        )
