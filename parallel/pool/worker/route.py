"""What the service asks of a route: one family of calls, with the models that it keeps between jobs."""

from typing import Protocol

from ..messages import Handler


class Route(Protocol):
    """Made when the worker starts, so a route leaves its slow imports to its first call."""

    @property
    def nbytes(self) -> int:
        """Held on the device between jobs."""

    @property
    def pinned(self) -> int:
        """Bytes of RAM that stay pinned between jobs."""

    @property
    def models(self) -> list[str]:
        """The loaded models, as the user calls them."""

    def handlers(self) -> list[Handler]:
        """Asked for once."""

    def end(self) -> None:
        """Forgets the job, and keeps the weights. Also follows any call that was refused or cancelled."""

    def free(self, size: float) -> None:
        """Takes at least that many bytes off the device, or all that it holds there."""

    def unload(self) -> None:
        """Frees the weights. `end` has come first."""
