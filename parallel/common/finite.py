"""The check, on both routes, that keeps NaN and infinity from becoming a black picture."""

from collections.abc import Iterable

import torch
from torch import Tensor


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Checks each tensor's sum, which takes one pass and makes no mask."""
    return all(tensor.sum(dtype=torch.float32).isfinite() for tensor in tensors)
