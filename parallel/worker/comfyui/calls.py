"""The drop-in route as the service sees it. ComfyUI is imported when the route's first call comes."""

from typing import TYPE_CHECKING

import torch

from ...common.messages import (
    Deliver,
    Forward,
    Forwarded,
    Handler,
    ImportComfyUI,
    Opened,
    OpenModel,
    PlaceModel,
    RunTiles,
    TilesDone,
)
from ..rank import Rank
from .start import import_comfyui

if TYPE_CHECKING:
    from .held import Held
    from .models import Models
    from .vae import HeldVae


class DropinCalls:
    """All runs under inference mode, as in ComfyUI's own process."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._models: Models | None = None
        self._vae: HeldVae | None = None

    @property
    def nbytes(self) -> int:
        return sum(held.nbytes for held in self._held)

    @property
    def models(self) -> list[str]:
        return [held.name for held in self._held if held.name]

    @property
    def _held(self) -> "list[Held | HeldVae]":
        return [*self._models.held, self._vae] if self._models and self._vae else []

    def handlers(self) -> list[Handler]:
        return [
            ImportComfyUI.answered_by(self.import_comfyui),
            RunTiles.answered_by(self.tiles),
            OpenModel.answered_by(self.open),
            Deliver.answered_by(self.deliver),
            PlaceModel.answered_by(self.place),
            Forward.answered_by(self.forward),
        ]

    def import_comfyui(self, call: ImportComfyUI) -> str:
        if self._models is None:
            try:
                with self._rank.importing():
                    import_comfyui(self._rank.device)
                    from .models import Models
                    from .vae import HeldVae
            except Exception as error:
                return f"a worker cannot start ComfyUI ({error}). On another machine, set COMFYUI_DIR"
            self._models, self._vae = Models(self._rank, self), HeldVae(self._rank)
        return ""

    def tiles(self, call: RunTiles) -> TilesDone:
        trouble = self.import_comfyui(ImportComfyUI())
        with torch.inference_mode():
            return self._vae.run(call) if self._vae else TilesDone(trouble)

    def open(self, call: OpenModel) -> Opened:
        trouble = self.import_comfyui(ImportComfyUI())
        with torch.inference_mode():
            return self._models.open(call) if self._models else Opened(trouble)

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
        if self._models and self._vae:
            size -= self._vae.nbytes
            self._vae.free()
            self._models.free(size)

    @torch.inference_mode()
    def unload(self) -> None:
        if self._models and self._vae:
            self._vae.unload()
            self._models.unload()

    def _opened(self) -> "Models":
        assert self._models, "OpenModel comes first"
        return self._models
