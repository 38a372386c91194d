"""One rank's share of a VAE's tiles."""

import comfy.model_management as management
from torch import Tensor

from ...common.errors import Cancelled
from ...common.messages import RunBands, RunTiles, TilesDone
from ...common.switches import switched
from ...dropin.contents import STATE
from ...dropin.worker.reflection import Visit
from ..rank import Rank
from . import kernels
from .holdings import Holdings, trouble_from


def run_tiles(call: RunTiles, rank: Rank, holdings: Holdings) -> TilesDone:
    """The ranks take the tiles in another order than ComfyUI would, so no tile may leave anything for the next."""
    reflection, outputs = holdings.reflection, dict[int, Tensor]()
    kernels.CHOICES.kernel = None  # the config's is for the diffusion model
    try:
        place_vae(call, rank, holdings)
        with reflection.visiting(call.parcel) as visit, switched(call.switches):
            with holdings.guarding_weights(visit) as guard:
                method = getattr(holdings.opened[0].patcher.model, call.method)
                for place, (tile, owner) in enumerate(zip(call.tiles, call.owners, strict=True)):
                    if owner == rank.number:
                        rank.check()
                        outputs[place] = method(tile.to(rank.device)).cpu()
            trouble = _trouble_with(visit, holdings, guard.changed)
    except Cancelled:
        raise
    except Exception as error:
        trouble = trouble_from(error)
    return TilesDone(trouble) if trouble else TilesDone(outputs=outputs)


def _trouble_with(visit: Visit, holdings: Holdings, weights_changed: bool) -> str:
    """ComfyUI's own VAEs note only what one call needs, such as the frames before."""
    writes = holdings.reflection.writes(visit)
    if weights_changed or (writes and visit.has_foreign_code):
        return "one of its patches keeps something from tile to tile"
    if any(STATE in change.new and not isinstance(change.new[STATE], Tensor) for change in writes.values()):
        return "it adds noise, which would come out otherwise on several GPUs"
    return ""


def place_vae(call: RunTiles | RunBands, rank: Rank, holdings: Holdings) -> None:
    if holdings.placed == holdings.opened:
        return
    held = holdings.opened[0]
    held.patch(call.patches, holdings.use(call.patches))
    if rank.device.type == "cuda":  # ComfyUI's manager knows nothing of shards or pipelines
        wanted = call.working + held.patcher.model_size() - held.nbytes
        holdings.free(wanted - management.get_free_memory(rank.device), spare=held)
        rank.free(wanted - management.get_free_memory(rank.device))
    patchers = [each.patcher for each in holdings.opened]
    management.load_models_gpu(patchers, memory_required=call.working, force_full_load=True)
    holdings.reflection.restore()
    holdings.placed = list(holdings.opened)
