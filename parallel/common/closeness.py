"""Whether two results are the same but for rounding."""

import torch
from torch import Tensor

ROUGH = 0.05  # the error that 8-bit keys and values explain
_FP32 = 1e-4  # long sums, taken in another order
_FLOOR = 0.1  # of the median channel's norm. A channel of a few values may have next to none


def rounding_of(dtype: torch.dtype) -> float:
    """The error that another order of the same operations may give."""
    return max(torch.finfo(dtype).eps, _FP32) if dtype.is_floating_point else 0.0


def error_of(found: Tensor, expected: Tensor) -> float:
    """The norm of the difference, relative. Each channel counts alike, so that a huge one does not hide the rest."""
    if torch.equal(found, expected):
        return 0.0
    if not torch.equal(found.isfinite(), expected.isfinite()):
        return torch.inf
    found, expected = (torch.atleast_2d(x).flatten(0, -2).float().nan_to_num(0, 0, 0) for x in (found, expected))
    norms = expected.norm(dim=0)
    errors = (found - expected).norm(dim=0) / norms.clamp(min=max(_FLOOR * norms.median().item(), 1e-20))
    return errors.square().mean().sqrt().item()
