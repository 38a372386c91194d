"""Tensors that stay on the workers between the calls of a run."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....common.aliases import Function, Keywords, Positionals
from ....common.errors import WorkerError

_KEPT_BYTES = 256 * 2**20
_KEPT_OF_A_SHAPE = 4
_FACTS = frozenset(["shape", "dtype", "device", "ndim", "is_cuda", "size", "dim", "numel", "element_size", "__len__"])


class KeptTensors:
    """Our copy of the conditioning that the workers hold. It goes by value, for ComfyUI copies it at each step."""

    def __init__(self) -> None:
        # By shape, dtype and device, with the most recently used last
        self._by_kind: dict[Positionals, dict[str, Tensor]] = defaultdict(dict)
        self._numbers = itertools.count()
        self._used: set[str] = set()
        self._new: dict[str, Tensor] = {}

    def key_of(self, tensor: Tensor) -> str:
        alike = self._by_kind[tensor.shape, tensor.dtype, tensor.device]
        key = next((key for key, other in alike.items() if torch.equal(other, tensor)), None)
        if key is None:
            key = f"kept {next(self._numbers)}"
            alike[key] = self._new[key] = tensor.detach().clone()
        alike[key] = alike.pop(key)
        self._used.add(key)
        return key

    def changes(self) -> tuple[dict[str, Tensor], list[str]]:
        """What the workers must add and drop before the calls that have been packed since this was last asked."""
        if not self._used:  # a later round of the same calls
            return {}, []
        dropped = []
        total = sum(tensor.nbytes for alike in self._by_kind.values() for tensor in alike.values())
        for alike in self._by_kind.values():
            for key in [key for key in alike if key not in self._used]:
                if len(alike) > _KEPT_OF_A_SHAPE or total > _KEPT_BYTES:
                    total -= alike.pop(key).nbytes
                    dropped.append(key)
        new = self._new
        self._new = {}
        self._used = set()
        return new, dropped


class TensorsLost(WorkerError):
    """The workers have failed, and the tensors that a patch had stored there are gone."""


class StandIn(Tensor):
    """For a tensor that a forward has stored on the workers, as a step cache does. Reading it makes it the real one."""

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


class StoredTensors:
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
            try:
                real = self._fetch(key)
            except WorkerError as error:
                raise TensorsLost(str(error)) from error
            del self._alive[key]
            vars(stand_in).clear()
            stand_in.__class__ = Tensor  # type: ignore[assignment]
            with torch.inference_mode():
                stand_in.data = real.to(stand_in.device, copy=True)
