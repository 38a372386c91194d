"""How a job talks to whoever started it. Override what you need."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Watcher:
    wants_previews = False

    def cancelled(self) -> bool:
        return False

    def progress(self, phase: str, done: int, total: int) -> None:
        """`phase` is download (bytes), load (blocks) or sample (steps)."""

    def preview(self, latents: "Tensor", latent_format: str) -> None:
        """An estimate of the first item's clean latents, [1, channels, height, width]. Some steps may have none.

        The format is a family's `latent_format`, or RGB for pixels in -1..1.
        """

    def make_room(self, needs: Mapping[str, float]) -> None:
        """Asks for that many bytes to be free on each CUDA device."""
