"""Chooses how each step of a sampler uses the ranks, runs it so, and tells the planner how long it took."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from comfy.model_base import BaseModel
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP, get_all_wrappers
from torch import Tensor

from ...parallel.common.errors import Trouble, WorkerError
from ...parallel.common.layout import Layout
from ...parallel.common.loose import Function, Options
from ...parallel.common.patcher import Patcher
from ...parallel.common.swapping import swapped
from .falling_back import as_trouble
from .sending import Entangled, ModelCall, Output, Sender, Stale
from .together import Apart, Conditions, Mixed, Step, Together, active

KEY = "lockstep"  # of our wrappers
COMPILE_KEY = "torch.compile"  # of TorchCompileModel's


def is_patched(options: Options) -> bool:
    return bool(options.get("patches") or options.get("patches_replace"))


class Steps:
    """For one run of a sampler."""

    def __init__(self, sender: Sender, patcher: Patcher, model_options: Options) -> None:
        self.sender, self._patcher, self._model_options = sender, patcher, model_options
        self.on_workers = True  # until ComfyUI gets the model back
        self.together: Together | None = None  # set while a step's calls are being sent together
        self.failure: Trouble | None = None  # of the workers, while calls were being sent together
        self._may_rehearse = True
        self._may_cut_batch = True
        self._entangled = False  # whether calls that went together have changed something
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

        conditions, remote = active(conds, sigma), self.sender.remote
        if not self.on_workers or self.together or not conditions:
            return step(conds)
        may_part = len(conditions) * len(x) > 1 and self._nothing_could_tell(options)
        branches, batch = (len(conditions), len(x)) if may_part else (1, len(conditions) * len(x))
        work = replace(remote.job.works[0], branches=branches, batch=batch)
        layout = remote.layout(work, whole_batch=not (may_part and self._may_cut_batch))
        remote.sent.clear()
        start = time.perf_counter()
        if layout.batch > 1:
            result = self._run_together(step, conds, options, layout)
        elif layout.cfg > 1 or self._most_would_part(branches):
            result = self._run_together(step, conds, options)
        else:
            with swapped(self.sender, "step_layout", layout):
                result = step(conds)
        # A step that is patched or compiled says little of the same model's other steps.
        unusual = self.sender.is_patched or is_patched(options["transformer_options"])
        unusual = unusual or self.sender.compile_options is not None
        if self.on_workers and self._warm and (remote.run.engine.timings.trial is not None or not unusual):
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
        ranks = len(self.sender.remote.run.budgets)
        if self.on_workers and not watched and self._most_would_part(ranks + 1) and self._nothing_could_tell(options):
            return self._run_together(step, conds, options)
        return step(conds)

    def rehearsed(self, together: Together, call: ModelCall) -> Output:
        if is_patched(call.options) or self._is_wrapped(call.options):  # by a hook on one of the conditions
            raise Apart
        return together.call(call)

    def _is_wrapped(self, options: Options) -> bool:
        """Whether a node's code runs around the model's call, where it could change the model for that call."""
        applying = options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {})
        others = [wrappers for key, wrappers in applying.items() if wrappers and key not in (KEY, COMPILE_KEY)]
        inner = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
        return bool(others or inner or "model_function_wrapper" in self._model_options)

    def _most_would_part(self, calls: int) -> bool:
        """Of more calls than there are ranks."""
        remote = self.sender.remote
        ranks = len(remote.run.budgets)
        return calls > ranks and remote.layout(replace(remote.job.works[0], branches=ranks)).cfg > 1

    def _nothing_could_tell(self, model_options: Options) -> bool:
        """Whether the step may run otherwise than ComfyUI would batch it."""
        options, run = model_options["transformer_options"], self.sender.remote.run
        watched = options.get("callbacks", {}).get(CallbacksMP.ON_PREPARE_STATE) or is_patched(options)
        if watched or self.sender.is_patched or self._is_wrapped(options):
            cause = "A patch may need"
        elif self.sender.stored.keys or not self._may_rehearse:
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
        together = self.together = Together(self.sender, every, in_parts, self._kinds_of_batch)
        applying = options["transformer_options"]["wrappers"].setdefault(WrappersMP.APPLY_MODEL, {})
        applying[KEY] = [together.apply_model]
        try:
            return together.run(step, conds)
        except Stale:
            pass
        except Entangled:  # many models only fill a cache in their first call
            self._may_rehearse, self._entangled = not self._entangled, True
        except Mixed:
            self._may_rehearse, self._may_cut_batch = in_parts is not None, False
        except Apart:
            self._may_rehearse = False
        except Exception as error:
            self._may_rehearse, trouble = False, as_trouble(error)
            if isinstance(error, WorkerError):
                self.failure = trouble
        finally:
            del applying[KEY]
            self.together = None
        return step(conds)
