"""LTX-2, 2.3 and 2.5 with audio, from text or an image, in one stage or two.

Only the video is cut. Its self-attention is sharded, and audio queries meet its shards by log-sum-exp; the other four
attentions of a block have whole keys. Latents are [video, audio]. A step has up to four branches, combined as
predictions of the clean latents.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import PIL.Image
import torch
from einops import rearrange
from torch import Tensor

from ...common.errors import InputError
from ...common.specs import Request
from ...common.work import Shape, Work
from ..files.folder import Folder
from ..files.lora import read_lora
from ..files.naming import Naming
from ..messages import Decoded
from ..plan import Attend, Cut, Gather, Share
from . import base
from .base import PER_TOKEN_TIME, Arguments, Family, Stage
from .parts import Parts
from .solvers import Latents, Solver, even_sigmas, solver_for

if TYPE_CHECKING:
    from diffusers import AutoencoderKL, ModelMixin


log = logging.getLogger(__name__)
_SPACE = 32
_TIME = 8
_TEXT = 1024


class _Push(NamedTuple):
    """How far each stream's prediction is pushed away from one branch's."""

    video: float
    audio: float


def _guidance(request: Request) -> dict[str, _Push]:
    """The branches that run after the conditional one."""
    audio_cfg = request.audio_cfg or request.cfg
    pushes = {
        "negative": _Push(request.cfg - 1, audio_cfg - 1),
        "stg": _Push(request.stg, request.stg),
        "modality": _Push(request.modality_scale - 1, request.modality_scale - 1),
    }
    return {name: push for name, push in pushes.items() if push.video or push.audio}


def _first_stage_token(request: Request) -> int:
    """The side of a first-stage token, in the output's pixels. The first of two stages runs at half the size."""
    return 2 * _SPACE if request.two_stage else _SPACE


def _statistics(parts: Parts, like: Tensor) -> tuple[Tensor, Tensor]:
    """The latents' mean and deviation: for each channel of video, and for each channel and band of audio."""
    is_video = like.ndim == 5
    vae = "vae" if is_video else "audio_vae"
    shape = (1, -1, 1, 1, 1) if is_video else (1, like.shape[1], 1, -1)
    mean = parts.tensor(vae, "latents_mean").to(like).view(shape)
    deviation = parts.tensor(vae, "latents_std").to(like).view(shape)
    return mean, deviation / parts.folder.config(vae).get("scaling_factor", 1.0)


def _normalise(parts: Parts, latents: Tensor) -> Tensor:
    mean, deviation = _statistics(parts, latents)
    return (latents - mean) / deviation


def _denormalise(parts: Parts, latents: Tensor) -> Tensor:
    mean, deviation = _statistics(parts, latents)
    return latents * deviation + mean


