"""The flags in `torch.backends` that `--fast` and some nodes set. The workers follow ComfyUI's in every forward."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

_MATMUL = (
    "allow_tf32",
    "allow_fp16_accumulation",
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
)
_CUDNN = ("enabled", "benchmark", "deterministic")
_MATH_ATTENTION = "reduced_precision_math_attention"


def read_flags() -> dict[str, bool]:
    flags = {name: bool(getattr(torch.backends.cuda.matmul, name)) for name in _MATMUL}
    flags |= {name: bool(getattr(torch.backends.cudnn, name)) for name in _CUDNN}
    flags[_MATH_ATTENTION] = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    return flags


@contextmanager
def with_flags(flags: Mapping[str, bool]) -> Iterator[None]:
    """Sets those flags, and afterwards puts all back as they were."""
    before = read_flags()
    _write(flags)
    try:
        yield
    finally:
        _write(before)


def _write(flags: Mapping[str, bool]) -> None:
    for name, value in flags.items() - read_flags().items():
        if name == _MATH_ATTENTION:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(value)
        else:
            setattr(torch.backends.cuda.matmul if name in _MATMUL else torch.backends.cudnn, name, value)
