"""How ComfyUI and the workers share the cards' memory and the RAM."""

import pytest
from comfy_home import needs_comfy
from host_results import on_workers

pytestmark = [pytest.mark.host, needs_comfy]


def test_comfyui_gets_the_room_that_it_asks_for_on_its_own_card(results):
    found = results("room_for_the_vae")
    own_card, other_card = found["freed"]
    assert 1 <= own_card < 2
    assert other_card == found["again"] == 0
    assert found["back"]
    assert on_workers(found)


def test_unload_models_frees_the_workers_and_the_next_job_loads_again(results):
    found = results("unloaded")
    assert all(found["before"])
    assert found["after"] == [0, 0]
    assert found["again"] == 0
    assert on_workers(found)


def test_a_run_keeps_no_model_alive(results):
    assert results("no_cycle") == [True] * 4


def test_room_for_a_vae_is_made_on_visible_cards_and_leaves_the_shards(results):
    for name, found in results("room for a shared vae").items():
        assert found["asked"] == ["cuda:0"], name
        assert found["on the workers"], name
        assert found["difference"] < 1e-4, name
        assert found["kept"] >= 1, name


def test_making_room_takes_only_the_shards_that_it_needs(results):
    found = results("room beside shards")
    assert all(0.5 < kept < 1 for kept in found["kept"])
    assert found["back"]
    assert on_workers(found)
    assert found["difference"] < 1e-4


def test_weights_that_leave_a_card_go_back_to_the_shared_pages_and_are_not_pinned(results):
    for found in results.all("stay shared", 2).values():
        assert found["loaded"] == 0 < 0.2 < found["partly freed"] < found["freed"] == 1
        assert found["pinned"] == 0


def test_comfyui_and_the_workers_together_pin_what_comfyui_alone_may(results):
    """It may pin 8 GB and has pinned 3. In turn its limit, the model's size and the free RAM decide."""
    assert results("pinning") == [[5, 3], [2, 6], [1, 7], 8]


def test_comfyui_can_evict_the_worker_on_any_card_that_it_sees(results):
    """It sees two cards of the pool's three."""
    assert results("room on each card") == {"freed": ["cuda:0", "cuda:1"], "listed afterwards": 0}
