"""What the ranks send, and the options that change how they work but not the result."""

import sys
from dataclasses import replace

import psutil
import pytest
import stock
from cases import CASES, LAYOUTS, ODD, TALL, WIDE
from comfyui_lockstep import Watcher
from comfyui_lockstep.parallel.common.work import LinkSpeed
from comfyui_lockstep.parallel.pool.client.planner import cost, layouts

FAMILIES = ["flux", "qwen-masked", "z_image-masked", "chronoedit-reasoning", "ltx2-two-stage"]
ULYSSES, RING = LAYOUTS["2-ulysses"][1], LAYOUTS["2-ring"][1]


@pytest.fixture
def hardware(jobs):
    """Makes a warm pool believe in other cards or another link."""
    changed = []

    def change(ranks, **fields):
        jobs.run("flux", ranks)
        engine = jobs.pools.of(ranks)[1]
        changed.append((engine, engine.pool))
        engine.pool = replace(engine.pool, hardware=replace(engine.pool.hardware, **fields))

    yield change
    for engine, pool in changed:
        engine.pool = pool


@pytest.fixture
def unpipelined(monkeypatch):
    monkeypatch.setattr(layouts, "_CHUNKS", (1,))


# Each forward has these sharded attentions and these other exchanges: the gathers, and LTX-2's audio against video.
@pytest.mark.parametrize(
    ("case", "attentions", "others"),
    [("flux", 4, 1), ("qwen-masked", 2, 1), ("z_image-turbo", 4, 2), ("chronoedit", 2, 1), ("ltx2-i2v", 2, 3)],
)
def test_one_exchange_in_and_one_out_and_nothing_else(jobs, unpipelined, case, attentions, others):
    (stage,) = jobs.check(case, 2, ULYSSES).report.stages
    assert stage.exchanges == [forwards * (2 * attentions + others) for forwards in stage.forwards]


@pytest.mark.parametrize("layout", ["2-ulysses", "2-ring", "4-ring2-ulysses2"])
def test_bytes_are_the_formula_and_the_769_token_context_sends_nothing(jobs, layout):
    ranks, parallel = LAYOUTS[layout]
    (stage,) = jobs.run("chronoedit", ranks, parallel, width=64, height=96).report.stages
    batch, tokens, hidden, blocks, patch = 2, 2 * 4 * 6, 3 * 24, 2, 64
    attention = stage.layout.attention_bytes(batch * tokens * hidden * 4)
    output = (ranks - 1) * batch * tokens / ranks * patch * 4
    assert sum(stage.bytes_sent) == pytest.approx(sum(stage.forwards) * (blocks * attention + output))


def test_stage_two_folds_cfg_into_ulysses_and_keeps_the_rings(jobs):
    report = jobs.check("ltx2-two-stage", *LAYOUTS["4-cfg2-ring2"]).report
    first, second = report.stages
    assert (str(first.layout), str(second.layout)) == ("cfg 2 × ring 2", "ring 2 × ulysses 2")
    assert first.layout.groups("ring") == second.layout.groups("ring")
    assert (second.forwards, second.tokens) == ([3] * 4, [9] * 4)
    assert [name for name in report.seconds if name != "start"] == [
        *("encode", "load", "stage 1", "upsample", "LoRA bind", "stage 2", "decode")
    ]
    jobs.check("ltx2", *LAYOUTS["4-cfg2-ring2"])  # with the layout and the weights of before


def test_three_branches_run_on_three_ranks(jobs):
    (stage,) = jobs.check("ltx2-few-tokens", 3, {"cfg_parallel": "on"}).report.stages
    assert stage.layout.cfg == 3


def test_two_jobs_in_a_row_where_one_ranks_shard_alone_changes(pools, models):
    shards = []
    for width, height in ((80, 112), (96, 96)):
        settings = ODD | {"width": width, "height": height}
        result = pools.run(3, models["flux"], "a fox", parallel={"ulysses": 3}, **settings)
        stock.assert_matches(result, stock.run(models["flux"], "a fox", **settings))
        shards.append(result.report.stages[0].tokens)
    assert shards == [[12, 12, 11], [12, 12, 12]]


@pytest.mark.parametrize("layout", ["2-ring", "3-ulysses", pytest.param("4-ring2-ulysses2", marks=pytest.mark.long)])
@pytest.mark.parametrize("case", FAMILIES)
def test_exact_with_overlap_and_unequal_shards(jobs, hardware, monkeypatch, case, layout):
    ranks, parallel = LAYOUTS[layout]
    hardware(ranks, flops=(9e10, 3e10, 6e10, 2e10)[:ranks])
    monkeypatch.setattr(cost.Costs, "step_seconds", lambda self, layout, *_: 1 / layout.chunks)
    stage = jobs.check(case, ranks, parallel).report.stages[-1]
    assert stage.layout.chunks > 1 or ranks > 2
    assert stage.tokens[0] > 1.5 * stage.tokens[1]


