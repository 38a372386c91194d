"""The graphs of whole_job.py: the nodes of ComfyUI's Wan 2.2 and Z-Image templates, with four steps and a picture.

The queues have smaller jobs on a CPU, and also SDXL with an upscaler, and a pack's own loop.
"""

import torch

CUDA = torch.cuda.is_available()
_PROMPT = "A lighthouse on a cliff at dusk, waves breaking below, gulls in the wind, warm light, film grain."
_MORE = " The sea is green." * 7  # more than the 32 tokens to which Z-Image pads
_SAMPLING = {"steps": 4, "cfg": 1.0, "scheduler": "simple"}


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def out(name, number=0):
    return [name, number]


def _inputs(encoder, number, longer):
    """Each job has a prompt and a picture of its own, so that ComfyUI has cached only the loaders."""
    prompt = f"{_PROMPT} Take {number}." + _MORE * longer
    return {
        "encoder": node("NarrowTextEncoder", name=encoder),
        "positive": node("CLIPTextEncode", clip=out("encoder"), text=prompt),
        "picture": node("LoadImage", image=f"{number}.png"),
    }


def z_image(number, longer=0, side=1024 if CUDA else 512):
    scaling = {"upscale_method": "bilinear", "width": side, "height": side, "crop": "center"}
    given = {"model": out("shift"), "positive": out("positive"), "negative": out("zero"), "latent_image": out("encode")}
    return _inputs("qwen3_4b", number, longer) | {
        "model": node("UNETLoader", unet_name="z_image.safetensors", weight_dtype="default"),
        "shift": node("ModelSamplingAuraFlow", model=out("model"), shift=3.0),
        "vae": node("NarrowVAE", name="flux"),
        "zero": node("ConditioningZeroOut", conditioning=out("positive")),
        "scale": node("ImageScale", image=out("picture"), **scaling),
        "encode": node("VAEEncode", pixels=out("scale"), vae=out("vae")),
        "sample": node("KSampler", **given, **_SAMPLING, seed=number, sampler_name="res_multistep", denoise=0.8),
        "decode": node("VAEDecode", samples=out("sample"), vae=out("vae")),
        "save": node("SaveImage", images=out("decode"), filename_prefix="z_image"),
    }


def _wan_expert(name, latent, number, strength):
    is_first = name == "high"
    steps = {"start_at_step": 0 if is_first else 2, "end_at_step": 2 if is_first else 4, "sampler_name": "euler"}
    noise = dict.fromkeys(("add_noise", "return_with_leftover_noise"), "enable" if is_first else "disable")
    given = {"model": out(f"{name} shift"), "positive": out("encode"), "negative": out("encode", 1)}
    file = f"{name}.safetensors"
    return {
        f"{name} model": node("UNETLoader", unet_name=file, weight_dtype="default"),
        f"{name} lora": node(
            "LoraLoaderModelOnly", model=out(f"{name} model"), lora_name=file, strength_model=strength
        ),
        f"{name} shift": node("ModelSamplingSD3", model=out(f"{name} lora"), shift=5.0),
        name: node("KSamplerAdvanced", **given, **_SAMPLING, **steps, **noise, latent_image=latent, noise_seed=number),
    }


def wan(number, strength=1.0):
    side = 640 if CUDA else 288
    size = {"width": side, "height": side, "length": 81 if CUDA else 9, "batch_size": 1}
    given = {"positive": out("positive"), "negative": out("negative"), "vae": out("vae"), "start_image": out("picture")}
    return {
        **_inputs("umt5xxl", number, 0),
        "negative": node("CLIPTextEncode", clip=out("encoder"), text="blurred, still, overexposed"),
        "vae": node("NarrowVAE", name="wan"),
        "encode": node("WanImageToVideo", **given, **size),
        **_wan_expert("high", out("encode", 2), number, strength),
        **_wan_expert("low", out("high"), number, strength),
        "decode": node("VAEDecode", samples=out("low"), vae=out("vae")),
        "video": node("CreateVideo", images=out("decode"), fps=16),
        "save": node("SaveVideo", video=out("video"), filename_prefix="wan", format="auto", codec="auto"),
    }


def queued_z_image(number, steps=4):
    graph = z_image(number, side=1024 if CUDA else 320)
    graph["sample"]["inputs"]["steps"] = steps
    return graph


def sdxl(number, steps=4):
    side = 1024 if CUDA else 320
    given = {"model": out("model"), "positive": out("pooled"), "negative": out("zero"), "latent_image": out("empty")}
    sampling = _SAMPLING | {"steps": 4 * steps, "cfg": 6.0, "sampler_name": "euler", "denoise": 1.0}
    return _inputs("qwen3_4b", number, 0) | {
        "model": node("NarrowSDXL", name="sdxl.safetensors"),
        "vae": node("NarrowVAE", name="sdxl"),
        "pooled": node("Pooled", conditioning=out("positive")),
        "zero": node("ConditioningZeroOut", conditioning=out("pooled")),
        "empty": node("EmptyLatentImage", width=side, height=side, batch_size=1),
        "sample": node("KSampler", **given, **sampling, seed=number),
        "decode": node("VAEDecode", samples=out("sample"), vae=out("vae")),
        "upscaler": node("UpscaleModelLoader", model_name="compact.safetensors"),
        "upscale": node("ImageUpscaleWithModel", upscale_model=out("upscaler"), image=out("decode")),
        "save": node("SaveImage", images=out("upscale"), filename_prefix="sdxl"),
    }


def own_loop(number, steps=4):
    size = {"side": 640, "frames": 81} if CUDA else {"side": 128, "frames": 5}
    return _inputs("umt5xxl", number, 0) | {
        "model": node("OwnLoader", name="high.safetensors"),
        "vae": node("NarrowVAE", name="wan"),
        "sample": node("OwnLoop", network=out("model"), text=out("positive"), **size, steps=steps, seed=number),
        "decode": node("VAEDecode", samples=out("sample"), vae=out("vae")),
        "video": node("CreateVideo", images=out("decode"), fps=16),
        "save": node("SaveVideo", video=out("video"), filename_prefix="own", format="auto", codec="auto"),
    }


GRAPHS = {"wan": wan, "z_image": z_image}
QUEUED_GRAPHS = {"z_image": queued_z_image, "sdxl": sdxl, "own_loop": own_loop}
