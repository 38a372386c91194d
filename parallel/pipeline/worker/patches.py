"""LoRAs and their kin, applied beside the weights and never merged into them.

So they work on quantised, sharded and offloaded weights alike, and removing them restores the base exactly. A linear
layer gets a side path. Each other parameter is swapped for a patched copy while its block runs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ...common.aliases import Function
from ...common.errors import InputError
from ..files.patch import Patch
from .dora import Dora


class Patched:
    """Routed patches, bound to a model until `remove`.

    With a `device` their factors stay on it, and otherwise they are copied in at each use. `scope` gives the name
    under which `swapped` finds a parameter. Without one, each layer swaps its own as it runs.
    """

    def __init__(
        self,
        model: nn.Module,
        patches: Sequence[Patch] = (),
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        scope: Callable[[str], str] | None = None,
    ) -> None:
        self._model = model
        self._replaced: list[tuple[nn.Module, str, Function | None]] = []
        self._swaps: dict[str, list[Patch]] = defaultdict(list)
        moved = {id(t): t if device is None else t.to(device, dtype) for patch in patches for t in patch.tensors}
        self.nbytes = 0 if device is None else sum(tensor.nbytes for tensor in moved.values())
        bare: dict[str, Function] = {}
        for patch in patches:
            patch = replace(patch, tensors=[moved[id(tensor)] for tensor in patch.tensors])
            owner, _, leaf = patch.target.rpartition(".")
            module = model.get_submodule(owner)
            # Inside accelerate's offloading, where the layer's weights are present.
            method = "_old_forward" if hasattr(module, "_old_forward") else "forward"
            forward = getattr(module, method)
            bare.setdefault(owner, forward)
            linear = leaf == "weight" and (isinstance(module, nn.Linear) or hasattr(module, "packed_data"))
            if patch.magnitude and not linear:
                self.remove()
                raise InputError(f"{patch.origin} is a DoRA that rescales {patch.target}, which is no linear layer.")
            if patch.magnitude:
                self._replace(module, method, Dora(patch, patch.magnitude, bare[owner], forward))
            elif linear:
                self._replace(module, method, partial(_side_path, patch, forward))
            elif scope:
                self._swaps[scope(patch.target)].append(patch)
            else:
                if patch.target not in self._swaps:
                    self._replace(module, method, self.swapped(patch.target)(forward))
                self._swaps[patch.target].append(patch)
        self.stays_in_place = not self._swaps and (device is not None or not patches)  # all that a block reads

    def _replace(self, module: nn.Module, method: str, forward: Function) -> None:
        """Not a hook: torch.compile notices a new forward, but would replay its graph past a new hook."""
        self._replaced.append((module, method, vars(module).get(method)))
        setattr(module, method, forward)

    def remove(self) -> None:
        while self._replaced:
            module, method, forward = self._replaced.pop()
            delattr(module, method)
            if forward:
                setattr(module, method, forward)

    @contextmanager
    def swapped(self, scope: str) -> Iterator[None]:
        """Patches the scope's parameters that take no side path."""
        saved = []
        try:
            for patch in self._swaps.get(scope, ()):
                owner, _, leaf = patch.target.rpartition(".")
                parameters = vars(self._model.get_submodule(owner))["_parameters"]
                saved.append((parameters, leaf, parameters[leaf]))
                patched = parameters[leaf].clone()
                delta = patch.delta(patched).view(-1, *patched.shape[1:])
                for source, at, count in patch.moves:
                    patched[at : at + count].add_(delta[source : source + count], alpha=patch.scale)
                parameters[leaf] = patched
            yield
        finally:
            for parameters, leaf, original in reversed(saved):
                parameters[leaf] = original


def _side_path(patch: Patch, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return patch.add_to(forward(x), x)
