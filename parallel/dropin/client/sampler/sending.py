"""Turns ComfyUI's calls of its diffusion model into calls to the workers, and their replies into its results."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ....common.aliases import Function, Keywords, Options, Patcher, Positionals
from ....common.errors import Trouble
from ....common.layout import Layout
from ....pool.client.comfyui import host
from ...backend_flags import read_flags
from ...changes.writes import Description
from ...messages import Branch, Forward, Forwarded
from ..transaction import Transaction
from ..transfer.conditioning import ConditioningCache
from ..transfer.sent_model import PackedState, SentModel
from .remote_model import RemoteModel

_SAMPLERS_WRAPPERS = frozenset(value for name, value in vars(WrappersMP).items() if name.isupper())
_WATCHING = ThreadPoolExecutor(1, "Lockstep's watch on the weights")

Output = Tensor | list[Tensor]


@dataclass(frozen=True)
class ModelCall:
    function: Function | None  # None stands for the whole diffusion model
    args: Positionals
    kwargs: Keywords

    @property
    def options(self) -> Options:
        """Its transformer_options, which some models pass on by position."""
        arguments = [self.kwargs.get("transformer_options"), *self.args]
        return next((value for value in arguments if isinstance(value, dict) and "wrappers" in value), {})


@dataclass(frozen=True, eq=False)
class PackedCall:
    """A call that is ready to send, with its size."""

    branch: Branch
    state: PackedState
    tokens: int
    batch: int


@dataclass(frozen=True)
class Prediction:
    outputs: list[Output]  # of the calls, in their order
    layout: Layout
    replies: list[Forwarded]
    state: PackedState  # of the first call
    writes: list[Description]  # empty if no code could read them


class Unsendable(Trouble):
    """A forward has made a change that cannot be made in ComfyUI's process."""

    def __init__(self, change: str, packs: Collection[str]) -> None:
        reason = "one of its patches changes something that ComfyUI must see, and that cannot be sent back"
        super().__init__(f"{reason} ({change})", packs)


class WeightsChanged:
    """The workers had weights that a node has changed since. Pack the calls again."""


Outcome = Prediction | Unsendable | WeightsChanged | Trouble


