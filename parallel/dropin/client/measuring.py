"""Times a sampler's or a VAE node's own inputs as stock ComfyUI runs them, and on the workers."""

import copy
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from comfy.latent_formats import LatentFormat
from comfy.samplers import CFGGuider
from comfy.sd import VAE
from torch import Tensor

from ...common.aliases import Function, Keywords
from ...common.specs import Parallel
from ...common.swapping import is_our_wrapper, swapped
from ...pool.client.devices import needs_a_worker
from ...pool.client.engine import ENGINE
from ...pool.client.measure import STEPS, Progress, TimedRun, compare, fullest, open_to_all_layouts
from ...pool.client.verdict import Comparison, JobTimes
from ..patcher import Patcher
from .sampler.steps import as_stock
from .spread import spread, spread_vae

_VAE_ROUNDS = 2


def _frames(latent_format: LatentFormat, length: int) -> int:
    """Of the clip whose latent has that length. The first frame has a latent of its own."""
    if type(latent_format).__name__.startswith("MiniMaxH3"):  # its VAE packs 17 frames into 5
        return (length - 2) // 5 * 17 + 5
    return (length - 1) * latent_format.temporal_downscale_ratio + 1


def _size(model: Patcher, latent: Tensor) -> str:
    if latent.ndim < 4:
        return f"a length of {latent.shape[-1]}"
    height, width = (side * model.model.latent_format.spacial_downscale_ratio for side in latent.shape[-2:])
    count = _frames(model.model.latent_format, latent.shape[2]) if latent.ndim == 5 else 1
    frames = f", {count} frames" if count > 1 else ""
    batch = f", a batch of {len(latent)}" if len(latent) > 1 else ""
    return f"{width} × {height}{frames}{batch}"


def measure_sampler(
    guider: CFGGuider, sample: Function, arguments: Keywords, parallel: Parallel, progress: Progress, most: int
) -> tuple[Comparison, Tensor]:
    """`sample` is the guider's own method, and `arguments` are what the node has given it. Also gives a latent."""
    sigmas = arguments["sigmas"]
    model = guider.model_patcher
    few = sigmas[: STEPS + 1] if len(sigmas) > STEPS else torch.linspace(float(sigmas[0]), 0, STEPS + 1)
    results: list[Tensor] = []

    def run(patcher: Patcher, weights: Callable[[], int]) -> TimedRun:
        times = []

        def after_step(*_: Tensor | int) -> None:
            if patcher.load_device.type == "cuda":
                torch.cuda.synchronize(patcher.load_device)
            times.append(time.perf_counter())

        start = time.perf_counter()
        with swapped(guider, "model_patcher", patcher):
            latent = sample(**arguments | {"sigmas": few, "callback": after_step})
        step = min(later - earlier for earlier, later in pairwise(times))
        loading = max(0, times[0] - start - step) + time.perf_counter() - times[-1]
        results[:] = [latent]
        streams = [stream.cpu() for stream in (latent.unbind() if latent.is_nested else [latent])]
        return TimedRun(step, JobTimes(loading, step * (len(sigmas) - 1)), weights(), streams, _size(model, streams[0]))

    stock = as_stock(model)
    shared = spread(model, open_to_all_layouts(parallel))
    on_ranks = partial(run, shared, partial(fullest, ENGINE))
    own = "" if needs_a_worker(parallel) else str(model.load_device)
    comparison = compare(ENGINE, on_ranks, partial(run, stock, stock.loaded_size), progress, most, own)
    return comparison, results[0]


def _stock_vae(vae: VAE) -> VAE:
    """A copy that neither Lockstep's node nor the switch reaches."""
    clone = copy.copy(getattr(vae, "lockstep_stock", vae))
    for name in dir(type(clone)):
        method = wrapper = getattr(type(clone), name)
        while is_our_wrapper(method):
            method = method.__wrapped__
        if method is not wrapper:
            setattr(clone, name, method.__get__(clone))
    return clone


async def measure_vae(
    run_node: Callable[[list[VAE]], Awaitable[Any]], vaes: list[VAE], parallel: Parallel | None
) -> tuple[float, float, Any]:
    """The node's seconds with stock's VAE and with Lockstep's, and its outputs.

    Without `parallel` the job has left the VAE to ComfyUI, so one run stands for both.
    """
    contenders = [[_stock_vae(vae) for vae in vaes]]
    if parallel:
        contenders.append([spread_vae(vae, parallel) for vae in vaes])
    seconds: list[list[float]] = [[] for _ in contenders]
    for _ in range(_VAE_ROUNDS if parallel else 1):
        for contender, times in zip(contenders, seconds, strict=True):
            start = time.perf_counter()
            outputs = await run_node(contender)
            times.append(time.perf_counter() - start)
    return min(seconds[0]), min(seconds[-1]), outputs
