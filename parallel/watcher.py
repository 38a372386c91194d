"""How a job talks to whoever started it. Override what you need; everything is called on the job's own thread."""

from collections.abc import Mapping
from typing import Any


class Watcher:
    wants_previews = False

    def cancelled(self) -> bool:
        return False

    def progress(self, phase: str, done: int, total: int) -> None:
        """`phase` is download (bytes), load (blocks) or sample (steps)."""

    def preview(self, latents: Any, latent_format: str | list[list[float]]) -> None:
        """An estimate of the first item's clean latents, [1, channels, height, width]. Some steps may have none.

        The format is the name of one of ComfyUI's, or else each channel's colour followed by a bias.
        """

    def make_room(self, needs: Mapping[str, float]) -> None:
        """Asks for that many bytes to be free on each CUDA device."""
