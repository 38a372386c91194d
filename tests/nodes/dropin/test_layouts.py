"""How a job is divided among the ranks, over each link, and the check of that."""

import pytest
from comfy_home import needs_comfy
from host_results import on_workers, scenarios

pytestmark = [pytest.mark.host, needs_comfy]
MAIN = "family (flux|qwen|wan) 2|pack 2 (GGUF loader|TeaCache), unguided|stock (ring|shard)$|broken link"


@pytest.mark.long
def test_a_slower_worker_on_another_machine_gets_the_patches_and_fewer_tokens(long_results):
    found = long_results("another machine")
    assert found["difference"] < 1e-4
    assert on_workers(found)
    assert found["tokens"][0] > 1.5 * found["tokens"][1] > 0


def test_a_corrupt_link_or_a_wrong_rule_gives_stocks_result_and_a_note(each_mode):
    for name, found in each_mode.all("broken", 3).items():
        assert found["difference"] == found["forwards"] == 0, name
        assert "a check found that" in found["notes"][0], name
        assert ("gloo" in found["notes"][0]) == ("link" in name), name
        assert on_workers(found["next"]), name


def test_a_block_is_proved_once_for_each_size_and_layout(results):
    assert results("proofs") == [1, 0, 1, 0, 1]
    assert results("proofs after a new strength") == [1, 0]


def test_the_main_jobs_on_gloo():
    with scenarios(f"^({MAIN})", LOCKSTEP_TEST_TRANSPORT="gloo") as results:
        runs = {name: results(name) for name in results.names}
    assert len(runs) == 8
    for name, found in runs.items():
        assert found["link"] == "gloo", name
        assert max(found.get(figure, 0) for figure in ("difference", "plain", "lora")) < 1e-4, name
        assert on_workers(found) == (name != "broken link"), name


def test_the_layout_follows_the_number_of_conditions(results):
    assert results("layouts") == [["cfg 2", [3, 3]], ["ulysses 2", [3, 3]]]


def test_a_batch_areas_and_windows_go_apart_and_exchange_nothing(each_mode):
    for name, found in each_mode.all("apart", 14).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
        assert found["exchanges"] == 0, name


def test_what_cannot_go_apart_has_its_tokens_split(each_mode):
    for name, found in each_mode.all("split", 6).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
        assert found["layouts"][-1] in ("ulysses 2", "keys 2"), name  # `auto` takes the one that it times as faster
    assert each_mode("split odd window")["layouts"][0] == "cfg 2"


@pytest.mark.parametrize(
    ("patch", "most"),
    [
        ("each prompt in its own way", 0.1),
        ("FreeU and an image prompt", 0.1),
        ("prompts mixed", 0.1),
        ("a kernel that tells the prompts apart", 2),
        pytest.param("code that stays changed", 0.1, marks=pytest.mark.long),
    ],
)
def test_a_patched_model_keeps_a_prompt_on_each_rank_and_the_patch_sees_both(each_mode, patch, most):
    """`most` is the part of the token split's bytes that it may send."""
    found = each_mode(f"items {patch}")
    assert on_workers(found)
    assert found["difference"] < 1e-4 < 0.02 < found["effect"]
    assert found["layouts"] == found["plain afterwards"] == ["cfg 2"]
    assert found["bytes"] < most


@pytest.mark.parametrize(
    "name", ["flux", "minimax_h3", *(pytest.param(x, marks=pytest.mark.long) for x in ("wan", "qwen", "z_image"))]
)
def test_blocks_that_run_in_turns_give_stocks_result_and_the_same_bits_each_time(each_mode, name):
    found = each_mode(f"turns {name}")
    assert on_workers(found)
    assert found["layouts"] == ["keys 2 in turns"]
    assert found["more exchanges a block"] > 0.5
    assert found["difference"] < 1e-4
    assert found["cold against warm"] == 0


def test_gathering_keys_is_exact_and_the_8_bit_wire_is_close(results):
    for name, found in results.all("keys", 3).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
        assert found["layouts"] == ["keys 2"], name
    assert 1e-4 < results("narrow")["difference"] < 0.1
    assert on_workers(results("narrow"))


@pytest.mark.parametrize(("ranks", "source"), [(3, "results"), pytest.param(2, "long_results", marks=pytest.mark.long)])
def test_a_unets_convolutions_run_in_bands_unless_it_has_too_few_rows(request, ranks, source):
    for name, found in request.getfixturevalue(source).all(f"unet {ranks}", 3).items():
        height = int(name.split()[-1])
        assert on_workers(found), name
        assert found["difference"] < 1e-4, name
        assert (len(found["rows"]), sum(found["rows"])) == ((ranks, height) if height > 3 else (0, 0)), name


def test_with_one_card_in_all_no_worker_starts(results):
    assert results("one card in all") == {
        "why": "this machine has only one",
        "notes": [],
        "stages": 0,
        "pool": False,
        "difference": 0,
    }


def test_where_one_card_is_fastest_comfyui_runs_the_model_and_the_planner_learns_from_it(results):
    found = results("one card is fastest")
    assert "no faster" in found["why"]
    assert found["stages"] == found["difference"] == len(found["notes"]) == 0
    assert found["learnt"] == ["one rank, replicate"]


def test_a_kernel_that_gives_no_log_sum_exp_gets_no_ring(results):
    assert results("ring by kernel") == {"sage 1": False, "sage 2": True, "xformers": False, "pytorch": True}
