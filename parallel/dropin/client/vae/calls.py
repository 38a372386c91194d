"""Takes a call of a VAE to the ranks: a tiled one tile by tile, and a plain one in bands. Or leaves it to ComfyUI."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any

from comfy.sd import VAE
from torch import Tensor

from ....common.aliases import Function
from ....common.specs import Parallel
from ....pool.client.comfyui import features, host
from ....pool.client.devices import why_one_card
from ....pool.client.engine import ENGINE
from ....pool.seams import VAE_METHODS, Feature
from ..falling_back import as_trouble
from .bands import in_bands, pays_in_bands, repays_waiting
from .job import NothingToShare, VaeJob
from .tiles import by_tiles, tiles_itself

Sharing = Callable[[VaeJob], AbstractContextManager[None]]  # surrounds ComfyUI's own method
_inside = ContextVar("inside", default=False)


def clone_for_ranks(vae: VAE, parallel: Parallel) -> VAE:
    stock = getattr(vae, "lockstep_stock", vae)
    clone = copy.copy(stock)
    clone.lockstep_stock = stock
    for seam in VAE_METHODS:
        name = seam.attribute
        setattr(clone, name, partial(call_on_ranks, stock, parallel, True, _looked_up(stock, name), name))
    return clone


def _looked_up(vae: VAE, name: str) -> Function:
    """Looks the method up at each call, so that it never keeps a wrapper that the switch has taken off."""
    return lambda *args, **kwargs: getattr(vae, name)(*args, **kwargs)


def call_on_ranks(
    vae: VAE, parallel: Parallel, waits: bool, method: Function, name: str, *args: Any, **kwargs: Any
) -> Tensor:
    """What the VAE's method of that name gives. Unless it `waits`, only a long call waits for the workers to start."""
    if ENGINE.busy_here or _inside.get():  # a sampler has the pool, or a node has been before the switch
        return method(*args, **kwargs)
    token = _inside.set(True)
    try:
        return _call(vae, parallel, waits, partial(method, *args, **kwargs), name, [*args, *kwargs.values()])
    finally:
        _inside.reset(token)


def _call(vae: VAE, parallel: Parallel, waits: bool, call: partial[Tensor], name: str, given: list[Any]) -> Tensor:
    """`given` are the call's arguments."""
    job = None
    sharing: Sharing = by_tiles
    if why_one_card(parallel, host.own_device()):
        return call()
    with features.guarded(Feature.VAE):
        has_pictures = vae.latent_dim > 1 and vae.extra_1d_channel is None and not vae.handles_tiling
        if name == "decode" and has_pictures and parallel.decode == "tiled" and len(given) == 1:
            call = partial(_decode_by_usual_tiles, vae, *given)
            name = "decode_tiled"
        if tiles_itself(vae) or (has_pictures and name.endswith("_tiled")):
            if waits or (given and repays_waiting(vae, parallel, name, given[0])):
                job = VaeJob(vae, parallel)
        elif has_pictures and given and pays_in_bands(vae, parallel, name, given[0]):
            job = VaeJob(vae, parallel)
            sharing = in_bands
    if job is None:
        return call()
    with job:
        try:
            with job.on_workers, job.unloaded(), sharing(job):
                return call()
        except NothingToShare:
            pass
        except Exception as error:
            job.warn(as_trouble(error))
        return call()


def _decode_by_usual_tiles(vae: VAE, latent: Tensor) -> Tensor:
    """With the defaults of VAE Decode (Tiled)."""
    space = vae.spacial_compression_decode()
    time = vae.temporal_compression_decode()
    frames, shared = (max(2, 64 // time), max(1, 8 // time)) if time else (None, None)
    latent = latent[:, :, 0] if vae.latent_dim == 2 and latent.ndim == 5 else latent
    return vae.decode_tiled(latent, 512 // space, 512 // space, 64 // space, frames, shared)
