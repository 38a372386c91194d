"""One rank's share of a VAE's tiles."""

import comfy.model_management as management
from torch import Tensor

from ...common.errors import Cancelled, Trouble
from ...pool.worker.rank import Rank
from ..backend_flags import with_flags
from ..changes.contents import STATE
from ..lending import opened
from ..messages import RunBands, RunTiles, TilesDone
from . import kernels
from .meeting import failure_from
from .model_store import ModelStore


def run_tiles(call: RunTiles, rank: Rank, store: ModelStore) -> TilesDone:
    """The ranks take the tiles in another order than ComfyUI would, so no tile may leave anything for the next."""
    outputs = list[Tensor]()
    kernels.CHOICES.kernel = None  # the config's is for the diffusion model
    try:
        place_vae(call, rank, store)
        with store.unpacked(call.pickled) as unpacked, with_flags(call.flags):
            method = getattr(store.opened[0].patcher.model, call.method)
            for tile, owner in zip(call.tiles, call.owners, strict=True):
                if owner == rank.number:
                    rank.check()
                    outputs.append(method(opened(tile, call.is_near).to(rank.device)).cpu())
            writes = store.received.writes(unpacked)
        # ComfyUI's own VAEs note only what one call needs, such as the frames before.
        if not store.opened[0].check_weights() or (writes and unpacked.has_foreign_code):
            raise Trouble("one of its patches keeps something from tile to tile", packs=())
        if any(STATE in change.new and not isinstance(change.new[STATE], Tensor) for change in writes.values()):
            raise Trouble("it adds noise, which would come out otherwise on several GPUs")
    except Cancelled:
        raise
    except Exception as error:
        return TilesDone(failure_from(error))
    return TilesDone(outputs=store.lender.lend(outputs, call.is_near))


def place_vae(call: RunTiles | RunBands, rank: Rank, store: ModelStore) -> None:
    if store.placed == store.opened:
        return
    model = store.opened[0]
    model.patch(call.patches, store.use(call.patches))
    if rank.device.type == "cuda":  # ComfyUI's manager knows nothing of shards or pipelines
        wanted = call.working + model.patcher.model_size() - model.nbytes
        store.free(wanted - management.get_free_memory(rank.device), spare=model)
        rank.free(wanted - management.get_free_memory(rank.device))
    patchers = [each.patcher for each in store.opened]
    management.load_models_gpu(patchers, memory_required=call.working, force_full_load=True)
    store.received.restore()
    store.placed = list(store.opened)
