"""Chooses how each step of a sampler uses the ranks, runs its forwards so, and tells the planner how long it took."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from comfy.model_base import BaseModel
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP, get_all_wrappers
from torch import Tensor

from ....common.aliases import Function, Options
from ....common.errors import Trouble, WorkerError
from ....common.layout import Layout
from ....common.swapping import swapped
from ...patcher import Patcher
from ..falling_back import as_trouble
from .parallel_calls import CannotSeparate, Conditions, ItemsMix, ParallelCalls, Step, active
from .sending import CallsChangedState, ForwardSender, ModelCall, Output, WeightsChanged

KEY = "lockstep"  # of our wrappers
_MOSTLY_WHOLE = 0.98  # of the linear layers' work, on one rank
COMPILE_KEY = "torch.compile"  # of TorchCompileModel's


def is_patched(options: Options) -> bool:
    return bool(options.get("patches") or options.get("patches_replace"))


def with_wrapper(model: Patcher, wrapper: Function) -> Patcher:
    """A clone of the MODEL, with that as our wrapper around a sampler's run."""
    model = model.clone()
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, wrapper)
    return model


def as_stock(model: Patcher) -> Patcher:
    """A clone that ComfyUI runs itself. An idle wrapper under our key keeps the switch from adding its own."""
    return with_wrapper(model, lambda executor, *args, **kwargs: executor(*args, **kwargs))


