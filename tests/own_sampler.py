"""A node pack with a sampler of its own, as WanVideoWrapper has. No MODEL of ComfyUI's reaches it."""

import torch


class OwnSampler:
    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "sample"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"steps": ("INT",)}}

    def sample(self, steps):
        return (torch.full((1, 8, 8, 3), 1 / steps),)


NODE_CLASS_MAPPINGS = {"OwnSampler": OwnSampler}
