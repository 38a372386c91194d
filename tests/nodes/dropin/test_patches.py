"""Models that nodes have patched or edited, against stock ComfyUI."""

import os
from functools import partial

import pytest
from comfy_home import needs_comfy
from host_results import on_workers, scenarios

pytestmark = [pytest.mark.host, needs_comfy]


def test_a_patched_block_takes_the_shortcut_only_while_no_patch_reaches_inside_it(each_mode):
    """Two blocks run in four forwards, and the second is touched in the last two."""
    for way, found in each_mode.all("inside by", 5).items():
        assert on_workers(found), way
        assert found["difference"] < 1e-4, way
        assert found["shortcuts"] == (8 if way == "nothing" else 6), way
        assert way == "nothing" or found["effect"] > 0.01


def test_patches_run_split_on_three_ranks(each_mode):
    for name, found in each_mode.all("patch", 22).items():
        assert found["difference"] < 1e-4 < 0.02 < found["effect"], name
        if (
            found["is dynamic"] and "another size" in name
        ):  # its first forward loads a VAE, which only ComfyUI can stream
            assert (found["at home"], found["forwards"], found["notes"]) == (1, 2, [])
        else:
            assert on_workers(found), name
        assert found["share"] < 0.5, name
    assert each_mode("patch patches before the node")["afterwards"] < 1e-4


def test_what_cannot_be_sent_runs_as_stock_with_one_warning(each_mode):
    for name, found in each_mode.all("left", 4).items():
        assert found["difference"] < 1e-4 < 0.02 < found["effect"], name
        (note,) = found["notes"]
        assert "on one GPU, because" in note, name
        assert found["afterwards"] < 1e-4, name
        assert on_workers(found["afterwards ran"]), name


def check_edit(found, name):
    assert found["difference"] < 1e-4 < 0.02 < found["effect"], name
    assert found["afterwards"] < 1e-4, name
    assert on_workers(found["afterwards ran"]), name


def test_the_workers_run_the_model_as_a_node_has_edited_it(each_mode):
    for name, found in each_mode.all("edit", 12).items():
        if found["is dynamic"] and name == "weights in each step":  # which stock's copy on the card hides
            assert found["difference"] < 1e-4
            assert "a node changes its weights" in found["notes"][0]
        else:
            check_edit(found, name)
            assert on_workers(found), name


def test_a_forward_that_changes_a_weight_runs_in_comfyui_and_the_rest_on_the_workers(each_mode):
    found = each_mode("once at home")
    check_edit(found, "")
    assert (found["at home"], found["forwards"], found["notes"]) == (1, 3, [])


def test_padded_prompts_masks_and_loras_give_stocks_result(each_mode):
    for name, found in each_mode.all("core", 9).items():
        # There stock's own result goes by what is on the card. test_dynamic_vram.py compares like with like.
        assert found["difference"] < 1e-4 or (found["is dynamic"] and "fp8" in name), name
        assert on_workers(found), name
        assert "unequal" not in name or found["layouts"] == ["cfg 2"], name


def check_packs(packs):
    for name, found in packs.items():
        if "loader" in name:
            assert found["difference"] < 1e-4 < 0.02 < found["effect"], name
        else:
            check_edit(found, name)
        if "places" in name:
            assert "has its own plan" in found["notes"].pop()
        assert on_workers(found), name


def test_the_usual_packs_keep_every_forward_on_the_workers(each_mode):
    check_packs(each_mode.all("pack", 13))


@pytest.mark.long
def test_they_do_when_guided_and_on_three_ranks(long_results):
    check_packs(long_results.all("pack", 39))


def must_start_again(case):
    """Whether it may have to, for a forward is thrown away, or stock's weights hide an edit."""
    late = [edit for edit in case["edits"] if edit.split()[0] in ("weight", "container") and "before" not in edit]
    return any("discarded" in edit for edit in case["edits"]) or (late and case.get("merges"))


def check_generated(found):
    assert {seed: case for seed, case in found.items() if not case["difference"] < 1e-4 < 1e-3 < case["effect"]} == {}
    stayed = [case["stayed"] for case in found.values() if not must_start_again(case)]
    print(f"{sum(stayed)} of {len(found)} stayed on the workers, and {len(found) - len(stayed)} others may not have")
    assert sum(stayed) >= 0.9 * len(stayed)


def test_generated_edits_give_stocks_result(each_mode):
    check_generated(each_mode.all("generated", 6))


@pytest.mark.long
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_many_generated_edits(dynamic_comfyui, is_dynamic):
    count = int(os.environ.get("LOCKSTEP_SOAK_EDITS", 100))
    start = partial(dynamic_comfyui, 1 / 3) if is_dynamic else scenarios
    with start(LOCKSTEP_EDITS=f"10 {10 + count}") as results:
        check_generated(results.all("generated", count))


def test_stock_nodes_and_config_inputs_work_unchanged(each_mode):
    for name, found in each_mode.all("stock", 20).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
