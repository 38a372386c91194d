"""Cuts a UNet's picture into bands, for the rules in spatial.py and reductions.py to share its convolutions."""

import math
from collections.abc import Collection
from itertools import accumulate

from torch import Tensor, nn

from ...common.layout import split
from .bare import bare
from .halo import spans_between, with_bands
from .rows import Rows
from .tensor import Scope, from_band

_HEIGHT = 2  # its dimension


class UNet:
    """Any model that has convolutions and group norms between its blocks. Another has no `convolutions`."""

    def __init__(self, model: nn.Module, in_blocks: Collection[nn.Module]) -> None:
        between = [layer for layer in model.modules() if layer not in in_blocks]
        has_norms = any(isinstance(layer, nn.GroupNorm) for layer in between)
        self.convolutions = [layer for layer in between if isinstance(layer, nn.Conv2d) and has_norms]
        self._shrinking = math.prod(layer.stride[0] for layer in self.convolutions)  # down to its innermost level

    def cut(self, x: Tensor, height: int, scope: Scope) -> Tensor:
        """`height` is the outermost level's. Every level is cut at the same places, so that skip connections fit.

        A picture whose innermost level has fewer rows than there are ranks stays whole.
        """
        innermost = split(math.ceil(height / self._shrinking), scope.division.shares)
        if 0 in innermost:
            return x
        rows = x.shape[_HEIGHT]
        scale = self._shrinking / 2 ** round(math.log2(height / rows))
        inner_edges = [min(rows, math.ceil(edge * scale)) for edge in accumulate(innermost[:-1])]
        bands = spans_between([0, *inner_edges, rows])
        mine = bands[scope.division.index]
        own = bare(x).narrow(_HEIGHT, mine.start, len(mine)).clone()
        return from_band(own, with_bands(Rows(_HEIGHT, (), (), scope.division), bands), x.dim_order(), scope)
