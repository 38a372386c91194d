"""Check: a small model of ComfyUI's own classes goes the way that the user's do, and is compared with stock ComfyUI.

It is loaded from a file by ComfyUI's loader, so it gets the card's dtype, the user's attention kernel and dynamic VRAM.
Call it only on the thread that runs prompts.
"""

import platform
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import comfy.ldm.modules.attention as comfy_attention
import comfy.model_management as management
import comfy.sample
import comfy.sd
import folder_paths
import torch
from comfy.ldm.wan.model import WanModel
from safetensors.torch import save_file
from torch import Tensor

from ...common.aliases import Patcher
from ...common.closeness import ROUGH, error_of, rounding_of
from ...common.errors import Cancelled, LockstepError
from ...common.report import Report
from ...common.specs import Parallel
from ...common.watcher import Watcher
from ...pool.client.comfyui import host
from ...pool.client.devices import left_out, resolve_devices, why_one_card
from ...pool.client.engine import ENGINE
from ...pool.client.startup import describe_pool
from .entry import parallel_model
from .sampler.around_run import as_stock
from .sizing import kernel_merges

_MODEL = {"dim": 512, "num_heads": 4, "ffn_dim": 1024, "num_layers": 2}
_LATENT = (1, 16, 3, 26, 34)  # enough tokens for the kernels that real sizes get, and an odd number of them
_PROMPT = (1, 16, 4096)
_ROUNDINGS = 4  # of the dtype, which a whole model may add up to


class _StepFailed(Exception):
    """Its text is the report's last line."""


def run(parallel: Parallel, watcher: Watcher) -> str:
    """A report to paste into a bug. Its last line is OK, or names the step that has failed."""
    version = getattr(sys.modules.get("comfyui_version"), "__version__", "of an unknown version")
    lines = [f"ComfyUI {version}, Python {platform.python_version()} on {platform.system()} {platform.machine()}"]
    try:
        _check(replace(parallel, step_cache=0, compile=False, wire="exact"), watcher, lines)
    except _StepFailed as failure:
        return "\n".join([*lines, str(failure)])
    return "\n".join([*lines, "OK"])


@contextmanager
def _step(doing: str) -> Iterator[None]:
    try:
        yield
    except (Cancelled, management.InterruptProcessingException):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, LockstepError) else f"{type(error).__name__}: {error}"
        raise _StepFailed(f"FAILED while {doing}: {cause}") from error


def _check(parallel: Parallel, watcher: Watcher, lines: list[str]) -> None:
    with _step("looking for cards"):
        lines += [f"Left out: {reason}" for reason in left_out(parallel)]
        if reason := why_one_card(parallel, host.own_device()):
            lines.append(f"Jobs run as they do without Lockstep, because {reason}.")
            return
        ranks = len(resolve_devices(parallel))
    with _step("starting the workers and checking their link"):
        lines += _start(parallel, watcher)
    with _step("loading a small model"):
        model = _load()
    try:
        dtype = model.model.get_dtype_inference()
        kernel = comfy_attention.optimized_attention.__name__ if parallel.attention == "auto" else parallel.attention
        lines.append(f"Model: {dtype}, {kernel}, dynamic VRAM {'on' if model.is_dynamic() else 'off'}")
        tolerance = ROUGH if "sage" in kernel else _ROUNDINGS * rounding_of(dtype)
        with _step("running it in stock ComfyUI"):
            expected = _sample(as_stock(model))
        for doing, config in _ways(parallel, ranks, kernel_merges(model, parallel)).items():
            with _step(doing):
                lines.append(_compare(parallel_model(model, config), expected, tolerance))
    finally:
        management.unload_model_and_clones(model)


def _start(parallel: Parallel, watcher: Watcher) -> list[str]:
    report = Report(kind="start")
    with ENGINE.job(report):
        pool = ENGINE.pool_for(parallel, watcher, report)
        return [*describe_pool(pool, ENGINE.survey(pool, watcher)), *report.notes]


def _ways(parallel: Parallel, ranks: int, may_merge: bool) -> dict[str, Parallel]:
    ways = {"sharing attention's heads": replace(parallel, ulysses=ranks, ring=1, cfg_parallel="off")}
    if may_merge and ranks > 1:
        ways["passing attention's keys round"] = replace(parallel, ulysses=1, ring=ranks, cfg_parallel="off")
    if ranks % 2 == 0:
        ways["running the two prompts apart"] = replace(parallel, ulysses=ranks // 2, ring=1, cfg_parallel="on")
    return ways


def _noise(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _load() -> Patcher:
    """Its weights keep activations near 1, and attention sharp enough for one wrong key to show."""
    empty = WanModel(**_MODEL, device=torch.device("meta"), operations=torch.nn)
    weights = {}
    for seed, (name, weight) in enumerate(empty.state_dict().items()):
        noise = _noise(weight.shape, seed)
        if name.endswith("weight"):
            weights[name] = noise / weight[0].numel() ** 0.5 if weight.ndim > 1 else 1.3 + 0.2 * noise
        else:
            weights[name] = 0.2 * noise
    # Windows cannot replace a file that a worker has mapped. ComfyUI empties this folder when it starts.
    path = Path(folder_paths.get_temp_directory()) / f"lockstep check {secrets.token_hex(4)}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: weight.half() for name, weight in weights.items()}, path)
    return comfy.sd.load_diffusion_model(str(path))


def _sample(model: Patcher) -> Tensor:
    """Two guided steps. The first proves a block and tries the shortcut, and the second takes that."""
    positive, negative = ([[_noise(_PROMPT, seed), {}]] for seed in (1, 2))
    noise = _noise(_LATENT, 0)
    empty = torch.zeros(_LATENT)
    latent = comfy.sample.sample(model, noise, 2, 1.5, "euler", "simple", positive, negative, empty, disable_pbar=True)
    return latent.movedim(1, -1).float().cpu()


def _compare(model: Patcher, expected: Tensor, tolerance: float) -> str:
    found = _sample(model)
    report = ENGINE.report
    assert report
    if report.fallback or report.at_home or not report.stages:
        raise LockstepError(f"ComfyUI had to run the model itself, because {report.fallback or 'of an unknown cause'}")
    error = error_of(found, expected)
    if not error <= tolerance:
        raise LockstepError(f"the result differs from stock ComfyUI's by {error:.1e}, and {tolerance:.1e} is allowed.")
    layouts = ", then ".join(str(stage.layout) for stage in report.stages)
    return " ".join([f"{layouts}: differs from stock by {error:.1e}.", *report.notes])
