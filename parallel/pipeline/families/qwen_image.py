"""Qwen-Image and its editing models. Attention is joint over [text, image], and references extend the image.

RoPE depends on the whole of both streams, so it is computed whole and then cut.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...common.errors import InputError
from ...common.specs import Request
from ...common.work import Shape
from ..files.folder import Folder
from ..plan import Attend, Cut, Gather
from .base import Arguments, denormalise_channels, guide, normalise_channels, pictures, warn_if_cut
from .parts import Parts
from .solvers import Latents
from .still import Still, grid, pack, unpack

if TYPE_CHECKING:
    from diffusers import ModelMixin


_MAX_TEXT = 1024


def _scaled(area: int, width: int, height: int) -> tuple[int, int]:
    from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions

    return calculate_dimensions(area, width / height)


class QwenImage(Still):
    name = "Qwen-Image"
    pipelines = ("QwenImagePipeline", "QwenImageEditPipeline", "QwenImageEditPlusPipeline")
    references: ClassVar = {"QwenImageEditPipeline": (1, 1), "QwenImageEditPlusPipeline": (1, 3)}
    transformer = "QwenImageTransformer2DModel"
    vae = "AutoencoderKLQwenImage"
    channels = ("z_dim", "in_channels", 4)
    settings = ("batch_size", "denoise")
    defaults: ClassVar = {"width": 1328, "height": 1328, "steps": 50, "cfg": 4.0}
    latent_format = "Wan21"
    decode_values = 21
    decode_tile = 256

    blocks = ("transformer_blocks",)
    carried = ("encoder_hidden_states", "hidden_states")
    main = 1
    plan = (
        Cut("", "hidden_states", "image"),
        Cut("pos_embed", 0, "image", dim=0),
        Cut("pos_embed", 1, "text", dim=0),
        Cut("transformer_blocks.0", "encoder_hidden_states", "text"),
        Cut("transformer_blocks.*", "encoder_hidden_states_mask", "text", mask=True),
        Cut("transformer_blocks.*", "modulate_index", "image"),
        Attend("transformer_blocks.*.attn", ("text", "image")),
        Gather("proj_out", "image"),
    )

    def shape(self, config: Arguments) -> Shape:
        heads = config["num_attention_heads"]
        return Shape(heads, config["attention_head_dim"], config["num_layers"], 12, activations=18)

    def vae_factor(self, vae: Arguments) -> int:
        return 2 ** len(vae["temperal_downsample"])

    def latent_shape(self, folder: Folder, request: Request) -> tuple[int, ...]:
        vae = folder.config("vae")
        factor = self.vae_factor(vae)
        return request.batch_size, vae["z_dim"], 1, request.height // factor, request.width // factor

    def normalise(self, parts: Parts, latents: Tensor) -> Tensor:
        return normalise_channels(parts, latents)

    def finish(self, parts: Parts, latents: Latents) -> Latents:
        return [denormalise_channels(parts, latents[0])]

    def reference_size(self, width: int, height: int) -> tuple[int, int]:
        return _scaled(1024**2, width, height)

    def condition(self, parts: Parts, request: Request, prompts: Sequence[str]) -> Arguments:
        editing = parts.folder.pipeline in self.references

        def encode(prompt: str) -> Tensor:
            if not editing:
                with parts.pipeline("text_encoder", "tokenizer") as pipe:
                    warn_if_cut(pipe.tokenizer, prompt, _MAX_TEXT)
                    return pipe.encode_prompt(prompt, parts.device, max_sequence_length=_MAX_TEXT)[0][0]
            parts.folder.check_complete(("processor",))
            area = 384**2 if "Plus" in parts.folder.pipeline else 1024**2
            with parts.pipeline("text_encoder", "tokenizer", "processor") as pipe:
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
        positive = pack(predictions[0])
        tokens = pack([guided])
        return unpack(tokens * (positive.norm(dim=-1, keepdim=True) / tokens.norm(dim=-1, keepdim=True)), guided)

    def predict(
        self,
        model: "ModelMixin",
        latents: Tensor,
        time: Tensor,
        text: Tensor,
        mask: Tensor | None,
        references: Sequence[Tensor] = (),
    ) -> Latents:
        images = [latents, *references]
        out = model(
            hidden_states=pack(images).to(text.dtype),
            encoder_hidden_states=text,
            encoder_hidden_states_mask=mask,
            timestep=time,
            img_shapes=[[(1, *grid(image)) for image in images]] * len(latents),
        ).sample
        return [unpack(out, latents)]
