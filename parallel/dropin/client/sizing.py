"""What the planner and the report must know of a MODEL before a run: its size and its name."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

import comfy.ldm.modules.attention as comfy_attention
import comfy.model_management as management
import comfy.sampler_helpers
import torch
from torch import nn

from ...common import survey
from ...common.aliases import Options, Patcher
from ...common.specs import Parallel
from ...common.work import Work
from ...context.kernels import merges
from ...pool.client.planner.any_model import Weight, job_for
from ...pool.client.planner.plans import Job

_HEAD_COUNTS = ("num_heads", "heads", "n_heads", "n_local_heads", "num_attention_heads")
# Walking through a model takes 20 ms, which a job that ComfyUI then runs by itself should not pay.
_LAST_JOBS: WeakKeyDictionary[nn.Module, tuple[Hashable, Job]] = WeakKeyDictionary()


def name_of(patcher: Patcher) -> str:
    """The name of the model's file if the loader has noted it, and otherwise that of its class."""
    _, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
    paths = [Path(argument) for argument in arguments if isinstance(argument, str | Path)]
    return next((path.name for path in paths if path.suffix), type(patcher.model).__name__)


def compute_dtype(patcher: Patcher) -> torch.dtype:
    return patcher.object_patches.get("manual_cast_dtype") or patcher.model.get_dtype_inference()


def comfyuis_own_bytes(patcher: Patcher, conds: Options, working: float) -> float:
    """What ComfyUI needs on its card while the workers sample: for previews, and for ControlNets and the like.

    Such a model works on all tokens, and so needs about the `working` memory that the model would on one card.
    """
    models, inference = comfy.sampler_helpers.get_additional_models(conds, patcher.model_dtype())
    weights = sum(model.model_size() for model in models)
    return management.minimum_inference_memory() + weights + inference + (working if models else 0)


def planner_job(
    patcher: Patcher, shapes: Sequence[Sequence[int]], work: Work, parallel: Parallel, working: float = 0
) -> Job:
    """`shapes` are the latents', and `work` lacks only its tokens. `working` is ComfyUI's estimate of their memory."""
    model = patcher.model.diffusion_model
    itemsize = management.dtype_size(compute_dtype(patcher))
    asked = patcher.model_size(), tuple(map(tuple, shapes)), work, itemsize, working
    if model not in _LAST_JOBS or _LAST_JOBS[model][0] != asked:
        _LAST_JOBS[model] = asked, _job_of(model, shapes, work, itemsize, working)
    job = _LAST_JOBS[model][1]
    # Reference pictures and the like add tokens of their own, which ComfyUI's estimate counts.
    references = max(0, working / patcher.model.memory_required(shapes[0]) - 1) if len(shapes) == 1 else 0
    return replace(
        job,
        shape=replace(job.shape, merges=kernel_merges(patcher, parallel)),
        works=[replace(job.works[0], activations=references * job.shape.activations)],
    )


def _job_of(model: nn.Module, shapes: Sequence[Sequence[int]], work: Work, itemsize: int, working: float) -> Job:
    weights = {name: Weight(tuple(weight.shape), weight.nbytes) for name, weight in model.named_parameters()}
    for name, layer in model.named_modules():
        if survey.is_linear(layer) and f"{name}.weight" in weights:  # a packed weight has another shape
            shape = layer.out_features, layer.in_features
            weights[f"{name}.weight"] = replace(weights[f"{name}.weight"], shape=shape)
    tokens = max(1, math.prod(shapes[0][2:]) // _patch_size(model) // _shrinking(model) ** 2)
    return job_for(weights, replace(work, tokens=tokens), itemsize, _heads(model), working, len(shapes))


def kernel_merges(patcher: Patcher, parallel: Parallel) -> bool:
    """Whether the attention kernel that the user has chosen gives the log-sum-exp."""
    if "optimized_attention_override" in patcher.model_options.get("transformer_options", {}):
        return False
    on_cards = patcher.load_device.type == "cuda"
    comfyuis = getattr(comfy_attention.optimized_attention, "__name__", "").removeprefix("attention_")
    is_torchs = comfyuis == "pytorch" or (not on_cards and comfyuis in ("basic", "split", "sub_quad"))
    own = "sdpa" if is_torchs else comfyuis
    return merges(own if parallel.attention == "auto" else parallel.attention, on_cards)


def _patch_size(model: nn.Module) -> int:
    """Latent positions in a token. A single number is the side of a square."""
    size = getattr(model, "patch_size", 1)
    if isinstance(size, tuple | list):
        return math.prod(size)
    return size**2 if isinstance(size, int) else 1


def _shrinking(model: nn.Module) -> int:
    """How many times shorter a UNet's sides are where most of its blocks lie. Each level is about twice as wide."""
    first = vars(model).get("model_channels")
    if not (isinstance(first, int) and hasattr(model, "middle_block")):
        return 1
    widths = Counter(layer.normalized_shape[-1] for layer in model.modules() if isinstance(layer, nn.LayerNorm))
    return max(1, max(widths, key=widths.__getitem__, default=first) // first)


def _heads(model: nn.Module) -> int:
    """The most that any attention has, or 0 if none says."""
    counts = [vars(module).get(name) for module in model.modules() for name in _HEAD_COUNTS]
    return max((count for count in counts if isinstance(count, int)), default=0)
