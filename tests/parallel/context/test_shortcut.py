"""A block takes the shortcut only if that gives the one-rank result, in later forwards too."""

import copy
import weakref
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from comfyui_lockstep.parallel.common.heap import paused_collector
from comfyui_lockstep.parallel.context.split.attention import DETOUR, Kernels, attend
from comfyui_lockstep.parallel.context.split.model import ForwardKind, Splitter
from comfyui_lockstep.parallel.context.split.tensor import Split, gathered
from thread_ranks import on_ranks
from torch import nn

TOKENS, WIDTH, KERNELS = 24, 8, Kernels(F.scaled_dot_product_attention)


def attention(x, keys):
    """Intercepted, as ComfyUI's is in a worker."""
    q, k = (tensor.unflatten(-1, (2, -1)).transpose(1, 2) for tensor in (x, keys))
    if DETOUR.attend:
        out = DETOUR.attend(q, k, k, None, KERNELS)
    else:
        out = attend(q, k, k, None, KERNELS, q.scope) if isinstance(q, Split) else KERNELS.plain(q, k, k, None)
    return out.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.first, self.second, self.extra = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), extra

    def forward(self, x, scale, table, prompt):
        x += attention(self.first(x), x)
        return self.second(self.extra(self, x, table, prompt) * scale)


def _first_tokens_apart(block, x, table, prompt):
    x[:, :5] *= table[0, 0]
    return x


# What a block does besides, and whether it may take the shortcut. The table is all ones in the first forward.
EXTRAS = {
    "nothing": (lambda block, x, table, prompt: x, True),
    "a table for each token": (lambda block, x, table, prompt: x * table, True),
    "a long prompt": (lambda block, x, table, prompt: attention(x, block.first(prompt)), True),
    "a table that it works out": (lambda block, x, table, prompt: x * table[:, : x.shape[1]].abs(), False),
    "the first tokens apart": (_first_tokens_apart, False),
    "the number of tokens": (lambda block, x, table, prompt: x / x.shape[1], False),
    "a mean of the tokens": (lambda block, x, table, prompt: x - (table[0, 0] - 1) * x.mean(1, True), False),
    "frames": (lambda block, x, table, prompt: (x.unflatten(1, (2, -1)) * table[:, :2, None]).flatten(1, 2), False),
    "a value": (lambda block, x, table, prompt: x if table[0, 0, 0].item() == 1 else x.cumsum(1), False),
    "an attention that we do not see": (
        lambda block, x, table, prompt: F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0],
        False,
    ),
}


@pytest.mark.parametrize("shares", [(1, 1), (1, 0.5, 0.8)])
@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("name", EXTRAS)
def test_a_block_gives_the_one_rank_result(name, shares, turns):
    extra, may = EXTRAS[name]
    torch.manual_seed(0)
    blocks = nn.ModuleList([Block(extra), Block(extra)])
    start, prompt = torch.randn(1, TOKENS, WIDTH), torch.randn(1, 17, WIDTH)
    tables = torch.ones(1, TOKENS, WIDTH), torch.randn(1, TOKENS, WIDTH)

    def forward(blocks, table, call):
        x = given = start.clone()
        for block in blocks:
            x = call(block, (x, 0.5, table, prompt))
        return gathered(x), gathered(given)

    def run(scope):
        own = copy.deepcopy(blocks)
        splitter = Splitter(own, lambda layer, forward, x: forward)
        for table in tables:
            with splitter.running(scope, ForwardKind("a size", "the same", turns=turns)) as tally:
                found = forward(own, table, lambda block, arguments: splitter.block(block, block, arguments, {}))
        return found, tally

    with torch.inference_mode():
        expected = forward(blocks, tables[1], lambda block, arguments: block(*arguments))
    for found, tally in on_ranks(shares, run):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
        assert tally.shortcuts == (2 if may else 0)
        assert tally.done < 0.7 * tally.whole


@pytest.mark.parametrize("difference", ["one has learnt nothing", "one reads a value"])
def test_ranks_that_would_choose_differently_still_make_the_same_exchanges(difference):
    torch.manual_seed(0)
    block, x = Block(EXTRAS["nothing"][0]), torch.randn(1, TOKENS, WIDTH)

    def run(scope):
        own, is_odd_one = nn.ModuleList([copy.deepcopy(block)]), scope.division.index == 1
        if is_odd_one and difference == "one reads a value":
            own[0].extra = lambda block, x, *_: x * torch.ones(()).item()
        splitter = Splitter(own, lambda layer, forward, x: forward)
        for _ in range(2):
            with splitter.running(scope, ForwardKind("a size", "the same")) as tally:
                found = gathered(splitter.block(own[0], own[0], (x.clone(), 0.5, None, None), {}))
            if is_odd_one and difference == "one has learnt nothing":
                splitter._learnt.clear()
        return found, tally.shortcuts

    with torch.inference_mode():
        expected = block(x.clone(), 0.5, None, None)
    for found, shortcuts in on_ranks((1, 1), run):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
        assert shortcuts == (difference == "one has learnt nothing")  # both then try it anew


@pytest.mark.parametrize("meddling", ["reads the result", "changes an argument", "changes the input", "raises"])
def test_a_block_in_turns_ends_as_if_at_once_whatever_the_model_does_next(meddling):
    torch.manual_seed(0)
    blocks = nn.ModuleList([Block(lambda block, x, table, prompt: x * prompt) for _ in range(3)])
    start = torch.randn(1, TOKENS, WIDTH)

    def forward(blocks, call):
        gains = torch.full((1, 1, WIDTH), 0.7)
        first = call(blocks[0], (start.clone(), 0.5, None, gains)) + 0
        second = call(blocks[1], (first, 0.5, None, gains))
        if meddling == "raises":
            raise KeyError
        changed = {"reads the result": second, "changes an argument": gains, "changes the input": first}[meddling]
        changed.mul_(3)
        return gathered(call(blocks[2], (second, 0.5, None, gains)))

    def run(scope):
        own, put_off = copy.deepcopy(blocks), []
        splitter = Splitter(own, lambda layer, forward, x: forward)

        def call(block, arguments):
            result = splitter.block(block, block, arguments, {})
            put_off.append(scope.unfinished is not None)
            return result

        for _ in range(2):  # the second needs the first one's threads
            with suppress(KeyError), splitter.running(scope, ForwardKind("a size", "the same", turns=2)):
                torch.testing.assert_close(forward(own, call), forward(blocks, lambda block, given: block(*given)))
        return put_off[-2 if meddling == "raises" else -3 :][1], scope.unfinished

    assert on_ranks((1, 1), run) == [(True, None)] * 2


def test_a_first_forward_takes_the_way_that_later_ones_do_and_none_keeps_a_blocks_input():
    block, x = Block(EXTRAS["nothing"][0]), torch.randn(1, TOKENS, WIDTH)

    def run(scope):
        own, shortcuts = nn.ModuleList([copy.deepcopy(block)]), []
        splitter = Splitter(own, lambda layer, forward, x: forward)
        for _ in range(2):
            tokens = x.clone()
            with splitter.running(scope, ForwardKind("a size", "the same")) as tally:
                splitter.block(own[0], own[0], (tokens, 0.5, None, None), {})
            shortcuts.append(tally.shortcuts)
        watched = weakref.ref(tokens)
        del tokens
        return shortcuts, watched() is None

    with paused_collector():
        assert on_ranks((1, 1), run) == [([1, 1], True)] * 2
