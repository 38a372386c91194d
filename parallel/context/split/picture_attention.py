"""A VAE's attention on split tensors. It has one head, so a rank keeps its own queries and gets all keys."""

from collections.abc import Callable

from torch import Tensor

from .tensor import Split, from_band, gathered, settled


def within_a_picture(kernel: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q, k and v are [batch, channels, ...], and so is what the kernel takes and gives."""
    q = settled(q)
    if not isinstance(q, Split) or q.form.rows.start < 2 or len(q.form.rows.tokens) > 1:
        return kernel(gathered(q), gathered(k), gathered(v))
    gathers = q.scope.gathers
    keys = gathered(k)
    values = gathered(v)
    q.scope.gathers = gathers  # this is attention's own exchange, so it does not count as a missing rule
    own = kernel(q.local, keys, values) if q.form.rows.mine else q.local
    channels_last = (0, *range(2, q.ndim), 1)  # as fused kernels leave it
    return from_band(own, q.form.rows, channels_last, q.scope)
