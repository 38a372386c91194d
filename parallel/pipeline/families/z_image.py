"""Z-Image, Turbo and base. The image is cut for its refiner, gathered, joined with the text and cut again.

The model pads each stream to 32 tokens itself. Its time is 1 − σ, and its output is the negative of the velocity.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from ...common.errors import InputError
from ...common.specs import Request
from ...common.work import Shape, Work
from ..files.fields import incomplete
from ..files.folder import Folder
from ..files.naming import Naming
from ..plan import Attend, Cut, Gather
from .base import Arguments, Stage, guide, per_item, warn_if_cut
from .parts import Parts
from .solvers import Latents
from .still import Still

if TYPE_CHECKING:
    from diffusers import ModelMixin


def _sharded(blocks: str, stream: str) -> tuple[Cut | Attend, ...]:
    return (
        Cut(f"{blocks}.0", "x", stream),
        Cut(f"{blocks}.*", "attn_mask", stream, mask=True),
        Cut(f"{blocks}.*", "freqs_cis", stream),
        Attend(f"{blocks}.*.attention", (stream,)),
    )


class ZImage(Still):
    name = "Z-Image"
    pipelines = ("ZImagePipeline",)
    transformer = "ZImageTransformer2DModel"
    settings = ("batch_size", "denoise", "cfg_truncation", "cfg_normalization")
    defaults: ClassVar = {"steps": 8}
    latent_format = "Flux"
    decode_values = 10
    decode_tile = 1024

    blocks = ("noise_refiner", "context_refiner", "layers")
    refiners = ("noise_refiner", "context_refiner")
    carried = ("x",)
    plan = (
        *_sharded("noise_refiner", "image"),
        Gather("noise_refiner.-1", "image"),
        *_sharded("layers", "joint"),
        Gather("all_final_layer.*", "joint"),
    )

    naming = Naming(
        {
            "^x_embedder": "all_x_embedder.2-1",
            "^final_layer": "all_final_layer.2-1",
            "attention.out": "attention.to_out.0",
            "attention.(q|k)_norm": r"attention.norm_\1",
        },
        fused={"attention.qkv": {"attention.to_q": 1, "attention.to_k": 1, "attention.to_v": 1}},
    )

    def shape(self, config: Arguments) -> Shape:
        blocks = config["n_layers"] + config["n_refiner_layers"]
        return Shape(config["n_heads"], config["dim"] // config["n_heads"], blocks, 12, activations=14, whole=3)

    def outline(self, folder: Folder, request: Request) -> list[Work]:
        (work,) = super().outline(folder, request)
        if request.cfg == 1 and (request.cfg_truncation != 1 or request.cfg_normalization):
            raise InputError("cfg_truncation and cfg_normalization need a cfg other than 1.")
        if request.cfg_truncation == 1:
            return [work]
        return [work, replace(work, name="sample, unguided", branches=1, steps=1)]

    def sigmas(self, steps: int) -> list[float]:
        return torch.linspace(1, 1 / steps, steps).tolist()  # in fp32, as its pipeline has them

    def time(self, timestep: float, latents: Tensor) -> Tensor:
        return (1000 - per_item(timestep, latents)) / 1000

    def noise_dtype(self, parts: Parts, request: Request) -> torch.dtype:
        return parts.dtype if request.images else torch.float32

    def condition(self, parts: Parts, request: Request, prompts: Sequence[str]) -> Arguments:
        def encode(prompt: str) -> Tensor:
            with parts.pipeline("text_encoder", "tokenizer") as pipe:
                if not pipe.tokenizer.chat_template:
                    file = parts.folder.path / "tokenizer" / "chat_template.jinja"
                    raise incomplete(f"{file} is missing")
                warn_if_cut(pipe.tokenizer, prompt, 504)  # the chat template takes the rest of 512
                return pipe.encode_prompt(prompt, parts.device, do_classifier_free_guidance=False)[0][0]

        return {"text": parts.texts(prompts, encode)}

    def combine(self, request: Request, predictions: list[Latents]) -> Tensor:
        predictions = [[prediction.float()] for (prediction,) in predictions]
        guided = guide(request.cfg, predictions)
        if len(predictions) == 1 or not request.cfg_normalization:
            return guided
        limit, norm = (torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True) for x in (predictions[0][0], guided))
        return guided * (request.cfg_normalization * limit / norm).clamp(max=1)

    def stages(self, parts: Parts, request: Request, inputs: Arguments) -> list[Stage]:
        (stage,) = super().stages(parts, request, inputs)
        if request.cfg_truncation == 1:
            return [stage]
        times = ((1000 - torch.tensor(stage.solver.timesteps)) / 1000).tolist()
        guided = sum(times[step] <= request.cfg_truncation for step in stage.steps)
        unguided = replace(stage, steps=stage.steps[guided:], branches=stage.branches[:1])
        return [replace(stage, steps=stage.steps[:guided]), unguided]

    def predict(self, model: "ModelMixin", latents: Tensor, time: Tensor, text: Sequence[Tensor]) -> Latents:
        images = latents.to(text[0].dtype)[:, :, None]
        out = model(list(images), time, list(text)).sample
        return [-torch.stack(out)[:, :, 0]]
