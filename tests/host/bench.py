"""The bench on which the drop-in scenarios run: this pack and ComfyUI's nodes in one process, on tiny files."""

import importlib.util
import sys
from functools import cache
from pathlib import Path

import core_files  # first, for it sets ComfyUI's arguments

# isort: split
import comfy.model_patcher
import comfy.nested_tensor
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy_extras import nodes_model_advanced, nodes_rope
from safetensors.torch import save_file

import nodes

ROOT, FOLDER = Path(__file__).parents[2], Path(core_files.ARGUMENTS[0])
for kind in ("diffusion_models", "checkpoints", "loras"):
    folder_paths.add_model_folder_path(kind, str(FOLDER))
_spec = importlib.util.spec_from_file_location("a pack", ROOT / "__init__.py")
pack = sys.modules["a pack"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(pack)
ENGINE = sys.modules["a pack.parallel.engine"].ENGINE


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@cache
def path(name):
    core_files.write(name, FOLDER)
    return FOLDER / f"{name}.safetensors"


@cache
def core(name):
    """The oracle. ComfyUI's loader takes Qwen-Image and Z-Image to be full size, so those are built by hand."""
    if not name.startswith(("qwen", "z_image")):
        return comfy.sd.load_diffusion_model(str(path(name)))
    model = core_files.build(*core_files.CONFIGS[name])
    model.load_model_weights(comfy.utils.load_torch_file(str(path(name))))
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def ours(name, ranks, weight_dtype="default", **settings):
    config = pack.NODE_CLASS_MAPPINGS["LockstepParallelConfig"]()
    (parallel,) = config.configure(devices=",".join(["cpu"] * ranks), **settings)
    return pack.NODE_CLASS_MAPPINGS["LockstepLoadDiffusionModel"]().load(path(name).name, weight_dtype, parallel)[0]


def linear_layers(name):
    weights = core(name).model.diffusion_model.state_dict().items()
    return {key.removesuffix(".weight"): w.shape for key, w in weights if key.endswith(".weight") and w.ndim == 2}


@cache
def lora_file(name, seed=0):
    """Every kind of patch at once: LoRA with alpha, LoKr, LoHa, diff on linear layers and norms, and diff_b."""
    tensors, weights = {}, core(name).model.diffusion_model.state_dict()
    for number, (layer, (rows, columns)) in enumerate(linear_layers(name).items()):
        key, draw = f"diffusion_model.{layer}", lambda *shape: random(*shape, seed=seed + len(tensors))
        if number % 5 == 0 and rows % 4 == 0:
            tensors[f"{key}.lokr_w1"] = draw(4, 2)
            tensors[f"{key}.lokr_w2"] = 0.1 * draw(rows // 4, columns // 2) / columns**0.5
        elif number % 7 == 1:
            tensors[f"{key}.diff"] = 0.1 * draw(rows, columns) / columns**0.5
        elif number % 11 == 2:
            for half in "12":
                tensors[f"{key}.hada_w{half}_a"] = draw(rows, 2)
                tensors[f"{key}.hada_w{half}_b"] = 0.2 * draw(2, columns) / columns**0.25
        else:
            key = f"lora_unet_{layer.replace('.', '_')}" if number % 2 else key
            tensors[f"{key}.lora_down.weight"] = draw(4, columns) / columns**0.5
            tensors[f"{key}.lora_up.weight"], tensors[f"{key}.alpha"] = 0.2 * draw(rows, 4), torch.tensor(2.0)
        if f"{layer}.bias" in weights:
            tensors[f"diffusion_model.{layer}.diff_b"] = 0.05 * draw(rows)
    for key, weight in weights.items():
        if key.endswith(".weight") and weight.ndim != 2:
            spread = 0.1 / weight[0].numel() ** 0.5
            tensors[f"diffusion_model.{key.removesuffix('.weight')}.diff"] = spread * random(*weight.shape, seed=seed)
    return save_lora(f"{name} lora {seed}", tensors)


def save_lora(name, tensors):
    save_file(tensors, FOLDER / f"{name}.safetensors")
    return f"{name}.safetensors"


def with_lora(model, file, strength=1.0):
    return nodes.LoraLoaderModelOnly().load_lora_model_only(model, file, strength)[0]


def text(tokens, seed, width=32, **extra):
    return [[random(1, tokens, width, seed=seed), extra]]


def _av(frames=2, **more):
    video, audio = random(1, 128, frames, 3, 5), random(1, 8, 7, 16, seed=1)
    return {"samples": comfy.nested_tensor.NestedTensor((video, audio))} | more


def _first_frame_kept(shape, value=0.0):
    mask = torch.ones(shape)
    mask[:, :, 0] = value
    return mask


class _Vision:
    penultimate_hidden_states = random(1, 257, 1280)


def _shifted(model):
    return nodes_model_advanced.ModelSamplingAuraFlow().patch_aura(model, 3.1)[0]


def _scale_rope(model):
    return nodes_rope.ScaleROPE.execute(model, 1.0, 0.0, 1.0, 0.0, 7.0, 0.0)[0]


def job(file, latent, tokens=(7, 4), width=32, patch=lambda model: model, **extra):
    latent = latent if isinstance(latent, dict) else {"samples": random(*latent)}
    positive, negative = (text(length, seed, width, **extra) for seed, length in enumerate(tokens))
    return {"file": file, "latent": latent, "positive": positive, "negative": negative, "patch": patch}


_POOLED = {"pooled_output": random(1, 16), "guidance": 2.5}
_REFERENCES = [random(1, 16, 1, 18, 8), random(1, 16, 1, 5, 7, seed=2)]
_START = {"concat_latent_image": random(1, 16, 2, 6, 10), "concat_mask": _first_frame_kept((1, 4, 2, 6, 10))}
_I2V = {
    "noise_mask": comfy.nested_tensor.NestedTensor((_first_frame_kept((1, 1, 2, 3, 5), 0.3), torch.ones(1, 8, 7, 16)))
}
_LTX = {"frame_rate": 24.0, "unprocessed_ltxav_embeds": True}
JOBS = {
    "flux": job("flux", (1, 16, 10, 14), **_POOLED),
    "schnell": job("schnell", (2, 16, 5, 7), (6, 6), pooled_output=random(1, 16)),
    "kontext": job("flux", (1, 16, 10, 14), reference_latents=[x[:, :, 0] for x in _REFERENCES], **_POOLED),
    "img2img": job("flux", (1, 16, 10, 14), **_POOLED) | {"denoise": 0.6},
    "qwen": job("qwen", (1, 16, 1, 10, 14), patch=_shifted),
    "qwen_edit": job("qwen", (1, 16, 1, 10, 14), reference_latents=_REFERENCES),
    "qwen_edit_2511": job("qwen_2511", (1, 16, 1, 10, 14), reference_latents=_REFERENCES),
    "z_image": job("z_image", (1, 16, 9, 14), patch=_shifted),
    "chronoedit": job(
        "chronoedit", (1, 16, 2, 6, 10), (512, 512), patch=_scale_rope, clip_vision_output=_Vision, **_START
    ),
    "wan": job("wan", (1, 16, 3, 6, 10)),
    "wan_i2v": job("chronoedit", (1, 16, 2, 6, 10), (512, 512), clip_vision_output=_Vision, **_START),
    "wan22_i2v": job("wan22_i2v", (1, 16, 2, 6, 10), **_START),
    "wan22_5b": job(
        "wan22_5b", {"samples": random(1, 48, 3, 6, 10), "noise_mask": _first_frame_kept((1, 1, 3, 6, 10))}
    ),
    "ltx2": job("ltx2", _av(), **_LTX),
    "ltx2_i2v": job("ltx2", _av(**_I2V), **_LTX),
    "ltx23": job("ltx23", _av(), width=72, **_LTX),
    "ltx23_i2v": job("ltx23", _av(**_I2V), width=72, **_LTX),
}


def sample(model, name, cfg=3.0, sampler="euler", **changes):
    """The stock KSampler's latents, as a list of streams."""
    j = JOBS[name] | changes
    model = j["patch"](model)
    out = nodes.KSampler().sample(
        model, 1, 3, cfg, sampler, "simple", j["positive"], j["negative"], j["latent"], j.get("denoise", 1.0)
    )[0]
    return streams(out)


def streams(latent):
    return list(latent["samples"].unbind()) if latent["samples"].is_nested else [latent["samples"]]


def difference(found, expected):
    """Relative, for the stream that differs most."""
    return max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(found, expected, strict=True))
