"""Sharded attention against plain SDPA, for many shapes. Threads stand for ranks, so that hundreds of cases are quick;
test_exact.py runs the same code between processes."""

import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from comfyui_lockstep import InputError
from comfyui_lockstep.parallel.common.layout import Layout
from comfyui_lockstep.parallel.context.attention import Attention
from comfyui_lockstep.parallel.context.exchange import Group, Team, Traffic
from comfyui_lockstep.parallel.context.kernels import MASKED, find_kernel, sdpa
from comfyui_lockstep.parallel.pipeline.plan import Attend, Cut
from comfyui_lockstep.parallel.pipeline.worker.sharding import Sharding, find_modules
from hypothesis import given, settings
from hypothesis import strategies as st


@dataclass(frozen=True)
class Mailboxes(Group):
    boxes: Any = None

    def exchange(self, flat, send, receive):
        flat = flat.reshape(-1)
        number = self.carrier[self.index] = self.carrier.get(self.index, 0) + 1
        for member, part in enumerate(flat.split(list(send))):
            self.boxes[number, self.index, member].put(part)
        self.traffic.bytes += (sum(send) - send[self.index]) * flat.element_size()

        def wait():
            parts = [self.boxes[number, member, self.index].get(timeout=20) for member in range(self.size)]
            assert [len(part) for part in parts] == list(receive)
            return torch.cat(parts)

        return wait


def teams(layout):
    traffic, found = [Traffic() for _ in layout.ranks], defaultdict(list)
    for axes in (["ring", "ulysses"], ["ulysses"], ["ring"], ["cfg"], ["cfg"]):
        for group in layout.groups(*axes):
            members = range(len(group))
            boxes = {(n, a, b): queue.SimpleQueue() for n in range(1, 13) for a in members for b in members}
            for index, rank in enumerate(group):
                found[rank].append(Mailboxes(len(group), index, traffic[rank], {}, boxes=boxes))
    return [Team(layout, list(layout.shares), *found[rank]) for rank in layout.ranks]


@st.composite
def cases(draw):
    ring, ulysses = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    count = ring * ulysses
    shares = draw(st.lists(st.sampled_from([1.0, 0.6, 0.2]), min_size=count, max_size=count))
    layout = Layout(tuple(range(count)), 1, ring, ulysses, tuple(shares), draw(st.integers(1, 4)))
    layout = replace(layout, gather=draw(st.booleans()))
    sizes = draw(st.lists(st.integers(0, 9), min_size=count, max_size=count).filter(any))
    torch.manual_seed(draw(st.integers(0, 999)))
    q, k, v = 2 * torch.randn(3, draw(st.integers(1, 2)), draw(st.integers(1, 7)), sum(sizes), 8)
    keep = torch.rand(len(q), 1, 1, sum(sizes)) < draw(st.sampled_from([0.1, 0.7, 1]))
    keep[..., draw(st.integers(0, sum(sizes) - 1))] = True
    return layout, sizes, q, k, v, None if keep.all() else keep


def on_every_rank(layout, sizes, keep, run):
    bias = None if keep is None else torch.where(keep, 0.0, MASKED)
    members = teams(layout)
    with ThreadPoolExecutor(len(members)) as threads:
        outputs = threads.map(
            lambda team: run(Attention(team, sdpa, sizes, bias, 8**-0.5), team.context.index), members
        )
        return list(outputs), members


@settings(derandomize=True, deadline=None, max_examples=200)
@given(cases())
def test_sharded_attention_is_sdpa(case):
    layout, sizes, q, k, v, keep = case
    outputs, _ = on_every_rank(layout, sizes, keep, lambda a, i: a.sharded(*(x.split(sizes, 2)[i] for x in (q, k, v))))
    expected = F.scaled_dot_product_attention(q, k, v, keep).transpose(1, 2)
    torch.testing.assert_close(torch.cat(outputs, 1), expected, atol=2e-5, rtol=0)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(cases())
