"""Where a model's tokens are cut: as they enter a block, and at any linear layer inside one that gets them whole.
A UNet's picture is cut sooner, at its convolutions (unet.py). If the scope has `items`, the batch is cut instead.

Linear layers then run their own forward on plain rows, so whatever product they use on one GPU they use here too.
"""

import inspect
import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...common.aliases import Function, Keywords, Positionals
from ...common.report import BY_A_BLOCK, BY_SAMPLES
from ...common.survey import find_blocks, is_linear, outline
from ...common.swapping import swapped
from .bare import bare
from .proof import BlockProof, SampleProof, whole_copies
from .recipe import Multiplications, tensors_in
from .rowwise import on_rows
from .shortcut import Checking, Room, Shortcuts, has_room
from .tensor import NeedsMemory, Scope, Split, call_with, cut, resolved, settled, wrap
from .turns import Unfinished
from .unet import UNet

_FEW_KINDS = 4  # each kind of block runs once more, to try its shortcut
_MAX_SETTINGS = 64
_STOCK = ("torch.nn.", "comfy.ops")  # modules
_SHORT = 16  # a stream this many times shorter than the longest is not worth cutting
Outputs = Tensor | Sequence["Outputs"] | None  # of a block
Layer = Callable[[Tensor], Tensor]


@dataclass
class Tally:
    """The tokens and the work that one forward has counted."""

    picture: int = 0  # the tokens of the longest stream that has come first among a block's
    tokens: int = 0  # this rank's, of those
    height: int = 0  # of a UNet's picture, at its first convolution
    longest: int = 0  # of any stream
    done: int = 0  # multiplications in linear layers, on this rank
    whole: int = 0  # and on one GPU
    shortcuts: int = 0  # blocks that took one
    proofs: int = 0  # blocks that were checked against their unsplit result
    proved: str = ""  # how this size has been, now or earlier: by a whole block, or by samples


def _token_axes(x: Tensor) -> tuple[int, int]:
    """All between the batch and the width. Some models have no batch."""
    return (1, x.ndim - 1) if x.ndim > 2 else (0, 1)


def _cut_axes(x: Tensor, scope: Scope) -> tuple[int, int]:
    return (0, 1) if scope.items else _token_axes(x)


def _has_items(x: Any, scope: Scope) -> bool:
    """Whether it is whole, and has one or more entries for each item of the batch that is being cut."""
    return isinstance(x, Tensor) and type(x) is not Split and x.ndim > 1 and x.numel() > 0 and len(x) % scope.items == 0


def _token_count(x: Tensor) -> int:
    start, stop = _token_axes(x)
    return x.shape[start:stop].numel()


class _CutArgument:
    """Where it can, the split tensor uses the argument's own memory. Most models hold on to that until they end."""

    def __init__(self, whole: Tensor, scope: Scope) -> None:
        self._whole = whole
        self._has_views = type(whole) is not Tensor or torch._C._storage_Use_Count(whole.untyped_storage()._cdata) > 2
        self.split = split = cut(whole, *_cut_axes(whole, scope), scope)
        take = split.form.rows.taker(tuple(whole.shape), whole.ndim)
        own = take(bare(whole)) if take and whole.is_contiguous() else None
        if own is not None and own.is_contiguous():
            split.local = own.view(-1).view(own.shape)  # with other strides, torch would compile the first block apart

    def write_back(self) -> None:
        """The caller may still hold the argument, and expect any write in it. If it can, it becomes split itself."""
        whole = self._whole
        split = self.split
        if not split.written:
            return
        is_held_by_torch = whole._use_count() > 1  # type: ignore[attr-defined]
        is_known_elsewhere = self._has_views or is_held_by_torch or bool(weakref.getweakrefs(whole))
        if split.scope.team.agree([is_known_elsewhere])[0]:
            whole.copy_(split)
        else:
            view = wrap(split.local, split.form, split.scope)
            view.root = split
            torch.utils.swap_tensors(whole, view)


def _worth_sharing(stream: Tensor, first: Tensor, scope: Scope) -> bool:
    """A short stream of its own width, such as LTX-2's sound, would cost more in exchanges than it does whole."""
    if scope.items:
        return _has_items(stream, scope)
    aside = stream.shape[-1] != first.shape[-1] and _token_count(stream) < _token_count(first) // _SHORT
    return not aside and _token_count(stream) >= len(scope.division.shares)


