"""The wrapper around one run of a sampler. Whatever goes wrong in Lockstep, the run ends with stock ComfyUI's result.

Most faults give the model back to ComfyUI from that forward on, which sampling.py sees to. For the rest, such as the
loss of the tensors that a cache kept on the workers, the run starts again in ComfyUI.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key, get_wrappers_with_key
from comfy.samplers import CFGGuider, Sampler
from torch import Tensor, nn

from ....common.aliases import Function, Options
from ....common.dependencies import DROP_IN
from ....common.report import Report
from ....common.specs import MAX_BRANCHES, Parallel
from ....common.work import Work
from ....pool.client.comfyui import features, host
from ....pool.client.engine import ENGINE
from ....pool.seams import Feature
from ...snapshots import Snapshot, generators, reachable
from ..falling_back import as_trouble
from .sampling import Sampling
from .steps import KEY, with_wrapper


@dataclass(frozen=True)
class Spread:
    parallel: Parallel
    waits: bool = True  # for the workers to start, even if ComfyUI would have finished by then

    def __call__(
        self,
        executor: WrapperExecutor,
        noise: Tensor,
        latent_image: Tensor,
        sampler: Sampler,
        sigmas: Tensor,
        denoise_mask: Tensor | None = None,
        callback: Function | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Takes the arguments of ComfyUI's `outer_sample`."""

        def sample(callback: Function | None) -> Tensor:
            return executor(noise, latent_image, sampler, sigmas, denoise_mask, callback, *args, **kwargs)

        with ExitStack() as job:
            sampling = None
            with features.guarded(Feature.SAMPLER):
                if not ENGINE.busy_here:  # else one sampler runs another, and has the pool
                    report = Report("a model", self.parallel)
                    watcher = job.enter_context(host.job(DROP_IN))
                    job.enter_context(ENGINE.job(report))
                    sampling = Sampling(self.parallel, self.waits, executor.class_obj, watcher, report)
            if sampling is None:
                return sample(callback)

            def after_step(step: int, *args: Any, **kwargs: Any) -> None:
                ENGINE.advance("sample", step + 1, len(sigmas) - 1)
                if callback:
                    callback(step, *args, **kwargs)

            guider = executor.class_obj
            rewinding = ExitStack()
            try:
                with ExitStack() as ending:
                    rewinding.callback(_rewinder(guider))
                    ending.callback(sampling.tidy)
                    ending.callback(sampling.end)
                    work = Work("sample", 1, _branches(guider, self.parallel), len(sigmas) - 1, len(noise))
                    sampling.begin(work, kwargs.get("latent_shapes") or [noise.shape])
                    return sample(after_step)
            except Exception as error:
                if sampling.is_comfyuis:
                    raise
                sampling.warn(as_trouble(error))
            sampling.undo_forwards()
            rewinding.close()
            return sample(after_step)


def add_to_model(spread: Spread, model: ModelPatcher) -> ModelPatcher:
    return with_wrapper(model, spread)


def add_to_options(spread: Spread, model_options: Options) -> None:
    """Adds the wrapper, unless a Lockstep node has put its own there."""
    if not get_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY, model_options, True):
        add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, spread, model_options, True)


def _rewinder(guider: CFGGuider) -> Callable[[], None]:
    """What puts the patches, the conditioning and the generators of random numbers back as they are now."""
    conds = {name: [dict(condition) for condition in conditions] for name, conditions in guider.conds.items()}
    roots = [guider.model_options, *generators(guider.model_patcher.load_device)]
    snapshot = Snapshot(enumerate(reachable(roots, (), skipping=(nn.Module, ModelPatcher, CFGGuider, logging.Logger))))

    def rewind() -> None:
        snapshot.restore()
        guider.conds = conds

    return rewind


def _branches(guider: CFGGuider, parallel: Parallel) -> int:
    """How many of a step's calls may run at once, each on ranks of its own that need the memory for it."""
    guided = getattr(guider, "cfg", None) != 1 or guider.model_options.get("disable_cfg1_optimization")
    branches = min(len(guider.conds), MAX_BRANCHES) if guided else 1
    several = "context_handler" in guider.model_options or any(len(conds) > 1 for conds in guider.conds.values())
    return MAX_BRANCHES if several and parallel.cfg_parallel == "auto" else branches
