"""A run gives stock's result or starts again, and only what a forward uses can keep it off the workers."""

import pytest
from comfy_home import needs_comfy
from host_results import on_workers

pytestmark = [pytest.mark.host, needs_comfy]
long = pytest.mark.long


def check(found):
    assert found["difference"] < 1e-4 < 0.02 < found["effect"]
    assert found["afterwards"] < 1e-4
    assert on_workers(found["afterwards ran"])


@pytest.mark.parametrize("mishap", ["out of memory", "an unsendable change"])
def test_a_forward_that_has_written_to_a_patch_tensor_and_is_dropped_starts_the_run_again(each_mode, mishap):
    found = each_mode(f"again {mishap}")
    check(found)
    assert (found["forwards"], found["at home"], len(found["notes"])) == (2, 0, 1)


@pytest.mark.parametrize(
    "edit", ["a weight with a LoRA", "a weight with a LoRA, at the start", "blocks with LoRAs change places"]
)
def test_so_does_an_edit_to_a_weight_that_stock_has_merged_a_lora_into(each_mode, edit):
    found = each_mode(f"again {edit}")
    if found["is dynamic"] and edit == "a weight with a LoRA":  # stock goes on with its copy on the card, if it has one
        assert found["difference"] < 1e-4
    else:
        check(found)
    if found["is dynamic"] and edit.endswith("start"):  # stock then merges as it streams, as the workers do
        assert on_workers(found)
    else:
        assert "a node changes its weights" in found["notes"][0]


def test_so_does_a_late_write_to_the_workers_weights(results):
    check(results("again a late write"))
    assert "a node changes its weights" in results("again a late write")["notes"][0]


def test_an_edit_to_another_weight_does_not(results):
    check(results("stays a weight beside a LoRA"))
    assert on_workers(results("stays a weight beside a LoRA"))


@pytest.mark.parametrize(
    "patch",
    [
        "a running average",
        "a choice of kernel",
        "a semaphore",
        "a super object",
        "a patched forward, then EasyCache",
        *(pytest.param(x, marks=long) for x in ("an event", "an object that refuses its state", "a compiled enum")),
    ],
)
def test_what_no_forward_uses_and_what_can_be_rebuilt_stay_on_the_workers(each_mode, patch):
    check(each_mode(f"stays {patch}"))
    assert on_workers(each_mode(f"stays {patch}"))


@pytest.mark.parametrize("cause", ["what it uses", "an error"])
def test_a_fallback_names_the_pack_at_fault(results, cause):
    found = results(f"blamed for {cause}")
    check(found)
    assert found["notes"][0].endswith("without the node pack stand ins.")


def test_after_an_unload_no_worker_maps_a_models_weights(results):
    found = results("after an unload")
    assert on_workers(found)
    assert found["before"] > found["after"] == 0