class ForwardSender:
    """For one run of a sampler. The model goes to the workers with its first call, when nodes have prepared it."""

    def __init__(self, remote: RemoteModel, patcher: Patcher, transaction: Transaction) -> None:
        self.remote = remote
        self.transaction = transaction
        self._patcher = patcher
        self.compile_options = patcher.model_options.get("torch_compile_kwargs")
        if self.compile_options is None and remote.run.parallel.compile:
            self.compile_options = {}
        self._conditioning = ConditioningCache()
        self._weights_change = False  # whether they have changed in this run

    @property
    def sent(self) -> SentModel:
        if self.transaction.sent:
            return self.transaction.sent
        with self.remote.run.timed("load"):
            sent = self.transaction.open()
            memory = host.memory_module() if self.transaction.is_dynamic else None
            sizes = self.remote.job.sizes["replicate"]  # off its card, the patcher says that it has next to none
            pinnable = memory.lend_pinning(sizes.outside + sizes.blocks) if memory else 0
            self.remote.place(sent.deliver_patches(), sent.edits_alone(), pinnable)
        return sent

    @property
    def layers_run_node_code(self) -> bool:
        """Whether they may, as far as the calls so far have shown."""
        return bool(self.transaction.sent and self.transaction.sent.layers_run_node_code)

    def pack(self, call: ModelCall) -> PackedCall:
        """Packs the call now, because the hooks and edits that apply to it may be gone by the time it is sent."""
        if "ar_state" in call.options:  # they lie in ComfyUI's process, and would go out and back in every step
            raise Trouble("its sampler keeps the keys of earlier frames, as Causal Forcing's does")
        if self._watches_first:
            self.transaction.follow_weights()
        device = self._patcher.load_device
        original = call.options
        options = _for_the_workers(original, wrappers_have_run=call.function is not None)
        invocation = {
            "function": call.function,
            "args": [options if value is original else value for value in call.args],
            "kwargs": {name: options if value is original else value for name, value in call.kwargs.items()},
            "compile_options": self.compile_options,
            "autocast": torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
        }
        latents = tree_leaves(call.args[0])
        changing = set(map(id, tree_leaves([latents, call.kwargs.get("control")])))
        state = self.sent.pack_state(options, latents, invocation, self._conditioning, changing)
        window = getattr(options.get("context_window"), "index_list", None)
        name = repr([options.get("uuids"), [x.shape for x in latents], window, _skipped_blocks(options)])
        tokens = self.remote.job.works[0].tokens * latents[0][0].numel() // self.remote.values
        return PackedCall(Branch(state.pickled, name, self._hooks()), state, max(1, tokens), len(latents[0]))

    @property
    def _watches_first(self) -> bool:
        """Whether to check the weights before a forward, not during it: a discarded one may spoil patch tensors."""
        return self._weights_change or bool(self.transaction.patch_tensors.keys)

    def _hooks(self) -> tuple[tuple[str, float], ...]:
        patcher = self._patcher
        found = []
        for hook in patcher.current_hooks.hooks if patcher.current_hooks else ():
            if patches := patcher.hook_patches.get(hook.hook_ref):
                key = self.sent.deliver(f"hook {patcher.patches_uuid} {id(hook.hook_ref)}", "a hook LoRA", patches)
                found.append((key, float(hook.strength)))
        if found and self.remote.run.plan.placement == "shard":
            raise Trouble("hook LoRAs cannot change sharded weights. Set weights to replicate or offload")
        return tuple(found)

    def send(self, calls: Sequence[PackedCall], layout: Layout | None = None, abridged: bool = False) -> Outcome:
        """The calls run at the same time. An abridged forward runs only the first block of each kind."""
        remote = self.remote
        sent = self.sent
        patch_tensors = self.transaction.patch_tensors.keys
        work = replace(remote.job.works[0], tokens=calls[0].tokens, branches=len(calls), batch=calls[0].batch)
        layout = (remote.last_layout if patch_tensors else layout) or remote.layout(work)
        branches = [call.branch for call in calls]
        new, old = self._conditioning.changes()
        compiling = self.compile_options is not None
        commits = self.transaction.commits
        checks = self.transaction.checks_weights(calls[0].state)
        forward = Forward(layout, branches, new, old, patch_tensors, read_flags(), compiling, commits, checks, abridged)
        changed = None if self._watches_first else _WATCHING.submit(sent.weights_changed)
        trouble = None
        try:
            replies = remote.workers.run_model(forward, "sample")
        except Trouble as failure:
            trouble = failure.with_traceback(None)
        if changed and changed.result():  # the forward may also have failed for that
            self._weights_change = True
            return WeightsChanged()
        if trouble:
            return trouble if trouble.packs != [] else Trouble(str(trouble), sent.packs)
        for unsendable in filter(None, (reply.unsendable for reply in replies)):
            return Unsendable(unsendable, sent.packs)
        writes = [write for reply in replies for write in reply.writes]
        outputs = {number: output for reply in replies for number, output in reply.outputs.items()}
        here = tree_map_only(Tensor, lambda x: x.to(self._patcher.load_device), [outputs[x] for x in sorted(outputs)])
        return Prediction(
            here, layout, replies, calls[0].state, writes if sent.writes_matter(writes, calls[0].state) else []
        )

    def commit(self, result: Prediction) -> Unsendable | None:
        if change := self.transaction.commit(result.writes, result.state):
            return Unsendable(change, self.sent.packs)
        self.remote.count(result.layout, result.replies)
        return None


def _for_the_workers(options: Options, wrappers_have_run: bool) -> Options:
    """Without what only ComfyUI's process runs and reads. The model's own wrappers may be among that, or not."""
    unsent = set(_SAMPLERS_WRAPPERS)
    if not wrappers_have_run and any(options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}).values()):
        unsent.remove(WrappersMP.DIFFUSION_MODEL)
    unread = ("callbacks", "easycache") if WrappersMP.DIFFUSION_MODEL in unsent else ("callbacks",)
    sent = {name: value for name, value in options.items() if name not in unread}
    sent["wrappers"] = {kind: found for kind, found in options.get("wrappers", {}).items() if kind not in unsent}
    return sent


def _skipped_blocks(options: Options) -> list[list[tuple[str, int]]]:
    """Guidance that skips layers calls the model again with the same conditioning."""
    return [list(blocks) for blocks in options.get("patches_replace", {}).values()]
