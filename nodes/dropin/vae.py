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
from unittest import mock

import comfy.model_management as management
import comfy.utils
import torch
from comfy.sd import VAE
from torch import Tensor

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
from ...parallel.common.switches import read_switches
from ...parallel.dropin.client.mirror import Mirror
from ...parallel.dropin.contents import AtHome
from .. import host
from .sizing import name_of

log = logging.getLogger(__name__)

METHODS = ("decode", "encode", "decode_tiled", "encode_tiled")
# MiniMax-H3's VAE always tiles, by these methods. Each runs the other for a tile, and scales its sides by a power.
_OWN_TILING = {"tiled_decode": ("_decode_pixels", 1), "tiled_encode": ("_encode_moments", -1)}
_TILED_SCALE = comfy.utils.tiled_scale_multidim
_inside = ContextVar("inside", default=False)


class _OneTile(Exception):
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
    tiles_itself = all(hasattr(vae.first_stage_model, tile) for tile, _ in _OWN_TILING.values())
    can_tile = vae.latent_dim > 1 and vae.extra_1d_channel is None and not vae.handles_tiling
    if name == "decode" and can_tile and parallel.decode == "tiled" and len(call.args) == 1 and not call.keywords:
        call, name = partial(_decode_by_usual_tiles, vae, *call.args), "decode_tiled"
    if not (tiles_itself or (can_tile and name.endswith("_tiled"))):
        if by_node:
            fix = f"Use VAE {name.capitalize()} (Tiled) to share it" if can_tile else "Its tiles cannot be shared"
            log.warning("Lockstep Parallel VAE leaves this VAE whole, on one GPU. %s.", fix)
        return call()
    with _Tiling(vae, parallel) as tiling:
        try:
            with tiling.taking_over(tiles_itself):
                return call()
        except _OneTile:
            pass
        except Trouble as trouble:
            report = tiling.report
            ENGINE.warn(report, f"Lockstep leaves {report.model} to ComfyUI, on one GPU, because {trouble}.")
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
        def load_nothing(models: list, memory_required: float = 0, **_: bool) -> None:
            self._working = memory_required

        stack, model = ExitStack(), self._vae.first_stage_model
        stack.enter_context(mock.patch.object(management, "load_models_gpu", load_nothing))
        stack.enter_context(mock.patch.object(comfy.utils, "tiled_scale_multidim", AtHome(self._tiled_scale)))
        for name in _OWN_TILING if tiles_itself else ():
            stack.enter_context(mock.patch.object(model, name, AtHome(self._own_tiling, name, getattr(model, name))))
        return stack

    def _tiled_scale(self, samples: Tensor, function: Function, *args: Any, **kwargs: Any) -> Tensor:
        def run(stand_in: Function, **changes: str | None) -> Tensor:
            model = SimpleNamespace(decode=partial(stand_in, "decode"), encode=partial(stand_in, "encode"))
            with mock.patch.multiple(self._vae, first_stage_model=model, device=samples.device):
                return _TILED_SCALE(samples, function, *args, **kwargs | changes)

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

    def _own_tiling(self, name: str, tiling: Function, x: Tensor) -> Tensor:
        (method, power), model, tiles = _OWN_TILING[name], self._vae.first_stage_model, list[Tensor]()

        def note(tile: Tensor) -> Tensor:
            tiles.append(tile)
            sides = [round(side * model.vae_ratio**power) for side in tile.shape[3:]]
            return torch.empty(1, 1, 1, *sides, device="meta")

        with mock.patch.object(model, method, note):
            tiling(x)
        results = self._results(method, tiles)
        with mock.patch.object(model, method, lambda tile: next(results).to(x.device)):
            return tiling(x)

    def _results(self, method: str, tiles: list[Tensor]) -> Iterator[Tensor]:
        if self._started is None:
            if len(tiles) == 1:
                raise _OneTile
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
        pool = ENGINE.pool_for(self._parallel, watcher, self.report)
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
