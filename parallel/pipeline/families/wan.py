"""Wan 2.1 and 2.2, from text or an image. Only self-attention is sharded: the context stays whole.

2.2's pair of transformers makes two stages.
"""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.errors import InputError
from ...common.specs import Request
from ...common.work import Shape, Work
from ..files.folder import Folder
from ..files.naming import Naming
from ..plan import Attend, Cut, Gather, Share
from . import base
from .base import PER_TOKEN_TIME, Arguments, Family, Stage
from .parts import Parts
from .solvers import Latents, solver_for
from .still import grid

if TYPE_CHECKING:
    from diffusers import ModelMixin


log = logging.getLogger(__name__)
_TEXT = 512  # diffusers finds the image part of the context as its length less this
_IMAGE_CONTEXT = 257


class Wan(Family):
    name = "Wan"
    pipelines: ClassVar[tuple[str, ...]] = ("WanPipeline", "WanImageToVideoPipeline")
    encoder_pipeline = "WanImageToVideoPipeline"
    transformer = "WanTransformer3DModel"
    vae = "AutoencoderKLWan"
    channels = ("z_dim", "out_channels", 1)
    video = True
    settings: ClassVar[tuple[str, ...]] = ("frames", "fps")
    defaults: ClassVar = {"width": 832, "height": 480, "frames": 81, "fps": 16.0, "steps": 50, "cfg": 5.0}
    latent_format = "Wan21 Wan22"
    decode_values = 58
    decode_tile = 256

    blocks = ("blocks",)
    plan = (
        Cut("", "timestep", "video"),
        Cut("rope", 0, "video"),
        Cut("rope", 1, "video"),
        Cut("blocks.0", "hidden_states", "video"),
        Attend("blocks.*.attn1", ("video",)),
        Share("blocks.*.attn2", ("to_k", "to_v", "add_k_proj", "add_v_proj")),
        Gather("proj_out", "video"),
    )

    naming = Naming(
        {
            "^time_embedding.0": "condition_embedder.time_embedder.linear_1",
            "^time_embedding.2": "condition_embedder.time_embedder.linear_2",
            "^text_embedding.0": "condition_embedder.text_embedder.linear_1",
            "^text_embedding.2": "condition_embedder.text_embedder.linear_2",
            "^time_projection.1": "condition_embedder.time_proj",
            "^img_emb.proj.0": "condition_embedder.image_embedder.norm1",
            "^img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
            "^img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
            "^img_emb.proj.4": "condition_embedder.image_embedder.norm2",
            "^head.head": "proj_out",
            "(^head.)?modulation": "scale_shift_table",
            "self_attn": "attn1",
            "cross_attn": "attn2",
            "norm_k_img": "norm_added_k",
            r"(attn\d).([kv])_img": r"\1.add_\2_proj",
            r"(attn\d).([qkv])\.": r"\1.to_\2.",
            r"(attn\d).o\.": r"\1.to_out.0.",
            "ffn.0": "ffn.net.0.proj",
            "ffn.2": "ffn.net.2",
            "norm3": "norm2",
        },
        optional="image_embedder|add_[kv]_proj|norm_added_k",
    )

    def shape(self, config: Arguments) -> Shape:
        heads = config["num_attention_heads"]
        width = config["attention_head_dim"]
        matrices = 6 + 2 * config["ffn_dim"] / (heads * width)
        context = _TEXT + (_IMAGE_CONTEXT if config.get("image_dim") else 0)
        return Shape(heads, width, config["num_layers"], matrices, activations=13, whole=1, context=context)

    def frames(self, request: Request) -> int:
        self.check_step("frames", request.frames, 4, first=1)
        return request.frames

    def latent_shape(self, folder: Folder, request: Request) -> tuple[int, ...]:
        vae = folder.config("vae")
        factor = vae.get("scale_factor_spatial") or 8
        frames = (self.frames(request) - 1) // 4 + 1
        self.check_size(request, 2 * factor)
        return request.batch_size, vae["z_dim"], frames, request.height // factor, request.width // factor

    def outline(self, folder: Folder, request: Request) -> list[Work]:
        batch, channels, frames, height, width = self.latent_shape(folder, request)
        config = folder.config("transformer")
        per_token = bool(folder.index.get("expand_timesteps"))
        if config.get("pos_embed_seq_len"):
            raise InputError(f"{config.path} is for a first-and-last-frame model, which Lockstep does not run.")
        if config.get("image_dim"):
            folder.check_complete(("image_encoder", "image_processor"))
        joined = config["in_channels"] > channels
        self.check_images(request, joined, joined or per_token)
        tokens = frames * height * width // 4
        extra = PER_TOKEN_TIME * (per_token and bool(request.images))
        work = Work("sample", tokens, 1 if request.cfg == 1 else 2, request.steps, batch, activations=extra)
        if folder.index.get("boundary_ratio") is None:
            return [work]
        folder.check_complete(("transformer_2",))
        half = replace(work, steps=(request.steps + 1) // 2)
        return [replace(half, name="high noise"), replace(half, name="low noise", transformer="transformer_2")]

    def prepare(self, parts: Parts, request: Request) -> Arguments:
        def text(prompt: str) -> Tensor:
            with parts.pipeline("text_encoder", "tokenizer", kind=self.encoder_pipeline) as pipe:
                base.warn_if_cut(pipe.tokenizer, prompt, _TEXT)
                return pipe.encode_prompt(prompt, None, False, max_sequence_length=_TEXT, device=parts.device)[0]

        def vision() -> Tensor:
            with parts.pipeline("image_encoder", "image_processor", kind=self.encoder_pipeline) as pipe:
                return pipe.encode_image(base.pictures(request)[0], parts.device).to(parts.dtype)

        def start() -> Tensor:
            pixels = base.to_pixels(base.pictures(request)[0], request.width, request.height)[:, :, None]
            blank = 0 if parts.folder.index.get("expand_timesteps") else self.frames(request) - 1
            latents = base.encode_pixels(self, parts, F.pad(pixels, (0, 0, 0, 0, 0, blank))).mode().float()
            return base.normalise_channels(parts, latents)

        shape = self.latent_shape(parts.folder, request)
        inputs = {}
        branches = [
            {"text": torch.cat(parts.texts(prompts, text))}
            for prompts in base.branch_prompts(request, request.cfg != 1)
        ]
        if parts.folder.config("transformer").get("image_dim"):
            seen = parts.cached("vision", request.images, vision).repeat(shape[0], 1, 1)
            branches = [branch | {"image": seen} for branch in branches]
        latents = base.noise(shape, torch.Generator().manual_seed(request.seed))
        if request.images:
            encoded = parts.cached(("start", shape[1:]), request.images, start)
            first = torch.zeros(shape[0], 4, *shape[2:])
            first[:, :, 0] = 1
            if parts.folder.index.get("expand_timesteps"):
                latents[:, :, :1] = encoded
                inputs["free"] = 1 - first[:, :1]
            else:
                inputs["condition"] = torch.cat([first, encoded.expand(shape)], 1)
        return inputs | {"latents": [latents], "branches": branches}

    def stage(self, parts: Parts, request: Request, inputs: Arguments) -> Stage:
        solver = solver_for(parts, request.shift, request.steps)
        free = inputs.get("free")

        def arguments(latents: Latents, step: int) -> Arguments:
            x = latents[0]
            timestep = base.per_item(solver.timesteps[step], x)
            if free is not None:
                timestep = timestep[:, None] * free[:, 0, :, 0, 0]
            elif "condition" in inputs:
                x = torch.cat([x, inputs["condition"]], 1)
            return {"latents": x, "timestep": timestep}

        def combine(predictions: list[Latents], latents: Latents, step: int) -> Latents:
            velocity = base.guide(request.cfg, predictions).float()
            return [velocity if free is None else velocity * free]

        return Stage(solver, range(request.steps), inputs["branches"], arguments, combine)

    def stages(self, parts: Parts, request: Request, inputs: Arguments) -> list[Stage]:
        stage = self.stage(parts, request, inputs)
        ratio = parts.folder.index.get("boundary_ratio")
        if ratio is None:
            return [stage]
        high = sum(time >= ratio * parts["scheduler"].config.num_train_timesteps for time in stage.solver.timesteps)
        return [replace(stage, steps=stage.steps[:high]), replace(stage, steps=stage.steps[high:])]

    def finish(self, parts: Parts, latents: Latents) -> Latents:
        return [base.denormalise_channels(parts, latents[0])]

    def predict(
        self, model: "ModelMixin", latents: Tensor, timestep: Tensor, text: Tensor, image: Tensor | None = None
    ) -> Latents:
        """`timestep` is [batch], or [batch, frames]."""
        if timestep.ndim == 2:
            rows, columns = grid(latents)
            timestep = timestep.repeat_interleave(rows * columns, 1)
        return [model(latents.to(text.dtype), timestep, text, image).sample]
