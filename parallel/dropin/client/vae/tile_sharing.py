"""Deals a VAE's tiles out to the ranks, and gives their results in order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ....common.errors import TooLarge, Trouble
from ....pool.client.run import Run
from ...messages import RunTiles

if TYPE_CHECKING:
    from torch import Tensor

_TILES_A_RANK = 12  # in one call. More would even out better, but all their results are in RAM at once


def deal(sizes: Sequence[int], speeds: Sequence[float]) -> list[int]:
    """The rank for each tile. The largest go first, each to the rank that would finish it soonest."""
    owners = [0] * len(sizes)
    loads = [0] * len(speeds)
    for tile in sorted(range(len(sizes)), key=lambda tile: -sizes[tile]):
        ends = [(load + sizes[tile]) / speed if speed else math.inf for load, speed in zip(loads, speeds, strict=True)]
        owners[tile] = ends.index(min(ends))
        loads[owners[tile]] += sizes[tile]
    return owners


def run_tiles(run: Run, call: RunTiles, speeds: Sequence[float]) -> Iterator["Tensor"]:
    """The call has all tiles, and no owners yet."""
    tiles = call.tiles
    phase = "decode" if "decode" in call.method else "encode"
    for first in range(0, len(tiles), _TILES_A_RANK * len(speeds)):
        some = tiles[first : first + _TILES_A_RANK * len(speeds)]
        run.engine.advance(phase, first, len(tiles))
        try:
            with run.timed(phase):
                replies = run.call(replace(call, tiles=some, owners=deal([tile.numel() for tile in some], speeds)))
        except TooLarge as error:
            raise Trouble(str(error)) from None
        outputs: dict[int, Tensor] = {}
        for reply in replies:
            if reply.trouble:
                raise Trouble(reply.trouble)
            outputs |= reply.outputs
        run.report.count_tiles([len(reply.outputs) for reply in replies])
        yield from (outputs.pop(place) for place in range(len(some)))
