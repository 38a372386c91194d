"""Describes a single file of the drop-in route to the planner, from its header alone and without ComfyUI."""

import math
from dataclasses import replace
from pathlib import Path

from ..parallel.common.aliases import Keywords
from ..parallel.common.checkpoint import Checkpoint
from ..parallel.common.errors import InputError
from ..parallel.common.specs import Pipeline, Request
from ..parallel.common.work import Work
from ..parallel.pipeline.families import FAMILIES
from ..parallel.pipeline.files.source import TORCH_DTYPES
from ..parallel.pool.client.planner.any_model import Weight, job_for
from ..parallel.pool.client.planner.plans import Job

_PREFIX = "model.diffusion_model."  # of the transformer, in an all-in-one file
# A weight that gives a family away, so that settings which are left out can take that family's usual values.
_MARKERS = {
    "patchify_proj.weight": "LTX-2",
    "head.modulation": "Wan",
    "transformer_blocks.0.img_mod.1.weight": "Qwen-Image",
}
_USUAL_TOKEN = (4, 16)
_LTX_TOKEN = (8, 32)  # frames in a token, and its side in pixels
_QUANTIZED_BYTES = {"fp8": 1, "int8": 1, "nf4": 9 / 16}  # of a value


def file_job(pipeline: Pipeline, path: Path, dtype: str, settings: Keywords) -> Job:
    itemsize = TORCH_DTYPES[dtype].itemsize
    weights = _weights(Checkpoint([path]), _QUANTIZED_BYTES.get(pipeline.quantize, itemsize))
    if not any(len(weight.shape) == 2 for weight in weights.values()) or any("lora" in name for name in weights):
        raise InputError(f"{path} is not a diffusion transformer. Choose a model's own file or folder.")
    family = next((family for marker, family in _MARKERS.items() if marker in weights), None)
    request = Request(**{**(FAMILIES[family].defaults if family else {}), **settings})
    frames, side = _LTX_TOKEN if family == "LTX-2" else _USUAL_TOKEN
    tokens = ((request.frames - 1) // frames + 1) * (request.height // side) * (request.width // side)
    work = Work("sample", max(1, tokens), 1 if request.cfg == 1 else 2, request.steps, request.batch_size)
    loras = [*pipeline.loras, *filter(None, [request.stage2_lora])]
    lora_bytes = sum(Path(lora.path).stat().st_size for lora in loras)
    return replace(job_for(weights, work, itemsize), lora_bytes=lora_bytes, name=f"{path.name} in {dtype}")


def _weights(checkpoint: Checkpoint, most_bytes: float) -> dict[str, Weight]:
    """The transformer's weights. A value takes what it does in the file, up to `most_bytes`."""
    names = [name for name in checkpoint.tensors if name.startswith(_PREFIX)] or checkpoint.tensors
    weights = {}
    for name in names:
        stored = checkpoint.tensors[name]
        shape = checkpoint.ggml[name][1] if name in checkpoint.ggml else tuple(stored.shape)
        weights[name.removeprefix(_PREFIX)] = Weight(shape, min(stored.nbytes, int(math.prod(shape) * most_bytes)))
    return weights
