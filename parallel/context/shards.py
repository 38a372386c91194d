"""Sharded weights: each rank keeps 1/N of every block's bytes on its device, and a block is gathered as it runs.

Making the shards needs no collective. Running needs all ranks to enter the same blocks in the same order.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .exchange import Group
from .links import Arrival

_ALIGNMENT = 256  # bytes, which suits every kernel
Rebuild = Callable[[Tensor], Tensor]  # from a block's bytes to one of its weights


@dataclass(frozen=True)
class _Block:
    mine: Tensor
    weights: list[tuple[nn.Module, str, Rebuild]]


class _BytePacker:
    """Lays tensors out one after another as bytes."""

    def __init__(self) -> None:
        self.pieces: list[tuple[int, Tensor]] = []
        self.size = 0

    def add(self, tensor: Tensor) -> Rebuild:
        shape = tensor.size()
        dtype = tensor.dtype
        kind = type(tensor)
        if is_traceable_wrapper_subclass(tensor):  # a quantised weight: its values and their scales
            names, context = tensor.__tensor_flatten__()
            parts = {name: self.add(getattr(tensor, name)) for name in names}
            unflatten = type(tensor).__tensor_unflatten__
            strides = tensor.stride()
            return lambda flat: unflatten({name: part(flat) for name, part in parts.items()}, context, shape, strides)
        if kind not in (Tensor, nn.Parameter):  # a node pack's, whose attributes say what its bytes mean
            values = self.add(Tensor._make_subclass(Tensor, tensor))
            attributes = dict(vars(tensor))
            return lambda flat: _with_attributes(Tensor._make_subclass(kind, values(flat)), attributes)
        start = self.size
        stop = self.size + tensor.nbytes
        self.pieces.append((start, tensor.detach().reshape(-1).view(torch.uint8)))
        self.size = math.ceil(stop / _ALIGNMENT) * _ALIGNMENT
        return lambda flat: flat[start:stop].view(dtype).view(shape)

    def share(self, index: int, count: int, device: torch.device) -> Tensor:
        length = math.ceil(self.size / count)
        mine = torch.zeros(length, dtype=torch.uint8, device=device)
        for start, piece in self.pieces:
            start -= index * length
            first = max(start, 0)
            last = min(start + len(piece), length)
            if first < last:
                mine[first:last] = piece[first - start : last - start]
        return mine


def _with_attributes(tensor: Tensor, attributes: dict) -> Tensor:
    vars(tensor).update(attributes)
    return tensor


def _swap(table: dict, key: str, value: Tensor | list[Callable], undo: ExitStack) -> None:
    undo.callback(table.__setitem__, key, table[key])
    table[key] = value


class Shards:
    def __init__(self, everyone: Group, device: torch.device) -> None:
        self._everyone = everyone
        self.device = device
        self._blocks: list[_Block] = []
        self._coming: tuple[int, Arrival] | None = None

    def add_block(self, weights: Iterable[tuple[nn.Module, str, Tensor]]) -> None:
        """Takes this rank's share of the next block's weights: each with its layer and its name there."""
        packer = _BytePacker()
        rebuilt = [(layer, name, packer.add(weight)) for layer, name, weight in weights]
        self._blocks.append(_Block(packer.share(self._everyone.index, self._everyone.size, self.device), rebuilt))

    @property
    def nbytes(self) -> int:
        return sum(block.mine.nbytes for block in self._blocks)

    @property
    def count(self) -> int:
        return len(self._blocks)

    def free(self, size: float) -> int:
        """Gives up the last blocks' shards until that many bytes are free. A forward needs them added again."""
        freed = 0
        while self._blocks and freed < size:
            freed += self._blocks.pop().mine.nbytes
        return freed

    @contextmanager
    def present(self, number: int) -> Iterator[None]:
        """Gives the block its whole weights for the `with` body, and starts fetching the next block's."""
        flat = self._arrived(number)
        if flat is None:
            flat = self._fetch(number)()
        if number + 1 < len(self._blocks):
            self._coming = number + 1, self._fetch(number + 1)
        with ExitStack() as undo:
            for layer, name, rebuild in self._blocks[number].weights:
                _swap(layer._parameters, name, rebuild(flat), undo)
                if "_v" in vars(layer):  # or dynamic VRAM would bring the weights itself
                    undo.callback(setattr, layer, "_v", vars(layer).pop("_v"))
                if functions := vars(layer).get(f"{name}_function"):  # ComfyUI's LoRAs are merged already
                    others = [function for function in functions if not getattr(function, "is_lowvram_patch", False)]
                    _swap(vars(layer), f"{name}_function", others, undo)
            yield

    @contextmanager
    def settling(self) -> Iterator[None]:
        """Wrap a forward in this. At its end, a block that was fetched ahead but never ran is dropped."""
        try:
            yield
        finally:
            self._coming = None  # all ranks have started its exchange, which ends by itself

    def _arrived(self, number: int) -> Tensor | None:
        if self._coming is None:
            return None
        coming, wait = self._coming
        self._coming = None
        flat = wait()
        return flat if coming == number else None

    def _fetch(self, number: int) -> Arrival:
        mine = self._blocks[number].mine
        return self._everyone.share(mine, [len(mine)] * self._everyone.size)
