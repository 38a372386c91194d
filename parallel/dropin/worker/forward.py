"""Runs one forward of a model on this rank's tokens, with all that surrounds each of its blocks."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...common.aliases import Function, Keywords, Options, Positionals
from ...common.closeness import ROUGH, rounding_of
from ...common.heap import paused_collector
from ...common.survey import outline
from ...common.swapping import swapped
from ...context.compiling import Compiler
from ...context.exchange import Team
from ...context.split.model import ForwardKind, Layer, Outputs, Splitter, Tally
from ...context.split.recipe import tensors_in
from ...context.split.tensor import Split, gathered
from ...context.step_cache import BlockPlace
from ...pool.worker.rank import Rank
from ..changes.code import Edit, describe
from ..changes.contents import CALL_OVERRIDE, LayerHolder, is_sent
from ..changes.snapshots import Snapshot
from ..changes.writes import Description
from . import free_memory, kernels, streaming
from .block_cache import BlockCache, cached_places
from .block_guard import OVERRIDE, BlockCode, BlockGuard, without_patches
from .meeting import Meeting
from .overrides import Override, OverrideKind
from .received import ReceivedObjects, UnpackedCall
from .worker_model import WorkerModel


@dataclass(frozen=True)
class Invocation:
    """What parallel/dropin/client/sampler/sending.py packs for a branch."""

    function: Function | None  # None stands for the whole diffusion model
    args: Positionals
    kwargs: Keywords
    options: Options  # the transformer_options among those
    compile_options: Keywords | None
    autocast: torch.dtype | None


@dataclass(frozen=True)
class Outcome:
    output: Tensor | list[Tensor]
    tally: Tally
    gathers: int
    writes: list[Description] = field(default_factory=list)
    unsendable: str = ""


@dataclass
class _Abridging:
    """Runs only the first block of each kind and size. Any other gives what the last one of that size gave."""

    _done: set[Hashable] = field(default_factory=set)
    _latest: dict[Hashable, Outputs] = field(default_factory=dict)

    def block(self, size: Hashable, kind: Hashable, run: Callable[[], Outputs]) -> Outputs:
        if (size, kind) not in self._done:
            self._done.add((size, kind))
            self._latest[size] = run()
        return tree_map_only(Tensor, torch.clone, self._latest[size])


@dataclass(frozen=True)
class _ForwardState:
    """During a forward, outside its blocks."""

    meeting: Meeting
    cache: BlockCache | None
    abridging: _Abridging | None
    guard: BlockGuard | None  # if a patch's code runs in this forward, and its blocks may take the shortcut


class ForwardRunner:
    def __init__(self, model: WorkerModel, rank: Rank) -> None:
        self.model = model
        self._device = rank.device
        self._unused: set[str] = set()  # the names of numbers on a block that its code never reads, such as its place
        self.splitter = Splitter(model.patcher.model.diffusion_model, self._prepare_linear, self._is_setting)
        self.compiler = Compiler(rank.device)
        self._blocks: dict[nn.Module, BlockCode] = {}
        self._as_sent: dict[nn.Module, Snapshot] = {}  # each block, in this run
        self._digest = ""
        self._places: dict[str, BlockPlace] = {}
        self._in_blocks: set[int] = set()
        self._now: _ForwardState | None = None
        self._compile_options: Keywords | None = None

    def survey(self) -> None:
        """Call it once the layers have their attributes, which may have changed their classes."""
        model = self.model
        self._as_sent = {}
        if model.digest == self._digest:
            return
        self._digest = model.digest
        self._places = cached_places(model.blocks)
        self._survey_blocks()
        self.splitter.survey()
        for layer in model.layers:
            vars(layer).pop(CALL_OVERRIDE, None)
        for number, (name, block) in enumerate(model.blocks):
            vars(block)[CALL_OVERRIDE] = partial(self._block, number, name, block)

    def _survey_blocks(self) -> None:
        layers = {block: list(block.modules()) for _, block in self.model.blocks}
        kinds = {block: frozenset(map(type, members)) for block, members in layers.items()}
        code = {classes: BlockCode(classes) for classes in set(kinds.values())}
        self._blocks = {block: code[kinds[block]] for block in layers}
        self._in_blocks = {id(layer) for members in layers.values() for layer in members}
        numbers = {name for block in layers for name, value in vars(block).items() if type(value) is int}
        self._unused = numbers.difference(*(own.names for own in code.values()))

    def _is_setting(self, name: str) -> bool:
        return is_sent(name) and name not in self._unused

    def run(
        self,
        unpacked: UnpackedCall,
        received: ReceivedObjects,
        meeting: Meeting,
        cache: BlockCache | None,
        abridged: bool,
    ) -> Outcome:
        call = Invocation(options=unpacked.options, **unpacked.rest)
        scope = meeting.scope
        scope.gathers = 0
        splitting = scope.team.context.size > 1
        batch = len(tensors_in(call.args[:1])[0])
        scope.items = batch if scope.team.layout.by_items and batch % scope.team.context.size == 0 else 0
        self.splitter.layers_edited = any(map(_edits_layer_code, unpacked.edits))
        override = None
        if splitting and OVERRIDE in call.options:
            override = Override(call.options[OVERRIDE], scope, OverrideKind(kernels.CHOICES.override))
            call.options[OVERRIDE] = override
        kind = self._kind_of_forward(call, unpacked, received, scope.team) if splitting and not abridged else None
        has_any_patch = unpacked.has_foreign_code or call.options.get("patches") or call.options.get("patches_replace")
        if call.compile_options is not None:
            self.compiler.begin_forward(None if has_any_patch or cache else self.model.fixed_weights)
        with ExitStack() as stack:
            if kind and (has_any_patch or cache or call.autocast or call.compile_options is not None):
                kind = replace(kind, turns=1)  # a block's end must run as its beginning did
            tally = stack.enter_context(self.splitter.running(scope if splitting else None, kind))
            stack.enter_context(free_memory.agreeing(self.splitter))
            guard = self._guard() if has_any_patch and kind and kind.setting is not None else None
            now = _ForwardState(meeting, cache, _Abridging() if abridged else None, guard)
            stack.enter_context(self._running(now, call.compile_options))
            in_turns = kind and kind.turns > 1
            call.options["prefetch_dynamic_vbars"] = self.model.patcher.is_dynamic() and not (
                self.model.shards or in_turns
            )
            if call.autocast:
                stack.enter_context(torch.autocast(self._device.type, call.autocast))
            function = call.function or self.model.patcher.model.diffusion_model
            output = tree_map_only(Split, gathered, function(*call.args, **call.kwargs))
        kernels.CHOICES.override = override.kind if override else kernels.CHOICES.override
        if not isinstance(output, Tensor):
            output = list(output)
            if not all(isinstance(item, Tensor) for item in output):
                raise TypeError("the model's result is not made of tensors")
        return Outcome(output, tally, scope.gathers)

    def _guard(self) -> BlockGuard:
        for block in self._blocks.keys() - self._as_sent.keys():
            self._as_sent[block] = Snapshot(enumerate(map(LayerHolder, block.modules())))
        return BlockGuard(self._blocks, self._as_sent)

    def _kind_of_forward(
        self, call: Invocation, unpacked: UnpackedCall, received: ReceivedObjects, team: Team
    ) -> ForwardKind:
        """Describes the forward for the splitter. All ranks must come to the same description."""
        options = call.options
        layout = team.layout
        picture = _shapes(call.args[:1])  # a prompt of another length needs new trials, but no new proof
        edits = tuple(f"{name} {describe(value)}" for _, name, value in unpacked.edits)
        kernel = getattr(kernels.CHOICES.kernel, "__name__", ""), OVERRIDE in options
        may_differ = unpacked.blocks_run_node_code or not self._in_blocks.isdisjoint(map(id, unpacked.changed))
        may_differ = may_differ or OVERRIDE in options
        products_differ = bool(team.agree([self.model.lacks_products])[0])
        rough = products_differ or layout.narrow or (layout.ring > 1 and (kernels.is_rough() or OVERRIDE in options))
        rounding = rounding_of(call.autocast or self.model.patcher.model.get_dtype_inference())
        return ForwardKind(
            key=(self._digest, picture, call.autocast, edits, kernel),
            setting=None if may_differ else (_shapes([call.args, call.kwargs]), outline(options)),
            tolerance=ROUGH if rough else rounding,
            room=self.model.room,
            checking=partial(self._checking, unpacked, received),
            products_differ=products_differ,
            turns=1 if products_differ or self.model.shards else layout.turns,
            repeating=self._repeating,
        )

    @contextmanager
    def _checking(
        self, unpacked: UnpackedCall, received: ReceivedObjects, block: nn.Module, arguments: Positionals
    ) -> Iterator[list[int]]:
        """Around a run of a block that is thrown away. It is not compiled, for a graph has its place in a forward."""
        streaming.drop_prefetched(block)
        with (
            self._repeating(block),
            received.undoing(unpacked, [block, arguments]) as undone,
            swapped(self, "_compile_options", None),
        ):
            yield undone

    def _repeating(self, block: nn.Module) -> streaming.FirstCalls:
        return streaming.FirstCalls(block.modules() if self.model.patcher.patches else ())

    @contextmanager
    def _running(self, now: _ForwardState, compile_options: Keywords | None) -> Iterator[None]:
        self._now = now
        self._compile_options = None if now.abridging else compile_options
        try:
            with paused_collector():
                yield
        finally:
            self._now = None

    def _block(self, number: int, name: str, block: nn.Module, *args: Any, **kwargs: Any) -> Outputs:
        now = self._now
        arguments = (*args, *kwargs.values())
        if now is None:  # one block calls another
            return block._call_impl(*args, **kwargs)
        run = partial(self._run_block, now, number, name, block, args, kwargs)
        if now.abridging is None:
            return run()
        size = type(block), *(x.shape for x in tensors_in(arguments))
        return now.abridging.block(size, self.splitter.rough_kinds.get(block), run)

    def _run_block(
        self, now: _ForwardState, number: int, name: str, block: nn.Module, args: Positionals, kwargs: Keywords
    ) -> Outputs:
        shards = self.model.shards
        is_touched = bool(now.guard and not now.guard.is_untouched(block, (*args, *kwargs.values())))
        is_touched = now.meeting.before(number, is_touched)
        self.splitter.around_shortcut = None if is_touched else without_patches if now.guard else nullcontext
        run = partial(self.splitter.block, block, self._compiled_if_asked(block, block._call_impl), args, kwargs)
        self._now = None
        try:
            with shards.present(number) if shards else nullcontext():
                if now.cache and name in self._places:
                    return now.cache.block(self._places[name], run, (*args, *kwargs.values()), now.meeting.scope.team)
                return run()
        finally:
            self._now = now

    def _prepare_linear(self, layer: nn.Module, forward: Layer, x: Split) -> Layer:
        """The compiler cannot see through a split tensor, so a block without a shortcut compiles these alone."""
        return kernels.with_agreed_scale(layer, self._compiled_if_asked(layer, forward, {"mode": "default"}), x)

    def _compiled_if_asked(self, module: nn.Module, call: Function, otherwise: Keywords | None = None) -> Function:
        """`otherwise` are the options to use if the user has given none."""
        options = self._compile_options
        if options is None:
            return call
        if options.get("backend") == "cudagraphs":  # it would capture the exchange too
            options = {}
        if options and self.splitter.scope:
            options = options | {"fullgraph": False}  # the exchange for a kernel that we do not know breaks the graph
        return self.compiler.compiled(module, call, options or otherwise)


def _edits_layer_code(edit: Edit) -> bool:
    """Whether the edit replaces code that a single layer may run, such as torch's, and not a model's own."""
    owner, _, value = edit
    module = owner.__module__ if isinstance(owner, type) else owner.__name__
    return callable(value) and not module.startswith("comfy.ldm")


def _shapes(arguments: Any) -> tuple[torch.Size, ...]:
    return tuple(leaf.shape for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
