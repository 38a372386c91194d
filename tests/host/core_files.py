"""Tiny single files made from ComfyUI's own model classes. Run by ComfyUI's Python:

    python core_files.py OUTPUT_FOLDER [NAME]

writes NAME.safetensors for that name, or for each in CONFIGS. Text is 32 wide (FLUX's pooled vector 16; LTX-2's context
32 before its connectors, and LTX-2.3's 72; Krea 2's 3 layers of 80), and CLIP vision is [257, 1280]. The LTX-2 files
are all-in-one files without VAEs.
"""

import json
import sys
from pathlib import Path

import comfyui  # noqa: F401

# isort: split
import comfy.utils
import torch
import vaes
from safetensors.torch import save_file
from zoo import pictures, videos
from zoo.case import build

FLUX = {
    **{"image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "axes_dim": [16, 56, 56]},
    **{"theta": 10000, "mlp_ratio": 4.0, "qkv_bias": True, "txt_ids_dims": [], "guidance_embed": True},
    **{"hidden_size": 3072, "num_heads": 24, "depth": 19, "depth_single_blocks": 38},
    **{"context_in_dim": 4096, "vec_in_dim": 768},
}
QWEN = {"image_model": "qwen_image"}
Z_IMAGE = {
    **{"image_model": "lumina2", "patch_size": 2, "in_channels": 16, "qk_norm": True, "axes_dims": [32, 48, 48]},
    **{"rope_theta": 256.0, "ffn_dim_multiplier": 8 / 3, "z_image_modulation": True, "time_scale": 1000.0},
    **{"pad_tokens_multiple": 32, "dim": 3840, "n_heads": 30, "n_kv_heads": 30, "n_layers": 30, "cap_feat_dim": 2560},
}
WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 5120, "num_heads": 40, "ffn_dim": 13824, "num_layers": 40}
LTX = {
    **{"image_model": "ltxav", "rope_type": "split", "frequencies_precision": "float64"},
    **{"use_middle_indices_grid": True, "causal_temporal_positioning": True, "av_ca_timestep_scale_multiplier": 1000},
}
LTX23 = LTX | {"apply_gated_attention": True, "cross_attention_adaln": True, "caption_proj_before_connector": True}
LTX23 |= {"caption_projection_first_linear": False, "connector_apply_gated_attention": True}

# name: (class in supported_models, the released model's config)
FULL = {
    "flux": ("Flux", FLUX),
    "schnell": ("FluxSchnell", FLUX | {"guidance_embed": False}),
    "qwen": ("QwenImage", QWEN),
    "qwen_2511": ("QwenImage", QWEN | {"default_ref_method": "index_timestep_zero"}),
    "z_image": ("ZImage", Z_IMAGE),
    "chronoedit": ("WAN21_I2V", WAN | {"model_type": "i2v", "in_dim": 36}),
    "wan": ("WAN21_T2V", WAN),
    "wan22_i2v": ("WAN21_T2V", WAN | {"in_dim": 36}),
    "wan22_5b": ("WAN22_T2V", WAN | {"in_dim": 48, "out_dim": 48}),
    "ltx2": ("LTXAV", LTX),
    "ltx23": ("LTXAV", LTX23),
}
_SMALL_LTX = {
    **{"num_layers": 5, "num_attention_heads": 3, "attention_head_dim": 16, "cross_attention_dim": 48},
    **{"audio_num_attention_heads": 3, "audio_attention_head_dim": 8, "audio_cross_attention_dim": 24},
    **{"caption_channels": 32, "connector_num_attention_heads": 2, "connector_attention_head_dim": 16},
    "connector_num_layers": 1,
}
_SMALL = {
    "flux": {"hidden_size": 256, "num_heads": 2, "depth": 2, "depth_single_blocks": 2}
    | {"context_in_dim": 32, "vec_in_dim": 16},
    "qwen_image": {"num_attention_heads": 2, "num_layers": 2, "joint_attention_dim": 32},
    # Narrower than this, ComfyUI's and diffusers' Z-Image have other shapes.
    "lumina2": {"dim": 1152, "n_heads": 9, "n_kv_heads": 9, "n_layers": 1, "n_refiner_layers": 1, "cap_feat_dim": 32},
    "wan2.1": {"dim": 256, "num_heads": 2, "ffn_dim": 128, "num_layers": 2, "text_dim": 32},
    "ltxav": _SMALL_LTX,
}
CONFIGS = {name: (kind, config | _SMALL[config["image_model"]]) for name, (kind, config) in FULL.items()}
CONFIGS["ltx23"][1].update(connector_attention_head_dim=24, audio_connector_attention_head_dim=12)
# The zoo's models, with the heads that ComfyUI's detection takes for granted.
_KREA = {"features": 512, "heads": 4, "kvheads": 2, "txtdim": 80, "txtheads": 20, "txtkvheads": 20}
CONFIGS |= {
    "flux2": ("Flux2", pictures.FLUX2 | {"hidden_size": 256, "num_heads": 2, "axes_dim": [32] * 4}),
    "krea2": ("Krea2", pictures.KREA | _KREA),
    "minimax_h3": ("MiniMaxH3", videos.H3),
    "wan22_i2v_low": CONFIGS["wan22_i2v"],  # with other weights
}


