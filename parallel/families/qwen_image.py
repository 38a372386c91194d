"""Qwen-Image and its editing models. Attention is joint over [text, image], and references extend the image.

RoPE depends on the whole of both streams, so it is computed whole and then cut.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..context.plan import Attend, Cut, Gather
from ..cost import Shape
from ..errors import InputError
from ..folder import Folder
from ..specs import Request
from ..weights.components import Components
from .base import (
    Arguments,
    Shapes,
    count_blocks,
    denormalise_channels,
    guide,
    normalise_channels,
    pictures,
    warn_if_cut,
)
from .solvers import Latents
from .still import Still, core_origins, grid, pack, positions, residuals, unpack, unrounded_time

_MAX_TEXT = 1024


def _scaled(area: int, width: int, height: int) -> tuple[int, int]:
    from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions

    return calculate_dimensions(area, width / height)


class QwenImage(Still):
    name = "Qwen-Image"
    pipelines = ("QwenImagePipeline", "QwenImageEditPipeline", "QwenImageEditPlusPipeline")
    references: ClassVar = {"QwenImageEditPipeline": (1, 1), "QwenImageEditPlusPipeline": (1, 3)}
    transformer = "QwenImageTransformer2DModel"
    settings = ("batch_size", "denoise")
    defaults: ClassVar = {"width": 1328, "height": 1328, "steps": 50, "cfg": 4.0}
    latent_format = "Wan21"
    decode_values, decode_tile = 21, 256

    blocks = ("transformer_blocks",)
    carried, main = ("encoder_hidden_states", "hidden_states"), 1
    plan = (
        Cut("", "hidden_states", "image"),
        Cut("", "controlnet_block_samples", "image"),
        Cut("pos_embed", 0, "image", dim=0),
        Cut("pos_embed", 1, "text", dim=0),
        Cut("transformer_blocks.0", "encoder_hidden_states", "text"),
        Cut("transformer_blocks.*", "encoder_hidden_states_mask", "text", mask=True),
        Cut("transformer_blocks.*", "modulate_index", "image"),
        Attend("transformer_blocks.*.attn", ("text", "image")),
        Gather("proj_out", "image"),
    )

    marker = "transformer_blocks.0.img_mod.1.weight"
    host_keys = "__index_timestep_zero__"

    def shape(self, config: Arguments) -> Shape:
        heads, width = config["num_attention_heads"], config["attention_head_dim"]
        return Shape(heads, width, config["num_layers"], 12, activations=18)

    def vae_factor(self, vae: Arguments) -> int:
        return 2 ** len(vae["temperal_downsample"])

    def latent_shape(self, folder: Folder, request: Request) -> tuple[int, ...]:
        vae = folder.config("vae")
        factor = self.vae_factor(vae)
        return request.batch_size, vae["z_dim"], 1, request.height // factor, request.width // factor

    def normalise(self, parts: Components, latents: Tensor) -> Tensor:
        return normalise_channels(parts, latents)

    def finish(self, parts: Components, latents: Latents) -> Latents:
        return [denormalise_channels(parts, latents[0])]

    def reference_size(self, width: int, height: int) -> tuple[int, int]:
        return _scaled(1024**2, width, height)

    def condition(self, parts: Components, request: Request, prompts: Sequence[str]) -> Arguments:
        editing = parts.folder.pipeline in self.references

        def encode(prompt: str) -> Tensor:
            pipe = parts.pipeline("text_encoder", "tokenizer", *["processor"] * editing)
            if not editing:
                warn_if_cut(pipe.tokenizer, prompt, _MAX_TEXT)
                return pipe.encode_prompt(prompt, parts.device, max_sequence_length=_MAX_TEXT)[0][0]
            area = 384**2 if "Plus" in parts.folder.pipeline else 1024**2
            seen = [pipe.image_processor.resize(x, *_scaled(area, *x.size)[::-1]) for x in pictures(request)]
            text = pipe.encode_prompt(prompt, seen, parts.device)[0][0]
            if len(text) > 3 * _MAX_TEXT:  # past the table of positions
                raise InputError(f"The prompt and images take {len(text)} tokens, and the limit is {3 * _MAX_TEXT}.")
            return text

        texts = parts.texts(prompts, encode, request.images if editing else ())
        mask = pad_sequence([torch.ones(len(text), dtype=torch.bool) for text in texts], batch_first=True)
        return {"text": pad_sequence(texts, batch_first=True), "mask": None if mask.all() else mask}

    def combine(self, request: Request, predictions: list[Latents]) -> Tensor:
        guided = guide(request.cfg, predictions)
        if len(predictions) == 1:
            return guided
        positive, tokens = pack(predictions[0]), pack([guided])
        return unpack(tokens * (positive.norm(dim=-1, keepdim=True) / tokens.norm(dim=-1, keepdim=True)), guided)

    def predict(
        self,
        model: Any,
        latents: Tensor,
        time: Tensor,
        text: Tensor,
        mask: Tensor | None,
        references: Sequence[Tensor] = (),
        method: str | None = None,
        control: Mapping[str, Any] | None = None,
    ) -> Latents:
        """`method` is how ComfyUI arranges the references; without it, positions are diffusers' own."""
        images = [latents, *references]
        tokens = pack(images).to(text.dtype)
        with ExitStack() as hooks:
            if method:
                for module in (model, *model.transformer_blocks):
                    module.zero_cond_t = bool(references) and method == "index_timestep_zero"
                hooks.enter_context(unrounded_time(model, torch.cat([time, 0 * time]) if model.zero_cond_t else time))
                rope = _core_rope(model.pos_embed, images, method, text.shape[1])
                hooks.enter_context(model.pos_embed.register_forward_hook(lambda *_: rope, prepend=True))
            out = model(
                hidden_states=tokens,
                encoder_hidden_states=text,
                encoder_hidden_states_mask=mask,
                timestep=time,
                img_shapes=[[(1, *grid(image)) for image in images]] * len(latents),
                controlnet_block_samples=residuals((control or {}).get("input", ()), model.transformer_blocks, tokens),
            ).sample
        return [unpack(out, latents)]

    def file_config(self, shapes: Shapes, metadata: Mapping[str, str]) -> Arguments:
        width, channels = shapes["img_in.weight"]
        return {
            "in_channels": channels,
            "out_channels": shapes["proj_out.weight"][0] // 4,
            "num_layers": count_blocks(shapes, "transformer_blocks"),
            "num_attention_heads": width // 128,
            "attention_head_dim": 128,
            "joint_attention_dim": shapes["txt_in.weight"][1],
            "zero_cond_t": self.host_keys in shapes,
        }

    def core_config(self, config: Arguments) -> Arguments:
        return {key: config[key] for key in ("num_attention_heads", "joint_attention_dim")}

    def from_core(
        self,
        config: Arguments,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        attention_mask: Tensor | None = None,
        ref_latents: Sequence[Tensor] = (),
        ref_latents_method: str | None = None,
        control: Mapping[str, Any] | None = None,
    ) -> Arguments:
        if any(image.shape[2] != 1 for image in (x, *ref_latents)):
            raise InputError("Qwen-Image got a latent with several frames. Use an empty latent for images.")
        if attention_mask is not None and attention_mask.is_floating_point():
            if ((attention_mask != 0) & (attention_mask > -1e4)).any():
                raise InputError("Qwen-Image got an attention mask with weights, and takes only on or off here.")
            attention_mask = attention_mask == 0  # ComfyUI adds such a mask to the scores
        method = ref_latents_method or ("index_timestep_zero" if config["zero_cond_t"] else "index")
        return {
            "latents": x,
            "time": timestep,
            "text": context,
            "mask": None if attention_mask is None or attention_mask.all() else attention_mask.bool(),
            "references": ref_latents,
            "method": "offset" if method == "uxo" else method,
            "control": control,
        }


def _core_rope(embed: Any, images: Sequence[Tensor], method: str, length: int) -> tuple[Tensor, Tensor]:
    """ComfyUI rounds an odd grid's centre the other way, and starts the text after the target alone."""
    origins = [
        (index, top - grid(image)[0] // 2, left - grid(image)[1] // 2)
        for image, (index, top, left) in zip(images, core_origins(method, images[0], images[1:]), strict=True)
    ]
    device, start = images[0].device, max(grid(images[0])) // 2
    text = torch.arange(start, start + length, device=device)[:, None].expand(-1, 3)

    def rotations(places: Tensor) -> Tensor:
        rates = [embed.theta ** -(torch.arange(0, n, 2, device=device) / n) for n in embed.axes_dim]
        angles = torch.cat([places[:, axis, None] * rate for axis, rate in enumerate(rates)], 1)
        return torch.polar(torch.ones_like(angles), angles)

    return rotations(positions(images, origins)), rotations(text)
