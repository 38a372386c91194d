"""The oracle of the pipeline route: diffusers' own pipelines, called in this process with Lockstep's settings."""

import diffusers as d
import numpy as np
import PIL.Image
import torch
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES, STAGE_2_DISTILLED_SIGMA_VALUES

IMG2IMG = {
    "FluxPipeline": d.FluxImg2ImgPipeline,
    "QwenImagePipeline": d.QwenImageImg2ImgPipeline,
    "ZImagePipeline": d.ZImageImg2ImgPipeline,
}


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height))


def load(folder, loras=(), tiled=False, dtype=torch.float32):
    pipe = d.DiffusionPipeline.from_pretrained(folder, dtype=dtype)
    for number, lora in enumerate(loras):
        pipe.load_lora_weights(lora.path, adapter_name=f"lora{number}")
    if loras:
        pipe.set_adapters([f"lora{n}" for n in range(len(loras))], [lora.strength for lora in loras])
    if tiled:
        pipe.vae.enable_tiling()
    return pipe


def _as(kind, pipe, **config):
    wanted = kind._get_signature_keys(kind)
    return kind(**{k: v for k, v in pipe.components.items() if k in {*wanted[0], *wanted[1]}}, **config)


def _spy(vae):
    """Records what the pipeline hands to the VAE, which is what Lockstep gives as its latents."""
    seen, decode = [], vae.decode
    vae.decode = lambda z, *args, **kwargs: (seen.append(z), decode(z, *args, **kwargs))[1]
    return seen


def run(folder, prompt, loras=(), tiled=False, pipe=None, **s):
    """A dict with `latents` and `images`, and for LTX-2 `audio_latents` and `audio`."""
    pipe = pipe or load(folder, loras, tiled)
    kind, images, cfg = type(pipe).__name__, s.get("images", []), s.get("cfg", 1.0)
    prompt, batch = (list(prompt), 1) if isinstance(prompt, tuple) else (prompt, s.get("batch_size", 1))
    negative = [s.get("negative", "")] * len(prompt) if isinstance(prompt, list) else s.get("negative", "")
    call = {"prompt": prompt, "negative_prompt": negative, "width": s["width"], "height": s["height"]}
    call |= {"num_inference_steps": s["steps"], "generator": torch.Generator().manual_seed(s.get("seed", 0))}
    call["output_type"] = "pt"
    latents = _spy(pipe.vae)
    if shift := s.get("shift"):
        key = "flow_shift" if isinstance(pipe.scheduler, d.UniPCMultistepScheduler) else "shift"
        pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, use_dynamic_shifting=False, **{key: shift})
    if "LTX2" in kind:
        return _ltx(pipe, folder, call, s, latents)
    if images:
        call["image"] = images if "Plus" in kind else images[0]
    if "denoise" in s:
        pipe, call["strength"] = _as(IMG2IMG[kind], pipe), s["denoise"]
        call["image"] = images[0].resize((s["width"], s["height"]), PIL.Image.LANCZOS)
    if "Flux" in kind:
        call |= {"true_cfg_scale": cfg, "guidance_scale": s.get("guidance", 3.5), "num_images_per_prompt": batch}
        call["max_sequence_length"] = min(512, pipe.tokenizer_2.model_max_length)
        if "Kontext" in kind:
            call["max_area"] = s["width"] * s["height"]
    elif "Qwen" in kind:
        call |= {"true_cfg_scale": cfg, "num_images_per_prompt": batch, "max_sequence_length": 1024}
    elif "ZImage" in kind:
        call |= {"guidance_scale": cfg - 1, "num_images_per_prompt": batch}
        call |= {key: s[key] for key in ("cfg_truncation", "cfg_normalization") if key in s}
    elif "Chrono" in kind:
        call |= {"guidance_scale": cfg, "num_frames": s.get("reasoning_frames", 29)}
        call |= {"enable_temporal_reasoning": "reasoning_steps" in s}
        call["num_temporal_reasoning_steps"] = s.get("reasoning_steps", 0)
        if batch > 1:
            call |= {"prompt": [prompt] * batch, "negative_prompt": [negative] * batch}
    else:
        call |= {"guidance_scale": cfg, "num_frames": s["frames"]}
        if images and kind == "WanPipeline":
            pipe = _as(d.WanImageToVideoPipeline, pipe, expand_timesteps=True)
    pipe.set_progress_bar_config(disable=True)
    out = pipe(**call)[0]
    out = out[:, -1] if "Chrono" in kind else out[0] if "Wan" in kind else out
    return {"latents": latents[0], "images": out.movedim(1, -1)}


def _ltx(pipe, folder, call, s, latents):
    audio_latents, cfg = _spy(pipe.audio_vae), s.get("cfg", 1.0)
    if s.get("images"):
        pipe, call["image"] = _as(d.LTX2ImageToVideoPipeline, pipe), s["images"][0]
    pipe.set_progress_bar_config(disable=True)
    unshifted = d.FlowMatchEulerDiscreteScheduler.from_config(
        pipe.scheduler.config, use_dynamic_shifting=False, shift_terminal=None, shift=1.0
    )

    def guidance(cfg=1.0, audio_cfg=0, stg=0.0, modality_scale=1.0, rescale=0.0, **_):
        video = {"guidance_scale": cfg, "stg_scale": stg, "modality_scale": modality_scale, "guidance_rescale": rescale}
        return (
            video | {f"audio_{key}": value for key, value in video.items()} | {"audio_guidance_scale": audio_cfg or cfg}
        )

    call |= {"num_frames": s["frames"], "frame_rate": s.get("fps", 24.0), "spatio_temporal_guidance_blocks": [1]}
    first = call | guidance(**s | {"cfg": cfg})
    if s.get("distilled"):
        pipe.scheduler, first["sigmas"] = unshifted, DISTILLED_SIGMA_VALUES
    if s.get("two_stage"):
        half = {"width": s["width"] // 2, "height": s["height"] // 2, "output_type": "latent"}
        video, audio = pipe(**first | half, return_dict=False)
        upsampler = d.LTX2LatentUpsamplerModel.from_pretrained(folder / "latent_upsampler")
        video = d.LTX2LatentUpsamplePipeline(pipe.vae, upsampler)(latents=video, output_type="latent")[0]
        if lora := s.get("stage2_lora"):
            active = pipe.get_active_adapters()
            pipe.load_lora_weights(lora.path, adapter_name="distilled")
            pipe.transformer.set_adapter([*active, "distilled"])
        pipe.scheduler, sigmas = unshifted, STAGE_2_DISTILLED_SIGMA_VALUES
        first = call | guidance() | {"latents": video, "audio_latents": audio, "noise_scale": sigmas[0]}
        first |= {"sigmas": sigmas, "num_inference_steps": 3}
    video, audio = pipe(**first, return_dict=False)
    return {
        "latents": latents[0],
        "images": video[0].movedim(1, -1),
        "audio_latents": audio_latents[0],
        "audio": audio[0],
    }


def differences(result, expected):
    return {name: (getattr(result, name) - value).abs().max().item() for name, value in expected.items()}


def assert_matches(result, expected, tolerance=1e-4):
    for name, value in expected.items():
        assert getattr(result, name).shape == value.shape, name
    found = differences(result, expected)
    assert all(difference < tolerance for difference in found.values()), found
