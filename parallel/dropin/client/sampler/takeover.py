"""Takes one run of ComfyUI's sampler through the workers, or leaves it to ComfyUI if it cannot go there.

The MODEL carries only the wrapper of around_run.py. All else is put on for that run, and taken off after:

    prepare_sampling   the pool starts and plans, and ComfyUI's own copy stays off the card
    calc_cond_batch    the step's independent calls are sent together, if no patch could tell
    the model's call   goes to the workers, from inside the nodes' own diffusion-model wrappers
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management as management
import comfy.sampler_helpers
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key, get_all_wrappers
from comfy.samplers import CFGGuider, Sampler
from torch import Tensor, nn

from ....common.aliases import Function, Options
from ....common.errors import Trouble
from ....common.report import Report
from ....common.specs import Parallel
from ....common.swapping import swapped
from ....common.watcher import Watcher
from ....common.work import Work
from ....pool.client.comfyui import host
from ....pool.client.devices import why_one_card
from ....pool.client.engine import ENGINE
from ....pool.client.loading import plan_job, plan_on_empty_cards
from ....pool.client.run import PlannedRun, Run
from ....pool.seams import Feature, Seam
from ...changes.contents import CALL_OVERRIDE
from ..entry import load_feature
from ..falling_back import as_trouble, left_to_comfyui
from ..sizing import comfyuis_own_bytes, compute_dtype, name_of, planner_job
from ..transaction import Transaction
from ..transfer.foreign import is_foreign
from ..transfer.workers import Workers
from .off_card import hooks_applied, off_card, overrule_placing, with_loras_merged
from .one_card import OneCard, leave_to_comfyui_if_alone, leave_to_comfyui_if_sooner
from .parallel_calls import Conditions
from .remote_model import RemoteModel
from .sending import ForwardSender, ModelCall, Output
from .step_times import StepTimes
from .steps import COMPILE_KEY, KEY, Steps

log = logging.getLogger(__name__)
Prepared = tuple[BaseModel, dict[str, Conditions], list[ModelPatcher]]


class Takeover(ExitStack):
    """For one run."""

    def __init__(self, parallel: Parallel, waits: bool, guider: CFGGuider, watcher: Watcher, report: Report) -> None:
        super().__init__()
        self._waits = waits
        self._parallel = parallel
        self._guider = guider
        self._patcher = guider.model_patcher
        self._watcher = watcher
        self._report = report
        self._model_options = guider.model_options  # a copy, for this run
        self.is_comfyuis = False  # whether the run has been given back
        self.times: StepTimes | None = None  # once the run has been planned
        self._on_workers = ExitStack()  # all that keeps the model off the card or sends it to the workers
        self._memory: dict[str, float] = {}  # ComfyUI's estimate, as keywords of load_models_gpu
        self._models: list[ModelPatcher] = []  # ControlNets and the like

    def begin(self, work: Work, latent_shapes: Sequence[Sequence[int]], sampler: Sampler) -> None:
        self._work = work
        self._latent_shapes = latent_shapes
        self._sampler = sampler
        self._report.model = f"{type(self._patcher.model).__name__} ({name_of(self._patcher)})"
        self.callback(self._end)
        add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, KEY, self._prepare, self._model_options, True)

    def _end(self) -> None:
        """Takes our wrappers off: they form a cycle with the options, which ComfyUI would report as a leak."""
        for wrappers in self._model_options["transformer_options"].get("wrappers", {}).values():
            wrappers.pop(KEY, None)
            wrappers.pop(COMPILE_KEY, None)
        if self._report.stages:
            log.info("Lockstep: %s", self._report)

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
            remote = self._plan(noise_shape, conds, least)
        except Exception as error:
            if isinstance(error, OneCard):
                self._leave_to_comfyui(error)
            else:
                self.warn(as_trouble(error))
            return self._timing(prepare(), error.run if isinstance(error, OneCard) else None)
        budgets = remote.run.budgets
        self.enter_context(self._on_workers).enter_context(off_card(patcher, min(budgets) * len(budgets)))
        with Seam.WORKING_MEMORY.replaced(lambda *_, **__: 0, on=patcher.model):
            prepared = prepare()
        if overrule_placing(patcher):
            text = "A node pack has its own plan for where this model's weights go. Lockstep places them itself"
            ENGINE.warn(self._report, f"{text} instead. To keep the pack's plan, run this graph without Lockstep.")
        self._models = prepared[2]
        self._take_over(remote)
        return self._timing(prepared, remote.run)

    def _timing(self, prepared: Prepared, run: PlannedRun | None) -> Prepared:
        ENGINE.advance("sample", 0, self._work.steps)
        if run:
            self.times = StepTimes(run, self._job.works[0], self._patcher.load_device)
        return prepared

    def _leave_to_comfyui(self, choice: OneCard) -> None:
        self.is_comfyuis = True
        self._report.one_card = str(choice)
        self._report.placement = ""
        log.info("Lockstep: ComfyUI runs %s on one GPU, because %s.", name_of(self._patcher), choice)

    def _take_over(self, remote: RemoteModel) -> None:
        patcher = self._patcher
        model = patcher.model.diffusion_model
        run = remote.run
        is_captured = run.parallel.compile and run.plan.placement == "replicate"  # weights must then stay in place
        with run.timed("load"):
            transaction = Transaction(remote.workers, patcher, "model", patcher.is_dynamic() and not is_captured)
        steps = Steps(ForwardSender(remote, patcher, transaction), self, self._model_options)
        self._on_workers.enter_context(with_loras_merged(patcher))
        self._on_workers.enter_context(swapped(model, CALL_OVERRIDE, partial(_model_called, steps, model)))
        add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, KEY, steps.step, self._model_options, True)
        handler = self._model_options.get("context_handler")
        if type(handler).__name__ == "IndexListContextHandler" and load_feature(Feature.WINDOWS):
            self._on_workers.enter_context(Seam.WINDOWS.wrapped(partial(steps.windows, handler), on=handler))
        if hasattr(model, "reset_prefix_cache"):
            _keep_prefix_with_the_model(self._model_options["transformer_options"])
        applying = self._model_options["transformer_options"]["wrappers"].get(WrappersMP.APPLY_MODEL, {})
        if COMPILE_KEY in applying:
            applying[COMPILE_KEY] = [partial(self._only_in_comfyui, wrapper) for wrapper in applying[COMPILE_KEY]]
        with run.timed("load"):
            self._on_workers.enter_context(transaction).remember([self._guider, self._sampler])

    def _plan(self, noise_shape: Sequence[int], conds: dict[str, Conditions], working: float) -> RemoteModel:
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
        self.callback(ENGINE.tidy)
        with run.timed("load"):
            workers = Workers(run, patcher.load_device)
            reserved = {str(patcher.load_device): comfyuis_own_bytes(patcher, conds, working)}
            job = replace(job, unfit=workers.unfit_for(compute_dtype(patcher)), reserved=reserved)
            planned = plan_job(run, job)
            leave_to_comfyui_if_alone(planned, patcher.load_device)
            return RemoteModel(planned, job, workers, math.prod(shapes[0][1:]))

    def warn(self, trouble: Trouble) -> None:
        """Tells the user that ComfyUI runs the model from here on, and why."""
        self.is_comfyuis = True
        if not self._report.stages:
            self._report.placement = ""  # the plan never ran
        ENGINE.warn(self._report, left_to_comfyui(name_of(self._patcher), trouble))

    @contextmanager
    def for_one_forward(self) -> Iterator[None]:
        """Within this ComfyUI can run the model, though that stays off the card."""
        self._load()
        with hooks_applied(self._patcher):
            yield

    def give_back(self, trouble: Trouble, transaction: Transaction) -> None:
        """From here on, ComfyUI runs the model as it would without us."""
        hooks = self._patcher.current_hooks
        self._on_workers.close()
        self.warn(trouble)
        ENGINE.tidy()
        host.share_memory()
        transaction.keeping_layers(self._load)
        self._patcher.patch_hooks(hooks)

    def _load(self) -> None:
        management.load_models_gpu([self._patcher, *self._models], **self._memory)

    def _only_in_comfyui(self, wrapper: Function, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
        """TorchCompileModel's wrapper. The workers compile for themselves."""
        return wrapper(executor, *args, **kwargs) if self.is_comfyuis else executor(*args, **kwargs)


def _model_called(steps: Steps, model: nn.Module, *args: Any, **kwargs: Any) -> Output:
    def innermost(executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Output:
        return steps.forward(ModelCall(executor.original, args, kwargs), executor)

    options = kwargs.get("transformer_options", {})
    if not (get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options) and _runs_wrappers(model)):
        return steps.forward(ModelCall(None, args, kwargs), model._call_impl)
    # Those wrappers stay here with their state, as EasyCache's must, and ours goes innermost.
    wrappers = options["wrappers"]
    inner = wrappers[WrappersMP.DIFFUSION_MODEL] | {KEY: [innermost]}
    kwargs["transformer_options"] = options | {"wrappers": wrappers | {WrappersMP.DIFFUSION_MODEL: inner}}
    return model._call_impl(*args, **kwargs)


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
