"""Merges a LoRA with ComfyUI's own code: merge_lora.py COMFYUI WEIGHTS LORA STRENGTH writes WEIGHTS.merged."""

import sys

from safetensors.torch import load_file, save_file

comfyui, file, lora, strength = sys.argv[1:]
sys.path.insert(0, comfyui)
import comfy.cli_args  # noqa: E402

comfy.cli_args.args.cpu = True
import comfy.lora  # noqa: E402

weights = load_file(file)
layers = {key.removesuffix(".weight"): key for key in weights if key.endswith(".weight")}
layers |= {key.removesuffix(".bias"): key.replace(".bias", ".weight") for key in weights if key.endswith(".bias")}
for key, patch in comfy.lora.load_lora(load_file(lora), layers).items():
    weights[key] = comfy.lora.calculate_weight([(float(strength), patch, 1.0, None, None)], weights[key].clone(), key)
save_file(weights, f"{file}.merged")
