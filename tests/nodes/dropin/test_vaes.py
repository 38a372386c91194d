"""VAEs by tiles and in bands, against stock ComfyUI."""

import pytest
from comfy_home import needs_comfy

pytestmark = [pytest.mark.host, needs_comfy]


def test_a_vaes_tiles_run_on_both_ranks_and_give_stocks_tiled_result(results):
    for name, found in results.all("tiles", 9).items():
        assert found["difference"] < 1e-5 < 0.01 < found["spread"], name
        assert min(found["tiles"]) > 0, name
        assert found["notes"] == [], name


def test_a_vae_without_tiles_to_share_runs_as_stock(results):
    for name, found in results.all("untiled", 2).items():
        assert (found["difference"], found["tiles"]) == (0, []), name
    for name, found in results.all("unshared", 1).items():
        assert found["difference"] == 0, name
        assert "on one GPU, because" in found["notes"][0], name


def check_bands(found, name):
    assert found["difference"] < 1e-4 < 0.1 < found["spread"], name
    assert found["notes"] == [], name
    assert sum(rows > 0 for rows in found["rows"]) > 1, name
    assert found["loaded here"] == 0, "ComfyUI must evict nothing for it"
    assert found["draws on alike"], name


def test_plain_vae_nodes_give_stocks_result_in_bands(results):
    """A gather would have given the call back to ComfyUI, with a note."""
    for name, found in (results.all("bands 3", 12) | results.all("banded", 4)).items():
        check_bands(found, name)


@pytest.mark.long
def test_every_vae_in_bands_at_every_size(long_results):
    for ranks, count in ((2, 55), (3, 43)):
        for name, found in long_results.all(f"bands {ranks}", count).items():
            check_bands(found, name)
            assert (0 in found["rows"]) == (ranks == 3 and name.endswith("two rows")), name


def test_a_vae_that_would_gather_goes_back_to_comfyui(results):
    found = results("unbanded without a rule")
    (note,) = found["notes"]
    assert "cumsum" in note
    assert (found["difference"], found["rows"], found["loaded here"]) == (0, [], 1)


@pytest.mark.long
def test_a_vae_takes_bands_only_where_they_pay_and_starts_no_pool_for_little(long_results):
    found = long_results("choice of bands")
    check_bands(found["large"], "large")
    for name in ("small", "whole", "no pool"):
        assert (found[name]["difference"], found[name]["rows"], found[name]["notes"]) == (0, [], []), name
    assert found["same pool"]
    assert found["held"] == [2, 2], "the sampler's model stays beside the VAE"


def test_no_vae_goes_to_cpu_ranks_from_another_kind_of_device(results):
    found = results("other devices")
    assert len(found) == 24
    for name, case in found.items():
        assert case == {"difference": 0, "took the pool": False}, name
