"""Times a sampler's own model and inputs as stock ComfyUI runs them, and then in each layout."""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy.samplers import CFGGuider
from torch import Tensor

from ...parallel.client.engine import ENGINE
from ...parallel.client.measure import STEPS, Progress, Trial, open_to_all_layouts, table, try_layouts
from ...parallel.common.loose import Function, Keywords
from ...parallel.common.patcher import Patcher
from ...parallel.common.specs import Parallel
from ...parallel.common.swapping import swapped
from . import spread
from .steps import KEY


def _as_stock(executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
    """In the place of our wrapper, which keeps the switch from adding one."""
    return executor(*args, **kwargs)


def measure_sampler(
    guider: CFGGuider, sample: Function, arguments: Keywords, parallel: Parallel, progress: Progress
) -> str:
    """`sample` is the guider's own method, and `arguments` are what the node has given it."""
    sigmas, model = arguments["sigmas"], guider.model_patcher
    few = sigmas[: STEPS + 1] if len(sigmas) > STEPS else torch.linspace(float(sigmas[0]), 0, STEPS + 1)

    def run(patcher: Patcher) -> tuple[float, Sequence[Tensor]]:
        times = []

        def after_step(*_: Tensor | int) -> None:
            if patcher.load_device.type == "cuda":
                torch.cuda.synchronize(patcher.load_device)
            times.append(time.perf_counter())

        with swapped(guider, "model_patcher", patcher):
            latent = sample(**arguments | {"sigmas": few, "callback": after_step})
        seconds = min(later - earlier for earlier, later in pairwise(times))
        return seconds, [stream.cpu() for stream in (latent.unbind() if latent.is_nested else [latent])]

    progress("stock ComfyUI")
    stock = model.clone()
    stock.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    stock.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _as_stock)
    seconds, result = run(stock)
    baseline = Trial("stock ComfyUI, one card", seconds, stock.loaded_size(), result)
    on_ranks = spread(model, open_to_all_layouts(parallel))
    trials = try_layouts(ENGINE, lambda: run(on_ranks), progress)
    return table(ENGINE, f"latent {' × '.join(map(str, result[0].shape))}", baseline, trials)
