"""Runs a VAE's tiles on all ranks. The cutting and the blending stay ComfyUI's own.

ComfyUI's tiling runs twice: on meta tensors, to list the tiles, and then with the ranks' results handed back to it.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

import comfy.model_management as management
import torch
from comfy.sd import VAE
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from ...parallel.client.dropin import Workers
from ...parallel.client.engine import ENGINE
from ...parallel.client.run import Run
from ...parallel.client.tiles import run_tiles
from ...parallel.common.dependencies import DROP_IN
from ...parallel.common.errors import Trouble
from ...parallel.common.loose import Function
from ...parallel.common.messages import RunTiles
from ...parallel.common.patcher import Patcher
from ...parallel.common.report import Report
from ...parallel.common.specs import Parallel
from ...parallel.common.swapping import swapped, wrapped
from ...parallel.common.switches import read_switches
from ...parallel.dropin.client.mirror import Mirror
from ...parallel.dropin.seams import OWN_TILING, Feature, Seam
from .. import features, host
from .falling_back import as_trouble
from .sizing import name_of

log = logging.getLogger(__name__)

METHODS = ("decode", "encode", "decode_tiled", "encode_tiled")
_MANY_FRAMES = 1024  # for a tile in the rehearsal, of which the VAE may pick any
_inside = ContextVar("inside", default=False)


class _NoTiles(Exception):
    """There is nothing to share."""


def spread_vae(vae: VAE, parallel: Parallel) -> VAE:
    stock = getattr(vae, "lockstep_stock", vae)
    clone = copy.copy(stock)
    clone.lockstep_stock = stock
    for name in METHODS:
        setattr(clone, name, partial(call_on_ranks, stock, parallel, True, _looked_up(stock, name), name))
    return clone


def _looked_up(vae: VAE, name: str) -> Function:
    """At each call, so that it never keeps what the switch had put there."""
    return lambda *args, **kwargs: getattr(vae, name)(*args, **kwargs)


def call_on_ranks(
    vae: VAE, parallel: Parallel, by_node: bool, method: Function, name: str, *args: Any, **kwargs: Any
) -> Tensor:
    """What the VAE's method of that name gives. With `by_node`, a warning says if it has no tiles to share."""
    if ENGINE.busy_here or _inside.get():  # a sampler has the pool, or a node has been before the switch
        return method(*args, **kwargs)
    token = _inside.set(True)
    try:
        return _call(vae, parallel, by_node, partial(method, *args, **kwargs), name)
    finally:
        _inside.reset(token)


def _call(vae: VAE, parallel: Parallel, by_node: bool, call: partial[Tensor], name: str) -> Tensor:
    tiling = None
    with features.guarded(Feature.VAE):
        tiles_itself = all(hasattr(vae.first_stage_model, tile) for tile, _ in OWN_TILING.values())
        can_tile = vae.latent_dim > 1 and vae.extra_1d_channel is None and not vae.handles_tiling
        if name == "decode" and can_tile and parallel.decode == "tiled" and len(call.args) == 1 and not call.keywords:
            call, name = partial(_decode_by_usual_tiles, vae, *call.args), "decode_tiled"
        if tiles_itself or (can_tile and name.endswith("_tiled")):
            tiling = _Tiling(vae, parallel)
        elif by_node:
            fix = f"Use VAE {name.capitalize()} (Tiled) to share it" if can_tile else "Its tiles cannot be shared"
            log.warning("Lockstep Parallel VAE leaves this VAE whole, on one GPU. %s.", fix)
    if tiling is None:
        return call()
    with tiling:
        try:
            with tiling.taking_over(tiles_itself):
                return call()
        except _NoTiles:
            pass
        except Exception as error:
            tiling.warn(as_trouble(error))
        return call()


