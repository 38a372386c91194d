"""Runs a VAE's tiles on all ranks. The cutting and the blending stay ComfyUI's own.

ComfyUI's tiling runs twice: on meta tensors, to list the tiles, and then with the ranks' results handed back to it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from comfy.sd import VAE
from torch import Tensor

from ....common.aliases import Function
from ....common.errors import Trouble
from ....common.layout import deal
from ....common.swapping import swapped, wrapped
from ....pool.client.engine import ENGINE
from ....pool.seams import OWN_TILING, Seam
from ...backend_flags import read_flags
from ...lending import opened
from ...messages import RunTiles
from .job import NothingToShare, VaeJob

_MANY_FRAMES = 1024  # for a tile in the rehearsal, of which the VAE may pick any
_TILES_A_RANK = 12  # in one call. More would even out better, but all their results are in RAM at once


def tiles_itself(vae: VAE) -> bool:
    return all(hasattr(vae.first_stage_model, tile) for tile, _ in OWN_TILING.values())


@contextmanager
def by_tiles(job: VaeJob) -> Iterator[None]:
    """Within this, the VAE's tiles run on the workers."""
    with ExitStack() as stack:
        stack.enter_context(Seam.TILING.wrapped(partial(_tiled_scale, job)))
        for name in OWN_TILING if tiles_itself(job.vae) else ():
            stack.enter_context(wrapped(job.vae.first_stage_model, name, partial(_own_tiling, job, name)))
        yield


def _tiled_scale(
    job: VaeJob, tiled_scale: Function, samples: Tensor, function: Function, *args: Any, **kwargs: Any
) -> Tensor:
    def run(stand_in: Function, **changes: str | None) -> Tensor:
        model = SimpleNamespace(decode=partial(stand_in, "decode"), encode=partial(stand_in, "encode"))
        with swapped(job.vae, "first_stage_model", model), swapped(job.vae, "device", samples.device):
            return tiled_scale(samples, function, *args, **kwargs | changes)

    def note(method: str, tile: Tensor) -> Tensor:
        methods.add(method)
        tiles.append(tile)
        return torch.empty([1] * tile.ndim, device="meta")

    methods = set[str]()
    tiles = list[Tensor]()
    try:
        run(note, output_device="meta", pbar=None)
    except (AttributeError, TypeError):
        methods.clear()
    if len(methods) != 1:
        raise Trouble("a node has changed how it works on a tile", packs=())
    results = _results(job, methods.pop(), tiles)
    return run(lambda method, tile: next(results))


def _own_tiling(job: VaeJob, name: str, tiling: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    (method, power) = OWN_TILING[name]
    model = job.vae.first_stage_model
    tiles = list[Tensor]()

    def note(tile: Tensor) -> Tensor:
        tiles.append(tile)
        sides = [round(side * model.vae_ratio**power) for side in tile.shape[3:]]
        return torch.empty(len(tile), 1, _MANY_FRAMES, *sides, device="meta")

    def run(for_a_tile: Function) -> Tensor:
        """With no free memory, the tiles come one by one, and alike in both runs."""
        with swapped(model, method, for_a_tile), Seam.TILES_FREE_MEMORY.replaced(lambda *_, **__: 0):
            return tiling(x, *args, **kwargs)

    run(note)
    results = _results(job, method, tiles)
    return run(lambda tile: next(results).to(x.device))


def _results(job: VaeJob, method: str, tiles: list[Tensor]) -> Iterator[Tensor]:
    if len(tiles) == 1 and not job.report.tiles:
        raise NothingToShare
    speeds = job.speeds
    phase = "decode" if "decode" in method else "encode"
    pickled = job.sent.pack_state({}, [], None).pickled
    is_near = job.workers.are_near
    patches = job.sent.deliver_patches()

    def in_order() -> Iterator[Tensor]:
        for first in range(0, len(tiles), _TILES_A_RANK * len(speeds)):
            some = tiles[first : first + _TILES_A_RANK * len(speeds)]
            ENGINE.advance(phase, first, len(tiles))
            owners = deal([tile.numel() for tile in some], speeds)
            lent = job.lender.lend(some, is_near)
            call = RunTiles(patches, pickled, job.estimate, read_flags(), method, is_near, lent, owners)
            replies = job.workers.run_model(call, phase)
            job.report.count_tiles([len(reply.outputs) for reply in replies])
            yield from (opened(replies[owner].outputs.pop(0), is_near) for owner in owners)

    return in_order()
