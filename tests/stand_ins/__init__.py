"""A node pack for tests: small fakes of the encoders, VAEs and upscaler that the drop-in workflows load.

They keep the real models' shapes, at the widths of host/core_files.py, and a decoded picture depends on its latent.
"""

import sys
from types import SimpleNamespace

import torch
from comfy.model_patcher import ModelPatcher
from torch.nn.functional import interpolate

from . import caches, gate, loader
from .products import CountInt8
from .record import Record

loader.install()
if server := getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None):
    gate.install(server.routes)
# A latent's channels, and the frames and pixels to each of its positions, where they are not Wan's.
_LATENTS = {"ltx2": (128, 8, 32), "ltx23": (128, 8, 32), "flux2": (128, 1, 16), "minimax_h3": (24, 4, 16)}


def _noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Text:
    def __init__(self, model):
        self.model = model

    def tokenize(self, text, **options):
        return len(text)

    def encode_from_tokens_scheduled(self, length):
        tokens = 512 if self.model.startswith(("wan", "chronoedit")) else 5 + length // 8
        extra = {"unprocessed_ltxav_embeds": True} if self.model.startswith("ltx") else {}
        text = _noise(1, tokens, {"ltx23": 72, "krea2": 3 * 80}.get(self.model, 32), seed=length)
        return [[text, {"pooled_output": _noise(1, 16) if self.model == "flux" else None} | extra]]


class Vae:
    def __init__(self, model):
        self.channels, self.time, self.space = _LATENTS.get(model, (16, 4, 8))
        self.model, self.still = model, model in ("flux", "flux2", "z_image")
        self.downscale_index_formula = self.time, self.space, self.space
        statistics = SimpleNamespace(normalize=torch.clone, un_normalize=torch.clone)
        self.first_stage_model = SimpleNamespace(per_channel_statistics=statistics)

    def temporal_compression_decode(self):
        return self.time

    def spacial_compression_decode(self):
        return self.space

    def encode(self, pixels):
        frames, height, width, _ = pixels.shape
        space = self.space * (8 if height * width > 512**2 else 1)  # editing nodes scale references to a megapixel
        size = (frames - 1) // self.time + 1, height // space, width // space
        latent = interpolate((pixels @ _noise(3, self.channels)).movedim(-1, 0)[None], size)
        return latent[:, :, 0] if self.still else latent

    def decode(self, latent, **tiles):
        latent = latent[:, :, None] if self.still else latent
        frames, height, width = latent.shape[2:]
        frames = (frames - 2) // 5 * 17 + 5 if self.model == "minimax_h3" else (frames - 1) * self.time + 1
        size = frames, height * self.space, width * self.space
        return interpolate(latent[:, :3] / latent.std(), size).movedim(1, -1).sigmoid()

    decode_tiled = decode


class AudioVae:
    latent_channels, latent_frequency_bins, output_sample_rate = 8, 16, 24000

    def __init__(self, model):
        self.first_stage_model = self

    def num_of_latents_from_frames(self, frames, fps):
        return round(25 * frames / fps)

    def decode(self, latent):
        return interpolate(latent[:, :2].flatten(2).tanh(), scale_factor=60).movedim(1, -1)


class Vision:
    def __init__(self, model):
        self.penultimate_hidden_states = _noise(1, 257, 1280)

    def encode_image(self, image, crop):
        return self


def upscaler(model):
    module = torch.nn.Upsample(scale_factor=(1, 2, 2))
    module.get_dtype = torch.get_default_dtype
    return ModelPatcher(module, torch.device("cpu"), torch.device("cpu"))


PARTS = {"text": Text, "vae": Vae, "audio_vae": AudioVae, "vision": Vision, "upscaler": upscaler, "name": str}


class StandIn:
    RETURN_TYPES = ("*",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"part": (list(PARTS),), "model": ("STRING",)}}

    def load(self, part, model):
        return (PARTS[part](model),)


class StandInCache:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model):
        return (caches.first_block_cache(model, None),)


class HarmlessPatch(StandInCache):
    def patch(self, model):
        model = model.clone()
        model.set_model_patch_replace(lambda given, extra: extra["original_block"](given), "dit", "double_block", 1)
        return (model,)


class _Unsearchable(tuple):
    def __contains__(self, kind):
        raise ValueError("ComfyUI never asks this")


class OddPatch(HarmlessPatch):
    RETURN_TYPES = _Unsearchable(["MODEL"])


NODE_CLASS_MAPPINGS = {"StandInCache": StandInCache, "StandIn": StandIn, "Record": Record, "CountInt8": CountInt8}
NODE_CLASS_MAPPINGS |= {"Gate": gate.Gate, "HarmlessPatch": HarmlessPatch, "OddPatch": OddPatch}
