"""Passes a VAE's pixels between the processes of one machine through shared memory, and not through the socket."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .changes import pages
from .messages import LentTensor, Pixels, StoragePlace


class Lender:
    """What it lends can be opened until it lends again. For ranks on other machines it gives the tensors themselves."""

    def __init__(self) -> None:
        self._memory: pages.SharedMemory | None = None

    def lend(self, tensors: Sequence[Tensor], is_near: bool) -> list[Pixels]:
        sizes = [pages.aligned(tensor.nbytes) for tensor in tensors]
        if not (is_near and sizes and all(sizes)):
            return list(tensors)
        memory = self._memory = pages.SharedMemory(sum(sizes))
        lent: list[Pixels] = []
        for number, tensor in enumerate(tensors):
            place = StoragePlace(memory.source, sum(sizes[:number]), tensor.nbytes)
            memory.write(place.offset, tensor.contiguous().cpu().view(-1).view(torch.uint8).numpy().data)
            lent.append(LentTensor(place, list(tensor.shape), str(tensor.dtype).removeprefix("torch.")))
        return lent


def opened(pixels: Pixels, is_near: bool) -> Tensor:
    """Only those pages are read that the caller uses."""
    if isinstance(pixels, Tensor):
        return pixels
    if not is_near:
        raise ValueError("memory of another machine cannot be opened")
    place = pixels.place
    flat = torch.frombuffer(pages.map_source(place.source), dtype=torch.uint8, offset=place.offset, count=place.size)
    return flat.view(getattr(torch, pixels.dtype)).view(pixels.shape)
