"""Where a model's tokens are cut: as they enter a block, and at any linear layer inside one that gets them whole.

Linear layers then run their own forward on plain rows, so whatever product they use on one GPU they use here too.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...common.loose import Function, Keywords, Positionals
from ...common.survey import find_blocks, is_linear, settings, structure
from .shortcut import Shortcuts, Work
from .tensor import Scope, Split, call_with, cut, on_rows, settled

_FEW_KINDS = 4  # each kind of block runs once more, to try its shortcut
_MAX_SETTINGS = 64
_SHORT = 16  # a stream this many times shorter than the longest is not worth cutting
Outputs = Tensor | Sequence["Outputs"] | None  # of a block
Layer = Callable[[Tensor], Tensor]


@dataclass
class Tally:
    """Of one forward."""

    picture: int = 0  # the tokens of the longest stream that has come first among a block's
    tokens: int = 0  # this rank's, of those
    longest: int = 0  # of any stream
    done: int = 0  # multiplications in linear layers, on this rank
    whole: int = 0  # and on one GPU
    shortcuts: int = 0  # blocks that took one


def _token_axes(x: Tensor) -> tuple[int, int]:
    """All between the batch and the width. Some models have no batch."""
    return (1, x.ndim - 1) if x.ndim > 2 else (0, 1)


def _token_count(x: Tensor) -> int:
    start, stop = _token_axes(x)
    return x.shape[start:stop].numel()


def _worth_sharing(stream: Tensor, first: Tensor, scope: Scope) -> bool:
    """A short stream of its own width, such as LTX-2's sound, would cost more in exchanges than it does whole."""
    aside = stream.shape[-1] != first.shape[-1] and _token_count(stream) < _token_count(first) // _SHORT
    return not aside and _token_count(stream) >= len(scope.seat.shares)


def _treats_tokens_alone(layer: nn.Module) -> bool:
    """These would run by their rules too, but a forward has hundreds, and this way takes the host less time."""
    if not type(layer).__module__.startswith(("torch.nn.", "comfy.ops")):
        return False
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return len(layer.normalized_shape) == 1
    return isinstance(layer, nn.GELU)


