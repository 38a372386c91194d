"""What a family is: data and a few functions, none of which sees a rank.

`outline`, `shape` and `vae_values` run in the caller's process, so a family's module imports diffusers only inside its
other methods. Latents are lists of tensors laid out as ComfyUI's are, normalised for the transformer.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

import PIL.Image
import torch
from torch import Tensor

from ...common.aliases import Config, Keywords
from ...common.errors import InputError
from ...common.specs import Request
from ...common.work import Shape, Work
from ..files.blame import blame
from ..files.folder import Folder
from ..files.naming import Naming
from ..messages import Decoded
from ..plan import Plan
from .parts import Parts
from .solvers import Latents, Solver

if TYPE_CHECKING:
    from diffusers import AutoencoderKL, ModelMixin
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
    from transformers import PreTrainedTokenizerBase


log = logging.getLogger(__name__)
Arguments = Keywords
PER_TOKEN_TIME = 24  # further activations, in widths, when each token has a timestep of its own
_COMMON = {"prompt", "negative", "width", "height", "seed", "steps", "cfg", "images", "shift"}


@dataclass(frozen=True)
class Stage:
    """A run of steps. In each, `predict` gets `arguments` plus one branch's own, once for each branch."""

    solver: Solver
    steps: range
    branches: list[Arguments]
    arguments: Callable[[Latents, int], Arguments]
    combine: Callable[[list[Latents], Latents, int], Latents]  # the branches' predictions to one velocity
    enter: Callable[[Latents], Latents] | None = None  # from the last stage's latents
    entering: str = "prepare"  # what the report calls `enter`


class Family(ABC):
    name: ClassVar[str]
    pipelines: ClassVar[tuple[str, ...]]  # class names in model_index.json
    needs: ClassVar[tuple[str, ...]] = ("transformer", "vae", "scheduler", "text_encoder", "tokenizer")
    transformer: ClassVar[str]  # the diffusers class
    vae: ClassVar[str] = "AutoencoderKL"
    # The VAE's field for its latent channels, the transformer's, and how many times as large the second is.
    channels: ClassVar[tuple[str, str, int]] = ("latent_channels", "in_channels", 1)
    overrides: ClassVar[Config] = {}  # of the transformer's config
    video: ClassVar[bool] = False
    settings: ClassVar[tuple[str, ...]]  # the Request's fields that it uses, beyond the common ones
    defaults: ClassVar[Config]  # the makers' settings

    plan: ClassVar[Plan]
    blocks: ClassVar[tuple[str, ...]]  # the lists of repeated blocks, in the order in which they run
    refiners: ClassVar[tuple[str, ...]] = ()  # those of them that the step cache leaves alone
    carried: ClassVar[tuple[str, ...]] = ("hidden_states",)  # a block's arguments that it returns, in that order
    main: ClassVar[int] = 0  # which of those is the picture

    latent_format: ClassVar[str]  # ComfyUI's name for it, for previews; of several, the one whose channels fit
    decode_values: ClassVar[float]  # alive at the VAE's peak, per pixel of a frame and channel of its top level
    decode_tile: ClassVar[int]  # the side of the VAE's tiles, in pixels

    naming: ClassVar[Naming] = Naming()  # for LoRAs that use the makers' names

    @abstractmethod
    def shape(self, config: Arguments) -> Shape: ...

    @abstractmethod
    def outline(self, folder: Folder, request: Request) -> list[Work]:
        """One entry for each stage. Refuses a request that this model cannot take."""

    @abstractmethod
    def prepare(self, parts: Parts, request: Request) -> Arguments:
        """Runs on one rank: the starting `latents`, conditioning, and all noise that the run will need."""

    @abstractmethod
    def stages(self, parts: Parts, request: Request, inputs: Arguments) -> list[Stage]: ...

    @abstractmethod
    def predict(self, model: "ModelMixin", *args: Any, **kwargs: Any) -> Latents:
        """One forward on whole inputs."""

    @abstractmethod
    def finish(self, parts: Parts, latents: Latents) -> Latents:
        """The last stage's latents as the VAE takes them."""

    def claims(self, folder: Folder) -> bool:
        return folder.pipeline in self.pipelines

    def transformer_classes(self) -> tuple[str, ...]:
        """What a folder may call its transformer."""
        return (self.transformer,)

    def encode(self, parts: Parts, request: Request) -> Arguments:
        """The job's inputs, once the folder's transformer is known to take them."""
        with blame(*(parts.folder.path / name for name in parts.folder.components if name.endswith("vae"))):
            inputs = self.prepare(parts, request)
            parts.rehearse(request, inputs)
        return inputs

    def vae_arguments(self, vae: "AutoencoderKL", latents: Latents) -> tuple[Tensor | None, ...]:
        return (latents[0],)

    def outputs(self, parts: Parts, frames: Tensor, latents: Latents) -> Decoded:
        """The result, from decoded frames [batch, time, height, width, 3]."""
        return Decoded(frames.flatten(0, 1))

    def vae_values(self, vae: Arguments, frames: int, height: int, width: int) -> float:
        """The values alive at the VAE's peak."""
        channels = vae.get("base_dim") or (vae.get("decoder_block_out_channels") or vae["block_out_channels"])[0]
        return self.decode_values * channels * height * width

    def check_settings(self, request: Request) -> None:
        for setting in fields(request):
            value = getattr(request, setting.name)
            if setting.name not in _COMMON | set(self.settings) and value != setting.default:
                raise InputError(
                    f"{setting.name} is {value}, which {self.name} cannot use. Set it to {setting.default}."
                )
        if request.negative.strip() and request.cfg == 1 and request.audio_cfg in (0, 1):
            log.warning("The negative prompt has no effect while cfg is 1.")

    def check_size(self, request: Request, multiple: int) -> None:
        for name, value in (("width", request.width), ("height", request.height)):
            self.check_step(name, value, multiple, first=multiple)

    def check_step(self, name: str, value: int, step: int, first: int) -> None:
        if value < first or (value - first) % step:
            rule = f"a multiple of {step}" + (f" plus {first % step}" if first % step else "")
            nearest = first + max(0, round((value - first) / step)) * step
            raise InputError(f"{name} is {value}, but {self.name} needs {rule}. The nearest valid value is {nearest}.")

    def check_images(self, request: Request, least: int, most: int) -> None:
        if len(request.images) < least:
            raise InputError(f"This {self.name} model works from an image, and got none. Connect one to image.")
        if len(request.images) > most:
            raise InputError(f"This {self.name} model takes {most or 'no'} image(s), and got {len(request.images)}.")


