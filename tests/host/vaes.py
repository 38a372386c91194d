"""ComfyUI's own VAEs, narrow and with random weights, as its loader gives them."""

from functools import partial
from pathlib import Path
from unittest import mock

import comfy.ldm.minimax.vae as minimax
import comfy.ldm.wan.vae
import comfy.sd
from safetensors.torch import save_file
from zoo.case import random_weights

_WAN = {"z_dim": 16, "dim_mult": [1, 2, 4, 4], "attn_scales": [], "temperal_downsample": [False, True, True]}


def wan(folder, width=8):
    path = Path(folder) / f"wan vae {width}.safetensors"
    if not path.exists():
        weights = random_weights(comfy.ldm.wan.vae.WanVAE(dim=width, **_WAN))
        save_file({key: 1 + weight if key.endswith("gamma") else weight for key, weight in weights.items()}, path)
    vae = comfy.sd.VAE(comfy.utils.load_torch_file(str(path)))
    vae.patcher.cached_patcher_init = comfy.sd.load_vae_patcher, (str(path), None, None)
    return vae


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
    vae.patcher.cached_patcher_init = _minimax_patcher, ()
    return vae


def _minimax_patcher():
    return minimax_h3().patcher
