"""A pack's class of tensor, such as GGUF's, passes from a weight to every result, with its own `clone` and `shape`."""

from torch import Tensor


def bare(x: Tensor) -> Tensor:
    """The same memory without such a class. A tensor that has no memory of its own, such as a split one, stays."""
    return x if type(x) is Tensor or x._python_dispatch else Tensor.as_subclass(x, Tensor)  # type: ignore[attr-defined]
