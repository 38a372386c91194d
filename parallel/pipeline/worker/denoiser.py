"""A transformer in a worker, with its placement, sharding hooks and LoRAs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...common.aliases import Function, Keywords, Positionals
from ...common.specs import Model, Parallel
from ...context.compiling import Compiler
from ...context.exchange import Group, Team
from ...context.kernels import Kernel, find_kernel, sdpa
from ...context.shards import Shards
from ...context.step_cache import BlockPlace
from ..families import FAMILIES
from ..families.catalog import open_source
from ..families.solvers import Latents
from ..files.patch import Patch
from ..files.routing import route
from ..files.source import TORCH_DTYPES
from .patches import Patched
from .placement import block_names, build_empty, load_weights
from .sharding import Sharding, argument_place, find_modules
from .step_cache import ShardedCache

BlockOutput = Tensor | Sequence[Tensor]


class Denoiser:
    def __init__(self, model: Model, device: torch.device, tick: Callable[[], None]) -> None:
        """Builds the model without weights. `tick` hears of every block that runs."""
        self.model = model
        self.device = device
        self.family = FAMILIES[model.family]
        self._tick = tick
        self.dtype = TORCH_DTYPES[model.dtype]
        self.source = open_source(Path(model.path), self.family)
        self.module = build_empty(self.family.transformer, self.source)
        self.shapes = {name: parameter.shape for name, parameter in self.module.named_parameters()}
        self.bound: str | None = None  # names the patches that are on
        self._patched = Patched(self.module)
        self._kernel: Kernel = sdpa
        self._compile = False
        self.compiler = Compiler(self.device)
        self._loras = ""
        self._cache: tuple[ShardedCache, Team] | None = None
        names = block_names(self.module, self.source)
        self._cached = [name for name in names if name.split(".")[0] not in self.family.refiners]
        self._places = {key: argument_place(self.module.get_submodule(names[-1]), key) for key in self.family.carried}
        self.block_count = len(names)
        self.tokens = 0  # this rank's tokens of the picture, in the last forward
        self._all_tokens = 0  # and all ranks'
        for number, name in enumerate(names):
            # Inside any hook of offloading, so the block's weights are here when this runs.
            block = self.module.get_submodule(name)
            block.forward = partial(self._block, number, name, block.forward)

    def load(self, everyone: Group, shared: Path | None, progress: Callable[[], None]) -> None:
        self._shards = Shards(everyone, self.device)
        self._root = load_weights(self.module, self.source, self.model, self._shards, shared, progress)
        self._sharding = Sharding(self.module, self.family.plan)  # last, for loading replaces quantised layers
        for output in find_modules(self.module, self.family.plan[-1].module):
            output.register_forward_hook(self._count_gathered)

    def _count_gathered(self, module: nn.Module, args: Positionals, out: Tensor) -> None:
        self._all_tokens = out.shape[1]

    @property
    def nbytes(self) -> int:
        """Held on the device between steps."""
        named = self.module.named_parameters()
        resident = (p for name, p in named if self.model.placement != "offload" or not self.source.block_of(name))
        return self._patched.nbytes + self._shards.nbytes + sum(parameter.nbytes for parameter in resident)

    def configure(self, parallel: Parallel) -> None:
        self._kernel = find_kernel(parallel.attention, self.device, self.dtype)
        self._compile = parallel.compile

    def route(self, patches: Sequence[Patch]) -> list[Patch]:
        return route(patches, self.shapes, self.family.naming)

    def bind(self, key: str | None, routed: Sequence[Patch], resident: bool) -> None:
        """Replaces the patches that are on."""
        self._patched.remove()
        self._loras = self._loras if key is None else key  # a stage's own LoRAs get compiled code of their own
        self._patched = Patched(self.module)
        self.bound = None  # frees the old before the new
        device = self.device if resident else None
        self._patched = Patched(self.module, routed, self.dtype, device, self.source.block_of)
        self.bound = key

    def predict(self, team: Team, arguments: Keywords, cache: ShardedCache | None = None) -> Latents:
        self._cache = (cache, team) if cache else None
        if self._compile:
            stay_in_place = self.model.placement == "replicate" and self._patched.stays_in_place
            self.compiler.begin_forward((self.model, self._loras) if stay_in_place and not cache else None)
        with self._sharding.running(team, self._kernel), self._patched.swapped(""), self._shards.settling():
            predictions = self._root(lambda: self.family.predict(self.module, **arguments))
        self._cache = None
        if cache:
            cache.copy = team.context.index > 0 and self.tokens == self._all_tokens
        return predictions

    def _block(self, number: int, name: str, forward: Function, *args: Any, **kwargs: Any) -> BlockOutput:
        self._tick()
        with self._shards.present(number) if self.model.placement == "shard" else nullcontext():
            return self._run_block(name, forward, args, kwargs)

    def _run_block(self, name: str, forward: Function, args: Positionals, kwargs: Keywords) -> BlockOutput:
        forward = self.compiler.compiled(name, forward) if self._compile else forward

        def run() -> list[Tensor]:
            with self._patched.swapped(name):
                output = forward(*args, **kwargs)
            return [output] if isinstance(output, Tensor) else list(output)

        streams = self._through_cache(name, run, args, kwargs) if name in self._cached else run()
        return streams[0] if len(streams) == 1 else tuple(streams)

    def _through_cache(
        self, name: str, run: Callable[[], list[Tensor]], args: Positionals, kwargs: Keywords
    ) -> list[Tensor]:
        given = [kwargs[key] if key in kwargs else args[self._places[key]] for key in self.family.carried]
        self.tokens = given[self.family.main].shape[1]
        if self._cache is None:
            return run()
        cache, team = self._cache
        place = BlockPlace("blocks", first=name == self._cached[0], last=name == self._cached[-1])
        return cache.block(place, run, tuple(given), team)