def _class_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Looked up at each call, for a node pack may replace it."""
    return type(layer).forward(layer, *args, **kwargs)


def _on_own_rows(forward: Layer, x: Tensor) -> Tensor:
    return on_rows(forward, x) if type(x) is Split else forward(x)


class Splitter:
    def __init__(self, model: nn.Module, prepare: Callable[[nn.Module, Layer, Split], Layer]) -> None:
        """`prepare` gets a linear layer, its forward and its split input, and gives what to run on the rows."""
        self.scope: Scope | None = None
        self.tally, self._prepare = Tally(), prepare
        self._stream_ndim = 0  # inside a block
        self._entries: dict[nn.Module, tuple[list[str], set[int]]] = {}
        blocks = [block for _, block in find_blocks(model)]
        self._in_blocks: set[nn.Module] = set().union(*(block.modules() for block in blocks))
        self._kinds = _kinds(blocks)
        self._learnt: dict[Hashable, Shortcuts] = {}  # by setting and layout, the most recently used last
        self._shortcuts: Shortcuts | None = None  # of the present forward
        for layer in model.modules():
            own_forward = vars(layer).get("forward") or partial(_class_forward, layer)
            if is_linear(layer):
                layer.forward = partial(self._linear, layer, own_forward)
            elif _treats_tokens_alone(layer):
                layer.forward = partial(_on_own_rows, own_forward)

    @contextmanager
    def running(self, scope: Scope | None, setting: Hashable = None) -> Iterator[Tally]:
        """Surrounds one forward. Without a scope nothing is cut.

        `setting` is equal for forwards whose blocks behave alike. Without one, no block takes the shortcut.
        """
        self._shortcuts = None
        if scope and setting is not None:
            key = setting, scope.team.layout
            self._shortcuts = self._learnt[key] = self._learnt.pop(key, None) or Shortcuts()
            self._shortcuts.agree(scope.team)
            for oldest in list(self._learnt)[:-_MAX_SETTINGS]:
                del self._learnt[oldest]
        self.scope, self.tally, self._stream_ndim = scope, Tally(), 0
        try:
            yield self.tally
        finally:
            self.scope = None

    def block(self, block: nn.Module, on_plain: Function, args: Positionals, kwargs: Keywords) -> Outputs:
        """Calls a block with its streams cut. They are its first two arguments, if those look like tokens.

        `on_plain` stands for the block where it gets plain tensors.
        """
        names, widths = self._entry(block)
        positional, keywords = list(args), dict(kwargs)
        copies: list[tuple[Tensor, Split]] = []
        streams: list[Tensor] = []
        outer_ndim, self._stream_ndim = self._stream_ndim, 0

        def enter(x: Any) -> Any:
            if type(x) in (tuple, list):
                return type(x)(map(enter, x))
            if not isinstance(x, Tensor) or x.ndim < 2 or x.shape[-1] not in widths:
                return x
            self._stream_ndim = self._stream_ndim or x.ndim
            if x.ndim != self._stream_ndim:
                return x
            x = settled(x)
            streams.append(x)
            if self.scope and not isinstance(x, Split) and _worth_sharing(x, streams[0], self.scope):
                copies.append((x, cut(x, *_token_axes(x), self.scope)))
                x = copies[-1][1]
            self._count_tokens(x, first=len(streams) == 1)
            return x

        for place, name in enumerate(names):
            if place < len(positional):
                positional[place] = enter(positional[place])
            elif name in keywords:
                keywords[name] = enter(keywords[name])
        self._stream_ndim = self._stream_ndim or 3
        result = self._call(_Ways(self, block, on_plain, tuple(keywords)), (*positional, *keywords.values()))
        self._stream_ndim = outer_ndim
        for original, copy in copies:
            if copy.written:  # the caller may still hold the original, and expect the block's writes in it
                original.copy_(copy)
        return result

    def _call(self, ways: "_Ways", arguments: Positionals) -> Outputs:
        if self.scope is None:
            return ways.on_plain_tensors(ways.on_plain, arguments, self.tally)
        if self._shortcuts is None or ways.block not in self._kinds:
            return ways.split(arguments)
        kind = self._kinds[ways.block], ways.keywords
        return self._shortcuts.run(kind, ways, arguments, self.scope)

    def _entry(self, block: nn.Module) -> tuple[list[str], set[int]]:
        if block not in self._entries:
            names = list(inspect.signature(type(block).forward).parameters)[1:3]
            self._entries[block] = names, {vars(layer)["in_features"] for layer in block.modules() if is_linear(layer)}
        return self._entries[block]

    def _count_tokens(self, x: Tensor, first: bool) -> None:
        count = _token_count(x)
        self.tally.longest = max(self.tally.longest, count)
        if first and count > self.tally.picture:
            own = x.local.numel() * count // x.numel() if isinstance(x, Split) else count
            self.tally.picture, self.tally.tokens = count, own

    def _linear(self, layer: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling() or len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return forward(*args, **kwargs)
        x = settled(args[0])
        if self.scope and not isinstance(x, Split) and self._worth_cutting(layer, x, self.scope):
            x = cut(x, *_token_axes(x), self.scope)
        outputs = vars(layer)["out_features"]
        work = x.numel() * outputs
        self.tally.whole += work
        if not isinstance(x, Split):
            self.tally.done += work
            return forward(x)
        self.tally.done += x.local.numel() * outputs if x.form.rows.stop < len(x.form.shape) else work
        return on_rows(self._prepare(layer, forward, x), x)

    def _worth_cutting(self, layer: nn.Module, x: Tensor, scope: Scope) -> bool:
        """Some models enter their blocks by other methods than `forward`, so a block's layers always count."""
        inside = self._stream_ndim or layer in self._in_blocks
        if not inside or x.ndim < min(3, self._stream_ndim or 3):
            return False
        return _token_count(x) >= max(4 * len(scope.seat.shares), self.tally.longest // _SHORT)


def _kinds(blocks: Sequence[nn.Module]) -> dict[nn.Module, int]:
    """A number for each block, equal for those of the same layers and settings. Empty if too few are alike."""
    numbers: dict[str, int] = {}
    kinds = {}
    for block in blocks:
        description = repr([type(block), structure(block), settings(block)])
        kinds[block] = numbers.setdefault(description, len(numbers))
    return kinds if len(numbers) <= max(_FEW_KINDS, len(blocks) // _FEW_KINDS) else {}


@dataclass
class _Ways:
    """Runs one block for the shortcuts, and keeps the splitter's count of the work right."""

    splitter: Splitter
    block: nn.Module
    on_plain: Function
    keywords: tuple[str, ...]  # the names of the last arguments
    _whole: int = 0  # the linear layers' work on one GPU

    def split(self, arguments: Positionals) -> Outputs:
        tally = self.splitter.tally
        before = tally.whole
        result = call_with(self.block._call_impl, arguments, self.keywords)
        self._whole = tally.whole - before
        return result

    def trial(self, arguments: Positionals) -> tuple[Outputs, Work]:
        tally = Tally()
        return self.on_plain_tensors(self.block._call_impl, arguments, tally), Work(tally.done, self._whole)

    def plain(self, arguments: Positionals, work: Work) -> Outputs:
        tally = self.splitter.tally
        tally.done += work.done
        tally.whole += work.whole
        tally.shortcuts += 1
        return self.on_plain_tensors(self.on_plain, arguments, Tally())

    def on_plain_tensors(self, block: Function, arguments: Positionals, tally: Tally) -> Outputs:
        splitter = self.splitter
        before = splitter.scope, splitter.tally
        splitter.scope, splitter.tally = None, tally
        try:
            return call_with(block, arguments, self.keywords)
        finally:
            splitter.scope, splitter.tally = before
