"""Deals a VAE's tiles out to the ranks, and gives their results in order."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ..common.errors import InputError
from ..common.messages import RunTiles, VaeSpec
from .dropin import Trouble
from .run import Run

if TYPE_CHECKING:
    from torch import Tensor

_TILES_A_RANK = 12  # in one call. More would even out better, but all their results are in RAM at once


def deal(sizes: Sequence[int], speeds: Sequence[float]) -> list[int]:
    """The rank for each tile. The largest go first, each to the rank that would finish it soonest."""
    owners, loads = [0] * len(sizes), [0] * len(speeds)
    for tile in sorted(range(len(sizes)), key=lambda tile: -sizes[tile]):
        ends = [(load + sizes[tile]) / speed for load, speed in zip(loads, speeds, strict=True)]
        owners[tile] = ends.index(min(ends))
        loads[owners[tile]] += sizes[tile]
    return owners


def run_tiles(run: Run, vae: VaeSpec, method: str, tiles: list["Tensor"]) -> Iterator["Tensor"]:
    speeds, phase = run.pool.hardware.flops, "decode" if "decode" in method else "encode"
    for first in range(0, len(tiles), _TILES_A_RANK * len(speeds)):
        some = tiles[first : first + _TILES_A_RANK * len(speeds)]
        run.engine.advance(phase, first, len(tiles))
        try:
            with run.timed(phase):
                replies = run.call(RunTiles(vae, method, some, deal([tile.numel() for tile in some], speeds)))
        except InputError as error:  # a message that is too large
            raise Trouble(str(error)) from None
        outputs: dict[int, Tensor] = {}
        for reply in replies:
            if reply.trouble:
                raise Trouble(reply.trouble)
            outputs |= reply.outputs
        run.report.count_tiles([len(reply.outputs) for reply in replies])
        yield from (outputs.pop(place) for place in range(len(some)))
