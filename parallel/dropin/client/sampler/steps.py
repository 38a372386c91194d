"""A step of a sampler, from top to bottom.

`step` chooses the layout, and has ComfyUI make its calls of the model. Each comes to `forward`, which sends it, and
then commits its result or aborts it. Calls that go to different ranks are sent together (parallel_calls.py).
"""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol

from comfy.model_base import BaseModel
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP, get_all_wrappers
from torch import Tensor

from ....common.aliases import Function, Options
from ....common.errors import Trouble
from ....common.layout import Layout
from ....common.swapping import swapped
from ..falling_back import as_trouble
from ..transaction import Transaction
from .parallel_calls import Conds, Obstacle, ParallelCalls, Step, active
from .sending import ForwardSender, ModelCall, Outcome, Output, PackedCall, Prediction, Unsendable, WeightsChanged

KEY = "lockstep"  # of our wrappers
COMPILE_KEY = "torch.compile"  # of TorchCompileModel's


def has_block_patches(options: Options) -> bool:
    return bool(options.get("patches") or options.get("patches_replace"))


class Home(Protocol):
    """ComfyUI's own copy of the model."""

    is_comfyuis: bool

    def for_one_forward(self) -> AbstractContextManager[None]: ...

    def give_back(self, trouble: Trouble, transaction: Transaction) -> None: ...


