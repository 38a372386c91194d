"""The smallest all-in-one file whose three parts ComfyUI's own loader detects. Run by ComfyUI's Python:

    python all_in_one.py FILE

It is SD3 with random weights: a small transformer, TAESD as the VAE, and CLIP-L as the one text encoder. ComfyUI takes
every text encoder to be full size, and that is the smallest.
"""

import sys

import comfyui  # noqa: F401

# isort: split
from comfy.taesd.taesd import TAESD
from comfy.text_encoders.sd3_clip import SD3ClipModel
from safetensors.torch import save_file
from zoo import pictures
from zoo.case import build, random, random_weights

CONTEXT = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 192}}
SD3 = pictures.SD3 | {"num_blocks": 3, "mlp_ratio": 4.0, "adm_in_channels": 2048, "context_embedder_config": CONTEXT}
SD3 |= {"num_patches": 16**2, "pos_embed_max_size": 16}


def write(file):
    transformer = build("SD3", SD3).diffusion_model
    parts = {
        "model.diffusion_model": random_weights(transformer) | {"pos_embed": random(*transformer.pos_embed.shape)},
        "first_stage_model": random_weights(TAESD(latent_channels=16)),
        "text_encoders": random_weights(SD3ClipModel(clip_g=False, t5=False, device="meta")),
    }
    save_file({f"{part}.{key}": weight.half() for part in parts for key, weight in parts[part].items()}, file)


if __name__ == "__main__":
    write(sys.argv[1])
