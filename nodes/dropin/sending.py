"""Turns ComfyUI's calls of its diffusion model into calls to the workers, and their replies into its results."""

import logging
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...parallel.client.dropin import RemoteModel, Trouble
from ...parallel.common.layout import Layout
from ...parallel.common.loose import Function, Keywords, Options, Positionals
from ...parallel.common.messages import Branch, Forward, Parcel
from ...parallel.common.patcher import Edit, Patcher
from ...parallel.common.switches import read_switches
from .foreign import edits_to_code, edits_to_layers
from .packing import Kept, Packer

log = logging.getLogger(__name__)

_SAMPLERS_OWN = ("callbacks", "easycache")  # options that only wrappers in ComfyUI's process read
_SAMPLERS_WRAPPERS = frozenset(value for name, value in vars(WrappersMP).items() if name.isupper())
_WEIGHT_PATCHES = ("patches", "weight_wrapper_patches", "force_cast_weights")  # attributes of the patcher
_ALIKE = 0.8  # of the largest call's tokens

Output = Tensor | list[Tensor]


class StateChanged(Exception):
    """The forward has left something behind on the workers, where ComfyUI's side cannot read it."""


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
class Packed:
    """A call that is ready to send, with its size."""

    branch: Branch
    tokens: int
    batch: int


@contextmanager
def _packing(what: str) -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError, RecursionError) as error:
        log.info("Packing %s failed: %s", what, error)
        raise Trouble(f"{what} holds something that cannot be sent to another process", "patch") from error


def _pack_alone(what: str, value: Any) -> Parcel:
    with _packing(what):
        packer = Packer()
        parcel = packer.pack(value)
        if packer.helpers:
            raise pickle.PicklingError("it holds on to another model")
    return parcel


class Sender:
    """For one run of a sampler."""

    def __init__(self, remote: RemoteModel, patcher: Patcher, layers: dict[str, nn.Module], values: int) -> None:
        """`layers` are the model's modules without object patches. An item of the planned latent has `values`."""
        self.remote, self._patcher, self._layers = remote, patcher, layers
        self.compile_options = patcher.model_options.get("torch_compile_kwargs")
        if self.compile_options is None and remote.run.parallel.compile:
            self.compile_options = {}
        self.edits: list[Edit] = []
        self.step_layout: Layout | None = None  # for all calls of the present step, if they go one by one
        self._kept, self._values = Kept(), values

    def place(self) -> None:
        patches = {name: getattr(self._patcher, name) for name in _WEIGHT_PATCHES}
        key = f"patches {self._patcher.patches_uuid if any(patches.values()) else None}"
        self.remote.deliver(key, lambda: _pack_alone("a LoRA or another change to its weights", patches))
        self.remote.place(key, _pack_alone("a node pack's change to ComfyUI's code", edits_to_code(self._layers)))

    def look_for_edits(self) -> None:
        """Object patches, and whatever else nodes have set on the model or on the code that it runs."""
        self.edits = [*edits_to_code(self._layers), *edits_to_layers(self._layers, self.remote.settings)]
        patched = self._patcher.object_patches
        if self.edits or any(path.startswith("diffusion_model") for path in patched):
            for path, value in patched.items():
                owner, _, name = path.rpartition(".")
                self.edits.append((self._patcher.get_model_object(owner) if owner else self._layers[""], name, value))

    def pack(self, call: ModelCall) -> Packed:
        """At once, for the hooks and the edits that are on now may not be by the time that the branch is sent."""
        options = {name: value for name, value in call.options.items() if name not in _SAMPLERS_OWN}
        wrappers = options.get("wrappers", {}).items()
        options["wrappers"] = {kind: found for kind, found in wrappers if kind not in _SAMPLERS_WRAPPERS}
        device, original = self._patcher.load_device, call.options
        invocation = {
            "function": call.function,
            "args": [options if value is original else value for value in call.args],
            "kwargs": {name: options if value is original else value for name, value in call.kwargs.items()},
            "options": options,
            "edits": self.edits,
            "compile_options": self.compile_options,
            "autocast": torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
        }
        latents = tree_leaves(call.args[0])
        packer = Packer(self._layers, device, self._kept)
        packer.changing = set(map(id, tree_leaves([latents, call.kwargs.get("control")])))
        with _packing("one of its patches"):
            parcel = packer.pack(invocation)
        for key, helper in packer.helpers.items():
            self.remote.deliver(key, partial(_pack_alone, "a model that one of its patches runs", helper))
        window = getattr(options.get("context_window"), "index_list", None)
        name = repr([options.get("uuids"), [x.shape for x in latents], window, _skipped_blocks(options)])
        branch = Branch(parcel, name, self._hooks(), tuple(packer.helpers), packer.has_foreign_code)
        tokens = self.remote.job.works[0].tokens * latents[0][0].numel() // self._values
        return Packed(branch, max(1, tokens), len(latents[0]))

    def _hooks(self) -> tuple[tuple[str, float], ...]:
        patcher, found = self._patcher, []
        for hook in patcher.current_hooks.hooks if patcher.current_hooks else ():
            if patches := patcher.hook_patches.get(hook.hook_ref):
                key = f"hook {patcher.patches_uuid} {id(hook.hook_ref)}"
                self.remote.deliver(key, partial(_pack_alone, "a hook LoRA", patches))
                found.append((key, float(hook.strength)))
        if found and self.remote.run.plan.placement == "shard":
            raise Trouble("hook LoRAs cannot change sharded weights. Set weights to replicate or offload")
        return tuple(found)

    def send(self, calls: Sequence[Packed], in_parts: Layout | None = None) -> list[Output]:
        """With `in_parts`, the calls hold the parts of each batch one after another, for that layout."""
        if layout := in_parts or self.step_layout:
            return self._forward(calls, layout)
        planned, outputs = self.remote.job.works[0], dict[Packed, Output]()
        for group in _rounds(calls, len(self.remote.run.budgets)):
            work = replace(planned, tokens=group[0].tokens, branches=len(group), batch=group[0].batch)
            outputs |= zip(group, self._forward(group, self.remote.layout(work)), strict=True)
        return [outputs[call] for call in calls]

    def _forward(self, calls: Sequence[Packed], layout: Layout) -> list[Output]:
        keep, drop = self._kept.changes()
        branches, compiling = [call.branch for call in calls], self.compile_options is not None
        replies = self.remote.forward(Forward(layout, branches, keep, drop, read_switches(), compiling))
        if any(reply.changed_state for reply in replies):
            raise StateChanged
        outputs = {number: output for reply in replies for number, output in reply.outputs.items()}
        ordered = [outputs[number] for number in range(len(branches))]
        return tree_map_only(Tensor, lambda output: output.to(self._patcher.load_device), ordered)


def _rounds(calls: Sequence[Packed], ranks: int) -> Iterator[Sequence[Packed]]:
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
