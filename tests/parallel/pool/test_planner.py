"""Planning by time, and what the planner learns from steps that have run."""

import re
from dataclasses import replace

import pytest
from comfyui_lockstep import Parallel
from comfyui_lockstep.parallel.common.cards import GB
from comfyui_lockstep.parallel.common.layout import deal
from comfyui_lockstep.parallel.common.work import PLACEMENTS, LinkSpeed, Shape, Sizes, Work
from comfyui_lockstep.parallel.pool.client.planner.cost import Hardware
from comfyui_lockstep.parallel.pool.client.planner.plans import Job, Machine, make_plan
from comfyui_lockstep.parallel.pool.client.planner.timings import Timings

WORK = Work("sample", 4608, 1, 20)
JOB = Job(dict.fromkeys(PLACEMENTS, Sizes(0, 22 * GB, GB // 2, 0)), 2, Shape(24, 128, 57, 12, 22), [WORK])


def plan(link=12e9, upload=10e9, memory=40, timings=None, job=JOB, **config):
    hardware = Hardware((100e12, 100e12), ("", ""), LinkSpeed(link, 30e-6), LinkSpeed(link, 30e-6), upload)
    return make_plan(job, Parallel(**config), Machine(["a", "b"], hardware, [memory * GB] * 2, timings or Timings()))


@pytest.mark.parametrize(("link", "placement"), [(100e9, "shard"), (2e9, "offload")])
def test_of_the_placements_that_fit_the_fastest_wins(link, placement):
    chosen = plan(link, memory=15)
    assert chosen.placement == placement
    assert "shard should take" in chosen.reason


def test_a_model_that_nearly_fits_streams_the_rest():
    assert plan(memory=22).placement == "shard"
    assert plan(memory=22, job=replace(JOB, streams_the_rest=True)).placement == "offload"


def test_steps_that_mostly_wait_bring_the_job_to_one_card_and_that_is_remembered(tmp_path):
    timings = Timings(tmp_path / "timings.json")
    first = plan(timings=timings)
    (layout,) = first.layouts
    estimate = first.costs.step_seconds(layout, WORK)
    timings.learn(*first.costs.timed(layout, WORK, 1.05 * estimate, estimate))
    assert plan(timings=timings).layouts == [layout], "an estimate that was about right changes nothing"

    timings = Timings(tmp_path / "timings.json")
    for _ in range(4):  # each way of splitting may get a turn
        tried = plan(timings=timings)
        if len(tried.layouts[0].ranks) == 2:
            timings.learn(*tried.costs.timed(tried.layouts[0], WORK, 5 * estimate, estimate))
    timings.save()
    assert plan(timings=Timings(tmp_path / "timings.json")).layouts[0].ranks == (0,)


@pytest.mark.parametrize(("alone", "ranks"), [(0.95, 1), (1.05, 2)])
def test_one_card_gets_a_turn_when_two_may_be_no_faster_and_the_faster_stays(tmp_path, alone, ranks):
    timings = Timings(tmp_path / "timings.json")
    for _ in range(4):  # two cards seem to gain a fifth, if their work alone is anything to go by
        tried = plan(timings=timings)
        (layout,) = tried.layouts
        seconds, busy = (alone, alone) if len(layout.ranks) == 1 else (1.0, 0.6)
        timings.learn(*tried.costs.timed(layout, WORK, seconds, busy))
    assert len(plan(timings=timings).layouts[0].ranks) == ranks


def jobs_in_a_row(timings, count, seconds, job=JOB, link=12e9):
    """The layouts that they take, if `seconds` gives a step's time from the job's number and its layout."""
    taken = []
    for number in range(count):
        planned = plan(link, timings=timings, job=job)
        (layout,) = planned.layouts
        took = seconds(number, layout)
        timings.learn(*planned.costs.timed(layout, job.works[0], took, took))
        taken.append(str(layout))
    return taken


@pytest.mark.parametrize(("calls", "alone", "split"), [(1, 0.002, 0.015), (2, 0.004, 0.02), (20, 0.1, 0.25)])
def test_a_small_job_is_left_to_one_card_from_its_second_run(tmp_path, calls, alone, split):
    job = replace(JOB, shape=Shape(4, 32, 4, 12, 22, host=9e-4), works=[Work("sample", 256, min(calls, 3), 200)])
    seconds = lambda _, layout: alone if len(layout.ranks) == 1 else split  # noqa: E731
    assert set(jobs_in_a_row(Timings(tmp_path / "timings.json"), 9, seconds, job)[1:]) == {"one rank"}


def test_a_long_job_whose_split_does_about_as_promised_never_goes_to_one_card(tmp_path):
    job = replace(JOB, shape=replace(JOB.shape, host=9e-4), works=[replace(WORK, tokens=32760)])
    first = plan(job=job)
    step = 2 * first.costs.step_seconds(first.layouts[0], job.works[0])
    assert len(set(jobs_in_a_row(Timings(tmp_path / "timings.json"), 40, lambda *_: step, job))) == 1


def test_one_noisy_job_does_not_ban_a_layout(tmp_path):
    job = replace(JOB, works=[replace(WORK, branches=2)])
    true = {"cfg 2": 0.7, "one rank": 1.4}
    seconds = lambda number, layout: 5 if number == 0 else true.get(str(layout), 1.0)  # noqa: E731
    timings = Timings(tmp_path / "timings.json")
    timings.learn(*plan(job=job).costs.timed(plan(job=job, ulysses=2).layouts[0], job.works[0], 1.0, 1.0))
    taken = jobs_in_a_row(timings, 20, seconds, job)
    assert taken[0] == "cfg 2" != taken[1]
    assert set(taken[10:]) == {"cfg 2"}


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_job_keeps_its_layout_unless_another_is_clearly_faster(tmp_path, is_saved):
    timings = Timings(tmp_path / "timings.json" if is_saved else None)
    job = replace(JOB, works=[replace(WORK, may_take_turns=True)])
    links = [1e9 * 1.04**power for power in range(120)]
    fresh = [str(plan(link, job=job).layouts[0]) for link in links]
    edge = max(place for place in range(1, len(links)) if fresh[place] != fresh[place - 1])
    first = plan(links[edge], job=job)
    estimate = first.costs.step_seconds(first.layouts[0], job.works[0])
    timings.learn(*first.costs.timed(first.layouts[0], job.works[0], estimate, estimate))
    assert str(plan(links[edge - 1], timings=timings, job=job).layouts[0]) == fresh[edge]


def test_blocks_take_turns_where_the_link_is_slow_and_the_weights_stay_on_the_card():
    job = replace(JOB, works=[replace(WORK, may_take_turns=True)])
    assert plan(4e9, job=job).layouts[0].turns > 1
    assert plan(100e9, job=job).layouts[0].turns == plan(4e9, job=job, weights="offload").layouts[0].turns == 1


def test_a_job_stays_on_both_cards_if_one_alone_has_no_room_for_its_tokens():
    alone, both = plan(1e8), plan(1e8, ulysses=2)
    assert alone.layouts[0].ranks == (0,)
    needs = [float(re.search(r"replicate needs ([\d.]+)", each.reason)[1]) for each in (alone, both)]
    tight = plan(1e8, memory=sum(needs) / 2)
    assert (tight.placement, tight.layouts[0].ranks, tight.fewer) == ("replicate", (0, 1), False)


@pytest.mark.parametrize("work", [replace(WORK, branches=2), replace(WORK, batch=2)], ids=["guided", "batch"])
def test_a_layout_that_was_once_configured_does_not_keep_out_a_better_one(tmp_path, work):
    timings, job = Timings(tmp_path / "timings.json"), replace(JOB, works=[work])
    forced = plan(100e9, timings=timings, job=job, ulysses=2, cfg_parallel="off")
    estimate = forced.costs.step_seconds(forced.layouts[0], work)
    timings.learn(*forced.costs.timed(forced.layouts[0], work, estimate, estimate))
    assert plan(100e9, timings=timings, job=job).layouts[0].ulysses == 1


@pytest.mark.parametrize(
    "content",
    ["", "[1]", '{"a": {"b": [1]}}', "[" * 100_000, "\0" * 99, '{"a": {"b": [0, 0]}}', '{"a": {"b": [1, NaN]}}'],
    ids=len,
)
def test_a_damaged_file_of_timings_is_named_and_set_aside(tmp_path, caplog, content):
    (tmp_path / "timings.json").write_text(content)
    assert plan(timings=Timings(tmp_path / "timings.json")).layouts == plan().layouts
    assert "timings.json cannot be read" in caplog.text
    assert [file.name for file in tmp_path.iterdir()] == ["timings.json.damaged"]


def test_tiles_go_by_their_size_and_the_ranks_speed():
    assert deal([9, 3, 3, 3], [1, 1]) == [0, 1, 1, 1]
    assert deal([1] * 6, [2, 1]).count(0) == 4


STREAMED = replace(JOB, streams_the_rest=True)


def plan_on(budgets, job=STREAMED, ram=float("inf"), link=12e9):
    count, link = len(budgets), LinkSpeed(link, 30e-6)
    hardware = Hardware((100e12,) * count, ("",) * count, link, link, 10e9)
    machine = Machine("abcd"[:count], hardware, [size * GB for size in budgets], ram=ram * GB)
    return make_plan(job, Parallel(), machine)


def test_a_small_card_that_would_hold_the_others_back_is_left_out():
    chosen = plan_on([30, 2.5, 30])
    assert (chosen.placement, chosen.layouts[0].ranks, chosen.working[1]) == ("replicate", (0, 2), 0)


def test_weights_are_sharded_where_the_ram_could_not_hold_those_that_stream():
    assert plan_on([15, 15], link=2e9).placement == "offload"
    assert plan_on([15, 15], link=2e9, ram=4).placement == "shard"
    assert "may wait for the disk" in plan_on([6, 6], ram=4).reason


def test_auto_shards_on_a_fast_link():
    assert plan_on([15, 15], link=100e9).placement == "shard"


def test_a_kernel_without_a_log_sum_exp_gets_only_layouts_that_merge_nothing():
    job = replace(JOB, shape=Shape(1, 3072, 57, 12, 22))  # Ulysses cannot divide one head
    (with_sums,), (without,) = (
        plan_on([40] * 4, x, link=1e9 * 50).layouts for x in (job, replace(job, shape=replace(job.shape, merges=False)))
    )
    assert with_sums.ring > 1
    assert without.ring == 1 or (without.gather and without.ulysses == 1)
    assert without != with_sums