def _decode_by_usual_tiles(vae: VAE, latent: Tensor) -> Tensor:
    """With the defaults of VAE Decode (Tiled)."""
    space, time = vae.spacial_compression_decode(), vae.temporal_compression_decode()
    frames, shared = (max(2, 64 // time), max(1, 8 // time)) if time else (None, None)
    latent = latent[:, :, 0] if vae.latent_dim == 2 and latent.ndim == 5 else latent
    return vae.decode_tiled(latent, 512 // space, 512 // space, 64 // space, frames, shared)


class _Tiling(ExitStack):
    """For one call of a VAE. It becomes a job of the pool when the first tiles come."""

    def __init__(self, vae: VAE, parallel: Parallel) -> None:
        super().__init__()
        self._vae, self._working = vae, 0.0
        self.report = Report(f"VAE ({name_of(vae.patcher)})", parallel, kind="vae")
        self._parallel = parallel
        self._started: tuple[Run, Mirror] | None = None

    def taking_over(self, tiles_itself: bool) -> ExitStack:
        def load_nothing(models: list, memory_required: float = 0, *_: Any, **__: Any) -> None:
            self._working = memory_required

        def refuse(layer: torch.nn.Module, inputs: Any) -> None:
            """The VAE has not been loaded here, so it must run none of its layers outside the tiles."""
            if layer in layers:
                raise _NoTiles

        model = self._vae.first_stage_model
        layers = {layer for layer in model.modules() if layer._parameters}
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(refuse))
            stack.enter_context(Seam.LOAD_VAE.replaced(load_nothing))
            stack.enter_context(Seam.TILING.wrapped(self._tiled_scale))
            for name in OWN_TILING if tiles_itself else ():
                stack.enter_context(wrapped(model, name, partial(self._own_tiling, name)))
            return stack.pop_all()

    def warn(self, trouble: Trouble) -> None:
        """That ComfyUI is to run the VAE, for which it may need the workers' room."""
        text = f"Lockstep leaves {self.report.model} to ComfyUI, on one GPU, because {str(trouble).rstrip('.')}."
        ENGINE.warn(self.report, text)
        host.share_memory()

    def _tiled_scale(
        self, tiled_scale: Function, samples: Tensor, function: Function, *args: Any, **kwargs: Any
    ) -> Tensor:
        def run(stand_in: Function, **changes: str | None) -> Tensor:
            model = SimpleNamespace(decode=partial(stand_in, "decode"), encode=partial(stand_in, "encode"))
            with swapped(self._vae, "first_stage_model", model), swapped(self._vae, "device", samples.device):
                return tiled_scale(samples, function, *args, **kwargs | changes)

        def note(method: str, tile: Tensor) -> Tensor:
            methods.add(method)
            tiles.append(tile)
            return torch.empty([1] * tile.ndim, device="meta")

        methods, tiles = set[str](), list[Tensor]()
        try:
            run(note, output_device="meta", pbar=None)
        except (AttributeError, TypeError):
            methods.clear()
        if len(methods) != 1:
            raise Trouble("a node has changed how it works on a tile")
        results = self._results(methods.pop(), tiles)
        return run(lambda method, tile: next(results))

    def _own_tiling(self, name: str, tiling: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        (method, power), model, tiles = OWN_TILING[name], self._vae.first_stage_model, list[Tensor]()

        def note(tile: Tensor) -> Tensor:
            tiles.append(tile)
            sides = [round(side * model.vae_ratio**power) for side in tile.shape[3:]]
            return torch.empty(len(tile), 1, _MANY_FRAMES, *sides, device="meta")

        def run(for_a_tile: Function) -> Tensor:
            """With no free memory, the tiles come one by one, and alike in both runs."""
            with swapped(model, method, for_a_tile), Seam.TILES_FREE_MEMORY.replaced(lambda *_, **__: 0):
                return tiling(x, *args, **kwargs)

        run(note)
        results = self._results(method, tiles)
        return run(lambda tile: next(results).to(x.device))

    def _results(self, method: str, tiles: list[Tensor]) -> Iterator[Tensor]:
        if self._started is None:
            if len(tiles) == 1:
                raise _NoTiles
            self._started = self._start()
        run, mirror = self._started
        parcel = mirror.letter({}, [], None).parcel
        return run_tiles(
            run, RunTiles(mirror.deliver_patches(), parcel, self._working, read_switches(), method, tiles, [])
        )

    def _start(self) -> tuple[Run, Mirror]:
        patcher = self._vae.patcher
        watcher = self.enter_context(host.job(DROP_IN))
        self.enter_context(ENGINE.job(self.report))
        if any(patcher.callbacks.values()):
            raise Trouble("a node changes it as ComfyUI loads it")
        pool = ENGINE.pool_unless_failing(self._parallel, watcher, self.report)
        self.callback(ENGINE.tidy)
        need = self._working + patcher.model_size()
        watcher.make_room({device: need for device in pool.supervisor.devices if device.startswith("cuda")})
        run = Run(ENGINE, pool, self._parallel, watcher, self.report)
        self.enter_context(_with_its_object_patches(patcher))
        with run.timed("load"):
            mirror = Mirror(Workers(run, patcher.load_device), patcher, "vae", name_of(patcher), patcher.is_dynamic())
        self.callback(mirror.close)
        return run, mirror


@contextmanager
def _with_its_object_patches(patcher: Patcher) -> Iterator[None]:
    """As loading would put them on, in the place of those of any clone that is loaded."""
    loaded = [other for other in management.loaded_models() if patcher.is_clone(other)]
    for other in [*loaded, patcher]:
        other.unpatch_model(unpatch_weights=False)
    patcher.patch_model(load_weights=False)
    try:
        yield
    finally:
        patcher.unpatch_model(unpatch_weights=False)
        for other in loaded:
            other.patch_model(load_weights=False)
