"""ComfyUI's own VAEs, narrow and with random weights, as its loader gives them."""

import json
from functools import partial
from pathlib import Path
from unittest import mock

import comfy.ldm.lightricks.vae.causal_video_autoencoder as ltx_vae
import comfy.ldm.minimax.vae as minimax
import comfy.ldm.wan.vae
import comfy.ldm.wan.vae2_2
import comfy.sd
import torch
from safetensors.torch import save_file
from zoo.case import random, random_weights, with_weights

WAN = {"z_dim": 16, "dim_mult": [1, 2, 4, 4], "attn_scales": [], "temperal_downsample": [False, True, True]}
_LAYERS = "comfy.ldm.modules.diffusionmodules.model"
_MEAN = {"target": "comfy.ldm.models.autoencoder.DiagonalGaussianRegularizer"}


def loaded(model, constructor, buffers=None):
    """ComfyUI takes these VAEs to be full size, so its loader is handed one that has been built small."""
    weights = {key: 1 + weight if key.endswith("gamma") else weight for key, weight in random_weights(model).items()}
    with mock.patch(constructor, lambda *_, **__: model):
        return comfy.sd.VAE(model.state_dict() | weights | (buffers or {}))


def _autoencoder(channels, width, **changes):
    """A width of 128 is the released one."""
    sizes = (
        {"ch_mult": [1, 2, 4, 4], "num_res_blocks": 2} if width > 32 else {"ch_mult": [1, 1, 1, 2], "num_res_blocks": 1}
    )
    config = {"double_z": True, "z_channels": channels, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": width}
    return config | sizes | {"attn_resolutions": []} | changes


def _engine(layers, config):
    halves = {
        f"{half.lower()}_config": {"target": f"{layers}.{half}", "params": config} for half in ("Encoder", "Decoder")
    }
    return loaded(comfy.sd.AutoencodingEngine(regularizer_config=_MEAN, **halves), "comfy.sd.AutoencodingEngine")


def flux(width=32):
    """Z-Image has the same."""
    return _engine(_LAYERS, _autoencoder(16, width))


def flux2(width=32):
    model = comfy.sd.AutoencoderKL(ddconfig=_autoencoder(32, width, batch_norm_latent=True), embed_dim=32)
    statistics = {"bn.running_mean": random(128), "bn.running_var": random(128).exp()}
    return loaded(model, "comfy.sd.AutoencoderKL", statistics)


def hunyuan_video(width=32):
    model = comfy.sd.AutoencoderKL(ddconfig=_autoencoder(16, width, conv3d=True, time_compress=4), embed_dim=16)
    return loaded(model, "comfy.sd.AutoencoderKL")


def hunyuan_video_15(width=16):
    config = {"block_out_channels": [width * times for times in (1, 2, 4, 8, 8)], "z_channels": 32, "num_res_blocks": 1}
    config |= {"in_channels": 3, "out_channels": 3, "ffactor_spatial": 16, "ffactor_temporal": 4}
    return _engine("comfy.ldm.hunyuan_video.vae_refiner", config)


def wan22(width=8):
    model = comfy.ldm.wan.vae2_2.WanVAE(dim=width, dec_dim=width, **WAN | {"z_dim": 48})
    return loaded(model, "comfy.ldm.wan.vae2_2.WanVAE")


def wan(folder, width=8):
    path = Path(folder) / f"wan vae {width}.safetensors"
    if not path.exists():
        weights = random_weights(comfy.ldm.wan.vae.WanVAE(dim=width, **WAN))
        save_file({key: 1 + weight if key.endswith("gamma") else weight for key, weight in weights.items()}, path)
    return comfy.sd.VAE(comfy.utils.load_torch_file(str(path)))


def minimax_h3():
    """ComfyUI takes this VAE to be full size, so it is built small behind the loader's back."""
    decoder = partial(minimax.ViT3DDecoder, num_layers=1, heads=2)
    small = partial(
        minimax.MiniMaxH3VideoVAE, ch=32, ch_mult=(1,) * 6, num_res_blocks=1, tile_size=64, tile_overlap_min=16
    )
    with mock.patch.multiple(minimax, ViT3DDecoder=decoder, MiniMaxH3VideoVAE=small):
        with with_weights():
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
    return _ltx(config | {"timestep_conditioning": noisy})


def ltx2(noisy=False, width=8):
    """With LTX-2's kinds of block, and so with reflected edges. With `noisy`, they add noise too."""
    layers = ["res_x", {"num_layers": 1, "inject_noise": noisy}]
    up = ["compress_all", {"residual": True, "multiplier": 2}]
    down = [[f"compress_{kind}_res", {"multiplier": 2}] for kind in ("space", "time", "all", "all")]
    config = {"dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm"}
    config |= {"encoder_blocks": [layers, *down, layers], "decoder_blocks": [layers, up, layers, up, up, layers]}
    config |= {"latent_log_var": "uniform", "encoder_base_channels": width, "decoder_base_channels": width}
    return _ltx(config | {"timestep_conditioning": noisy})


def _ltx(config):
    with with_weights():
        model = ltx_vae.VideoVAE(config=config)
    statistics = {key: torch.ones(128) for key in model.state_dict() if key.startswith("per_channel_statistics")}
    return comfy.sd.VAE(random_weights(model) | statistics, metadata={"config": json.dumps({"vae": config})})
