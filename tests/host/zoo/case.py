"""A ComfyUI model class built small, with a job that ComfyUI's own sampler can run on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.supported_models
import torch

import nodes


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_weights():
    """Under dynamic VRAM, a linear layer that is built outside this has no weight until it reads a file."""
    return mock.patch.object(comfy.memory_management, "aimdo_enabled", False)


def build(kind, config, device=None):
    """ComfyUI's own model of that class in `comfy.supported_models`, in fp32, with weights that are not set."""
    supported = getattr(comfy.supported_models, kind)(dict(config))
    supported.set_inference_dtype(torch.float32, None)
    with with_weights():
        return supported.get_model({}, device=device)


def random_weights(module, seed=0):
    """Values that keep activations near 1, and that leave no layer without effect."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("weight") and parameter.ndim > 1:
            weights[name] = noise / parameter[0].numel() ** 0.5
        else:
            weights[name] = (1.3 if name.endswith("weight") else 0) + 0.2 * noise
    return weights


def load(kind, config, prepare=None, make=build):
    """A loader as a node pack would write one."""
    with with_weights():
        model = make(kind, config).requires_grad_(False).eval()
    weights = random_weights(model)
    for name, parameter in model.named_parameters():
        parameter.data = weights[name]
    comfy.model_management.archive_model_dtypes(model.diffusion_model)
    if prepare:
        prepare(model)
    devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    return comfy.model_patcher.CoreModelPatcher(model, *devices)


@dataclass(frozen=True)
class Case:
    kind: str  # the class in comfy.supported_models
    config: dict
    latent: tuple | dict  # a shape, or a whole LATENT
    text: tuple = (8, 32)  # the shape of the prompt's encoding, without the batch
    extra: dict = field(default_factory=dict)  # the rest of the conditioning
    prepare: Callable | None = None  # sets buffers that a file would fill; it gets the BaseModel
    run: Callable | None = None  # takes the MODEL and the case and gives a LATENT, where KSampler will not do
    make: Callable = build  # another, for a class that a config alone cannot build small

    def load(self):
        return load(self.kind, self.config, self.prepare, self.make)

    def conditioning(self, seed):
        return [[random(1, *self.text, seed=seed), dict(self.extra)]]

    def start(self):
        return self.latent if isinstance(self.latent, dict) else {"samples": random(*self.latent)}

    def sample(self, model, cfg=1.0, steps=2):
        """The LATENT that the job gives."""
        if self.run:
            return self.run(model, self)
        positive, negative = self.conditioning(1), self.conditioning(2)
        return nodes.KSampler().sample(model, 1, steps, cfg, "euler", "simple", positive, negative, self.start())[0]
