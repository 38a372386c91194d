"""Large tensors that a patch keeps from call to call, as a step cache does. They stay on the workers during a run."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....common.aliases import Function, Keywords, Positionals

_FACTS = frozenset(["shape", "dtype", "device", "ndim", "is_cuda", "size", "dim", "numel", "element_size", "__len__"])


class StandIn(Tensor):
    """Reading it fetches the tensor, and makes it the real one. That raises WorkerError if the workers have failed."""

    key: str
    fetch: Callable[[], None]

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Sequence[type], args: Positionals = (), kwargs: Keywords | None = None
    ) -> Any:
        is_property = function.__name__ == "__get__"
        if (function.__self__ if is_property else function).__name__ in _FACTS:  # type: ignore[attr-defined]
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        for leaf in tree_leaves([list(args), kwargs]):
            if type(leaf) is StandIn:
                leaf.fetch()
        return function(*args, **kwargs or {})


class PatchTensors:
    """The stand-ins of one run. The workers let a tensor go once ComfyUI's side has dropped its stand-in."""

    def __init__(self, fetch: Callable[[str], Tensor]) -> None:
        self._fetch = fetch
        self._alive: weakref.WeakValueDictionary[str, StandIn] = weakref.WeakValueDictionary()

    @property
    def keys(self) -> list[str]:
        return list(self._alive)

    def stand_in(self, key: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        known = self._alive.get(key)
        if known is not None:
            return known
        blank = torch.full((), torch.nan, device=device).to(dtype).expand(shape)
        stand_in = self._alive[key] = Tensor._make_subclass(StandIn, blank)
        stand_in.key = key
        stand_in.fetch = lambda: self._make_real(key)
        return stand_in

    def fetch_all(self) -> None:
        for key in self.keys:
            self._make_real(key)

    def _make_real(self, key: str) -> None:
        stand_in = self._alive.get(key)
        if stand_in is not None:
            real = self._fetch(key)
            del self._alive[key]
            vars(stand_in).clear()
            stand_in.__class__ = Tensor  # type: ignore[assignment]
            with torch.inference_mode():
                stand_in.data = real.to(stand_in.device, copy=True)
