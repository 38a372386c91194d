"""Runs one forward of a held model on this rank's tokens, with all that surrounds each of its blocks."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...common.loose import Function, Keywords, Options, Positionals
from ...common.patcher import Edit
from ...common.survey import outline
from ...context.exchange import Team
from ...context.split.attention import scaled_dot_product_attention
from ...context.split.model import Layer, Outputs, Splitter, Tally
from ...context.split.tensor import Scope, Split, gathered
from . import kernels
from .block_cache import BlockCache, cached_places
from .held import Held
from .meeting import Meeting
from .unpacking import Fingerprint, edited

_NOT_STATE = frozenset([*vars(nn.Module()), "_compiled_call_impl"])
_OVERRIDE = "optimized_attention_override"


@dataclass(frozen=True)
class Invocation:
    """What nodes/dropin/sending.py packs for a branch."""

    function: Function | None  # None stands for the whole diffusion model
    args: Positionals
    kwargs: Keywords
    options: Options  # the transformer_options among those
    edits: list[Edit]
    compile_options: Keywords | None
    autocast: torch.dtype | None


@dataclass(frozen=True)
class Company:
    """The other ranks, as one forward needs them."""

    team: Team
    meeting: Meeting


@dataclass(frozen=True)
class Outcome:
    output: Tensor | list[Tensor]
    tally: Tally
    gathers: int
    changed_state: bool


class Runner:
    def __init__(self, held: Held, device: torch.device, tick: Callable[[], None]) -> None:
        self.held, self._device, self._tick = held, device, tick
        self._splitter = Splitter(held.layers["diffusion_model"], self._prepare_linear)
        self._places = cached_places(held.blocks)
        self._compiled: dict[tuple[nn.Module, str], Function] = {}
        self._now: tuple[Company, BlockCache | None] | None = None  # during a forward, outside its blocks
        self._compile_options: Keywords | None = None
        for number, (name, block) in enumerate(held.blocks):
            block._compiled_call_impl = partial(self._block, number, name, block)  # torch calls it if it is set

    def run(self, call: Invocation, company: Company, cache: BlockCache | None, watch_layers: bool) -> Outcome:
        scope = Scope(company.team, scaled_dot_product_attention)
        splitting = company.team.context.size > 1
        patches = *call.options.values(), *(value for _, _, value in call.edits)
        call.options["prefetch_dynamic_vbars"] = self.held.patcher.is_dynamic()
        if splitting and _OVERRIDE in call.options:
            (is_kernel,) = company.team.agree([kernels.CHOICES.override_is_kernel])
            kernels.CHOICES.override_is_kernel = bool(is_kernel)
            call.options[_OVERRIDE] = kernels.guard_override(call.options[_OVERRIDE], scope)
        with ExitStack() as stack:
            stack.enter_context(edited(call.edits))
            stack.enter_context(self._running(company, cache, call.compile_options))
            splits = self._splitter.running(scope, _setting(call)) if splitting else self._splitter.running(None)
            tally = stack.enter_context(splits)
            if call.autocast:
                stack.enter_context(torch.autocast(self._device.type, call.autocast))
            before = self._state(patches, watch_layers)
            function = call.function or self.held.patcher.model.diffusion_model
            output = tree_map_only(Split, gathered, function(*call.args, **call.kwargs))
            changed = self._state(patches, watch_layers).differs_from(before)
        if not isinstance(output, Tensor):
            output = list(output)
            if not all(isinstance(item, Tensor) for item in output):
                raise TypeError("the model's result is not made of tensors")
        return Outcome(output, tally, scope.gathers, changed)

    def _state(self, patches: Positionals, watch_layers: bool) -> Fingerprint:
        """All that a forward could leave behind for ComfyUI's side: in patches, on layers, or in a generator."""
        generators = [torch.get_rng_state()]
        if self._device.type == "cuda":
            generators.append(torch.cuda.get_rng_state(self._device))
        on_layers = []
        if watch_layers:
            for name, settings in self.held.settings.items():
                own = vars(self.held.layers[name])
                on_layers.append({key: own[key] for key in own if key not in _NOT_STATE and settings.get(key) != ""})
        return Fingerprint((patches, on_layers, [state.numpy().tobytes() for state in generators]), self.held.layers)

    @contextmanager
    def _running(self, company: Company, cache: BlockCache | None, compile_options: Keywords | None) -> Iterator[None]:
        self._now, self._compile_options = (company, cache), compile_options
        gc.disable()  # a pause on one rank holds up all
        try:
            yield
        finally:
            gc.enable()
            self._now = None

    def _block(self, number: int, name: str, block: nn.Module, *args: Any, **kwargs: Any) -> Outputs:
        if self._now is None:  # one block calls another
            return block._call_impl(*args, **kwargs)
        (company, cache), now, shards = self._now, self._now, self.held.shards
        self._tick()
        company.meeting.before(number)
        run = partial(self._splitter.block, block, self._compiled_if_asked(block, block._call_impl), args, kwargs)
        self._now = None
        with shards.present(number) if shards else nullcontext():
            if cache and name in self._places:
                result = cache.block(self._places[name], run, (*args, *kwargs.values()), company.team)
            else:
                result = run()
        self._now = now
        return result

    def _prepare_linear(self, layer: nn.Module, forward: Layer, x: Split) -> Layer:
        """The compiler cannot see through a split tensor, so a block without a shortcut compiles these alone."""
        return kernels.with_agreed_scale(layer, self._compiled_if_asked(layer, forward), x)

    def _compiled_if_asked(self, module: nn.Module, call: Function) -> Function:
        options = self._compile_options
        if options is None:
            return call
        if self._splitter.scope:
            options = options | {"fullgraph": False}  # the exchange for attention breaks the graph
        key = module, repr([options.get(name) for name in ("backend", "mode", "fullgraph", "dynamic")])
        if key not in self._compiled:
            torch._dynamo.config.recompile_limit = 64  # layers share their code, and each size makes a new graph
            self._compiled[key] = torch.compile(call, **options)
        return self._compiled[key]


def _setting(call: Invocation) -> Hashable:
    """The sizes and options that could change what a block does. None if a node's code may run inside one."""
    options = call.options
    if call.edits or options.get("patches") or options.get("patches_replace") or _OVERRIDE in options:
        return None
    shapes = [leaf.shape for leaf in tree_leaves([call.args, call.kwargs]) if isinstance(leaf, Tensor)]
    return outline(options), tuple(shapes), call.autocast
