"""The shipped workflows, and how each is cut down to run on the tiny models."""

import json
from itertools import combinations
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORKFLOWS = ROOT / "workflows"
NAMES = sorted(path.stem for path in WORKFLOWS.glob("*.json"))
START = "demo-start-here"

# The model that a workflow names, and the one in tiny.py that takes its place.
TINY_FOLDERS = {
    "demo": "demo",
    "FLUX.1-dev": "flux",
    "FLUX.1-Kontext-dev": "kontext",
    "Qwen-Image": "qwen",
    "Qwen-Image-Edit-2511": "qwen_edit_2511",
    "Z-Image-Turbo": "z_image",
    "ChronoEdit-14B-Diffusers": "chronoedit",
    "LTX-2": "ltx2",
    "LTX-2.3-Distilled-Diffusers": "ltx23",
    "Wan2.1-T2V-1.3B-Diffusers": "wan",
    "Wan2.2-I2V-A14B-Diffusers": "wan22_i2v",
}
# The same for single files, and host/core_files.py.
TINY_FILES = {
    "flux1-dev": "flux",
    "flux1-dev-kontext_fp8_scaled": "flux",
    "qwen_image_2512_fp8_e4m3fn": "qwen",
    "qwen_image_edit_2511_fp8mixed": "qwen_2511",
    "z_image_turbo_bf16": "z_image",
    "chrono_edit_14B_fp16": "chronoedit",
    "wan2.1_t2v_1.3B_fp16": "wan",
    "wan2.2_i2v_high_noise_14B_fp8_scaled": "wan22_i2v",
    "wan2.2_i2v_low_noise_14B_fp8_scaled": "wan22_i2v_low",
    "ltx-2-19b-dev-fp8": "ltx2",
    "ltx-2.3-22b-dev-fp8": "ltx23",
    "flux2_dev_fp8mixed": "flux2",
    "krea2_turbo_fp8_scaled": "krea2",
    "minimax_h3_fl2va_pruned_int8_convrot": "minimax_h3",
}
WIDTH, HEIGHT, FRAMES = 128, 64, 9
H3_FRAMES = 22  # MiniMax-H3 rounds up to 17k + 5
SIZES = {"width": WIDTH, "height": HEIGHT, "frames": FRAMES, "length": FRAMES, "frames_number": FRAMES}
_LIMITS = SIZES | {"steps": 2, "start_at_step": 1, "end_at_step": 1}
_MODEL_LOADERS = {
    "UNETLoader": "unet_name",
    "CheckpointLoaderSimple": "ckpt_name",
    "LockstepLoadDiffusionModel": "unet_name",
    "LockstepLoadCheckpoint": "ckpt_name",
}
TITLE_HEIGHT = 30
_STAND_INS = {
    "CLIPLoader": "text",
    "DualCLIPLoader": "text",
    "LTXAVTextEncoderLoader": "text",
    "VAELoader": "vae",
    "LTXVAudioVAELoader": "audio_vae",
    "CLIPVisionLoader": "vision",
    "LatentUpscaleModelLoader": "upscaler",
}


def ui(name):
    return json.loads((WORKFLOWS / f"{name}.json").read_bytes())


def api(name):
    return json.loads((WORKFLOWS / "api" / f"{name}.json").read_bytes())


def inputs_of(prompt, kind):
    """The inputs of each node whose class has `kind` in its name."""
    return [node["inputs"] for node in prompt.values() if kind in node["class_type"]]


def files_of(node):
    """The model files that a node of a UI workflow names."""
    return [value for value in node.get("widgets_values", ()) if str(value).endswith(".safetensors")]


def overlapping(workflow):
    """The pairs of nodes that cover a part of each other."""
    boxes = {}
    for node in workflow["nodes"]:
        (x, y), (width, height) = node["pos"], node["size"]
        boxes[node["id"]] = [(x, x + width), (y - TITLE_HEIGHT, y + height)]
    return [
        (a, b)
        for a, b in combinations(boxes, 2)
        if all(p[0] < q[1] and q[0] < p[1] for p, q in zip(boxes[a], boxes[b], strict=True))
    ]


def small(name):
    """The API workflow with small sizes and few steps, and nothing else changed."""
    prompt = api(name)
    for inputs in inputs_of(prompt, "") if name != START else ():
        fixed = {"steps": inputs.get("distilled"), "end_at_step": inputs.get("end_at_step", 0) > inputs.get("steps", 0)}
        inputs |= {key: min(inputs[key], most) for key, most in _LIMITS.items() if key in inputs and not fixed.get(key)}
    return prompt


def on_tiny_folder(name, folder=str, lora="stage2.safetensors"):
    """`folder` turns a tiny model's name into what the loader takes."""
    prompt = small(name)
    (loader,) = inputs_of(prompt, "LockstepLoadPipeline")
    if name != START:
        loader["model"] = folder(TINY_FOLDERS[loader["model"]])
    for sampler in inputs_of(prompt, "LockstepVideoSampler"):
        if sampler["stage2_lora"] != "none":
            sampler["stage2_lora"] = lora
    return prompt


def on_tiny_files(name):
    return with_tiny_files(small(name))


def with_tiny_files(prompt):
    """The tiny files hold transformers alone, so stand_ins/ gives what a graph loads besides."""
    for node in prompt.values():
        if key := _MODEL_LOADERS.get(node["class_type"]):
            model = TINY_FILES[node["inputs"][key].removesuffix(".safetensors")]
            node["inputs"][key] = f"{model}.safetensors"
    for inputs in inputs_of(prompt, "LoraLoader"):
        inputs["lora_name"] = "distilled.safetensors"

    parts = {key: _STAND_INS[node["class_type"]] for key, node in prompt.items() if node["class_type"] in _STAND_INS}
    parts |= {key: "audio_vae" for key in parts if "audio" in prompt[key]["inputs"].get("vae_name", "")}
    for inputs in inputs_of(prompt, ""):
        if "vae" in inputs and inputs["vae"][0] not in parts:  # it is a checkpoint's
            inputs["vae"], parts["vae"] = ["vae", 0], "vae"
    return prompt | {
        key: {"class_type": "StandIn", "inputs": {"part": part, "model": model}} for key, part in parts.items()
    }
