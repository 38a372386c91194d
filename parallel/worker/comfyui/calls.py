"""The drop-in route as the service sees it. ComfyUI is imported when the route's first call comes."""

from typing import TYPE_CHECKING

import torch

from ...common.messages import Deliver, Forward, Forwarded, Handler, Opened, OpenModel, PlaceModel
from ..rank import Rank
from .start import import_comfyui

if TYPE_CHECKING:
    from .models import Models


class DropinCalls:
    """All runs under inference mode, as in ComfyUI's own process."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._models: Models | None = None

    @property
    def nbytes(self) -> int:
        return sum(held.nbytes for held in self._models.held) if self._models else 0

    @property
    def models(self) -> list[str]:
        return [held.name for held in self._models.held] if self._models else []

    def handlers(self) -> list[Handler]:
        return [
            OpenModel.answered_by(self.open),
            Deliver.answered_by(self.deliver),
            PlaceModel.answered_by(self.place),
            Forward.answered_by(self.forward),
        ]

    def open(self, call: OpenModel) -> Opened:
        if self._models is None:
            try:
                with self._rank.importing():
                    import_comfyui(self._rank.device)
                    from .models import Models
            except Exception as error:
                return Opened(f"a worker cannot start ComfyUI ({error}). On another machine, set COMFYUI_DIR")
            self._models = Models(self._rank, self)
        with torch.inference_mode():
            return self._models.open(call)

    @torch.inference_mode()
    def deliver(self, call: Deliver) -> str:
        return self._opened().deliver(call)

    @torch.inference_mode()
    def place(self, call: PlaceModel) -> str:
        return self._opened().place(call)

    @torch.inference_mode()
    def forward(self, call: Forward) -> Forwarded:
        return self._opened().forward(call)

    @torch.inference_mode()
    def end(self) -> None:
        if self._models:
            self._models.end()

    @torch.inference_mode()
    def free(self, size: float) -> None:
        if self._models:
            self._models.free(size)

    @torch.inference_mode()
    def unload(self) -> None:
        if self._models:
            self._models.unload()

    def _opened(self) -> "Models":
        assert self._models, "OpenModel comes first"
        return self._models
