"""The wrapper around one run of a sampler. Whatever goes wrong in Lockstep, the run ends with stock ComfyUI's result.

After most faults ComfyUI goes on from that forward (steps.py). Any other ends up here, with the run's transaction
rewound, and the run starts again in ComfyUI.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key, get_wrappers_with_key
from comfy.samplers import CFGGuider, Sampler
from torch import Tensor

from ....common.aliases import Function, Options
from ....common.dependencies import DROP_IN
from ....common.report import Report
from ....common.specs import MAX_BRANCHES, Parallel
from ....common.work import Work
from ....pool.client.comfyui import features, host
from ....pool.client.engine import ENGINE
from ....pool.seams import Feature
from ..falling_back import as_trouble
from .steps import COMPILE_KEY, KEY, has_block_patches
from .takeover import Takeover


@dataclass(frozen=True)
class AroundRun:
    parallel: Parallel
    waits: bool = True  # for the workers to start, even if ComfyUI would have finished by then

    def __call__(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
        """Goes inside all other wrappers, so that none of those runs twice if the run starts again."""
        executor.wrappers.append(self._run)
        return executor(*args, **kwargs)

    def _run(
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
        guider = executor.class_obj

        def sample(callback: Function | None) -> Tensor:
            return executor(noise, latent_image, sampler, sigmas, denoise_mask, callback, *args, **kwargs)

        with ExitStack() as job:
            takeover = None
            with features.guarded(Feature.SAMPLER):
                if not ENGINE.busy_here:  # else one sampler runs another, and has the pool
                    report = Report("a model", self.parallel)
                    watcher = job.enter_context(host.job(DROP_IN))
                    job.enter_context(ENGINE.job(report))
                    takeover = Takeover(self.parallel, self.waits, guider, watcher, report)
            if takeover is None:
                return sample(callback)

            def after_step(step: int, *args: Any, **kwargs: Any) -> None:
                ENGINE.advance("sample", step + 1, len(sigmas) - 1)
                if takeover.times:
                    takeover.times.note_a_step()
                if callback:
                    callback(step, *args, **kwargs)

            try:
                with takeover:
                    work = _work(guider, sampler, self.parallel, len(sigmas) - 1, len(noise))
                    takeover.begin(work, kwargs.get("latent_shapes") or [noise.shape], sampler)
                    result = sample(after_step)
                    if takeover.times:
                        takeover.times.teach()
                    return result
            except Exception as error:
                if takeover.is_comfyuis:
                    raise
                takeover.warn(as_trouble(error))
            return sample(after_step)


def with_wrapper(model: ModelPatcher, wrapper: Function) -> ModelPatcher:
    """A clone of the MODEL, with that as our wrapper around a sampler's run."""
    model = model.clone()
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, wrapper)
    return model


def as_stock(model: ModelPatcher) -> ModelPatcher:
    """A clone that ComfyUI runs itself. An idle wrapper under our key keeps the switch from adding its own."""
    return with_wrapper(model, lambda executor, *args, **kwargs: executor(*args, **kwargs))


def add_to_options(wrapper: AroundRun, model_options: Options) -> None:
    """Adds the wrapper, unless a Lockstep node has put its own there."""
    if not get_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY, model_options, True):
        add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, wrapper, model_options, True)


def _work(guider: CFGGuider, sampler: Sampler, parallel: Parallel, steps: int, batch: int) -> Work:
    """All but its tokens."""
    options = guider.model_options["transformer_options"]
    conditions = [condition for conditions in guider.conds.values() for condition in conditions]
    on_layers = any(path.startswith("diffusion_model") for path in guider.model_patcher.object_patches)
    has_any_patch = has_block_patches(options) or on_layers or "optimized_attention_override" in options
    wrappers = {key for by_key in options.get("wrappers", {}).values() for key in by_key} - {KEY}
    has_control = any("control" in condition for condition in conditions)
    solver = getattr(sampler, "sampler_function", sampler)
    kind = repr(
        (len(conditions), has_any_patch, len(wrappers), has_control, getattr(solver, "__name__", ""), steps == 1)
    )
    is_plain = not (has_any_patch or parallel.compile or parallel.step_cache or COMPILE_KEY in wrappers)
    return Work("sample", 1, _branches(guider, parallel), steps, batch, kind=kind, may_take_turns=is_plain)


def _branches(guider: CFGGuider, parallel: Parallel) -> int:
    """How many of a step's calls may run at once, each on ranks of its own that need the memory for it."""
    guided = getattr(guider, "cfg", None) != 1 or guider.model_options.get("disable_cfg1_optimization")
    branches = min(len(guider.conds), MAX_BRANCHES) if guided else 1
    several = "context_handler" in guider.model_options or any(len(conds) > 1 for conds in guider.conds.values())
    return MAX_BRANCHES if several and parallel.cfg_parallel == "auto" else branches
