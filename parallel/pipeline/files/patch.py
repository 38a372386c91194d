"""One change that a LoRA file makes to one parameter, and the arithmetic of each kind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Magnitude:
    """DoRA's lengths for the rows or the columns of a weight. PEFT and ComfyUI each read their own kind."""

    values: Tensor
    by_row: bool
    of_peft: bool
    blend: float  # from the weight as it was to the rescaled one: ComfyUI's meaning of strength


@dataclass(frozen=True)
class Patch:
    """Adds `scale` × a delta to a parameter."""

    origin: str  # for messages
    target: str
    kind: str  # lora (up, down), lokr (w1, w2), loha (up1, down1, up2, down2) or diff (the delta itself)
    tensors: Sequence[Tensor]
    scale: float
    moves: Sequence[Sequence[int]] = ()  # (row of the delta, row of the target, count), once it is routed
    magnitude: Magnitude | None = None

    @property
    def shape(self) -> tuple[int, int]:
        first = self.tensors[0]
        last = self.tensors[-1]
        rows = len(first) * (len(last) if self.kind == "lokr" else 1)
        return rows, last[0].numel() * (first[0].numel() if self.kind == "lokr" else 1)

    def delta(self, like: Tensor) -> Tensor:
        factors = [tensor.to(like, non_blocking=True).reshape(len(tensor), -1) for tensor in self.tensors]
        if self.kind == "lokr":
            return torch.kron(*factors)
        if self.kind == "diff":
            return factors[0]
        return math.prod(up @ down for up, down in zip(factors[::2], factors[1::2], strict=True))  # type: ignore[return-value]

    def add_to(self, out: Tensor, x: Tensor) -> Tensor:
        """Adds the routed patch's effect to `out`, which is a linear layer's answer to `x`."""
        for source, at, count in self.moves:
            # Not add_'s alpha, which Inductor loses when it fuses the addition into the product.
            out[..., at : at + count] += self.project(x, source, count)
        return out

    def project(self, x: Tensor, start: int, count: int) -> Tensor:
        """x times some rows of the scaled delta, without building it where its form allows."""
        rows = slice(start, start + count)
        if self.kind == "lora":
            up, down = self.tensors
            return F.linear(self.scale * F.linear(x, down.to(x, non_blocking=True)), up[rows].to(x, non_blocking=True))
        if self.kind == "lokr":
            w1, w2 = (tensor.to(x, non_blocking=True) for tensor in self.tensors)
            return (self.scale * w1 @ F.linear(x.unflatten(-1, (w1.shape[1], -1)), w2)).flatten(-2)[..., rows]
        return self.scale * F.linear(x, self.delta(x)[rows])