def branch_prompts(request: Request, guided: bool) -> list[tuple[str, ...]]:
    """The batch's prompts for the conditional branch and, if guided, for the negative one."""
    negatives = (request.negative,) * request.batch_size
    return [request.prompts, negatives] if guided else [request.prompts]


def guide(cfg: float, predictions: list[Latents]) -> Tensor:
    if len(predictions) == 1:
        return predictions[0][0]
    (positive,), (negative,) = predictions
    return negative + cfg * (positive - negative)


def warn_if_cut(tokenizer: "PreTrainedTokenizerBase", prompt: str, limit: int) -> None:
    length = len(tokenizer(prompt, verbose=False).input_ids)
    if length > limit:
        log.warning("A prompt has %d tokens, and this model reads only the first %d.", length, limit)


def pictures(request: Request) -> list[PIL.Image.Image]:
    return [PIL.Image.fromarray(image.numpy()) for image in request.images]


def to_pixels(picture: PIL.Image.Image, width: int, height: int, resample: str = "lanczos") -> Tensor:
    """[1, 3, height, width] in -1..1, resized as diffusers' pipelines do."""
    from diffusers.image_processor import VaeImageProcessor

    return VaeImageProcessor(resample=resample).preprocess(picture, height, width)


def encode_pixels(family: Family, parts: Parts, pixels: Tensor) -> "DiagonalGaussianDistribution":
    """The VAE's distribution for some pixels, by tiles if the whole would not fit."""
    vae = parts.vae("encoder")
    need = family.vae_values(vae.config, 1, *pixels.shape[-2:]) * vae.dtype.itemsize
    if need > parts.room():
        parts.drop(keep=("vae", "scheduler"))
        if parts.reclaim:
            parts.reclaim(need)
    vae.use_tiling = need > parts.room()
    if vae.use_tiling:
        log.warning("Encoding the image by tiles, which differs from encoding it whole, because that would not fit.")
    return vae.encode(pixels.to(parts.device, vae.dtype)).latent_dist


def noise(shape: Sequence[int], generator: torch.Generator, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(tuple(shape), generator=generator, dtype=dtype)


def per_item(value: float, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.full((len(like),), value, dtype=dtype, device=like.device)


def _statistics(parts: Parts, like: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and deviation of each channel, for the VAEs whose config lists them."""
    config = parts.folder.config("vae")
    mean, deviation = (like.new_tensor(config[key]).view(1, -1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    return mean, deviation


def normalise_channels(parts: Parts, latents: Tensor) -> Tensor:
    mean, deviation = _statistics(parts, latents)
    return (latents - mean) / deviation


def denormalise_channels(parts: Parts, latents: Tensor) -> Tensor:
    mean, deviation = _statistics(parts, latents)
    return latents * deviation + mean
