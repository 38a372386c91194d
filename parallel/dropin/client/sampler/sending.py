"""Turns ComfyUI's calls of its diffusion model into calls to the workers, and their replies into its results."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ....common.aliases import Function, Keywords, Options, Positionals
from ....common.errors import Trouble
from ....common.layout import Layout
from ....pool.client.comfyui import host
from ...backend_flags import read_flags
from ...messages import Branch, Forward, Forwarded
from ...patcher import Patcher
from ...snapshots import Undo
from ...writes import UnsendableChange
from ..remote import RemoteModel
from ..sizing import name_of
from ..transfer.kept import KeptTensors, StoredTensors
from ..transfer.mirror import Mirror, PackedState

_SAMPLERS_WRAPPERS = frozenset(value for name, value in vars(WrappersMP).items() if name.isupper())
_ALIKE = 0.8  # of the largest call's tokens
_WATCHING = ThreadPoolExecutor(1, "Lockstep's watch on the weights")

Output = Tensor | list[Tensor]


class WeightsChanged(Exception):
    """The model's weights had changed, so the forward has been thrown away. Pack the call again."""


class CallsChangedState(Exception):
    """Calls that were sent together have changed something, so they must run one after another."""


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


class ForwardSender:
    """For one run of a sampler. The model goes to the workers with its first call, when nodes have prepared it."""

    def __init__(self, remote: RemoteModel, patcher: Patcher, values: int, undo: Undo) -> None:
        """An item of the planned latent has `values`. `undo` hears of all that the forwards change."""
        self.remote = remote
        self._patcher = patcher
        self._undo = undo
        self.compile_options = patcher.model_options.get("torch_compile_kwargs")
        if self.compile_options is None and remote.run.parallel.compile:
            self.compile_options = {}
        self.stored = StoredTensors(remote.fetch)
        self._kept = KeptTensors()
        self._values = values
        self._mirror: Mirror | None = None
        self._weights_change = False  # whether they have changed in this run

    @property
    def mirror(self) -> Mirror:
        if self._mirror is None:
            run = self.remote.run
            patcher = self._patcher
            captured = run.parallel.compile and run.plan.placement == "replicate"  # weights must then stay in place
            dynamic = patcher.is_dynamic() and not captured
            with run.timed("load"):
                mirror = Mirror(self.remote.workers, patcher, "model", name_of(patcher), dynamic)
                try:
                    memory = host.memory_module() if dynamic else None
                    pinnable = memory.lend_pinning(patcher.model_size()) if memory else 0
                    self.remote.place(mirror.deliver_patches(), mirror.edits_alone(), pinnable)
                except BaseException:
                    mirror.close()
                    raise
            self._mirror = mirror
        return self._mirror

    @property
    def is_patched(self) -> bool:
        """Whether a node's code may run inside the model's layers, as far as the calls so far have shown."""
        return bool(self._mirror and self._mirror.is_patched)

    def forget_model(self) -> None:
        """The next call opens it again."""
        if self._mirror:
            self._mirror.close()
            self._mirror = None

    def close(self) -> None:
        """Closes the model and fetches the tensors that the workers have stored. Raises TensorsLost."""
        self.forget_model()
        self.stored.fetch_all()

    def pack(self, call: ModelCall) -> PackedCall:
        """Packs the call now, because the hooks and edits that apply to it may be gone by the time it is sent."""
        if self._mirror and self._watches_first and self._mirror.weights_changed():
            self.forget_model()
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
        state = self.mirror.pack_state(options, latents, invocation, self._kept, changing)
        window = getattr(options.get("context_window"), "index_list", None)
        name = repr([options.get("uuids"), [x.shape for x in latents], window, _skipped_blocks(options)])
        tokens = self.remote.job.works[0].tokens * latents[0][0].numel() // self._values
        return PackedCall(Branch(state.parcel, name, self._hooks()), state, max(1, tokens), len(latents[0]))

    @property
    def _watches_first(self) -> bool:
        """Whether to check the weights before a forward, not during it: a discarded one may spoil stored tensors."""
        return self._weights_change or bool(self.stored.keys)

    def _hooks(self) -> tuple[tuple[str, float], ...]:
        patcher = self._patcher
        found = []
        for hook in patcher.current_hooks.hooks if patcher.current_hooks else ():
            if patches := patcher.hook_patches.get(hook.hook_ref):
                key = self.mirror.deliver(f"hook {patcher.patches_uuid} {id(hook.hook_ref)}", "a hook LoRA", patches)
                found.append((key, float(hook.strength)))
        if found and self.remote.run.plan.placement == "shard":
            raise Trouble("hook LoRAs cannot change sharded weights. Set weights to replicate or offload")
        return tuple(found)

    def send_one(self, call: PackedCall, wanted: Layout | None) -> Output:
        """What the forward changes is then changed in ComfyUI's own objects, or UnsendableChange is raised."""
        layout = self.remote.last_layout if self.stored.keys else wanted
        layout = layout or self._layout_for([call])
        replies = self._forward([call], layout)
        for unsendable in filter(None, (reply.unsendable for reply in replies)):
            raise UnsendableChange(unsendable)
        writes = replies[layout.ranks[0]].writes
        if self.mirror.writes_matter(writes, call.state):
            self.mirror.apply(writes, call.state, self.stored.stand_in, self._undo)
        self.remote.count(layout, replies)
        return self._outputs(replies)[0]

    def send_together(
        self, calls: Sequence[PackedCall], in_parts: Layout | None = None, abridged: bool = False
    ) -> list[Output]:
        """With `in_parts`, the calls hold the parts of each batch one after another, for that layout.

        An abridged forward runs only the first block of each kind, and is not counted.
        """
        outputs = dict[PackedCall, Output]()
        done = []
        for group in [calls] if in_parts else _rounds(calls, len(self.remote.run.budgets)):
            layout = in_parts or self._layout_for(group)
            replies = self._forward(group, layout, abridged)
            if any(reply.unsendable or self.mirror.writes_matter(reply.writes, group[0].state) for reply in replies):
                raise CallsChangedState
            outputs |= zip(group, self._outputs(replies), strict=True)
            done.append((layout, replies))
        for layout, replies in () if abridged else done:
            self.remote.count(layout, replies)
        return [outputs[call] for call in calls]

    def _layout_for(self, calls: Sequence[PackedCall]) -> Layout:
        planned = self.remote.job.works[0]
        return self.remote.layout(replace(planned, tokens=calls[0].tokens, branches=len(calls), batch=calls[0].batch))

    def _forward(self, calls: Sequence[PackedCall], layout: Layout, abridged: bool = False) -> list[Forwarded]:
        keep, drop = self._kept.changes()
        branches = [call.branch for call in calls]
        compiling = self.compile_options is not None
        kept = self.remote.kept
        forward = Forward(layout, branches, keep, drop, self.stored.keys, read_flags(), compiling, kept, abridged)
        changed = None if self._watches_first else _WATCHING.submit(self.mirror.weights_changed)
        try:
            replies = self.remote.forward(forward)
        except Trouble:
            self._check(changed)  # the forward may have failed for that
            raise
        self._check(changed)
        return replies

    def _check(self, weights_changed: Future[bool] | None) -> None:
        if weights_changed and weights_changed.result():
            self._weights_change = True
            raise WeightsChanged

    def _outputs(self, replies: Sequence[Forwarded]) -> list[Output]:
        outputs = {number: output for reply in replies for number, output in reply.outputs.items()}
        ordered = [outputs[number] for number in range(len(outputs))]
        return tree_map_only(Tensor, lambda output: output.to(self._patcher.load_device), ordered)


