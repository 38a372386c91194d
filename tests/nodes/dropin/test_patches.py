"""Models that nodes have patched or edited, against stock ComfyUI."""

import os
from unittest import mock

import pytest
from comfy_home import needs_comfy
from host_results import on_workers, run

pytestmark = [pytest.mark.host, needs_comfy]


def test_a_patched_block_takes_the_shortcut_only_while_no_patch_reaches_inside_it(results):
    """Two blocks run in four forwards, and the second is touched in the last two."""
    for way, found in results.all("inside by", 5).items():
        assert on_workers(found), way
        assert found["difference"] < 1e-4, way
        assert found["shortcuts"] == (8 if way == "nothing" else 6), way
        assert way == "nothing" or found["effect"] > 0.01


def test_patches_run_split_on_three_ranks(results):
    for name, found in results.all("patch", 22).items():
        assert found["difference"] < 1e-4 < 0.02 < found["effect"], name
        assert on_workers(found), name
        assert found["share"] < 0.5, name
    assert results("patch patches before the node")["afterwards"] < 1e-4


def test_what_cannot_be_sent_runs_as_stock_with_one_warning(results):
    for name, found in results.all("left", 4).items():
        assert found["difference"] < 1e-4 < 0.02 < found["effect"], name
        (note,) = found["notes"]
        assert "on one GPU, because" in note, name
        assert found["afterwards"] < 1e-4, name
        assert on_workers(found["afterwards ran"]), name


def check_edit(found, name):
    assert found["difference"] < 1e-4 < 0.02 < found.get("effect", 1), name
    if "afterwards" in found:
        assert found["afterwards"] < 1e-4, name
        assert on_workers(found["afterwards ran"]), name


def test_the_workers_run_the_model_as_a_node_has_edited_it(results):
    for name, found in results.all("edit", 12).items():
        check_edit(found, name)
        assert on_workers(found), name


def test_a_forward_that_changes_a_weight_runs_in_comfyui_and_the_rest_on_the_workers(results):
    found = results("once at home")
    check_edit(found, "")
    assert (found["at home"], found["forwards"], found["notes"]) == (1, 3, [])


def test_padded_prompts_masks_and_loras_give_stocks_result(results):
    for name, found in results.all("core", 9).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
        assert "unequal" not in name or found["layouts"] == ["cfg 2"], name


@pytest.mark.parametrize(
    ("source", "count"), [("results", 13), pytest.param("long_results", 39, marks=pytest.mark.long)]
)
def test_the_usual_packs_keep_every_forward_on_the_workers(request, source, count):
    """The quick ones are unguided on two ranks. The others are guided, or on three."""
    for name, found in request.getfixturevalue(source).all("pack", count).items():
        check_edit(found, name)
        if "places" in name:
            assert "has its own plan" in found["notes"].pop()
        assert on_workers(found), name


def check_generated(found):
    assert {seed: case for seed, case in found.items() if not case["difference"] < case["allowed"]} == {}
    assert sum(case["allowed"] > 1e-4 for case in found.values()) <= 0.01 * len(found)
    stayed = sum(case["stayed"] for case in found.values())
    print(f"{stayed} of {len(found)} stayed on the workers")
    assert stayed >= 0.9 * len(found)


def test_generated_edits_give_stocks_result(results):
    check_generated(results.all("generated", 10) | results.all("hard", 3))


@pytest.mark.long
def test_many_generated_edits(tmp_path):
    count = int(os.environ.get("LOCKSTEP_SOAK_EDITS", 100))
    with mock.patch.dict(os.environ, LOCKSTEP_EDITS=f"10 {10 + count}"):
        check_generated(run(tmp_path, "^generated").all("generated", count))


def test_stock_nodes_and_config_inputs_work_unchanged(results):
    for name, found in results.all("stock", 20).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
