"""What the families that make still images share: 2 × 2 patches, one flow-matching stage, and image-to-image."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from einops import rearrange
from torch import Tensor

from ...common.errors import InputError
from ...common.specs import Request
from ...common.work import Work
from ..files.folder import Folder
from .base import Arguments, Family, Stage, branch_prompts, encode_pixels, guide, noise, per_item, pictures, to_pixels
from .parts import Parts
from .solvers import Latents, Solver, even_sigmas, solver_for

if TYPE_CHECKING:
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution


_REFERENCE_TOKENS = 4096  # editing models scale each reference to about one megapixel


class Still(Family):
    references: ClassVar[dict[str, tuple[int, int]]] = {}  # the fewest and most images of each editing pipeline

    @abstractmethod
    def condition(self, parts: Parts, request: Request, prompts: Sequence[str]) -> Arguments:
        """One branch's arguments to `predict`."""

    def text_tokens(self, folder: Folder, request: Request) -> int:
        """About how many, for planning."""
        return min(1024, max(map(len, request.prompts)) // 3)

    def reference_size(self, width: int, height: int) -> tuple[int, int]:
        raise NotImplementedError

    def vae_factor(self, vae: Arguments) -> int:
        return 2 ** (len(vae["block_out_channels"]) - 1)

    def latent_shape(self, folder: Folder, request: Request) -> tuple[int, ...]:
        vae = folder.config("vae")
        factor = self.vae_factor(vae)
        return request.batch_size, vae["latent_channels"], request.height // factor, request.width // factor

    def noise_dtype(self, parts: Parts, request: Request) -> torch.dtype:
        return parts.dtype

    def normalise(self, parts: Parts, latents: Tensor) -> Tensor:
        vae = parts.folder.config("vae")
        return (latents - vae["shift_factor"]) * vae["scaling_factor"]

    def finish(self, parts: Parts, latents: Latents) -> Latents:
        vae = parts.folder.config("vae")
        return [latents[0].to(parts.dtype) / vae["scaling_factor"] + vae["shift_factor"]]

    def sigmas(self, steps: int) -> list[float]:
        return even_sigmas(steps)

    def time(self, timestep: float, latents: Tensor) -> Tensor:
        """The model's time, rounded to the latents' dtype before the division as in the stock pipelines."""
        return per_item(timestep, latents, latents.dtype) / 1000

    def combine(self, request: Request, predictions: list[Latents]) -> Tensor:
        return guide(request.cfg, predictions)

    def outline(self, folder: Folder, request: Request) -> list[Work]:
        self.check_size(request, 2 * self.vae_factor(folder.config("vae")))
        tokens = math.prod(self.latent_shape(folder, request)[-2:]) // 4 + self.text_tokens(folder, request)
        if folder.pipeline in self.references:
            self.check_images(request, *self.references[folder.pipeline])
            if request.denoise != 1:
                raise InputError(f"denoise is {request.denoise}, but an editing model starts from noise. Set it to 1.")
            tokens += _REFERENCE_TOKENS * len(request.images)
        else:
            self.check_images(request, 0, 1)
            if bool(request.images) == (request.denoise == 1) or not _steps(request):
                raise InputError(
                    f"denoise is {request.denoise}, with {len(request.images) or 'no'} image. For image-to-image, "
                    f"give {self.name} an image and a denoise between 0 and 1, such as 0.6; else leave both alone."
                )
        return [Work("sample", tokens, 1 if request.cfg == 1 else 2, len(_steps(request)), request.batch_size)]

    def prepare(self, parts: Parts, request: Request) -> Arguments:
        branches = [self.condition(parts, request, prompts) for prompts in branch_prompts(request, request.cfg != 1)]
        generator = torch.Generator().manual_seed(request.seed)
        shape = self.latent_shape(parts.folder, request)
        dtype = self.noise_dtype(parts, request)

        def distribution(index: int, size: tuple[int, int]) -> "DiagonalGaussianDistribution":
            pixels = to_pixels(pictures(request)[index], *size)
            return encode_pixels(self, parts, pixels[:, :, None] if len(shape) == 5 else pixels)

        def reference(index: int) -> Tensor:
            size = self.reference_size(*pictures(request)[index].size)
            image = request.images[index : index + 1]
            return parts.cached("reference", image, lambda: self.normalise(parts, distribution(index, size).mode()))

        if request.denoise == 1:
            references = [reference(index) for index in range(len(request.images))]
            return {"latents": [noise(shape, generator, dtype)], "branches": branches, "references": references}
        clean = self.normalise(parts, distribution(0, (request.width, request.height)).sample(generator)).cpu()
        sigma = self.solver(parts, request).sigmas[_steps(request)[0]]
        latents = sigma * noise(shape, generator, dtype) + (1 - sigma) * clean.to(dtype)
        return {"latents": [latents], "branches": branches, "references": []}

    def solver(self, parts: Parts, request: Request) -> Solver:
        tokens = math.prod(self.latent_shape(parts.folder, request)[-2:]) // 4
        return solver_for(parts, request.shift, self.sigmas(request.steps), tokens)

    def stages(self, parts: Parts, request: Request, inputs: Arguments) -> list[Stage]:
        solver = self.solver(parts, request)
        references = {"references": inputs["references"]} if inputs["references"] else {}

        def arguments(latents: Latents, step: int) -> Arguments:
            return {"latents": latents[0], "time": self.time(solver.timesteps[step], latents[0])} | references

        def combine(predictions: list[Latents], latents: Latents, step: int) -> Latents:
            return [self.combine(request, predictions)]

        return [Stage(solver, _steps(request), inputs["branches"], arguments, combine)]


def _steps(request: Request) -> range:
    return range(int(request.steps - request.steps * request.denoise), request.steps)


def grid(latents: Tensor) -> tuple[int, int]:
    """Rows and columns of tokens."""
    return latents.shape[-2] // 2, latents.shape[-1] // 2


def pack(images: Sequence[Tensor]) -> Tensor:
    """The first image's tokens followed by its references', [batch, tokens, channels × 4]."""
    packed = [rearrange(image, "b c ... (h p) (w q) -> b (... h w) (c p q)", p=2, q=2) for image in images]
    return torch.cat([tokens.expand(len(images[0]), -1, -1) for tokens in packed], 1)


def unpack(tokens: Tensor, like: Tensor) -> Tensor:
    height, width = grid(like)
    image = rearrange(tokens[:, : height * width], "b (h w) (c p q) -> b c (h p) (w q)", h=height, p=2, q=2)
    return image.reshape(len(like), -1, *like.shape[2:])
