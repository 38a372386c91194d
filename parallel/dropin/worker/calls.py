"""The drop-in route as the service sees it. ComfyUI is imported when the route's first call comes."""

from typing import TYPE_CHECKING

import torch

from ...pool.messages import Handler
from ...pool.worker.rank import Rank
from .. import messages
from ..changes.code import describe_at
from .start import import_comfyui

if TYPE_CHECKING:
    from .model_store import ModelStore
    from .sampler_run import SamplerRun


class DropinCalls:
    """All runs under inference mode, as in ComfyUI's own process."""

    _store: "ModelStore"  # these two come with ComfyUI
    _sampler_run: "SamplerRun"

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._started = False

    @property
    def nbytes(self) -> int:
        return sum(model.nbytes for model in self._store.models) if self._started else 0

    @property
    def pinned(self) -> int:
        return self._store.pinned if self._started else 0

    @property
    def models(self) -> list[str]:
        return [model.name for model in self._store.models if model.role != "helper"] if self._started else []

    def handlers(self) -> list[Handler]:
        handlers = [
            messages.UnfitDtypes.answered_by(self.unfit_dtypes),
            messages.BeginRun.answered_by(lambda call: self._store.begin(call)),
            messages.Upload.answered_by(lambda call: self._store.upload(call)),
            messages.Deliver.answered_by(lambda call: self._store.deliver(call)),
            messages.OpenModel.answered_by(lambda call: self._store.open(call)),
            messages.SetAttributes.answered_by(lambda call: self._store.set_attributes(call)),
            messages.DescribeCode.answered_by(lambda call: list(map(describe_at, call.addresses))),
            messages.PlaceModel.answered_by(lambda call: self._sampler_run.place(call)),
            messages.TimeBlock.answered_by(lambda call: self._sampler_run.time_block(call)),
            messages.Forward.answered_by(lambda call: self._sampler_run.forward(call)),
            messages.CheckWeights.answered_by(lambda call: all(model.check_weights() for model in self._store.opened)),
            messages.FetchPatchTensor.answered_by(lambda call: self._sampler_run.fetch(call)),
            messages.RunTiles.answered_by(self.tiles),
            messages.RunBands.answered_by(self.bands),
        ]
        inferring = [Handler(kind, torch.inference_mode()(answer)) for kind, answer in handlers]
        return [messages.ImportComfyUI.answered_by(self.import_comfyui), *inferring]

    def import_comfyui(self, call: messages.ImportComfyUI) -> str:
        if not self._started:
            try:
                with self._rank.importing():
                    import_comfyui(self._rank.device)
                    from .model_store import ModelStore
                    from .sampler_run import SamplerRun
            except Exception as error:
                return f"a worker cannot start ComfyUI ({error}). On another machine, set COMFYUI_DIR"
            self._store = ModelStore(self._rank)
            self._sampler_run = SamplerRun(self._rank, self, self._store)
            self._started = True
        return ""

    def unfit_dtypes(self, call: messages.UnfitDtypes) -> list[str]:
        from ..abilities import unfit_dtypes

        return unfit_dtypes(self._rank.device)

    def tiles(self, call: messages.RunTiles) -> messages.TilesDone:
        from .tiles import run_tiles

        return run_tiles(call, self._rank, self._store)

    def bands(self, call: messages.RunBands) -> messages.BandDone:
        from .bands import run_band

        return run_band(call, self._rank, self._store)

    @torch.inference_mode()
    def end(self) -> None:
        if self._started:
            self._sampler_run.end()
            self._store.end()

    @torch.inference_mode()
    def free(self, size: float) -> None:
        if self._started:
            self._store.free(size)

    @torch.inference_mode()
    def unload(self) -> None:
        if self._started:
            self._store.unload()


ROUTE = DropinCalls
