"""VAEs by tiles and in bands, against stock ComfyUI."""

import pytest
from comfy_home import needs_comfy
from host_results import scenarios
from matplotlib.cbook import get_sample_data

pytestmark = [pytest.mark.host, needs_comfy]


def test_a_vaes_tiles_run_on_both_ranks_and_give_stocks_tiled_result(each_mode):
    for name, found in each_mode.all("tiles", 10).items():
        assert found["difference"] < 1e-5 < 0.01 < found["spread"], name
        assert min(found["tiles"]) > 0, name
        assert found["notes"] == [], name


def test_a_vae_without_tiles_to_share_runs_as_stock(each_mode):
    for name, found in each_mode.all("untiled", 2).items():
        assert (found["difference"], found["tiles"]) == (0, []), name
    for name, found in each_mode.all("unshared", 1).items():
        assert found["difference"] == 0, name
        assert "on one GPU, because" in found["notes"][0], name


def check_bands(found, name):
    assert found["difference"] < 1e-4 < 0.1 < found["spread"], name
    assert found["notes"] == [], name
    assert sum(rows > 0 for rows in found["rows"]) > 1, name
    assert found["loaded here"] == 0, "ComfyUI must evict nothing for it"
    assert found["draws on alike"], name


def test_plain_vae_nodes_give_stocks_result_in_bands(each_mode):
    """A gather would have given the call back to ComfyUI, with a note."""
    for name, found in (each_mode.all("bands 3", 12) | each_mode.all("banded", 4)).items():
        check_bands(found, name)


@pytest.mark.long
def test_every_vae_in_bands_at_every_size(long_results):
    for ranks, count in ((2, 55), (3, 43)):
        for name, found in long_results.all(f"bands {ranks}", count).items():
            check_bands(found, name)
            assert (0 in found["rows"]) == (ranks == 3 and name.endswith("two rows")), name


def test_a_vae_that_would_gather_goes_back_to_comfyui(each_mode):
    found = each_mode("unbanded without a rule")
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


@pytest.mark.long
def test_stable_diffusions_released_vae_in_bands_on_a_photo():
    """On a CPU stock's own encode is far from fp64's, so that is the judge. It needs the Hub."""
    with scenarios(PHOTO=get_sample_data("grace_hopper.jpg", asfileobj=False)) as results:
        found = results("released VAE")
    print(found)
    assert found["from the photo"] < 0.05
    for method in ("encode", "decode"):
        assert found[method]["ours"] < 1e-3
        assert found[method]["notes"] == []
        assert min(found[method]["rows"]) > 0
