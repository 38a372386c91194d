"""What the drop-in scenarios share: tiny files, LoRAs, jobs, and the comparison with stock ComfyUI."""

import atexit
import importlib
import random as pythons_random
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from comfyui import ENGINE, ROOT, difference, load_pack, spread

# isort: split
import comfy.memory_management
import comfy.model_management
import comfy.nested_tensor
import core_files
import folder_paths
import numpy as np
import torch
from safetensors.torch import save_file
from zoo import CASES
from zoo.case import Case, random
from zoo.videos import vision

import nodes

FOLDER = Path(tempfile.mkdtemp(prefix="single fíles "))
atexit.register(shutil.rmtree, FOLDER, ignore_errors=True)
for kind in ("diffusion_models", "checkpoints", "loras"):
    folder_paths.add_model_folder_path(kind, str(FOLDER))
load_pack("stand ins", ROOT / "tests" / "stand_ins")
third_party = importlib.import_module("stand ins.patches")


def new_folder():
    return Path(tempfile.mkdtemp(dir=FOLDER))


def save(name, tensors, metadata=None):
    save_file(tensors, FOLDER / f"{name}.safetensors", metadata)
    return f"{name}.safetensors"


@cache
def path(name):
    core_files.write(name, FOLDER)
    return FOLDER / f"{name}.safetensors"


def load_file(file, weight_dtype="default"):
    return nodes.UNETLoader().load_unet(file, weight_dtype)[0]


@cache
def core(name):
    """One of core_files, from ComfyUI's own loader."""
    return load_file(path(name).name)


