"""One rank's share of a VAE's tiles."""

import comfy.model_management as management
from torch import Tensor

from ...common.errors import Cancelled
from ...pool.worker.rank import Rank
from ..backend_flags import with_flags
from ..contents import STATE
from ..messages import RunBands, RunTiles, TilesDone
from . import kernels
from .model_store import ModelStore, trouble_from
from .reflection import Visit


def run_tiles(call: RunTiles, rank: Rank, store: ModelStore) -> TilesDone:
    """The ranks take the tiles in another order than ComfyUI would, so no tile may leave anything for the next."""
    reflection = store.reflection
    outputs = dict[int, Tensor]()
    kernels.CHOICES.kernel = None  # the config's is for the diffusion model
    try:
        place_vae(call, rank, store)
        with reflection.visiting(call.parcel) as visit, with_flags(call.flags):
            with store.guarding_weights(visit) as guard:
                method = getattr(store.opened[0].patcher.model, call.method)
                for place, (tile, owner) in enumerate(zip(call.tiles, call.owners, strict=True)):
                    if owner == rank.number:
                        rank.check()
                        outputs[place] = method(tile.to(rank.device)).cpu()
            trouble = _trouble_with(visit, store, guard.changed)
    except Cancelled:
        raise
    except Exception as error:
        trouble = trouble_from(error)
    return TilesDone(trouble) if trouble else TilesDone(outputs=outputs)


def _trouble_with(visit: Visit, store: ModelStore, weights_changed: bool) -> str:
    """ComfyUI's own VAEs note only what one call needs, such as the frames before."""
    writes = store.reflection.writes(visit)
    if weights_changed or (writes and visit.has_foreign_code):
        return "one of its patches keeps something from tile to tile"
    if any(STATE in change.new and not isinstance(change.new[STATE], Tensor) for change in writes.values()):
        return "it adds noise, which would come out otherwise on several GPUs"
    return ""


def place_vae(call: RunTiles | RunBands, rank: Rank, store: ModelStore) -> None:
    if store.placed == store.opened:
        return
    held = store.opened[0]
    held.patch(call.patches, store.use(call.patches))
    if rank.device.type == "cuda":  # ComfyUI's manager knows nothing of shards or pipelines
        wanted = call.working + held.patcher.model_size() - held.nbytes
        store.free(wanted - management.get_free_memory(rank.device), spare=held)
        rank.free(wanted - management.get_free_memory(rank.device))
    patchers = [each.patcher for each in store.opened]
    management.load_models_gpu(patchers, memory_required=call.working, force_full_load=True)
    store.reflection.restore()
    store.placed = list(store.opened)