@pytest.mark.parametrize(
    ("case", "ranks", "more"),
    [
        ("flux-batch", 2, {}),
        ("qwen-masked", 4, {}),
        ("z_image-masked", 4, {}),
        ("z_image-img2img", 2, {}),
        ("chronoedit", 4, {}),
        ("chronoedit-reasoning", 2, {"batch_size": 2, "cfg": 1.0, "negative": ""}),
        pytest.param("qwen_edit_2511", 2, {"batch_size": 2, "images": [WIDE, TALL]}, marks=pytest.mark.long),
    ],
)
def test_a_batch_goes_apart_and_its_parts_exchange_nothing(jobs, case, ranks, more):
    model, prompt, settings = CASES[case]
    result = jobs.run(case, ranks, {"ulysses": 1, "ring": 1} if ranks == 4 else {}, **more)
    stock.assert_matches(result, stock.run(jobs.models[model], prompt, **settings | more))
    stage = result.report.stages[0]
    assert stage.layout.batch == len(result.images)
    assert stage.exchanges == [stage.forwards[0] if stage.layout.cfg > 1 else 0] * ranks


@pytest.mark.parametrize(("ranks", "name"), [(2, "keys 2"), (4, "keys 2 × queries 2")])
@pytest.mark.parametrize("case", FAMILIES)
def test_gathering_keys_and_the_grid_are_exact(jobs, monkeypatch, case, ranks, name):
    def preferring(costs, layout, work):
        return (name not in str(layout)) + (not layout.share_context) + 1 / layout.chunks

    monkeypatch.setattr(cost.Costs, "step_seconds", preferring)
    layout = jobs.check(case, ranks, {"cfg_parallel": "off"}).report.stages[-1].layout
    assert name in str(layout)
    assert layout.share_context == case.startswith(("chronoedit", "ltx2"))


def test_the_8_bit_wire_sends_less_and_changes_the_result_a_little(jobs):
    exact, narrow = (jobs.run("flux", 2, ULYSSES | {"wire": wire}) for wire in ("exact", "8-bit"))
    assert narrow.report.stages[0].bytes_sent[0] < 0.4 * exact.report.stages[0].bytes_sent[0]
    assert 1e-4 < (narrow.latents - exact.latents).norm() / exact.latents.norm() < 0.1


def test_a_slow_link_leaves_ranks_out_and_says_so(jobs, hardware):
    hardware(3, flops=(1e10, 9e10, 9e10), near=LinkSpeed(1e4, 0.1))
    report = jobs.check("flux", 3).report
    assert (report.stages[0].layout.ranks, report.stages[0].forwards) == ((1, 2), [0, 3, 3])
    assert "Using 2 of 3 ranks" in report.notes[0]


@pytest.mark.parametrize(
    ("case", "size"),
    [
        ("flux-batch", {}),
        ("qwen", {"width": 272, "height": 400}),
        pytest.param("wan", {"width": 272, "height": 208}, marks=pytest.mark.long),
        ("wan22_5b", {"width": 288, "height": 64}),
        ("ltx2-distilled", {"width": 544, "height": 64}),
    ],
)
def test_tiles_shared_by_all_ranks_are_diffusers_tiled_decode(jobs, case, size):
    model, prompt, settings = CASES[case]
    settings = settings | size | ({} if "distilled" in case else {"steps": 2})
    result = jobs.pools.run(
        3, jobs.models[model], prompt, parallel={"decode": "tiled", "cfg_parallel": "off"}, **settings
    )
    stock.assert_matches(result, stock.run(jobs.models[model], prompt, tiled=True, **settings))


@pytest.mark.parametrize(("case", "threshold"), [("flux", 0.5), ("wan", 0.8), ("ltx2", 0.5)])
def test_the_step_cache_skips_alike_on_any_number_of_ranks(jobs, case, threshold):
    exact = jobs.run(case, 1, steps=16)
    one, three = (jobs.run(case, n, {"step_cache": threshold, "cfg_parallel": "off"}, steps=16) for n in (1, 3))
    assert 0 < one.report.stages[0].skipped == three.report.stages[0].skipped < one.report.stages[0].forwards[0]
    assert (one.latents - three.latents).abs().max() < 1e-4
    assert 1e-4 < (one.latents - exact.latents).norm() / exact.latents.norm() < 0.5


def test_progress_and_previews_reach_the_watcher(jobs):
    class Record(Watcher):
        wants_previews, steps, previews = True, [], []

        def progress(self, phase, done, total):
            self.steps += [(done, total)] * (phase == "sample")

        def preview(self, latents, latent_format):
            self.previews.append((latents.shape, latent_format))

    jobs.check("ltx2-two-stage", 2, watcher=(record := Record()))
    assert record.steps == [(step, 6) for step in range(1, 7)]
    assert record.previews[0] == ((1, 8, 1, 3), "LTXAV")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_local_pool_listens_on_loopback_alone(frail):
    frail.run("flux", 2, {"transport": "gloo"})
    processes = [psutil.Process(rank.pid) for rank in frail.pools.of(2)[1].pool.ranks]
    listening = [c.laddr.ip for process in processes for c in process.net_connections() if c.status == "LISTEN"]
    assert set(listening) == {"127.0.0.1"}
