"""What the planner and the report must know of a MODEL before a run: its size and its name."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import comfy.model_management as management
from torch import nn

from ...parallel.client.any_model import Weight, job_for
from ...parallel.client.planner import Job
from ...parallel.common import survey
from ...parallel.common.patcher import Patcher
from ...parallel.common.work import Work

_HEAD_COUNTS = ("num_heads", "heads", "n_heads", "n_local_heads", "num_attention_heads")


def name_of(patcher: Patcher) -> str:
    """Its file's, if the loader has noted that."""
    _, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
    paths = [Path(argument) for argument in arguments if isinstance(argument, str | Path)]
    return next((path.name for path in paths if path.suffix), type(patcher.model).__name__)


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
