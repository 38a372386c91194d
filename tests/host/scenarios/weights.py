"""Released weights, from the Hub."""

import copy
import os

import comfy.sd
import comfy.utils
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image

import nodes

from . import bands


def stable_diffusions_vae():
    """The largest differences in bands and in stock, from the same network in fp64. PHOTO names a picture."""
    path = hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
    vae = comfy.sd.VAE(comfy.utils.load_torch_file(path))
    pixels = torch.from_numpy(np.array(Image.open(os.environ["PHOTO"]).convert("RGB").resize((256, 304))))[None] / 255
    exact = copy.deepcopy(vae.first_stage_model).double()
    latent = exact.encode(2 * pixels.double().movedim(-1, 1) - 1)
    decoded = ((exact.decode(latent) + 1) / 2).clamp(0, 1).movedim(1, -1)

    def judged(node, expected):
        errors = []

        def run(vae, size):
            result = node(vae)
            errors.append((result - expected).abs().max().item())
            return result

        return bands.compare(lambda: vae, run, None) | {"ours": errors[0], "stock": errors[1]}

    return {
        "encode": judged(lambda vae: nodes.VAEEncode().encode(vae, pixels)[0]["samples"], latent),
        "decode": judged(lambda vae: nodes.VAEDecode().decode(vae, {"samples": latent.float()})[0], decoded),
        "from the photo": (decoded - pixels).abs().mean().item(),
    }


SCENARIOS = {"released VAE": stable_diffusions_vae}