class Ltx2(Family):
    name = "LTX-2"
    pipelines = ("LTX2Pipeline", "LTX2ImageToVideoPipeline")
    needs = (*Family.needs, "audio_vae", "vocoder", "connectors")
    transformer = "LTX2VideoTransformer3DModel"
    vae = "AutoencoderKLLTX2Video"
    overrides: ClassVar = {"perturbed_attn": True}  # without it, diffusers skips STG without a word
    video = True
    settings = (
        *("frames", "fps", "two_stage", "stage2_lora", "distilled"),
        *("audio_cfg", "stg", "stg_block", "modality_scale", "rescale"),
    )
    defaults: ClassVar = {"width": 768, "height": 512, "frames": 121, "steps": 40, "cfg": 3.0}
    latent_format = "LTXAV"
    decode_values = 0.19
    decode_tile = 512

    blocks = ("transformer_blocks",)
    carried = ("hidden_states", "audio_hidden_states")
    plan = (
        Cut("", "hidden_states", "video"),
        Cut("", "timestep", "video"),
        Cut("", "video_coords", "video", dim=2),
        Attend("transformer_blocks.*.attn1", ("video",), unless="all_perturbed"),
        Attend("transformer_blocks.*.video_to_audio_attn", ("video",), whole_queries=True),
        Share("transformer_blocks.*.attn2", ("to_k", "to_v")),
        Gather("proj_out", "video"),
    )

    naming = Naming(
        {
            "patchify_proj": "proj_in",
            "^av_ca_(video|audio)_scale_shift_adaln_single": r"av_cross_attn_\1_scale_shift",
            "^av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
            "^av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
            "prompt_adaln_single": "prompt_adaln",
            "adaln_single": "time_embed",
            "scale_shift_table_a2v_ca_(video|audio)": r"\1_a2v_cross_attn_scale_shift_table",
            "([qk])_norm": r"norm_\1",
        }
    )

    def shape(self, config: Arguments) -> Shape:
        heads = config["num_attention_heads"]
        head_width = config["attention_head_dim"]
        return Shape(heads, head_width, blocks=config["num_layers"], matrices=16, activations=17, context=_TEXT)

    def vae_values(self, vae: Arguments, frames: int, height: int, width: int) -> float:
        return super().vae_values(vae, frames, height, width) * frames  # all frames at once

    def audio_shape(self, folder: Folder, request: Request) -> tuple[int, ...]:
        vae = folder.config("audio_vae")
        length = round(request.frames / request.fps * (vae["sample_rate"] / vae["mel_hop_length"] / 4))
        if not length:
            raise InputError(f"{request.frames} frame(s) at {request.fps} fps are too short for sound. Add frames.")
        return 1, vae["latent_channels"], length, vae["mel_bins"] // 4

    def stg_block(self, folder: Folder, request: Request) -> int:
        config = folder.config("transformer")
        last = config["num_layers"] - 1
        if request.stg_block > last or (request.stg_block >= 0 and not request.stg):
            raise InputError(f"stg_block is {request.stg_block}. It needs stg above 0, and the last block is {last}.")
        if request.stg_block >= 0:
            return request.stg_block
        makers_choice = 28 if config.get("cross_attn_mod") else 29  # from 2.3 on, and in 2.0
        return min(last, makers_choice)

    def outline(self, folder: Folder, request: Request) -> list[Work]:
        self.check_size(request, _first_stage_token(request))
        self.check_step("frames", request.frames, _TIME, first=1)
        self.check_images(request, 0, 1)
        self.audio_shape(folder, request)
        self.stg_block(folder, request)
        if request.distilled and request.steps != 8:
            raise InputError(f"steps is {request.steps}, but the distilled schedule has 8. Set steps to 8.")
        if request.distilled and request.shift:
            raise InputError(f"shift is {request.shift}, but the distilled schedule is fixed. Set it to 0.")
        if request.rescale and not _guidance(request):
            raise InputError(f"rescale is {request.rescale}, but no guidance is on. Set it to 0.")
        tokens = (request.frames // _TIME + 1) * request.height * request.width // _SPACE**2
        extra = PER_TOKEN_TIME if request.images else 0
        work = Work("sample", tokens, 1 + len(_guidance(request)), request.steps, activations=extra)
        if not request.two_stage:
            if request.stage2_lora:
                raise InputError("stage2_lora is set, but two_stage is off. Turn it on, or choose no LoRA.")
            return [work]
        folder.config("latent_upsampler")
        folder.files("latent_upsampler")
        if not request.stage2_lora and not request.distilled:
            log.warning("Stage 2 has three steps, which need the distilled LoRA in stage2_lora or a distilled model.")
        loras = (request.stage2_lora,) if request.stage2_lora else ()
        second = replace(work, name="stage 2", branches=1, steps=3, loras=loras)
        return [replace(work, name="stage 1", tokens=tokens // 4), second]

    def prepare(self, parts: Parts, request: Request) -> Arguments:
        def text(prompt: str) -> Arguments:
            with parts.pipeline("text_encoder", "tokenizer") as pipe:
                base.warn_if_cut(pipe.tokenizer, prompt, _TEXT)
                hidden, mask = pipe.encode_prompt(prompt, do_classifier_free_guidance=False, device=parts.device)[:2]
                video, audio, mask = parts["connectors"](hidden, mask, padding_side="left")
            return {"text": video[:, mask[0].bool()], "audio_text": audio[:, mask[0].bool()]}

        def first_frame() -> Tensor:
            from diffusers.pipelines.ltx2.utils import apply_image_conditioning_crf, resolve_default_image_crf

            # The model was trained on compressed video, and hardly moves a pristine picture.
            encoder = SimpleNamespace(config=SimpleNamespace(**parts.folder.config("text_encoder")))  # not loaded
            compressed = apply_image_conditioning_crf(
                np.array(base.pictures(request)[0]), resolve_default_image_crf(encoder)
            )
            pixels = base.to_pixels(PIL.Image.fromarray(compressed), width * _SPACE, height * _SPACE, "bilinear")
            return _normalise(parts, base.encode_pixels(self, parts, pixels[:, :, None]).mode().float())

        prompts = [prompt for (prompt,) in base.branch_prompts(request, "negative" in _guidance(request))]
        inputs: Arguments = dict(zip(("positive", "negative"), parts.texts(prompts, text), strict=False))
        if request.stage2_lora and read_lora(request.stage2_lora).keys() != {"transformer"}:
            with parts.also(request.stage2_lora):
                (inputs["stage 2"],) = parts.texts(prompts[:1], text)
        generator = torch.Generator().manual_seed(request.seed)
        channels = parts.folder.config("transformer")["in_channels"]
        frames = request.frames // _TIME + 1
        side = _first_stage_token(request)
        height = request.height // side
        width = request.width // side
        video = base.noise((1, channels, frames, height, width), generator)
        audio = base.noise(self.audio_shape(parts.folder, request), generator)
        if request.images:
            video[:, :, :1] = parts.cached(("first frame", height, width), request.images, first_frame)
        if request.two_stage:
            # The stock pipelines draw this noise in the packed order, except for video that starts from an image.
            if request.images:
                again = base.noise((1, channels, frames, 2 * height, 2 * width), generator, parts.dtype)
            else:
                again = base.noise((1, frames, 2 * height, 2 * width, channels), generator, parts.dtype).movedim(-1, 1)
            inputs["noise"] = [again, base.noise(audio.transpose(1, 2).shape, generator).transpose(1, 2)]
        return inputs | {"latents": [video, audio]}

    def stages(self, parts: Parts, request: Request, inputs: Arguments) -> list[Stage]:
        from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES, STAGE_2_DISTILLED_SIGMA_VALUES

        positive = inputs["positive"]
        guidance = _guidance(request)
        branches = {
            "negative": inputs.get("negative", {}),
            "stg": positive | {"stg_blocks": [self.stg_block(parts.folder, request)]},
            "modality": positive | {"isolate": True},
        }
        if request.distilled:
            solver = solver_for(parts, 0, DISTILLED_SIGMA_VALUES)
        else:
            solver = solver_for(parts, request.shift, even_sigmas(request.steps), inputs["latents"][0][0, 0].numel())
        guiding = [branches[name] for name in guidance]
        first = _stage(request, solver, [positive, *guiding], list(guidance.values()))
        if not request.two_stage:
            return [first]
        solver = solver_for(parts, 0, STAGE_2_DISTILLED_SIGMA_VALUES)

        def upsample(latents: Latents) -> Latents:
            video = parts["latent_upsampler"](_denormalise(parts, latents[0]).to(parts.dtype))
            clean = [_normalise(parts, video), latents[1]]
            sigma = STAGE_2_DISTILLED_SIGMA_VALUES[0]
            noised = [(sigma * n + (1 - sigma) * x).float() for x, n in zip(clean, inputs["noise"], strict=True)]
            if request.images:
                noised[0][:, :, 0] = clean[0][:, :, 0]
            return noised

        second = _stage(request, solver, [inputs.get("stage 2") or positive], [])
        return [first, replace(second, enter=upsample, entering="upsample")]

    def predict(
        self,
        model: "ModelMixin",
        latents: Tensor,
        audio: Tensor,
        timestep: Tensor,
        audio_timestep: Tensor,
        text: Tensor,
        audio_text: Tensor,
        fps: float,
        stg_blocks: Sequence[int] = (),
        isolate: bool = False,
    ) -> Latents:
        """`timestep` is [batch] or [batch, tokens], and `audio_timestep` is [batch]."""
        batch, _, frames, height, width = latents.shape
        video, sound = model(
            hidden_states=rearrange(latents, "b c f h w -> b (f h w) c").to(text.dtype),
            audio_hidden_states=rearrange(audio, "b c t m -> b t (c m)").to(text.dtype),
            encoder_hidden_states=text,
            audio_encoder_hidden_states=audio_text,
            timestep=timestep,
            audio_timestep=audio_timestep,
            sigma=audio_timestep,
            audio_sigma=audio_timestep,
            video_coords=model.rope.prepare_video_coords(batch, frames, height, width, latents.device, fps),
            audio_num_frames=audio.shape[2],
            spatio_temporal_guidance_blocks=list(stg_blocks),
            isolate_modalities=isolate,
            use_cross_timestep=True,
            return_dict=False,
        )
        return [
            rearrange(video, "b (f h w) c -> b c f h w", h=height, w=width),
            rearrange(sound, "b t (c m) -> b c t m", m=audio.shape[3]),
        ]

    def finish(self, parts: Parts, latents: Latents) -> Latents:
        return [_denormalise(parts, stream) for stream in latents]

    def vae_arguments(self, vae: "AutoencoderKL", latents: Latents) -> tuple[Tensor | None, ...]:
        return latents[0], base.per_item(0, latents[0], vae.dtype) if vae.config.timestep_conditioning else None

    def outputs(self, parts: Parts, frames: Tensor, latents: Latents) -> Decoded:
        sound = parts["vocoder"](parts["audio_vae"].decode(latents[1].float()).sample)
        return Decoded(frames[0], sound[0], parts["vocoder"].config.output_sampling_rate)


def _stage(request: Request, solver: Solver, branches: list[Arguments], pushes: list[_Push]) -> Stage:
    def arguments(latents: Latents, step: int) -> Arguments:
        video, audio = latents
        audio_timestep = base.per_item(solver.timesteps[step], video)
        timestep = audio_timestep
        if request.images:  # the first frame is clean
            timestep = timestep[:, None].repeat(1, video[0, 0].numel())
            timestep[:, : video.shape[-2:].numel()] = 0
        times = {"timestep": timestep, "audio_timestep": audio_timestep}
        return {"latents": video, "audio": audio, "fps": request.fps} | times

    def guided(x: Tensor, velocities: list[Tensor], strengths: list[float], sigma: float) -> Tensor:
        """One stream's velocity, from each branch's."""
        positive, *others = (x - sigma * velocity.float() for velocity in velocities)
        clean = positive + sum(strength * (positive - other) for strength, other in zip(strengths, others, strict=True))
        if request.rescale and others:
            clean = clean * (request.rescale * positive.std() / clean.std() + 1 - request.rescale)
        return (x - clean) / sigma

    def combine(predictions: list[Latents], latents: Latents, step: int) -> Latents:
        video, audio = latents
        sigma = solver.sigmas[step]
        video = guided(video, [video for video, _ in predictions], [push.video for push in pushes], sigma)
        audio = guided(audio, [audio for _, audio in predictions], [push.audio for push in pushes], sigma)
        if request.images:
            video[:, :, 0] = 0
        return [video, audio]

    return Stage(solver, range(len(solver.timesteps)), branches, arguments, combine)