class Steps:
    """For one run of a sampler."""

    def __init__(self, sender: ForwardSender, patcher: Patcher, model_options: Options) -> None:
        self._sender = sender
        self._patcher = patcher
        self._model_options = model_options
        self._on_workers = True  # until ComfyUI gets the model back
        self._parallel_calls: ParallelCalls | None = None  # set while a step's calls are being sent together
        self._failure: Trouble | None = None  # of the workers, while calls were being sent together
        self._layout: Layout | None = None  # for all calls of the present step, if they go one by one
        self._has_checked_split = False
        self._may_rehearse = True
        self._may_cut_batch = True
        self._has_changed_state = False  # whether calls that went together have changed something
        self._kinds_of_batch: dict[Hashable, Hashable] = {}
        self._warm = False  # a run's first step is slow, and teaches the planner nothing

    def conditions(
        self,
        executor: WrapperExecutor,
        model: BaseModel,
        conds: list[Conditions | None],
        x: Tensor,
        sigma: Tensor,
        options: Options,
        *args: Any,
        **kwargs: Any,
    ) -> list[Tensor]:
        """ComfyUI's wrapper around a step, or around one context window of it."""

        def step(conds: Sequence[Conditions | None]) -> list[Tensor]:
            return executor(model, conds, x, sigma, options, *args, **kwargs)

        conditions = active(conds, sigma)
        remote = self._sender.remote
        if not self._on_workers or self._parallel_calls or not conditions:
            return step(conds)
        may_separate = len(conditions) * len(x) > 1 and self._may_separate(options)
        branches, batch = (len(conditions), len(x)) if may_separate else (1, len(conditions) * len(x))
        work = replace(remote.job.works[0], branches=branches, batch=batch)
        layout = remote.layout(work, whole_batch=not (may_separate and self._may_cut_batch))
        remote.sent.clear()
        start = time.perf_counter()
        if layout.batch > 1:
            result = self._run_together(step, conds, options, layout)
        elif layout.cfg > 1 or self._gains_by_separating(branches):
            result = self._run_together(step, conds, options)
        else:
            with swapped(self, "_layout", layout):
                result = step(conds)
        # A step that is patched or compiled says little of the same model's other steps.
        unusual = self._sender.is_patched or is_patched(options["transformer_options"])
        unusual = unusual or self._sender.compile_options is not None
        if self._on_workers and self._warm and (remote.run.engine.timings.trial is not None or not unusual):
            remote.learn(layout, work, time.perf_counter() - start)
        self._warm = True
        return result

    def windows(
        self,
        handler: Any,
        execute: Function,
        calculate: Function,
        model: BaseModel,
        conds: list[Conditions | None],
        x: Tensor,
        sigma: Tensor,
        options: Options,
        *args: Any,
        **kwargs: Any,
    ) -> list[Tensor]:
        """Wraps the handler's `execute`, which runs all context windows of a step."""

        def step(conds: Sequence[Conditions | None]) -> list[Tensor]:
            return execute(calculate, model, conds, x, sigma, options, *args, **kwargs)

        # A node's callback or wrapper would see the rehearsal.
        watched = handler.callbacks or len(get_all_wrappers(WrappersMP.CALC_COND_BATCH, options, True)) > 1
        ranks = len(self._sender.remote.run.budgets)
        if self._on_workers and not watched and self._gains_by_separating(ranks + 1) and self._may_separate(options):
            return self._run_together(step, conds, options)
        return step(conds)

    def close(self) -> None:
        """Fetches what the workers have stored. The next forward opens the model again. Raises TensorsLost."""
        self._sender.close()

    def end(self) -> None:
        """From here on, ComfyUI runs the model. Raises TensorsLost."""
        self._on_workers = False
        self.close()

    def forward(self, call: ModelCall) -> Output:
        """Runs one call of the model on the workers."""
        sender = self._sender
        if self._failure:
            raise self._failure.with_traceback(None)
        if "ar_state" in call.options:  # they lie in ComfyUI's process, and would go out and back in every step
            raise Trouble("its sampler keeps the keys of earlier frames, as Causal Forcing's does")
        try:
            output = sender.send_one(sender.pack(call), self._layout)
        except WeightsChanged:
            output = sender.send_one(sender.pack(call), self._layout)
        run = sender.remote.run
        stage = run.report.stages[-1]
        if not self._has_checked_split and len(stage.layout.ranks) > 1 and stage.busiest_share > _MOSTLY_WHOLE:
            text = "The tokens of this model or size cannot be split, so it runs no faster than on one GPU."
            run.engine.warn(run.report, text)
        self._has_checked_split = True
        return output

    @property
    def is_rehearsing(self) -> bool:
        return self._parallel_calls is not None

    def rehearsed(self, call: ModelCall) -> Output:
        """Stands for `forward` while a step's calls are being sent together."""
        assert self._parallel_calls
        if is_patched(call.options) or self._is_wrapped(call.options):  # by a hook on one of the conditions
            raise CannotSeparate
        return self._parallel_calls.call(call)

    def _is_wrapped(self, options: Options) -> bool:
        """Whether a node's code runs around the model's call, where it could change the model for that call."""
        applying = options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {})
        others = [wrappers for key, wrappers in applying.items() if wrappers and key not in (KEY, COMPILE_KEY)]
        inner = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
        return bool(others or inner or "model_function_wrapper" in self._model_options)

    def _gains_by_separating(self, calls: int) -> bool:
        """Whether there are more calls than ranks, and the planner would run a round of them on separate ranks."""
        remote = self._sender.remote
        ranks = len(remote.run.budgets)
        return calls > ranks and remote.layout(replace(remote.job.works[0], branches=ranks)).cfg > 1

    def _may_separate(self, model_options: Options) -> bool:
        """Whether the step's calls may leave ComfyUI's batches, without a patch or the model noticing."""
        options = model_options["transformer_options"]
        run = self._sender.remote.run
        watched = options.get("callbacks", {}).get(CallbacksMP.ON_PREPARE_STATE) or is_patched(options)
        if watched or self._sender.is_patched or self._is_wrapped(options):
            cause = "A patch may need"
        elif self._sender.stored.keys or not self._may_rehearse:
            cause = "This model needs"
        else:
            return True
        if run.parallel.cfg_parallel == "on":
            run.engine.warn(run.report, f"{cause} the prompts in one batch, so cfg_parallel is off for it.")
        return False

    def _run_together(
        self, step: Step, conds: list[Conditions | None], options: Options, in_parts: Layout | None = None
    ) -> list[Tensor]:
        every = [condition for conditions in conds for condition in conditions or ()]
        parallel_calls = self._parallel_calls = ParallelCalls(self._sender, every, in_parts, self._kinds_of_batch)
        applying = options["transformer_options"]["wrappers"].setdefault(WrappersMP.APPLY_MODEL, {})
        applying[KEY] = [parallel_calls.apply_model]
        try:
            return parallel_calls.run(step, conds)
        except WeightsChanged:
            pass
        except CallsChangedState:  # many models only fill a cache in their first call
            self._may_rehearse = not self._has_changed_state
            self._has_changed_state = True
        except ItemsMix:
            self._may_rehearse = in_parts is not None
            self._may_cut_batch = False
        except CannotSeparate:
            self._may_rehearse = False
        except Exception as error:
            self._may_rehearse = False
            trouble = as_trouble(error)
            if isinstance(error, WorkerError):
                self._failure = trouble
        finally:
            del applying[KEY]
            self._parallel_calls = None
        return step(conds)
