"""FLUX.1 dev, schnell and Kontext. Attention is joint over [text, image]; Kontext's reference extends the image."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..context.plan import Attend, Beside, Cut, Gather
from ..cost import Shape, Work
from ..errors import InputError
from ..folder import Folder
from ..specs import Request
from ..weights.components import Components
from ..weights.naming import Naming
from .base import Arguments, Shapes, count_blocks, warn_if_cut
from .solvers import Latents
from .still import Still, core_origins, pack, positions, residuals, unpack, unrounded_time

log = logging.getLogger(__name__)
_QKV = {"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1}


class Flux(Still):
    name = "FLUX.1"
    pipelines = ("FluxPipeline", "FluxImg2ImgPipeline", "FluxKontextPipeline")
    references: ClassVar = {"FluxKontextPipeline": (0, 1)}
    needs = (*Still.needs, "text_encoder_2", "tokenizer_2")
    transformer = "FluxTransformer2DModel"
    settings = ("batch_size", "guidance", "denoise")
    defaults: ClassVar = {"steps": 28}
    latent_format = "Flux"
    decode_values, decode_tile = 10, 1024

    blocks = ("transformer_blocks", "single_transformer_blocks")
    carried, main = ("encoder_hidden_states", "hidden_states"), 1
    plan = (
        Cut("", "hidden_states", "image"),
        Cut("", "img_ids", "image", dim=0),
        Cut("", "controlnet_block_samples", "image"),
        Cut("", "controlnet_single_block_samples", "image"),
        Cut("", "encoder_hidden_states", "text"),
        Cut("", "txt_ids", "text", dim=0),
        Attend("transformer_blocks.*.attn", ("text", "image")),
        Attend("single_transformer_blocks.*.attn", ("text", "image")),
        Beside("single_transformer_blocks.*", "proj_mlp", "act_mlp"),
        Gather("proj_out", "image"),
    )

    marker = "double_blocks.0.img_mod.lin.weight"
    naming = Naming(
        {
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
    )

    def shape(self, config: Arguments) -> Shape:
        blocks = config["num_layers"] + config["num_single_layers"]
        heads, width = config["num_attention_heads"], config["attention_head_dim"]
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

    def condition(self, parts: Components, request: Request, prompts: Sequence[str]) -> Arguments:
        def encode(prompt: str) -> tuple[Tensor, Tensor]:
            pipe = parts.pipeline("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
            limit = self.text_tokens(parts.folder, request)
            warn_if_cut(pipe.tokenizer_2, prompt, limit)
            return pipe.encode_prompt(prompt, device=parts.device, max_sequence_length=limit)[:2]

        text, pooled = (torch.cat(tensors) for tensors in zip(*parts.texts(prompts, encode), strict=True))
        return {"text": text, "pooled": pooled, "guidance": torch.full((len(text),), request.guidance)}

    def predict(
        self,
        model: Any,
        latents: Tensor,
        time: Tensor,
        text: Tensor,
        pooled: Tensor,
        guidance: Tensor | None,
        references: Sequence[Tensor] = (),
        method: str | None = None,
        control: Mapping[str, Any] | None = None,
    ) -> Latents:
        images, control = [latents, *references], control or {}
        tokens = pack(images).to(text.dtype)
        with ExitStack() as hooks:
            if method:  # the drop-in route
                hooks.enter_context(unrounded_time(model, time * 1000))
            if not model.config.guidance_embeds:
                guidance = None
            elif guidance is None:  # ComfyUI's FluxDisableGuidance
                guidance, embedder = time, model.time_text_embed.guidance_embedder
                hooks.enter_context(embedder.register_forward_hook(lambda module, args, out: out * 0))
            out = model(
                hidden_states=tokens,
                encoder_hidden_states=text,
                pooled_projections=pooled,
                timestep=time,
                guidance=guidance,
                img_ids=positions(images, core_origins(method or "index", latents, references)),
                txt_ids=tokens.new_zeros(text.shape[1], 3, dtype=torch.float32),
                controlnet_block_samples=residuals(control.get("input", ()), model.transformer_blocks, tokens),
                controlnet_single_block_samples=residuals(
                    control.get("output", ()), model.single_transformer_blocks, tokens
                ),
            ).sample
        return [unpack(out, latents)]

    def file_config(self, shapes: Shapes, metadata: Mapping[str, str]) -> Arguments:
        width, channels = shapes["x_embedder.weight"]
        return {
            "in_channels": channels,
            "out_channels": shapes["proj_out.weight"][0],
            "num_layers": count_blocks(shapes, "transformer_blocks"),
            "num_single_layers": count_blocks(shapes, "single_transformer_blocks"),
            "num_attention_heads": width // 128,
            "attention_head_dim": 128,
            "joint_attention_dim": shapes["context_embedder.weight"][1],
            "pooled_projection_dim": shapes["time_text_embed.text_embedder.linear_1.weight"][1],
            "guidance_embeds": "time_text_embed.guidance_embedder.linear_1.weight" in shapes,
        }

    def from_core(
        self,
        config: Arguments,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        y: Tensor | None = None,
        guidance: Tensor | None = None,
        ref_latents: Sequence[Tensor] = (),
        ref_latents_method: str = "offset",
        control: Mapping[str, Any] | None = None,
    ) -> Arguments:
        if ref_latents and ref_latents_method == "index_timestep_zero":
            raise InputError("FLUX.1 cannot use the reference method index_timestep_zero here. Choose index or offset.")
        width = config["pooled_projection_dim"]
        return {
            "latents": x,
            "time": timestep,
            "text": context,
            "pooled": x.new_zeros(len(x), width) if y is None else y[:, :width],
            "guidance": guidance,
            "references": ref_latents,
            "method": ref_latents_method,
            "control": control,
        }
