"""Takes one run of ComfyUI's sampler through the workers, or leaves it to ComfyUI if it cannot go there.

The MODEL carries only the wrapper of spreading.py. All else is put on for that run, and taken off after:

    prepare_sampling   the pool starts and plans, and ComfyUI's own copy stays off the card
    calc_cond_batch    the step's independent calls are sent together, if no patch could tell
    the model's call   goes to the workers, from inside the nodes' own diffusion-model wrappers
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management as management
import comfy.sampler_helpers
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key, get_all_wrappers
from comfy.samplers import CFGGuider
from torch import Tensor, nn

from ....common.aliases import Function, Options
from ....common.errors import Trouble
from ....common.report import Report
from ....common.specs import Parallel
from ....common.swapping import swapped
from ....common.watcher import Watcher
from ....common.work import Work
from ....pool.client.comfyui import features, host
from ....pool.client.devices import why_one_card
from ....pool.client.engine import ENGINE
from ....pool.client.loading import plan_job, plan_on_empty_cards
from ....pool.client.run import Run
from ....pool.seams import Feature, Seam
from ...contents import SEAM, LayerHolder
from ...snapshots import Snapshot, Undo
from ...writes import UnsendableChange
from ..falling_back import as_trouble, left_to_comfyui
from ..remote import RemoteModel, Workers
from ..sizing import comfyuis_own_bytes, compute_dtype, name_of, planner_job
from ..spread import load_feature
from ..transfer.foreign import is_foreign
from ..transfer.kept import TensorsLost
from .advice import advice_on
from .off_card import hooks_applied, off_card, overrule_placing, with_loras_merged
from .one_card import OneCard, StepTimer, leave_to_comfyui_if_alone, leave_to_comfyui_if_sooner
from .parallel_calls import Conditions
from .sending import ForwardSender, ModelCall, Output
from .steps import COMPILE_KEY, KEY, Steps, is_patched

log = logging.getLogger(__name__)
Prepared = tuple[BaseModel, dict[str, Conditions], list[ModelPatcher]]


class Sampling(ExitStack):
    """All that keeps the model off the card or sends it to the workers is on this stack. Closing gives it back."""

    def __init__(self, parallel: Parallel, waits: bool, guider: CFGGuider, watcher: Watcher, report: Report) -> None:
        super().__init__()
        self._waits = waits
        self._has_used_workers = False
        self._parallel = parallel
        self._patcher = guider.model_patcher
        self._watcher = watcher
        self._report = report
        self._model_options = guider.model_options  # a copy, for this run
        self.is_comfyuis = False  # whether the run has been given back
        self._steps: Steps | None = None  # None while ComfyUI runs the model itself
        self._undo = Undo()
        self._has_run_in_comfyui = False
        self._memory: dict[str, float] = {}  # ComfyUI's estimate, as keywords of load_models_gpu
        self._models: list[ModelPatcher] = []  # ControlNets and the like

    def begin(self, work: Work, latent_shapes: Sequence[Sequence[int]]) -> None:
        self._work = work
        self._latent_shapes = latent_shapes
        self._report.model = f"{type(self._patcher.model).__name__} ({name_of(self._patcher)})"
        add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, KEY, self._prepare, self._model_options, True)

    def end(self) -> None:
        """Takes our wrappers off too: they form a cycle with the options, which ComfyUI would report as a leak."""
        for wrappers in self._model_options["transformer_options"].get("wrappers", {}).values():
            wrappers.pop(KEY, None)
            wrappers.pop(COMPILE_KEY, None)
        self._steps = None
        try:
            self.close()
        except TensorsLost:
            self.undo_forwards()
        if self._report.stages:
            log.info("Lockstep: %s", self._report)

    def tidy(self) -> None:
        if self._has_used_workers:
            ENGINE.tidy()

    def undo_forwards(self) -> None:
        """Takes back what the workers' forwards have changed in patches and layers."""
        self._undo.run()

    def _prepare(
        self,
        executor: WrapperExecutor,
        patcher: ModelPatcher,
        noise_shape: Sequence[int],
        conds: dict[str, Conditions],
        *args: Any,
        **kwargs: Any,
    ) -> Prepared:
        prepare = partial(executor, patcher, noise_shape, conds, *args, **kwargs)
        try:
            wanted, least = comfy.sampler_helpers.estimate_memory(patcher, noise_shape, conds)
            self._memory = {"memory_required": wanted, "minimum_memory_required": least}
            sender = self._plan(noise_shape, conds, least)
        except Exception as error:
            if isinstance(error, OneCard):
                self._leave_to_comfyui(error)
            else:
                self.warn(as_trouble(error))
            ENGINE.advance("sample", 0, self._work.steps)
            return prepare()
        run = sender.remote.run
        self.enter_context(off_card(patcher, min(run.budgets) * len(run.budgets)))
        with Seam.WORKING_MEMORY.replaced(lambda *_, **__: 0, on=patcher.model):
            prepared = prepare()
        if overrule_placing(patcher):
            text = "A node pack has its own plan for where this model's weights go. Lockstep places them itself"
            ENGINE.warn(self._report, f"{text} instead. To keep the pack's plan, run this graph without Lockstep.")
        self._models = prepared[2]
        self._take_over(Steps(sender, patcher, self._model_options))
        ENGINE.advance("sample", 0, self._work.steps)
        return prepared

    def _leave_to_comfyui(self, choice: OneCard) -> None:
        self.is_comfyuis = True
        self._report.one_card = str(choice)
        self._report.placement = ""
        log.info("Lockstep: ComfyUI runs %s on one GPU, because %s.", name_of(self._patcher), choice)
        options = self._model_options["transformer_options"]
        if choice.run and not is_patched(options) and not get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options):
            timer = StepTimer(choice.run, self._job.works[0], self._patcher.load_device)
            add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, KEY, timer, self._model_options, True)

    def _take_over(self, steps: Steps) -> None:
        self._steps = steps
        model = self._patcher.model.diffusion_model
        self.enter_context(with_loras_merged(self._patcher))
        self.callback(steps.end)
        self.enter_context(swapped(model, SEAM, partial(self._model_called, model)))
        add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, KEY, steps.conditions, self._model_options, True)
        handler = self._model_options.get("context_handler")
        if type(handler).__name__ == "IndexListContextHandler" and load_feature(Feature.WINDOWS):
            self.enter_context(Seam.WINDOWS.wrapped(partial(steps.windows, handler), on=handler))
        if hasattr(model, "reset_prefix_cache"):
            _keep_prefix_with_the_model(self._model_options["transformer_options"])
        applying = self._model_options["transformer_options"]["wrappers"].get(WrappersMP.APPLY_MODEL, {})
        if COMPILE_KEY in applying:
            applying[COMPILE_KEY] = [partial(self._only_in_comfyui, wrapper) for wrapper in applying[COMPILE_KEY]]

    def _plan(self, noise_shape: Sequence[int], conds: dict[str, Conditions], working: float) -> ForwardSender:
        patcher = self._patcher
        parallel = self._parallel
        if reason := why_one_card(parallel, host.own_device()):
            raise OneCard(reason)
        if management.in_training:
            raise Trouble("it is being trained")
        if patcher.get_additional_models_with_key("multigpu"):
            raise Trouble("ComfyUI's own MultiGPU node has it already. Use only one of the two")
        # With context windows, ComfyUI has cut the noise's shape down to one window by now.
        shapes = self._latent_shapes if len(self._latent_shapes) > 1 else [noise_shape]
        job = self._job = planner_job(patcher, shapes, self._work, parallel, working)
        if not self._waits:
            leave_to_comfyui_if_sooner(job, parallel, patcher.load_device)
        pool = ENGINE.pool_unless_failing(parallel, self._watcher, self._report)
        run = Run(ENGINE, pool, parallel, self._watcher, self._report)
        leave_to_comfyui_if_alone(plan_on_empty_cards(run, job), patcher.load_device)
        self._has_used_workers = True
        with run.timed("load"):
            workers = Workers(run, patcher.load_device)
            reserved = {str(patcher.load_device): comfyuis_own_bytes(patcher, conds, working)}
            job = replace(job, unfit=workers.unfit_for(compute_dtype(patcher)), reserved=reserved)
            planned = plan_job(run, job)
            leave_to_comfyui_if_alone(planned, patcher.load_device)
            return ForwardSender(RemoteModel(planned, job, workers), patcher, math.prod(shapes[0][1:]), self._undo)

    def warn(self, trouble: Trouble) -> None:
        """Tells the user that ComfyUI runs the model from here on, and why."""
        self.is_comfyuis = True
        if not self._report.stages:
            self._report.placement = ""  # the plan never ran
        text = left_to_comfyui(name_of(self._patcher), trouble)
        with features.guarded(Feature.SAMPLER):
            text = f"{text} {advice_on(trouble, self._patcher, self._model_options)}".strip()
        ENGINE.warn(self._report, text)

    def _give_back(self, trouble: Trouble) -> None:
        """From here on, ComfyUI runs the model as it would without us."""
        self._steps = None
        hooks = self._patcher.current_hooks
        try:
            self.close()
        except TensorsLost:
            raise trouble from None  # so that the run starts again
        self.warn(trouble)
        ENGINE.tidy()
        host.share_memory()
        # Loading would undo what nodes have done to the layers since the run began.
        layers = Snapshot(enumerate(map(LayerHolder, self._patcher.model.diffusion_model.modules())))
        management.load_models_gpu([self._patcher, *self._models], **self._memory)
        layers.restore()
        self._patcher.patch_hooks(hooks)

    def _only_in_comfyui(self, wrapper: Function, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
        """TorchCompileModel's wrapper. The workers compile for themselves."""
        return executor(*args, **kwargs) if self._steps else wrapper(executor, *args, **kwargs)

    def _model_called(self, model: nn.Module, *args: Any, **kwargs: Any) -> Output:
        options = kwargs.get("transformer_options", {})
        if get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options) and _runs_wrappers(model):
            # Those wrappers stay here with their state, as EasyCache's must, and ours goes innermost.
            wrappers = options["wrappers"]
            inner = wrappers[WrappersMP.DIFFUSION_MODEL] | {KEY: [self._innermost]}
            kwargs["transformer_options"] = options | {"wrappers": wrappers | {WrappersMP.DIFFUSION_MODEL: inner}}
            return model._call_impl(*args, **kwargs)
        return self._forward(ModelCall(None, args, kwargs), model._call_impl)

    def _innermost(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Output:
        return self._forward(ModelCall(executor.original, args, kwargs), executor)

    def _forward(self, call: ModelCall, stock: Callable[..., Output]) -> Output:
        def in_comfyui() -> Output:
            self._report.at_home += 1
            return stock(*call.args, **call.kwargs)

        steps = self._steps
        if steps is None:
            return in_comfyui()
        if steps.is_rehearsing:
            return steps.rehearsed(call)
        try:
            return steps.forward(call)
        except UnsendableChange as change:
            if not self._has_run_in_comfyui:  # many patches only prepare something in their first call
                self._has_run_in_comfyui = True
                steps.close()
                management.load_models_gpu([self._patcher, *self._models], **self._memory)
                with hooks_applied(self._patcher):
                    return in_comfyui()
            reason = "one of its patches changes something that ComfyUI must see, and that cannot be sent back"
            self._give_back(Trouble(f"{reason} ({change})", "patch"))
        except Exception as error:
            self._give_back(as_trouble(error))
        return in_comfyui()


def _keep_prefix_with_the_model(options: Options) -> None:
    """Under dynamic VRAM, Qwen-Image 2.1's `auto` pages its cache through a file that only ComfyUI's process has."""
    cache = options.get("qwen_image21_cache", {})
    if cache.get("device", "auto") == "auto":
        options["qwen_image21_cache"] = cache | {"device": "gpu"}


def _runs_wrappers(model: nn.Module) -> bool:
    """Whether the model's forward, or one that it inherits, surely hands its work to the diffusion-model wrappers."""
    inherited = [vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind)]
    for forward in [model.forward, *inherited]:
        code = getattr(forward, "__code__", None)
        if code and "DIFFUSION_MODEL" in code.co_names:
            return True
        if code is None or is_foreign(forward):
            break
    return False
