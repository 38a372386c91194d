"""Whatever fails in the workers, and on a newer ComfyUI, a job gives stock's result. host/run.py does the running."""

import pytest
from comfy_home import needs_comfy
from host_results import on_workers

pytestmark = [pytest.mark.host, needs_comfy]
QUICK = {
    "death": "it was killed",
    "death with a cache": "it was killed",
    "deadlock": "waiting for each other",
    "our own error": "Lockstep met an error",
}
LONG = {
    "in a VAE": "it was killed",
    "death of a branch": "it was killed",
    "no start": "did not start",
    "stall": "has not answered",
    "out of memory": "ran out of memory",
    "link": "the connection was reset",
}


def check(found, cause):
    (note,) = found["notes"]
    assert cause in note
    assert found["difference"] < 1e-4
    assert found.get("seconds", 0) < 30
    for following in filter(None, map(found.get, ["next", "afterwards ran"])):
        assert on_workers(following)


@pytest.mark.parametrize("name", QUICK)
def test_the_job_goes_on_in_comfyui_with_one_note(each_mode, name):
    check(each_mode(f"loss {name}"), QUICK[name])


@pytest.mark.long
@pytest.mark.parametrize("name", LONG)
def test_it_does_after_other_faults_too(each_mode, name):
    check(each_mode(f"loss {name}"), LONG[name])


def test_the_steps_that_the_workers_have_made_are_kept(each_mode):
    assert (each_mode("loss death")["forwards"], each_mode("loss death")["at home"]) == (2, 1)


@pytest.mark.long
def test_later_jobs_do_not_wait_for_a_start_that_has_failed(long_results):
    found = long_results("loss no start")
    assert found["starts"][0] == found["starts"][1] > 0
    for later in (found["again"], found["VAE"]):
        check(later, "a short while ago")


@pytest.mark.long
def test_a_large_lora_needs_no_temporary_folder(long_results):
    assert on_workers(long_results("loss full temporary folder"))
    assert long_results("loss full temporary folder")["difference"] < 1e-4


@pytest.mark.long
def test_stop_cancel_and_a_wrong_setting_still_end_a_job(long_results):
    found = long_results("loss what still ends a job")
    assert found.pop("seconds to cancel") < 20, "the ranks were waiting for each other"
    assert found == {"setting": "InputError", "cancel": "InterruptProcessingException", "stop": "WorkerError"}


def test_a_model_like_qwen_image_21_keeps_its_prefix_on_the_workers(newer):
    for name in ("prefix cache", "prefix cache, guided", "int8 product with a residual"):
        found = newer(f"newer {name}")
        assert on_workers(found), name
        assert found["difference"] < 1e-4, name
        assert found["hits"] == [3, 3], name
        assert found["share"] < 0.6, name
        assert found["gathers"] <= 4 * found["forwards"], "none of its nine products in a forward gathers"


def test_a_block_that_keeps_its_tokens_keeps_those_of_all_ranks(newer):
    found = newer("newer blocks that keep their tokens")
    assert on_workers(found)
    assert found["difference"] < 1e-4


def test_a_choice_by_free_memory_goes_by_the_fullest_card(newer):
    found = newer("newer prefix cache that one rank has no room for")
    assert on_workers(found)
    assert found["difference"] < 1e-4
    assert found["hits"] == [0, 3]


@pytest.mark.parametrize("name", ["of a layer", "of a layer on a ring", "with state"])
def test_an_unknown_kernel_gets_whole_sequences_in_order(newer, name):
    found = newer(f"newer kernel {name}")
    assert on_workers(found)
    assert found["difference"] < 1e-4 < 0.02 < found["effect"]


def test_minimax_h3s_newer_vae(newer):
    tiled, whole = newer("newer VAE with frames"), newer("newer VAE without tiles")
    assert (tiled["tiles"], whole["tiles"]) == ([4, 4], [])
    assert tiled["notes"] == whole["notes"] == []
    assert max(tiled["difference"], whole["difference"]) < 1e-5