FORMS = {"fp8": "float8_e4m3fn", "int8": "int8_tensorwise"}


def quantized(weights, form):
    """With the blocks' matrices in one of ComfyUI's formats: int8_tensorwise or float8_e4m3fn."""
    result = dict(weights)
    for key, weight in weights.items():
        if "blocks." in key and key.endswith(".weight") and weight.ndim == 2:
            scale = weight.abs().max().float() / (127 if form == "int8_tensorwise" else 448)
            scaled = weight / scale
            result[key] = (
                scaled.round().to(torch.int8) if form == "int8_tensorwise" else scaled.to(getattr(torch, form))
            )
            result[f"{key}_scale"] = scale
            marker = list(json.dumps({"format": form}).encode())
            result[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(marker, dtype=torch.uint8)
    return result


def write(name, folder):
    torch.manual_seed(len(name))
    tensors = {}
    for key, tensor in build(*CONFIGS[name]).diffusion_model.state_dict().items():
        if key.endswith("weight") and tensor.ndim > 1:
            tensors[key] = torch.randn(tensor.shape) / tensor[0].numel() ** 0.5
        else:
            tensors[key] = (1.3 if key.endswith("weight") else 0) + 0.2 * torch.randn(tensor.shape)
    if name == "flux":  # as the makers' own file has them
        tensors = {key.replace("_norm.weight", "_norm.scale"): tensor for key, tensor in tensors.items()}
    if name.startswith(("ltx", "schnell")):
        tensors = {f"model.diffusion_model.{key}": tensor for key, tensor in tensors.items()}
    kind, config = CONFIGS[name]
    metadata = {"config": json.dumps({"transformer": config})} if name.startswith(("ltx", "wan", "chr")) else None
    if name.startswith(("qwen", "z_image")):  # ComfyUI takes these to be full size, so stand_ins/loader.py reads them
        metadata = {"tiny": json.dumps([kind, config])}
    save_file(tensors, Path(folder) / f"{name}.safetensors", metadata)


def write_quantised(name, folder, kind):
    """From the file that `write` gave."""
    weights, metadata = comfy.utils.load_torch_file(f"{folder}/{name}.safetensors", return_metadata=True)
    save_file(quantized(weights, FORMS[kind]), f"{folder}/{name} {kind}.safetensors", metadata)


if __name__ == "__main__" and len(sys.argv) > 2:
    write(sys.argv[2], sys.argv[1])
elif __name__ == "__main__":
    for name in CONFIGS:
        write(name, sys.argv[1])
    for name, kind in (("wan22_i2v", "int8"), ("wan22_i2v", "fp8"), ("wan22_i2v_low", "fp8")):
        write_quantised(name, sys.argv[1], kind)
    vaes.wan(sys.argv[1])
