"""Lets Load Diffusion Model read tiny Qwen-Image and Z-Image files, whose sizes ComfyUI's detection takes as fixed."""

import json

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import comfy.utils
import torch

_stock_loader = comfy.sd.load_diffusion_model


def load_tiny(path):
    weights, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
    kind, config = json.loads(metadata["tiny"])
    supported = getattr(comfy.supported_models, kind)(config)
    supported.set_inference_dtype(torch.float32, None)
    model = supported.get_model({}).load_model_weights(weights, assign=comfy.memory_management.aimdo_enabled)
    devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    patcher = comfy.model_patcher.CoreModelPatcher(model, *devices)
    patcher.cached_patcher_init = load_tiny, (path,)
    return patcher


def load_diffusion_model(path, *args, **kwargs):
    is_tiny = path.endswith(("qwen.safetensors", "qwen_2511.safetensors", "z_image.safetensors"))
    return load_tiny(path) if is_tiny else _stock_loader(path, *args, **kwargs)


def install():
    comfy.sd.load_diffusion_model = load_diffusion_model