def test_the_8_bit_wire_is_close_to_sdpa(case):
    layout, sizes, q, k, v, keep = case
    narrow, q = replace(layout, narrow=True), q / 4
    outputs, _ = on_every_rank(narrow, sizes, keep, lambda a, i: a.sharded(*(x.split(sizes, 2)[i] for x in (q, k, v))))
    expected = F.scaled_dot_product_attention(q, k, v, keep).transpose(1, 2)
    assert (torch.cat(outputs, 1) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(("narrow", "vector_bytes"), [(False, 32), (True, 12)])
def test_a_grid_gathers_queries_along_one_axis_and_keys_along_the_other(narrow, vector_bytes):
    layout, q = Layout(tuple(range(6)), 1, 3, 2, gather=True, narrow=narrow), torch.randn(1, 1, 5, 8)
    _, members = on_every_rank(layout, [5] * 6, None, lambda attention, _: attention.sharded(q, q, q))
    keys, queries, partial_results = 2 * 2 * 5 * vector_bytes, 5 * vector_bytes, 5 * 36
    assert [team.context.traffic.bytes for team in members] == [keys + queries + partial_results] * 6


@settings(derandomize=True, deadline=None, max_examples=100)
@given(cases())
def test_whole_queries_against_sharded_keys_are_sdpa_and_alike_on_every_rank(case):
    layout, sizes, q, k, v, keep = case
    outputs, _ = on_every_rank(
        layout, sizes, keep, lambda a, i: a.whole_queries(q, *(x.split(sizes, 2)[i] for x in (k, v)))
    )
    torch.testing.assert_close(
        outputs[0], F.scaled_dot_product_attention(q, k, v, keep).transpose(1, 2), atol=2e-5, rtol=0
    )
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.parametrize(("ring", "ulysses", "chunks"), [(1, 2, 1), (2, 1, 3), (2, 3, 2), (3, 2, 1)])
def test_bytes_sent_are_the_formula(ring, ulysses, chunks):
    layout, q = Layout(tuple(range(ring * ulysses)), 1, ring, ulysses, chunks=chunks), torch.randn(2, 6, 5, 8)
    _, members = on_every_rank(layout, [5] * len(layout.ranks), None, lambda attention, _: attention.sharded(q, q, q))
    size, count = q.nbytes * len(layout.ranks), len(layout.ranks)
    formula = (4 * (ulysses - 1) / ulysses + 2 * (ring - 1)) * size / count
    assert [team.context.traffic.bytes for team in members] == pytest.approx([formula] * count)
    assert layout.attention_bytes(size) == pytest.approx(formula)


def test_a_planned_module_that_is_not_intercepted_fails_loudly():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    sharding = Sharding(model, (Attend("0", ("image",)),))
    with sharding.running(teams(Layout((0, 1), ulysses=2))[0], sdpa), pytest.raises(RuntimeError, match="SDPA 0 times"):
        model(torch.ones(2))


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", ["sdpa", "cudnn", "flash", "sage"])
def test_each_cuda_kernel_gives_attention_and_its_log_sum_exp(name, masked):
    try:
        kernel = find_kernel(name, torch.device("cuda"), torch.bfloat16)
    except InputError as error:
        pytest.skip(str(error))
    q, k, v = torch.randn(3, 2, 3, 333, 128, device="cuda", dtype=torch.bfloat16)
    bias = torch.where(torch.rand(2, 1, 1, 333, device="cuda") < 0.5, 0, MASKED).to(q.dtype) if masked else None
    scores = q.float() @ k.float().mT * 128**-0.5 + (bias if masked else 0)
    out, sums = kernel(q, k, v, bias, 128**-0.5, True)
    torch.testing.assert_close(out.float(), scores.softmax(-1) @ v.float(), atol=0.05, rtol=0)
    torch.testing.assert_close(sums, scores.logsumexp(-1), atol=0.05, rtol=0)


def test_a_pattern_or_argument_that_the_model_lacks_fails_at_load():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match=r"no layer blocks\.\*\.attn"):
        Sharding(model, (Attend("blocks.*.attn", ("image",)),))
    with pytest.raises(RuntimeError, match="takes no hidden_states"):
        Sharding(model, (Cut("0", "hidden_states", "image"),))


def test_a_model_may_have_no_blocks_of_one_kind():
    assert find_modules(torch.nn.ModuleDict({"blocks": torch.nn.ModuleList()}), "blocks.*.attn") == []


class OneAttention(torch.nn.Module):
    def forward(self, x, key_heads=4, **options):
        return F.scaled_dot_product_attention(x, x[:, :key_heads], x[:, -key_heads:], **options)


def intercepted(x, **options):
    def run(team):
        model = OneAttention()
        with Sharding(model, (Cut("", "x", "image", dim=2), Attend("", ("image",)))).running(team, sdpa):
            return model(x, **options)

    with ThreadPoolExecutor(2) as threads:
        return torch.cat(list(threads.map(run, teams(Layout((0, 1), ulysses=2)))), 2)


@pytest.mark.parametrize("options", [{"key_heads": 2, "enable_gqa": True}, {"scale": 0.1}])
def test_an_intercepted_call_keeps_its_grouped_keys_and_its_scale(options):
    x = torch.randn(1, 4, 7, 8)
    torch.testing.assert_close(intercepted(x, **options), OneAttention()(x, **options))


@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.1}])
def test_an_intercepted_call_that_is_causal_or_drops_out_fails_loudly(options):
    with pytest.raises(RuntimeError, match="causal or has dropout"):
        intercepted(torch.randn(1, 4, 7, 8), **options)


class JointAttention(torch.nn.Module):
    def forward(self, text, keep, image):
        x = torch.cat([text, image], 2)
        mask = torch.cat([keep, keep.new_ones(1, image.shape[2])], 1)[:, None, None]
        return F.scaled_dot_product_attention(x, x, x, mask)[:, :, text.shape[2] :]


def test_a_key_mask_follows_its_tokens_when_two_streams_are_sharded():
    arguments = torch.randn(1, 2, 6, 8), torch.tensor([[1, 0, 1, 1, 0, 0]]).bool(), torch.randn(1, 2, 7, 8)
    cuts = Cut("", "text", "text", dim=2), Cut("", "keep", "text", mask=True), Cut("", "image", "image", dim=2)

    def run(team):
        model = JointAttention()
        with Sharding(model, (*cuts, Attend("", ("text", "image")))).running(team, sdpa):
            return model(*arguments)

    with ThreadPoolExecutor(2) as threads:
        found = torch.cat(list(threads.map(run, teams(Layout((0, 1), ulysses=2)))), 2)
    torch.testing.assert_close(found, JointAttention()(*arguments))