def _treats_tokens_alone(layer: nn.Module) -> bool:
    """Such layers run straight on this rank's rows. Their rules would work too, but take the host longer."""
    if not type(layer).__module__.startswith(_STOCK):
        return False
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return len(layer.normalized_shape) == 1
    return isinstance(layer, nn.GELU)


@lru_cache(maxsize=1024)
def _is_stock(forward: Function) -> bool:
    """Whether torch or ComfyUI has written it. A node pack's could do anything with the tokens."""
    return getattr(forward, "__globals__", {}).get("__name__", "").startswith(_STOCK)


def _class_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Looked up at each call, for a node pack may replace it."""
    return type(layer).forward(layer, *args, **kwargs)


def _for_each(function: Function, value: Any) -> Any:
    """Maps over nested lists and tuples. As a recursive closure, it would keep its tensors until a collection."""
    return type(value)(_for_each(function, item) for item in value) if type(value) in (tuple, list) else function(value)


def _split_or_rows(forward: Layer, x: Split) -> Tensor:
    """A pack's linear layer gets the split tensor, unless it turns out to be a kernel."""
    try:
        return forward(x)
    except NeedsMemory:
        return on_rows(forward, x)


@dataclass(frozen=True)
class ForwardKind:
    """What the splitter must know of a forward to use what it has learnt from others."""

    key: Hashable  # equal for forwards of the same model, size and kernels
    setting: Hashable  # equal for those whose blocks also behave alike. With None, no block takes the shortcut
    tolerance: float | None = None  # what the dtype and the kernels explain. With None, nothing is proved
    room: Room = lambda: math.inf
    checking: Checking = lambda block, arguments: nullcontext()
    products_differ: bool = False  # among the ranks, so that no one of them can work out what a block should give
    turns: int = 1
    repeating: Callable[[nn.Module], AbstractContextManager] = (
        nullcontext  # around a block's run on a part but the last
    )


