"""What a family may ask of a folder's text encoders, VAEs and other parts. The worker's `Components` provides it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch
from torch import Tensor

from ...common.aliases import Keywords
from ...common.specs import Lora, Request
from ..files.folder import Folder

if TYPE_CHECKING:
    from diffusers import AutoencoderKL, DiffusionPipeline


Encoded = TypeVar("Encoded")  # tensors, alone or in tuples, lists and dicts


class Parts(Protocol):
    folder: Folder
    dtype: torch.dtype
    device: torch.device
    room: Callable[[], float]  # bytes that are still free on the device
    reclaim: Callable[[float], None] | None  # frees transformers, while none is in use

    def __getitem__(self, name: str) -> Any:
        """The part of that name in model_index.json, loaded on first use."""

    def vae(self, half: str) -> "AutoencoderKL":
        """The VAE with its `encoder` or its `decoder` on the device, and the other on the host."""

    def tensor(self, name: str, key: str) -> Tensor:
        """One of a part's tensors, without loading the part."""

    def pipeline(self, *names: str, kind: str | None = None) -> AbstractContextManager["DiffusionPipeline"]:
        """A stock pipeline that holds those parts alone, for its methods that encode. Its errors name their files."""

    def also(self, lora: Lora) -> AbstractContextManager[None]:
        """Adds a LoRA to the job's own, for what is encoded meanwhile."""

    def rehearse(self, request: Request, inputs: Keywords) -> None:
        """Refuses a folder whose transformer would fail on the family's inputs. Tries once for each folder."""

    def cached(self, key: Hashable, images: Sequence[Tensor], encode: Callable[[], Encoded]) -> Encoded:
        """The tensors that `encode` gives, on the host, with its warnings each time. The least recently used go."""

    def texts(
        self, prompts: Sequence[str], encode: Callable[[str], Encoded], images: Sequence[Tensor] = ()
    ) -> list[Encoded]:
        """Each prompt's encoding, through the same cache."""

    def drop(self, keep: Sequence[str] = ()) -> None:
        """Frees the parts. Encoded prompts stay."""
