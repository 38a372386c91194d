"""DoRA on a linear layer: a LoRA, and then a gain for each row or column that gives the weight the file's magnitudes.

The gains need the weight, which is only sure to be here while the layer runs. So the first call reads it off the
layer's answer to the identity, which works alike on quantised, sharded and offloaded weights.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..files.patch import Magnitude, Patch

Forward = Callable[[Tensor], Tensor]


@dataclass
class Dora:
    """The layer's new forward."""

    patch: Patch
    magnitude: Magnitude
    bare: Forward  # the layer without any patch
    before: Forward  # with the patches that come before this one
    _measured: tuple[Tensor, Tensor] | None = None  # the gains, and the layer's bias

    def __call__(self, x: Tensor) -> Tensor:
        if self._measured is None:
            self._measured = self._measure(x)
        gain, bias = self._measured
        base = self.before(x)
        if self.magnitude.by_row:
            out = bias + gain * (self.patch.add_to(base.clone(), x) - bias)
        else:
            out = self.patch.add_to(self.before(gain * x), gain * x)
        return torch.lerp(base, out.to(base.dtype), self.magnitude.blend)

    @torch.compiler.disable
    def _measure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        magnitude = self.magnitude
        identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        bias = self.before(torch.zeros_like(identity[:1]))[0]
        weight = (self.bare if magnitude.of_peft else self.before)(identity) - bias  # [columns, rows]
        if magnitude.of_peft or not magnitude.by_row:  # ComfyUI measures rows without the LoRA
            weight = self.patch.add_to(weight, identity)
        norms = weight.float().norm(dim=0 if magnitude.by_row else 1) + torch.finfo(torch.float32).eps
        wanted = magnitude.values.to(norms)
        if magnitude.by_row:
            wanted = torch.cat([wanted[source : source + count] for source, _, count in self.patch.moves])
        return (wanted / norms).to(x.dtype), bias
