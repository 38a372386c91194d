"""Properties of the layout arithmetic and the cost model."""

import pytest
from comfyui_lockstep import InputError, Parallel
from comfyui_lockstep.parallel.common.layout import Layout, check_degrees, degrees, split, split_tokens
from comfyui_lockstep.parallel.common.work import LinkSpeed, Shape, Work
from comfyui_lockstep.parallel.pool.client.planner.cost import Costs, Hardware
from comfyui_lockstep.parallel.pool.client.planner.layouts import choose_layouts
from hypothesis import given, settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, deadline=None, max_examples=200)
shares = st.lists(st.floats(0.05, 1), min_size=1, max_size=9)
degree = st.integers(1, 4)
FLUX = Shape(24, 128, 57, 12, 22)
PCIE, ETHERNET = LinkSpeed(12e9, 30e-6), LinkSpeed(0.1e9, 200e-6)


def layout(cfg, ring, ulysses):
    return Layout(tuple(range(cfg * ring * ulysses)), cfg, ring, ulysses)


def machine(flops, link=PCIE, hosts=None, far=None):
    return Hardware(tuple(100e12 * speed for speed in flops), hosts or ("",) * len(flops), link, far or link)


def choose(hardware, *branches, parallel=None, shape=FLUX, tokens=4608, batch=1):
    works = [Work("stage", tokens, count, 20, batch) for count in branches]
    return choose_layouts(parallel or Parallel(), works, Costs(shape, 2, hardware), fewer=True)


@seeded
@given(st.integers(0, 10**6), shares)
def test_a_split_is_whole_and_fair(total, shares):
    parts = split(total, shares)
    assert sum(parts) == total
    assert all(abs(part - total * share / sum(shares)) < 1 + 1e-6 for part, share in zip(parts, shares, strict=True))


@seeded
@given(st.integers(1, 200), shares)
def test_no_shard_is_empty_unless_the_stream_stays_whole(total, shares):
    parts = split_tokens(total, shares)
    assert sum(parts) == total
    assert min(parts) > 0 if total >= len(shares) else parts[0] == total


@seeded
@given(degree, degree, degree)
def test_groups_partition_the_ranks_in_ascending_order(cfg, ring, ulysses):
    whole = layout(cfg, ring, ulysses)
    for axes, size in ((["cfg"], cfg), (["ring"], ring), (["ulysses"], ulysses), (["ring", "ulysses"], ring * ulysses)):
        groups = whole.groups(*axes)
        assert sorted(rank for group in groups for rank in group) == list(whole.ranks)
        assert all(len(group) == size and list(group) == sorted(group) for group in groups)


@seeded
@given(degree, degree, degree, degree)
def test_folding_keeps_every_rank_and_every_ring(cfg, ring, ulysses, branches):
    whole = layout(cfg, ring, ulysses)
    folded = whole.fold(branches)
    assert folded.cfg <= branches
    assert folded.ranks == whole.ranks
    assert folded.groups("ring") == whole.groups("ring")


@seeded
@given(st.integers(1, 12), st.integers(0, 5), st.integers(0, 5), st.sampled_from(["auto", "on", "off"]), degree)
def test_degrees_multiply_or_are_refused(count, ulysses, ring, cfg_parallel, branches):
    parallel = Parallel("auto", ulysses, ring, cfg_parallel)
    choices = list(degrees(parallel, count, branches))
    assert all(c * r * u == count and ring in (0, r) and ulysses in (0, u) for c, r, u in choices)
    if not choices:
        assert (ulysses, ring, cfg_parallel) != (0, 0, "auto")
        with pytest.raises(InputError, match=r"\. Set (ulysses|ring|cfg_parallel) "):
            check_degrees(parallel, count, branches)


def test_two_stages_on_four_cards_fold_cfg_into_ulysses():
    first, second = choose(machine([1] * 4, LinkSpeed(100e9, 10e-6)), 2, 1)
    assert (first.cfg, first.ring, first.ulysses, second.cfg, second.ring, second.ulysses) == (2, 1, 2, 1, 1, 4)


@pytest.mark.parametrize("count", [3, 5, 7])
def test_odd_rank_counts_use_every_rank(count):
    assert len(choose(machine([1] * count, LinkSpeed(50e9, 10e-6)), 2)[0].ranks) == count


def test_a_slower_card_gets_a_smaller_shard():
    (chosen,) = choose(machine([1, 0.5]), 1)
    assert chosen.tokens(3000) == {0: 2000, 1: 1000}


def test_a_slow_link_uses_fewer_ranks_unless_the_config_says_otherwise():
    slow = machine([0.5, 1, 1], ETHERNET)
    assert choose(slow, 1)[0].ranks == (1,)
    assert (choose(slow, 2)[0].ranks, choose(slow, 2)[0].cfg) == ((1, 2), 2)
    assert choose(slow, 1, parallel=Parallel(ulysses=3))[0].ranks == (0, 1, 2)


def test_ulysses_stays_inside_a_host_in_every_stage():
    hardware = machine([1] * 4, LinkSpeed(100e9, 10e-6), ("", "", "far", "far"), LinkSpeed(20e9, 50e-6))
    for chosen in choose(hardware, 2, 1, tokens=30000):
        assert len(chosen.ranks) == 4
        assert not hardware.crosses(chosen.groups("ulysses"))


@pytest.mark.parametrize(
    ("ranks", "branches", "batch", "parallel", "expected"),
    [
        (2, 1, 2, Parallel(), (2, 1)),
        (4, 2, 2, Parallel(), (2, 2)),
        (8, 1, 8, Parallel(), (8, 1)),
        (2, 2, 2, Parallel(cfg_parallel="on"), (1, 2)),
        (2, 1, 2, Parallel(cfg_parallel="off"), (1, 1)),
        (2, 1, 2, Parallel(step_cache=0.1), (1, 1)),
        (2, 1, 2, Parallel(ulysses=2, cfg_parallel="on"), (1, 1)),
    ],
)
def test_what_needs_no_exchange_is_split_first(ranks, branches, batch, parallel, expected):
    (chosen,) = choose(machine([1] * ranks), branches, parallel=parallel, batch=batch)
    assert (chosen.batch, chosen.cfg) == expected


def test_keys_are_gathered_where_heads_do_not_divide_and_8_bits_only_on_request():
    (chosen,) = choose(machine([1] * 4, LinkSpeed(100e9, 10e-6)), 1, shape=Shape(3, 128, 30, 12, 22), tokens=30000)
    assert chosen.gather
    assert not choose(machine([1, 1], ETHERNET), 1)[0].narrow
    assert choose(machine([1, 1]), 1, parallel=Parallel(wire="8-bit"))[0].narrow