class Splitter:
    def __init__(
        self,
        model: nn.Module,
        prepare: Callable[[nn.Module, Layer, Split], Layer],
        is_setting: Callable[[str], bool] = lambda name: not name.startswith("_"),
    ) -> None:
        """`prepare` gets a linear layer, its forward and its split input, and gives what to run on the rows.

        `is_setting` says which of a layer's attributes may bear on what it does.
        """
        self.scope: Scope | None = None
        self.tally = Tally()
        self._model = model
        self._prepare = prepare
        self._is_setting = is_setting
        self.layers_edited = False  # whether a node has replaced code that stock layers may run
        # Makes the context for the next block's shortcut, from its arguments. None forbids the shortcut.
        self.around_shortcut: Callable[[Positionals], AbstractContextManager] | None = nullcontext
        self.is_on_the_shortcut = False
        self._stream_ndim = 0  # inside a block
        self._learnt: dict[Hashable, Shortcuts] = {}  # by occasion and layout, the most recently used last
        self._proved: dict[Hashable, str] = {}  # how each size and layout was
        self._shortcuts: Shortcuts | None = None  # of the present forward
        self._samples: SampleProof | None = None  # if that has to prove the split
        self._has_block_to_prove = False
        self.kind = ForwardKind(None, None)  # of the present forward
        self.survey()

    def survey(self) -> None:
        """Looks at the layers as they are now."""
        blocks = [block for _, block in find_blocks(self._model)]
        self._entries: dict[nn.Module, tuple[list[str], set[int]]] = {}
        self._in_blocks: set[nn.Module] = set().union(*(block.modules() for block in blocks))
        self._kinds = _kinds(blocks, lambda name, value: self._is_setting(name))
        # Many blocks differ only in a number, such as their place.
        self.rough_kinds = self._kinds or _kinds(blocks, lambda name, x: self._is_setting(name) and type(x) is not int)
        self._main_class = _main_class(blocks)
        self._forwards: dict[nn.Module, Layer] = {}  # which the layers get during a forward
        for layer in self._model.modules():
            if is_linear(layer):
                self._forwards[layer] = self.forward_of(layer)
            elif _treats_tokens_alone(layer):
                self._forwards[layer] = partial(Splitter._on_own_rows, self, layer)
        self._unet = UNet(self._model, self._in_blocks)
        self._forwards |= {layer: partial(self._convolution, layer) for layer in self._unet.convolutions}

    def forward_of(self, layer: nn.Module) -> Layer:
        """Our forward for a linear layer. A patch that has replaced the layer's forward calls it as the original."""
        # With a bound method, which is another object for each layer, the compiler would trace every block anew.
        return partial(Splitter._linear, self, layer, partial(_class_forward, layer))

    @contextmanager
    def running(self, scope: Scope | None, forward_kind: ForwardKind | None = None) -> Iterator[Tally]:
        """Gives the layers our forwards for one forward of the model. Without a scope nothing is cut."""
        self._shortcuts = self._samples = None
        self._has_block_to_prove = False
        self.scope = scope
        self.tally = tally = Tally()
        key = self._recall(forward_kind, scope) if scope and forward_kind else None
        self._stream_ndim = 0
        ours = [(vars(layer), forward) for layer, forward in self._forwards.items() if "forward" not in vars(layer)]
        for attributes, forward in ours:
            attributes["forward"] = forward
        try:
            yield tally
            if tally.proofs or (self._samples and self._samples.checked):
                self._proved[key] = BY_A_BLOCK if tally.proofs else BY_SAMPLES
            tally.proved = self._proved.get(key, "")
        finally:
            if scope:
                scope.sample_proof = None
                if isinstance(scope.unfinished, Unfinished):
                    scope.unfinished.abandon()
            self.scope = self._samples = None
            self.kind = ForwardKind(None, None)
            for attributes, forward in ours:
                if attributes.get("forward") is forward:
                    del attributes["forward"]

    def _recall(self, kind: ForwardKind, scope: Scope) -> Hashable:
        """Gives the key of the proof."""
        key = kind.key, scope.team.layout
        self.kind = kind
        if kind.tolerance is not None and scope.team.agree([key not in self._proved])[0]:
            self._samples = scope.sample_proof = SampleProof(scope, kind.tolerance)
            self._has_block_to_prove = True
        if kind.setting is not None:
            learnt = key, kind.setting
            self._shortcuts = self._learnt[learnt] = self._learnt.pop(learnt, Shortcuts(kind.room))
            self._shortcuts.agree(scope.team)
            for oldest in list(self._learnt)[:-_MAX_SETTINGS]:
                del self._learnt[oldest]
        return key

    def block(self, block: nn.Module, on_plain: Function, args: Positionals, kwargs: Keywords) -> Outputs:
        """Runs a block. `on_plain` stands for it where it gets plain tensors."""
        if not (self._has_block_to_prove and type(block) is self._main_class):
            return self._cutting(block, on_plain, args, kwargs)
        assert self.scope and self._samples and self.kind.tolerance is not None
        self._has_block_to_prove = False
        scope = self.scope
        arguments = (*args, *kwargs.values())
        expected = None
        if not self.kind.products_differ and has_room(self.kind.room, tensors_in(arguments), scope):
            ways = _BlockWays(self, block, on_plain, tuple(kwargs))
            whole = partial(ways.on_plain_tensors, block._call_impl, tally=Tally())
            copies = whole_copies(arguments, scope)
            proof = BlockProof(self.kind.tolerance, self.kind.checking, block, whole, copies, arguments)
            expected = proof.expected()
        if scope.team.agree([expected is None])[0]:
            self._samples.checks_attention = True
            return self._cutting(block, on_plain, args, kwargs)
        assert expected is not None
        result = self._cutting(block, on_plain, args, kwargs)
        proof.compare(result, expected, scope)
        self.tally.proofs += 1
        return result

    def _cutting(self, block: nn.Module, on_plain: Function, args: Positionals, kwargs: Keywords) -> Outputs:
        """Calls a block with its streams cut. They are its first two arguments, if those look like tokens.

        Where the batch is cut, so is any other argument that has an entry for each item.
        """
        names, widths = self._entry(block)
        positional = list(args)
        keywords = dict(kwargs)
        copies: list[_CutArgument] = []
        streams: list[Tensor] = []
        outer_ndim = self._stream_ndim
        self._stream_ndim = 0

        def enter(x: Any) -> Any:
            if not isinstance(x, Tensor) or x.ndim < 2 or x.shape[-1] not in widths:
                return x
            self._stream_ndim = self._stream_ndim or x.ndim
            if x.ndim != self._stream_ndim:
                return x
            x = resolved(x)
            streams.append(x)
            if self.scope and not isinstance(x, Split) and _worth_sharing(x, streams[0], self.scope):
                copies.append(_CutArgument(x, self.scope))
                x = copies[-1].split
            self._count_tokens(x, first=len(streams) == 1)
            return x

        def enter_items(x: Any) -> Any:
            if not (self.scope and _has_items(x, self.scope) and len(x) == self.scope.items):
                return x
            copies.append(_CutArgument(x, self.scope))
            return copies[-1].split

        for place, name in enumerate(names):
            if place < len(positional):
                positional[place] = _for_each(enter, positional[place])
            elif name in keywords:
                keywords[name] = _for_each(enter, keywords[name])
        self._stream_ndim = self._stream_ndim or 3
        arguments = (*positional, *keywords.values())
        if self.scope and self.scope.items:
            arguments = _for_each(enter_items, arguments)
        result = self._call(_BlockWays(self, block, on_plain, tuple(keywords)), arguments)
        self._stream_ndim = outer_ndim
        for copy in copies:
            copy.write_back()
        return result

    def _call(self, ways: "_BlockWays", arguments: Positionals) -> Outputs:
        if self.scope is None:
            return ways.on_plain_tensors(ways.on_plain, arguments, self.tally)
        if self._shortcuts is None or self.around_shortcut is None or ways.block not in self._kinds:
            return ways.split(arguments)
        kind = self._kinds[ways.block], ways.keywords
        return self._shortcuts.run(kind, ways, arguments, self.scope, self.kind.turns)

    def _entry(self, block: nn.Module) -> tuple[list[str], set[int]]:
        if block not in self._entries:
            names = list(inspect.signature(type(block).forward).parameters)[1:3]
            if self._unet.convolutions:  # its prompt is short, and would cost an exchange in every block
                names = names[:1]
            self._entries[block] = names, {vars(layer)["in_features"] for layer in block.modules() if is_linear(layer)}
        return self._entries[block]

    def _count_tokens(self, x: Tensor, first: bool) -> None:
        count = _token_count(x)
        self.tally.longest = max(self.tally.longest, count)
        if first and count > self.tally.picture:
            own = x.local.numel() * count // x.numel() if isinstance(x, Split) and not x.scope.items else count
            self.tally.picture = count
            self.tally.tokens = own

    def _is_trusted(self, layer: nn.Module) -> bool:
        """Whether the layer's code is known to treat each token alone."""
        return not self.layers_edited and _is_stock(type(layer).forward)

    def _on_own_rows(self, layer: nn.Module, x: Tensor) -> Tensor:
        forward = type(layer).forward
        if type(x) is Split and self._is_trusted(layer):
            return on_rows(partial(forward, layer), x)
        return forward(layer, x)

    def _convolution(self, layer: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = settled(x)
        if self.scope and self.scope.items:
            x = cut(x, 0, 1, self.scope) if _has_items(x, self.scope) else x
        elif self.scope and not isinstance(x, Split) and x.ndim == 4:
            self.tally.height = self.tally.height or x.shape[2]
            x = self._unet.cut(x, self.tally.height, self.scope)
        return _class_forward(layer, x, *args, **kwargs)

    def _linear(self, layer: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if (
            self.is_on_the_shortcut
            or torch.compiler.is_compiling()
            or len(args) != 1
            or kwargs
            or not isinstance(args[0], Tensor)
        ):
            return forward(*args, **kwargs)
        x = settled(args[0])
        if self.scope and not isinstance(x, Split) and self._worth_cutting(layer, x, self.scope):
            x = cut(x, *_cut_axes(x, self.scope), self.scope)
        outputs = vars(layer)["out_features"]
        work = x.numel() * outputs
        self.tally.whole += work
        if not isinstance(x, Split):
            self.tally.done += work
            return forward(x)
        self.tally.done += x.local.numel() * outputs if x.form.rows.stop < len(x.form.shape) else work
        if not self._is_trusted(layer):
            return _split_or_rows(forward, x)
        return on_rows(self._prepare(layer, forward, x), x)

    def _worth_cutting(self, layer: nn.Module, x: Tensor, scope: Scope) -> bool:
        """Some models enter their blocks by other methods than `forward`, so a block's layers always count."""
        inside = self._stream_ndim or layer in self._in_blocks
        if not inside or x.ndim < min(3, self._stream_ndim or 3):
            return False
        if scope.items:
            return _has_items(x, scope)
        return _token_count(x) >= max(4 * len(scope.division.shares), self.tally.longest // _SHORT)


def _main_class(blocks: Sequence[nn.Module]) -> type | None:
    """That of the blocks with the most weights. Others may be more in number but run in no forward, as in LTX-2."""
    weights = Counter[type]()
    for block in blocks:
        layers = [vars(layer) for layer in block.modules() if is_linear(layer)]
        weights[type(block)] += sum(layer["in_features"] * layer["out_features"] for layer in layers)
    return max(weights, key=weights.__getitem__, default=None)


def _kinds(blocks: Sequence[nn.Module], is_setting: Callable[[str, Any], bool]) -> dict[nn.Module, int]:
    """A number for each block, equal for those of the same layers and settings. Empty if too few are alike."""
    numbers: dict[Hashable, int] = {}
    kinds = {}
    for block in blocks:
        description = tuple(_describe(name, layer, is_setting) for name, layer in block.named_modules())
        kinds[block] = numbers.setdefault(description, len(numbers))
    return kinds if len(numbers) <= max(_FEW_KINDS, len(blocks) // _FEW_KINDS) else {}


def _describe(name: str, layer: nn.Module, is_setting: Callable[[str, Any], bool]) -> Positionals:
    """A stock layer treats all tokens alike whatever its settings, such as the format of its weight."""
    if not layer._modules and type(layer).__module__.startswith(_STOCK):
        return name, type(layer).__name__
    return name, type(layer), outline({key: value for key, value in vars(layer).items() if is_setting(key, value)})


@dataclass
class _BlockWays:
    """Runs one block for the shortcuts, and keeps the splitter's count of the work right."""

    splitter: Splitter
    block: nn.Module
    on_plain: Function
    keywords: tuple[str, ...]  # the names of the last arguments
    _whole: int = 0  # the linear layers' work on one GPU

    @property
    def is_compiled(self) -> bool:
        return self.on_plain != self.block._call_impl

    @contextmanager
    def checking(self, arguments: Positionals) -> Iterator[Any]:
        splitter = self.splitter
        assert splitter.scope
        with (
            splitter.kind.checking(self.block, arguments) as undone,
            swapped(splitter, "tally", replace(splitter.tally)),
            swapped(splitter.scope, "sample_proof", None),
        ):
            yield undone

    def split(self, arguments: Positionals) -> Outputs:
        tally = self.splitter.tally
        before = tally.whole
        result = call_with(self.block._call_impl, arguments, self.keywords)
        self._whole = tally.whole - before
        return result

    def trial(self, arguments: Positionals) -> tuple[Outputs, Multiplications]:
        tally = Tally()
        assert self.splitter.around_shortcut
        with self.splitter.around_shortcut(arguments):
            result = self.on_plain_tensors(self.block._call_impl, arguments, tally)
        return result, Multiplications(tally.done, self._whole)

    def count(self, work: Multiplications) -> None:
        tally = self.splitter.tally
        tally.done += work.done
        tally.whole += work.whole
        tally.shortcuts += 1

    @contextmanager
    def on_the_shortcut(self, arguments: Positionals, is_last: bool = True) -> Iterator[None]:
        splitter = self.splitter
        assert splitter.around_shortcut
        scope = splitter.scope
        splitter.scope = None
        splitter.is_on_the_shortcut = True
        try:
            with splitter.around_shortcut(arguments) if is_last else splitter.kind.repeating(self.block):
                yield
        finally:
            splitter.scope = scope
            splitter.is_on_the_shortcut = False

    def plain(self, arguments: Positionals) -> Outputs:
        return call_with(self.on_plain, arguments, self.keywords)

    def on_plain_tensors(self, block: Function, arguments: Positionals, tally: Tally) -> Outputs:
        with swapped(self.splitter, "scope", None), swapped(self.splitter, "tally", tally):
            return call_with(block, arguments, self.keywords)
