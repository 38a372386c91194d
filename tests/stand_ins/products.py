"""A node that has each worker write down how often a forward calls ComfyUI's int8 product. It patches nothing."""

import os
import weakref
from pathlib import Path

import torch


def _observe(folder):
    """Runs as a worker opens the call, and ends as it drops that."""

    def write():
        profile.__exit__(None, None, None)
        count = sum(event.name == "comfy_kitchen::int8_linear" for event in profile.function_events)
        Path(folder, str(os.getpid())).write_text(str(count))

    profile, token = torch.autograd.profiler.profile().__enter__(), set()
    weakref.finalize(token, write)
    return token


class _Observer:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return _observe, (self.folder,)


class CountInt8:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "folder": ("STRING",)}}

    def patch(self, model, folder):
        model = model.clone()
        model.model_options["transformer_options"]["observer"] = _Observer(folder)
        return (model,)