def _for_the_workers(options: Options, wrappers_have_run: bool) -> Options:
    """Without what only ComfyUI's process runs and reads. The model's own wrappers may be among that, or not."""
    unsent = set(_SAMPLERS_WRAPPERS)
    if not wrappers_have_run and any(options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}).values()):
        unsent.remove(WrappersMP.DIFFUSION_MODEL)
    unread = ("callbacks", "easycache") if WrappersMP.DIFFUSION_MODEL in unsent else ("callbacks",)
    sent = {name: value for name, value in options.items() if name not in unread}
    sent["wrappers"] = {kind: found for kind, found in options.get("wrappers", {}).items() if kind not in unsent}
    return sent


def _rounds(calls: Sequence[PackedCall], ranks: int) -> Iterator[Sequence[PackedCall]]:
    """Calls of about one size go together, in numbers that leave no rank idle. Those left over then share the ranks."""
    waiting = sorted(calls, key=lambda call: -call.tokens)
    while waiting:
        alike = sum(call.tokens >= _ALIKE * waiting[0].tokens for call in waiting)
        count = alike - alike % ranks or alike
        yield waiting[:count]
        waiting = waiting[count:]


def _skipped_blocks(options: Options) -> list[list[tuple[str, int]]]:
    """Guidance that skips layers calls the model again with the same conditioning."""
    return [list(blocks) for blocks in options.get("patches_replace", {}).values()]