def lora_tensors(model, seed=0):
    """Every kind of patch at once: LoRA with alpha, DoRA, LoKr, LoHa, diff on linear layers and norms, and diff_b."""
    tensors, weights = {}, dict(model.model.diffusion_model.named_parameters())

    def draw(*shape):
        return random(*shape, seed=seed + len(tensors))

    layers = {key.removesuffix(".weight"): weight for key, weight in weights.items() if key.endswith(".weight")}
    for number, (layer, weight) in enumerate(layers.items()):
        key = f"diffusion_model.{layer}"
        if weight.ndim != 2 or number % 7 == 1:
            tensors[f"{key}.diff"] = 0.1 * draw(*weight.shape) / weight[0].numel() ** 0.5
            continue
        rows, columns = weight.shape
        if number % 5 == 0 and rows % 4 == columns % 2 == 0:
            tensors[f"{key}.lokr_w1"] = draw(4, 2)
            tensors[f"{key}.lokr_w2"] = 0.1 * draw(rows // 4, columns // 2) / columns**0.5
        elif number % 11 == 2:
            for half in "12":
                tensors[f"{key}.hada_w{half}_a"] = draw(rows, 2)
                tensors[f"{key}.hada_w{half}_b"] = 0.2 * draw(2, columns) / columns**0.25
        else:
            tensors[f"{key}.lora_down.weight"] = draw(4, columns) / columns**0.5
            tensors[f"{key}.lora_up.weight"], tensors[f"{key}.alpha"] = 0.2 * draw(rows, 4), torch.tensor(2.0)
            if number % 3 == 0:
                tensors[f"{key}.dora_scale"] = 1 + 0.1 * draw(rows, 1)
        if f"{layer}.bias" in weights:
            tensors[f"{key}.diff_b"] = 0.05 * draw(rows)
    return tensors


def with_lora(model, strength=0.7, seed=0, like=None):
    """`like` gives the shapes, for a model whose own weights are packed."""
    file = save(f"lora {len(list(FOLDER.iterdir()))}", lora_tensors(like or model, seed))
    return nodes.LoraLoaderModelOnly().load_lora_model_only(model, file, strength)[0]


def how_it_ran():
    """Of the last run of a sampler that had a Lockstep node before it."""
    report = ENGINE.report
    return {
        "is dynamic": comfy.memory_management.aimdo_enabled,
        "notes": report.notes,
        "layouts": [str(stage.layout) for stage in report.stages],
        "link": ENGINE.pool and ENGINE.pool.transport.name,
        "at home": report.at_home,
        "forwards": sum(max(stage.forwards) for stage in report.stages),
        "proofs": sum(stage.proofs for stage in report.stages),
        "proved": [stage.proved for stage in report.stages],
        "shortcuts": sum(stage.shortcuts for stage in report.stages),
        "share": max((stage.busiest_share for stage in report.stages), default=1),
    }


def seed_all():
    for seed in (torch.manual_seed, pythons_random.seed, np.random.seed):
        seed(0)


def split_on(model, ranks, **settings):
    """The tokens are split, unless `settings` say otherwise."""
    return spread(model, ranks, **{"ulysses": ranks, "cfg_parallel": "off"} | settings)


def compare(model, run, ranks=3, **settings):
    """`run` takes a MODEL and gives a LATENT."""
    seed_all()
    found = run(split_on(model, ranks, **settings))
    facts = how_it_ran()
    seed_all()
    return facts | {"difference": difference(found, run(model))}


def fresh(name):
    """The job's MODEL, which no other scenario has."""
    job = JOBS[name]
    return load_file(path(job.kind).name) if isinstance(job, FromFile) else job.load()


def editable(name):
    """The same, with weights that can be written to. Dynamic VRAM maps a file for reading only."""
    model = fresh(name)
    for weight in model.model.parameters() if model.is_dynamic() else ():
        weight.data = weight.data.clone()
    return model


def between_jobs(model):
    """Stock's loaded copy of a streamed or merged weight hides an edit for as long as it stays loaded."""
    if model.is_dynamic() or model.patches:
        comfy.model_management.unload_model_and_clones(model)


def edited(name, edit, ranks=2, prepare=lambda model: model, **job):
    """Samples before an edit, with it and after it: on the ranks, and with another copy of the model as stock.

    `edit` takes a MODEL and an ExitStack, and may give another MODEL. `effect` is how far it moves stock's result.
    """

    def three_runs(through):
        model = prepare(editable(name))
        seed_all()
        sample(through(model), name, **job | {"steps": 1})
        between_jobs(model)
        with ExitStack() as undo:
            during = sample(through(edit(model, undo) or model), name, **job)
        facts = how_it_ran()
        between_jobs(model)
        return during, facts, sample(through(model), name, **job | {"steps": 1})

    found, facts, found_after = three_runs(lambda model: spread(model, ranks, ulysses=0))
    facts["afterwards ran"] = how_it_ran()
    expected, _, expected_after = three_runs(lambda model: model)
    return facts | {
        "difference": difference(found, expected),
        "afterwards": difference(found_after, expected_after),
        "effect": difference(expected, sample(prepare(JOBS[name].load()), name, **job)),
    }


@dataclass(frozen=True)
class FromFile(Case):
    """A job on one of core_files."""

    def load(self):
        return core(self.kind)


def _on(file, latent, text=(7, 32), **extra):
    return FromFile(file, {}, latent, text, extra)


def _first_frame_kept(*shape, value=0.0):
    mask = torch.ones(shape)
    mask[:, :, 0] = value
    return mask


def _with_sound(**more):
    video, audio = random(1, 128, 3, 5, 7), random(1, 8, 7, 16, seed=1)
    return {"samples": comfy.nested_tensor.NestedTensor((video, audio))} | more


_POOLED = {"pooled_output": random(1, 16), "guidance": 2.5}
_REFERENCES = [random(1, 16, 1, 18, 8), random(1, 16, 1, 5, 7, seed=2)]
_VIDEO = (1, 16, 2, 10, 14)
_START = {"concat_latent_image": random(*_VIDEO), "concat_mask": _first_frame_kept(1, 4, 2, 10, 14)}
_FROM_IMAGE = comfy.nested_tensor.NestedTensor((_first_frame_kept(1, 1, 3, 5, 7, value=0.3), torch.ones(1, 8, 7, 16)))
_LTX = {"frame_rate": 24.0, "unprocessed_ltxav_embeds": True}
_QWEN, _FLUX2 = CASES["QwenImage"], CASES["Flux2"]
_FLUX2_REFERENCE = {"reference_latents": [random(1, 128, 9, 8)]}
JOBS = {
    "flux": _on("flux", (1, 16, 10, 14), **_POOLED),
    "schnell": _on("schnell", (2, 16, 9, 13), pooled_output=random(1, 16)),
    "kontext": _on("flux", (1, 16, 10, 14), reference_latents=[x[:, :, 0] for x in _REFERENCES], **_POOLED),
    "qwen": _QWEN,
    "qwen_edit": replace(_QWEN, extra={"reference_latents": _REFERENCES}),
    "qwen_edit_2511": _on("qwen_2511", (1, 16, 1, 10, 14), reference_latents=_REFERENCES),
    "z_image": CASES["ZImage"],
    "chronoedit": _on("chronoedit", _VIDEO, clip_vision_output=vision(), **_START),
    "wan": _on("wan", (1, 16, 3, 6, 10)),
    "wan22_i2v": _on("wan22_i2v", _VIDEO, **_START),
    "wan22_5b": _on("wan22_5b", {"samples": random(1, 48, 3, 6, 10), "noise_mask": _first_frame_kept(1, 1, 3, 6, 10)}),
    "ltx2": _on("ltx2", _with_sound(), **_LTX),
    "ltx2_i2v": _on("ltx2", _with_sound(noise_mask=_FROM_IMAGE), **_LTX),
    "ltx23": _on("ltx23", _with_sound(), (7, 72), **_LTX),
    "ltx23_i2v": _on("ltx23", _with_sound(noise_mask=_FROM_IMAGE), (7, 72), **_LTX),
    "ltx2_guides": CASES["LTXAV guides"],
    "minimax_h3": CASES["MiniMaxH3"],
    "krea2": CASES["Krea2"],
    "flux2": CASES["Flux2"],
    "flux2_edit": replace(_FLUX2, config=_FLUX2.config | {"guidance_embed": False}, extra=_FLUX2_REFERENCE),
    "wan_vace": CASES["WAN21_Vace"],
    "wan_animate": CASES["WAN22_Animate"],
    "wan_first_last": CASES["WAN21_I2V first-last-frame"],
    "wan_causal": CASES["WAN21_CausalAR_T2V"],
    "hunyuan_video15": CASES["HunyuanVideo15"],
    "chroma": CASES["Chroma"],
    "anima": CASES["Anima"],
    # Upright, so that the innermost level has six rows. Three ranks cannot share four evenly.
    "sdxl": replace(CASES["SDXL"], latent=(1, 4, 22, 14)),
    "sd15": replace(CASES["SD15"], latent=(1, 4, 22, 14)),
}


def sample(model, name, cfg=3.0, steps=2, positive=None, negative=None, latent=None):
    """The stock KSampler on that job, or on that job with another part."""
    job = JOBS[name]
    prompts = positive or job.conditioning(1), negative or job.conditioning(2)
    return nodes.KSampler().sample(model, 1, steps, cfg, "euler", "simple", *prompts, latent or job.start())[0]


def text(tokens, seed, **extra):
    return [[random(1, tokens, 32, seed=seed), extra]]
