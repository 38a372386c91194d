"""The lossy 8-bit wire: each head's vector travels as int8 values and one fp32 scale."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .exchange import Group
from .links import Arrival

_SCALE_BYTES = 4


def narrow_exchange(group: Group, source: Tensor, send: Sequence[int], receive: Sequence[int], width: int) -> Arrival:
    """As `Group.exchange`, for messages that are made of vectors of that width."""
    same_to_all = source.ndim == 2
    dtype = source.dtype
    vectors = (source[0] if same_to_all else source).view(source.shape[-1] // width, width)
    scales = vectors.new_empty(len(vectors), 1, dtype=torch.float32)
    scales.copy_(vectors.abs().amax(1, keepdim=True)).clamp_(min=1e-30).div_(127)
    packed = torch.cat([(vectors / scales).round_().to(torch.int8), scales.view(torch.int8)], 1).view(-1)

    def in_bytes(sizes: Sequence[int]) -> list[int]:
        return [size // width * (width + _SCALE_BYTES) for size in sizes]

    outgoing = packed.expand(group.size, -1) if same_to_all else packed
    arrival = group.exchange(outgoing, in_bytes(send), in_bytes(receive))

    def wait() -> Tensor:
        values, scales = arrival().view(sum(receive) // width, width + _SCALE_BYTES).split([width, _SCALE_BYTES], 1)
        aligned = scales.clone(memory_format=torch.contiguous_format).view(torch.float32)
        return (values * aligned).to(dtype).view(-1)

    return wait
