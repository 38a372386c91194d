"""ComfyUI's own VAEs, narrow and with random weights, as its loader gives them."""

import json
from functools import partial
from pathlib import Path
from unittest import mock

import comfy.ldm.lightricks.vae.causal_video_autoencoder as ltx_vae
import comfy.ldm.minimax.vae as minimax
import comfy.ldm.wan.vae
import comfy.sd
import torch
from safetensors.torch import save_file
from zoo.case import random_weights

_WAN = {"z_dim": 16, "dim_mult": [1, 2, 4, 4], "attn_scales": [], "temperal_downsample": [False, True, True]}


def wan(folder, width=8):
    path = Path(folder) / f"wan vae {width}.safetensors"
    if not path.exists():
        weights = random_weights(comfy.ldm.wan.vae.WanVAE(dim=width, **_WAN))
        save_file({key: 1 + weight if key.endswith("gamma") else weight for key, weight in weights.items()}, path)
    return comfy.sd.VAE(comfy.utils.load_torch_file(str(path)))


def minimax_h3():
    """ComfyUI takes this VAE to be full size, so it is built small behind the loader's back."""
    decoder = partial(minimax.ViT3DDecoder, num_layers=1, heads=2)
    small = partial(
        minimax.MiniMaxH3VideoVAE, ch=32, ch_mult=(1,) * 6, num_res_blocks=1, tile_size=64, tile_overlap_min=16
    )
    with mock.patch.multiple(minimax, ViT3DDecoder=decoder, MiniMaxH3VideoVAE=small):
        model = small()
        vae = comfy.sd.VAE(
            model.state_dict() | random_weights(model) | {"decoder.mask_token": model.decoder.mask_token.zero_()}
        )
    return vae


def ltx(noisy):
    """With `noisy`, its decoder adds noise to the latent."""
    blocks = [["compress_all", 1], ["compress_all", 1], ["compress_all", 1], ["res_x", 1]]
    config = {"dims": 3, "latent_channels": 128, "blocks": blocks, "patch_size": 4, "norm_layer": "pixel_norm"}
    config |= {"latent_log_var": "uniform", "encoder_base_channels": 8, "decoder_base_channels": 8}
    config |= {"timestep_conditioning": noisy}
    model = ltx_vae.VideoVAE(config=config)
    statistics = {key: torch.ones(128) for key in model.state_dict() if key.startswith("per_channel_statistics")}
    return comfy.sd.VAE(random_weights(model) | statistics, metadata={"config": json.dumps({"vae": config})})
