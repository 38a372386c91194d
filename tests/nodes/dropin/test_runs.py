"""What a run sends and waits for, and how it ends."""

import pytest
from comfy_home import needs_comfy
from host_results import on_workers

pytestmark = [pytest.mark.host, needs_comfy]


def test_a_run_places_once_and_sends_each_prompt_once(results):
    found = results("traffic")
    assert [found["calls"][name] for name in ("OpenModel", "Deliver", "PlaceModel")] == [1, 1, 1]
    assert on_workers(found)
    later_steps = found["kept"][len(found["kept"]) // 3 :]
    assert sum(found["kept"]) > 0 == sum(later_steps)


def test_a_cancel_ends_within_one_block(results):
    found = results("cancel")
    assert found["blocks"] == [1, 1]
    assert on_workers(found)
    assert found["after"] < 1e-4
    assert found["warm"]


def test_an_error_on_every_rank_is_stocks_own_and_keeps_the_pool(results):
    found = results("alike_error")
    assert found["errors"][0] == "ValueError: this patch is broken"
    assert found["errors"][1].startswith("RuntimeError")
    assert on_workers(found)
    assert found["after"] < 1e-4
    assert found["warm"]


def test_models_and_loras_in_turn(results):
    assert len(results("in_turn")) == 10
    assert max(found["difference"] for found in results("in_turn")) < 1e-4
    assert all(map(on_workers, results("in_turn")))


def test_a_changed_internal_breaks_this_route_alone(results):
    is_plain, (notice,), pipelines = results("broken_internal")
    assert is_plain
    assert "needs an update" in notice
    assert pipelines == 1


def test_a_new_prompt_or_seed_moves_no_weights_and_a_new_strength_merges_once(results):
    for name, found in results("changes").items():
        assert on_workers(found), name
        assert found["difference"] < 1e-4, name
        assert found["delivered"] == (["patches"] if name == "strength" else []), name
        assert found["copied"] == found["merged here"] == 0, name
        assert (found["merged in stock"] > 0) == (name == "strength"), name


def test_files_are_read_ahead_in_the_order_of_need_and_within_the_ram(results):
    assert results("read ahead") == {"order": ["wan22_i2v", "wan22_i2v_low"], "chunks": [3, 1, 0]}


@pytest.mark.long
def test_under_the_switch_only_a_long_job_waits_for_the_workers(long_results):
    found = long_results("starting")
    assert found["short"] == {"why": found["short"]["why"], "stages": 0, "state": "starting", "tiles": []}
    assert "still starting" in found["short"]["why"]
    assert on_workers(found["long"])
    assert found["starts"] == 1


@pytest.mark.long
def test_a_start_that_fails_in_the_background_is_the_next_jobs_reason(long_results):
    found = long_results("starting in vain")
    assert "did not start" in found["error"]
    assert "press Start" in found["notes"][0]
    assert found["difference"] == 0
