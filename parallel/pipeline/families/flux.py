"""FLUX.1 dev, schnell and Kontext. Attention is joint over [text, image]; Kontext's reference extends the image."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from ...common.errors import InputError
from ...common.specs import Request
from ...common.work import Shape, Work
from ..files.folder import Folder
from ..files.naming import Naming
from ..plan import Attend, Beside, Cut, Gather
from .base import Arguments, warn_if_cut
from .parts import Parts
from .solvers import Latents
from .still import Still, grid, pack, unpack

if TYPE_CHECKING:
    from diffusers import ModelMixin


log = logging.getLogger(__name__)
_QKV = {"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1}


class Flux(Still):
    name = "FLUX.1"
    pipelines = ("FluxPipeline", "FluxImg2ImgPipeline", "FluxKontextPipeline")
    references: ClassVar = {"FluxKontextPipeline": (0, 1)}
    needs = (*Still.needs, "text_encoder_2", "tokenizer_2")
    transformer = "FluxTransformer2DModel"
    channels = ("latent_channels", "in_channels", 4)
    settings = ("batch_size", "guidance", "denoise")
    defaults: ClassVar = {"steps": 28}
    latent_format = "Flux"
    decode_values = 10
    decode_tile = 1024

    blocks = ("transformer_blocks", "single_transformer_blocks")
    carried = ("encoder_hidden_states", "hidden_states")
    main = 1
    plan = (
        Cut("", "hidden_states", "image"),
        Cut("", "img_ids", "image", dim=0),
        Cut("", "encoder_hidden_states", "text"),
        Cut("", "txt_ids", "text", dim=0),
        Attend("transformer_blocks.*.attn", ("text", "image")),
        Attend("single_transformer_blocks.*.attn", ("text", "image")),
        Beside("single_transformer_blocks.*", "proj_mlp", "act_mlp"),
        Gather("proj_out", "image"),
    )

    naming = Naming(
        {
            "processor.(qkv|proj)_lora1": r"img_attn.\1",  # these four are XLabs'
            "processor.(qkv|proj)_lora2": r"txt_attn.\1",
            "processor.qkv": "linear1_qkv",
            "processor.proj": "linear2",
            "^img_in": "x_embedder",
            "^txt_in": "context_embedder",
            "^time_in": "time_text_embed.timestep_embedder",
            "^vector_in": "time_text_embed.text_embedder",
            "^guidance_in": "time_text_embed.guidance_embedder",
            "in_layer": "linear_1",
            "out_layer": "linear_2",
            "^final_layer.linear": "proj_out",
            "^final_layer.adaLN_modulation.1": "norm_out.linear",
            "^double_blocks": "transformer_blocks",
            "^single_blocks": "single_transformer_blocks",
            "img_mod.lin": "norm1.linear",
            "txt_mod.lin": "norm1_context.linear",
            "modulation.lin": "norm.linear",
            "txt_attn.norm.(q|k)(?:uery|ey)_norm": r"attn.norm_added_\1",
            "(?:img_attn.)?norm.(q|k)(?:uery|ey)_norm": r"attn.norm_\1",
            "img_attn.proj": "attn.to_out.0",
            "txt_attn.proj": "attn.to_add_out",
            "img_mlp.0": "ff.net.0.proj",
            "img_mlp.2": "ff.net.2",
            "txt_mlp.0": "ff_context.net.0.proj",
            "txt_mlp.2": "ff_context.net.2",
            "linear2": "proj_out",
            r"\.scale$": ".weight",
        },
        fused={
            "img_attn.qkv": _QKV,
            "txt_attn.qkv": {"attn.add_q_proj": 1, "attn.add_k_proj": 1, "attn.add_v_proj": 1},
            "linear1_qkv": _QKV,
            "linear1": _QKV | {"proj_mlp": 4},
        },
        swapped="norm_out.linear",
        optional="guidance_embedder",
    )

    def shape(self, config: Arguments) -> Shape:
        blocks = config["num_layers"] + config["num_single_layers"]
        heads = config["num_attention_heads"]
        width = config["attention_head_dim"]
        return Shape(heads, width, blocks, 12, activations=22, beside=4 * config["num_single_layers"] / blocks)

    def outline(self, folder: Folder, request: Request) -> list[Work]:
        if request.guidance != Request.guidance and not folder.config("transformer").get("guidance_embeds"):
            raise InputError(f"guidance is {request.guidance}, but this model has no embedded guidance. Set it to 3.5.")
        if folder.pipeline in self.references and not request.images:
            log.warning("Kontext got no image to edit, so it draws from the prompt alone.")
        return super().outline(folder, request)

    def text_tokens(self, folder: Folder, request: Request) -> int:
        return int(min(512, folder.config("tokenizer_2").get("model_max_length", 512)))

    def reference_size(self, width: int, height: int) -> tuple[int, int]:
        from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS

        ratio = max(16, width // 16 * 16) / max(16, height // 16 * 16)
        return min(PREFERRED_KONTEXT_RESOLUTIONS, key=lambda size: abs(ratio - size[0] / size[1]))

    def condition(self, parts: Parts, request: Request, prompts: Sequence[str]) -> Arguments:
        def encode(prompt: str) -> tuple[Tensor, Tensor]:
            limit = self.text_tokens(parts.folder, request)
            with parts.pipeline("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2") as pipe:
                warn_if_cut(pipe.tokenizer_2, prompt, limit)
                return pipe.encode_prompt(prompt, device=parts.device, max_sequence_length=limit)[:2]

        text, pooled = (torch.cat(tensors) for tensors in zip(*parts.texts(prompts, encode), strict=True))
        return {"text": text, "pooled": pooled, "guidance": torch.full((len(text),), request.guidance)}

    def predict(
        self,
        model: "ModelMixin",
        latents: Tensor,
        time: Tensor,
        text: Tensor,
        pooled: Tensor,
        guidance: Tensor,
        references: Sequence[Tensor] = (),
    ) -> Latents:
        images = [latents, *references]
        tokens = pack(images).to(text.dtype)
        out = model(
            hidden_states=tokens,
            encoder_hidden_states=text,
            pooled_projections=pooled,
            timestep=time,
            guidance=guidance if model.config.guidance_embeds else None,
            img_ids=_positions(images),
            txt_ids=tokens.new_zeros(text.shape[1], 3, dtype=torch.float32),
        ).sample
        return [unpack(out, latents)]


def _positions(images: Sequence[Tensor]) -> Tensor:
    """(number of the image, row, column) for each token of `pack(images)`."""
    places = []
    for number, image in enumerate(images):
        rows, columns = (torch.arange(size, device=image.device) for size in grid(image))
        index = torch.arange(number, number + 1, device=image.device)
        places.append(torch.stack(torch.meshgrid(index, rows, columns, indexing="ij"), -1).view(-1, 3))
    return torch.cat(places).float()