class Steps:
    """For one run."""

    def __init__(self, sender: ForwardSender, home: Home, model_options: Options) -> None:
        self._sender = sender
        self._remote = sender.remote
        self._transaction = sender.transaction
        self._home = home
        self._model_options = model_options
        self._together: ParallelCalls | None = None  # while a step's calls are being sent together
        self._layout: Layout | None = None  # of the present step
        self._obstacles = Counter[Obstacle]()
        self._kinds_of_batch: dict[Hashable, Hashable] = {}

    def step(
        self, executor: WrapperExecutor, model: BaseModel, conds: Conds, *args: Any, **kwargs: Any
    ) -> list[Tensor]:
        """ComfyUI's wrapper around a step, or around one context window of it."""

        def run(conds: Conds) -> list[Tensor]:
            return executor(model, conds, *args, **kwargs)

        x, sigma, options = args[:3]
        conditions = active(conds, sigma)
        remote = self._remote
        if self._home.is_comfyuis or self._together or not conditions:
            return run(conds)
        work = replace(remote.job.works[0], branches=len(conditions), batch=len(x))
        layout = remote.layout(work, whole_batch=Obstacle.PARTS_MIX in self._obstacles)
        with swapped(self, "_layout", layout):
            if self._may_separate(options) and (
                layout.batch * layout.cfg > 1 or self._gains_by_separating(work.branches)
            ):
                return self._run_together(run, conds, options, layout if layout.batch > 1 else None)
            return run(conds)

    def forward(self, call: ModelCall, stock: Callable[..., Output]) -> Output:
        """One call of the model. `stock` makes it in ComfyUI's own process."""
        if self._together:
            return self._together.call(call, is_watched=self._is_watched(call.options))
        report = self._remote.run.report
        while not self._home.is_comfyuis:
            outcome = self._send(call)
            if isinstance(outcome, Prediction):
                unsendable = self._sender.commit(outcome)
                if unsendable is None:
                    return outcome.outputs[0]
                outcome = unsendable
            if isinstance(outcome, WeightsChanged):
                continue
            if not self._transaction.abort():
                raise outcome  # the run is rewound, and starts again in ComfyUI
            if isinstance(outcome, Unsendable) and not report.at_home:  # many patches only prepare in their first call
                report.at_home += 1
                with self._home.for_one_forward():
                    output = stock(*call.args, **call.kwargs)
                self._transaction.follow_weights()
                return output
            self._home.give_back(outcome, self._transaction)
        report.at_home += 1
        return stock(*call.args, **call.kwargs)

    def _send(self, call: ModelCall) -> Outcome:
        try:
            packed = self._sender.pack(call)
            return self._sender.send([packed], self._layout_for(packed))
        except Exception as error:
            return as_trouble(error)

    def _layout_for(self, call: PackedCall) -> Layout | None:
        """The step's, as far as one call can follow it. With None, the planner splits the call's tokens."""
        layout = self._layout
        if layout is None or layout.cfg * layout.batch == 1:
            return layout
        mixes = self._obstacles.keys() & {Obstacle.PARTS_MIX, Obstacle.PROMPTS_MIX}  # it would gather in every block
        if layout.ring * layout.ulysses == 1 and call.batch % len(layout.ranks) == 0 and not mixes:
            return replace(layout, by_items=True)
        run = self._remote.run
        if run.parallel.cfg_parallel == "on":
            text = "This model or a patch needs its calls one after another, so cfg_parallel is off for it."
            run.engine.warn(run.report, text)
        return None

    def windows(self, handler: Any, execute: Function, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Wraps the handler's `execute`, which runs all context windows of a step."""
        calculate, model, conds, _, _, options = args[:6]

        def run(conds: Conds) -> list[Tensor]:
            return execute(calculate, model, conds, *args[3:], **kwargs)

        # A node's callback or wrapper would see the rehearsal.
        watched = handler.callbacks or len(get_all_wrappers(WrappersMP.CALC_COND_BATCH, options, True)) > 1
        ranks = len(self._remote.run.budgets)
        if not watched and self._gains_by_separating(ranks + 1) and self._may_separate(options):
            return self._run_together(run, conds, options)
        return run(conds)

    def _run_together(self, run: Step, conds: Conds, options: Options, in_parts: Layout | None = None) -> list[Tensor]:
        """If anything is in the way, the step's calls go one by one instead."""
        together = ParallelCalls(self._sender, conds, in_parts, self._kinds_of_batch)
        applying = options["transformer_options"]["wrappers"].setdefault(WrappersMP.APPLY_MODEL, {})
        applying[KEY] = [together.apply_model]
        try:
            with swapped(self, "_together", together):
                outcome = together.run(run, conds)
        except Exception as error:
            outcome = as_trouble(error)
        finally:
            del applying[KEY]
        if isinstance(outcome, list):
            return outcome
        if isinstance(outcome, Trouble):
            if not self._transaction.abort():
                raise outcome
            if not self._remote.workers.are_alive():
                self._home.give_back(outcome, self._transaction)
            outcome = Obstacle.STATE if isinstance(outcome, Unsendable) else Obstacle.INSEPARABLE
        self._obstacles[outcome] += 1
        return run(conds)

    def _gains_by_separating(self, calls: int) -> bool:
        """Whether there are more calls than ranks, and the planner would run a round of them on separate ranks."""
        remote = self._remote
        ranks = len(remote.run.budgets)
        return calls > ranks and remote.layout(replace(remote.job.works[0], branches=ranks)).cfg > 1

    def _may_separate(self, model_options: Options) -> bool:
        """Whether the step's calls may leave ComfyUI's batches, without a patch or the model noticing."""
        options = model_options["transformer_options"]
        keeps_state = self._obstacles[Obstacle.STATE] > 1  # many models only fill a cache in their first call
        is_ruled_out = self._obstacles.keys() & {Obstacle.INSEPARABLE, Obstacle.PROMPTS_MIX}
        if keeps_state or is_ruled_out or self._transaction.patch_tensors.keys:
            return False
        return not (options.get("callbacks", {}).get(CallbacksMP.ON_PREPARE_STATE) or self._is_watched(options))

    def _is_watched(self, options: Options) -> bool:
        """Whether a node's code runs inside the model's call, or around it, where it could change the model."""
        applying = options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {})
        others = [wrappers for key, wrappers in applying.items() if wrappers and key not in (KEY, COMPILE_KEY)]
        around = others or get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
        inside = self._sender.layers_run_node_code or has_block_patches(options)
        return bool(inside or around or "model_function_wrapper" in self._model_options)
