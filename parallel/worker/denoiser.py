"""A transformer in a worker, with its placement, sharding hooks and LoRAs."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..common.specs import Model, Parallel
from ..context.exchange import Team
from ..context.kernels import Kernel, find_kernel, sdpa
from ..context.sharding import Sharding, argument_place
from ..families import FAMILIES
from ..families.catalog import open_source
from ..families.solvers import Latents
from ..files.patch import Patch
from ..files.source import TORCH_DTYPES
from .patches import Patched, route
from .placement import build_empty, load_weights
from .step_cache import StepCache


class Denoiser:
    def __init__(self, model: Model, device: torch.device, tick: Callable[[], None]) -> None:
        """Builds the model without weights. `tick` hears of every block that runs."""
        self.model, self.device, self.family, self._tick = model, device, FAMILIES[model.family], tick
        self.dtype = TORCH_DTYPES[model.dtype]
        self.source = open_source(Path(model.path), self.family)
        self.module = build_empty(self.family.transformer, self.source)
        self.shapes = {name: parameter.shape for name, parameter in self.module.named_parameters()}
        self.bound: Any = None  # names the patches that are on
        self._patched = Patched(self.module)
        self._kernel: Kernel = sdpa
        self._compile, self._compiled = False, dict[str, Any]()
        self._cache: tuple[StepCache, Team] | None = None
        names = [f"{name}.{i}" for name in self.family.blocks for i in range(len(getattr(self.module, name)))]
        self._cached = [name for name in names if name.split(".")[0] not in self.family.refiners]
        self._places = {key: argument_place(self.module.get_submodule(names[-1]), key) for key in self.family.carried}
        self.block_count, self.tokens = len(names), 0  # this rank's tokens of the picture, in the last forward
        for name in names:
            # Inside any hook of FSDP or offloading, so the block's weights are here when this runs.
            block = self.module.get_submodule(name)
            block.forward = partial(self._block, name, block.forward)

    def load(self, shared: Path | None, progress: Callable[[], None]) -> None:
        self._root = load_weights(self.module, self.source, self.model, self.device, shared, progress)
        self._sharding = Sharding(self.module, self.family.plan)  # last, for loading replaces quantised layers

    @property
    def nbytes(self) -> int:
        """Held on the device between steps."""
        named = self.module.named_parameters()
        resident = (p for name, p in named if self.model.placement != "offload" or not self.source.block_of(name))
        return self._patched.nbytes + sum((p.to_local() if hasattr(p, "to_local") else p).nbytes for p in resident)

    def configure(self, parallel: Parallel) -> None:
        self._kernel, self._compile = find_kernel(parallel.attention, self.device, self.dtype), parallel.compile

    def route(self, patches: Sequence[Patch]) -> list[Patch]:
        return route(patches, self.shapes, self.family.naming)

    def bind(self, key: Any, routed: Sequence[Patch], resident: bool) -> None:
        """Replaces the patches that are on."""
        self._patched.remove()
        self._patched, self.bound = Patched(self.module), None  # frees the old before the new
        device = self.device if resident else None
        self._patched, self.bound = Patched(self.module, routed, self.dtype, device, self.source.block_of), key

    def predict(self, team: Team, arguments: dict[str, Any], cache: StepCache | None = None) -> Latents:
        self._cache = (cache, team) if cache else None
        with self._sharding.running(team, self._kernel), self._patched.swapped(""):
            predictions = self._root(lambda: self.family.predict(self.module, **arguments))
        self._cache = None
        return predictions

    def _block(self, name: str, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        self._tick()
        if self._compile:
            forward = self._compiled.get(name) or self._compiled.setdefault(name, _compiled(forward))

        def run() -> Any:
            with self._patched.swapped(name):
                return forward(*args, **kwargs)

        if name not in self._cached:
            return run()
        carried = self.family.carried
        given = [kwargs[key] if key in kwargs else args[self._places[key]] for key in carried]
        self.tokens = given[self.family.main].shape[1]
        if self._cache is None:
            return run()
        cache, team = self._cache
        ends = name == self._cached[0], name == self._cached[-1]
        if len(carried) == 1:
            return cache.block(lambda: [run()], given, *ends, team.context)[0]
        return tuple(cache.block(run, given, *ends, team.context))


def _compiled(forward: Callable) -> Callable:
    torch._dynamo.config.recompile_limit = 64  # blocks share their code, and each set of LoRAs makes a new graph
    return torch.compile(forward)
