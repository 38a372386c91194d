"""The one VAE of ComfyUI's that a rank holds, and the tiles that it runs."""

from unittest import mock

import comfy.model_management as management

from ...common import survey
from ...common.errors import Cancelled
from ...common.messages import RunTiles, TilesDone, VaeSpec
from ...common.patcher import Patcher
from ...common.switches import switched
from ..rank import Rank
from . import kernels
from .models import describe
from .unpacking import Surroundings, unpack


class HeldVae:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._key, self.name = rank, "", ""
        self._patcher: Patcher = None
        self._samples: dict[str, list[float]] = {}

    @property
    def nbytes(self) -> int:
        return int(self._patcher.loaded_size()) if self._patcher else 0

    def run(self, call: RunTiles) -> TilesDone:
        rank, spec, outputs = self._rank, call.vae, {}
        kernels.CHOICES.kernel = None  # the config's is for the diffusion model
        try:
            if spec.key != self._key:
                self._load(spec)
            model = self._patcher.model
            if survey.structure(model) != spec.structure or survey.first_difference(spec.samples, self._samples):
                return TilesDone("it is no longer as its file has it")
            if rank.device.type == "cuda":  # ComfyUI's manager knows nothing of shards or pipelines
                wanted = spec.working + self._patcher.model_size() - self.nbytes
                rank.free(wanted - management.get_free_memory(rank.device))
            management.load_models_gpu([self._patcher], memory_required=spec.working, force_full_load=True)
            with switched(spec.switches):
                for place, (tile, owner) in enumerate(zip(call.tiles, call.owners, strict=True)):
                    if owner == rank.number:
                        rank.check()
                        outputs[place] = getattr(model, call.method)(tile.to(rank.device)).cpu()
        except Cancelled:
            raise
        except Exception as error:
            return TilesDone(f"it does not run on the workers ({describe(error)})")
        return TilesDone(outputs=outputs)

    def free(self) -> None:
        """Takes it off the device."""
        if self._patcher:
            management.unload_model_and_clones(self._patcher)

    def unload(self) -> None:
        self.free()
        self._patcher, self._key, self.name = None, "", ""

    def _load(self, spec: VaeSpec) -> None:
        self.unload()
        (loader, arguments, *_), dtype = unpack(spec.recipe, Surroundings(self._rank.device))
        with mock.patch.object(management, "vae_dtype", return_value=dtype):  # another card may prefer another
            self._patcher = loader(*arguments)
        self._key, self.name, self._samples = spec.key, spec.name, survey.sample_weights(self._patcher.model)
