"""What the workers and the planner must know of a MODEL before a run: how to load it again, and its size."""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import comfy.model_management as management
from comfy.sd import VAE
from torch import nn

from ...parallel.client.any_model import Weight, job_for
from ...parallel.client.dropin import Trouble
from ...parallel.client.planner import Job
from ...parallel.common import survey
from ...parallel.common.messages import OpenModel, VaeSpec
from ...parallel.common.patcher import Patcher
from ...parallel.common.specs import Parallel
from ...parallel.common.switches import read_switches
from ...parallel.common.work import Work
from ...parallel.files.checkpoint import stamp
from .packing import Packer

_HEAD_COUNTS = ("num_heads", "heads", "n_heads", "n_local_heads", "num_attention_heads")


@dataclass(frozen=True)
class Origin:
    """The files that a MODEL came from, as they were when Lockstep first saw it."""

    files: tuple[str, ...]
    stamp: str

    @classmethod
    def of(cls, patcher: Patcher) -> "Origin":
        arguments = patcher.cached_patcher_init[1] if patcher.cached_patcher_init else ()
        paths = [str(argument) for argument in arguments if isinstance(argument, str | Path)]
        files = tuple(filter(os.path.isfile, paths))
        return cls(files, stamp(files))

    @property
    def unchanged(self) -> bool:
        return all(map(os.path.isfile, self.files)) and stamp(self.files) == self.stamp

    def name(self, patcher: Patcher) -> str:
        return Path(self.files[0]).name if self.files else type(patcher.model).__name__

    def opening(self, patcher: Patcher, parallel: Parallel) -> OpenModel:
        """The model must have no object patches on it."""
        if patcher.cached_patcher_init is None:
            raise Trouble("its loader does not tell ComfyUI how to load it again", "loader")
        model = patcher.model
        recipe = Packer().pack((patcher.cached_patcher_init, model.get_dtype(), model.manual_cast_dtype))
        patched = {
            key.removeprefix("diffusion_model.").rpartition(".")[0] for key in (*patcher.backup, *patcher.hook_backup)
        }
        # Dynamic VRAM keeps on the card whatever fits, so it cannot be held to a placement or a limit.
        unlimited = parallel.weights in ("auto", "replicate") and not parallel.memory_gb
        return OpenModel(
            key=hashlib.sha256(recipe.pickle + self.stamp.encode()).hexdigest(),
            name=self.name(patcher),
            recipe=recipe,
            dynamic=patcher.is_dynamic() and unlimited,
            files_unchanged=self.unchanged,
            structure=survey.structure(model.diffusion_model),
            samples=survey.sample_weights(model.diffusion_model, patched),
        )

    def vae_spec(self, vae: VAE, working: float) -> VaeSpec:
        patcher, model = vae.patcher, vae.first_stage_model
        if patcher.cached_patcher_init is None:
            raise Trouble("its loader does not tell ComfyUI how to load it again. Use Load VAE")
        if patcher.patches or patcher.object_patches:
            raise Trouble("a node has patched it")
        recipe = Packer().pack((patcher.cached_patcher_init, vae.vae_dtype))
        return VaeSpec(
            key=hashlib.sha256(recipe.pickle + self.stamp.encode()).hexdigest(),
            name=self.name(patcher),
            recipe=recipe,
            structure=survey.structure(model),
            samples=survey.sample_weights(model),
            working=working,
            switches=read_switches(),
        )


def planner_job(patcher: Patcher, latent_shape: Sequence[int], work: Work, working: float) -> Job:
    """`work` lacks only its tokens. `working` is ComfyUI's own estimate of the memory for it."""
    model = patcher.model.diffusion_model
    weights = {name: Weight(tuple(weight.shape), weight.nbytes) for name, weight in model.named_parameters()}
    for name, layer in model.named_modules():
        if survey.is_linear(layer) and f"{name}.weight" in weights:  # a packed weight has another shape
            weights[f"{name}.weight"] = replace(
                weights[f"{name}.weight"], shape=(layer.out_features, layer.in_features)
            )
    tokens = max(1, math.prod(latent_shape[2:]) // _patch_size(model))
    itemsize = management.dtype_size(patcher.model.get_dtype_inference())
    return job_for(weights, replace(work, tokens=tokens), itemsize, _heads(model), working)


def _patch_size(model: nn.Module) -> int:
    """Latent positions in a token. A single number is the side of a square."""
    size = getattr(model, "patch_size", 1)
    if isinstance(size, tuple | list):
        return math.prod(size)
    return size**2 if isinstance(size, int) else 1


def _heads(model: nn.Module) -> int:
    """The most that any attention has, or 0 if none says."""
    counts = [vars(module).get(name) for module in model.modules() for name in _HEAD_COUNTS]
    return max((count for count in counts if isinstance(count, int)), default=0)
