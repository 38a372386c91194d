"""Unlike and odd cards, for which host/odd_worker.py stands."""

import pytest
from comfy_home import needs_comfy
from host_results import on_workers

pytestmark = [pytest.mark.host, needs_comfy, pytest.mark.long]


def test_unlike_cards_share_the_tokens_by_their_time_for_a_real_block(long_results):
    found = long_results("odd cards unlike")["fp32"]
    fast, slow, other = found["tokens"]
    assert on_workers(found)
    assert 0 < 2 * slow < min(fast, other)
    assert found["difference"] < 1e-4


def test_a_card_that_is_too_old_or_too_full_is_left_out(long_results):
    unlike, full = long_results("odd cards unlike"), long_results("odd cards small")
    assert unlike["bf16"]["tokens"][2] == unlike["fp16"]["tokens"][2] == full["tokens"][1] == full["held"][1] == 0
    for found, tolerance in ((unlike["bf16"], 2e-2), (unlike["fp16"], 2e-2), (full, 1e-4)):
        (note,) = found["notes"]
        assert "too small or too old" in note
        assert found["at home"] == 0 < found["forwards"]
        assert found["difference"] < tolerance


def test_an_old_card_that_the_settings_ask_for_gives_the_job_back(long_results):
    found = long_results("odd cards unlike")["asked for"]
    assert "too old for its dtype" in found["notes"][0]
    assert found["difference"] == found["forwards"] == 0


def test_an_old_card_gets_no_band_and_no_tile_of_a_vae_in_a_dtype_that_it_lacks(long_results):
    found = long_results("odd cards unlike")
    for parts, case in ((found["bands"]["rows"], found["bands"]), (found["tiles"]["tiles"], found["tiles"])):
        assert parts[2] == 0 < min(parts[:2])
        assert case["notes"] == []
        assert case["difference"] < 0.1


def test_a_card_without_fp8_products_uses_none_and_the_split_is_still_proved(results):
    for name, found in results("odd cards without fp8").items():
        assert on_workers(found), name
        assert sorted("aten::_scaled_mm" in str(rank) for rank in found["ranks"]) == [False, True], name
        assert found["proved"] == ["samples"], name
        assert found["difference"] < found["without the products"], name


def test_a_torch_without_torch_distributed_uses_shared_memory(long_results):
    found = long_results("odd cards without distributed")
    assert on_workers(found)
    assert found["link"] == "shared memory"
    assert found["difference"] < 1e-4
