"""The drop-in route on every card that is there, in a ComfyUI started as a user's is. The most telling come first.

With one card, two ranks share it. The tests that need no card to mean something also run on CPUs, as `long` ones.
"""

import subprocess

import pytest
import torch
from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON, needs_comfy
from comfy_server import serve
from graphs import ROOT, inputs_of
from host_results import environment, on_workers, scenarios
from plain_graphs import difference, latent, plain

pytestmark = [pytest.mark.host, needs_comfy]
CARDS = torch.cuda.device_count()
JOBS = ("minimax_h3", "wan22_i2v", "qwen_edit_2511", "ltx23_i2v", "z_image", "flux2")


@pytest.fixture(
    scope="module",
    params=[pytest.param(True, marks=pytest.mark.gpu), pytest.param(False, marks=pytest.mark.long)],
    ids=["cards", "cpu"],
)
def users(request, tmp_path_factory):
    """A server with the switch on, and whether it has cards."""
    base, on_cards = tmp_path_factory.mktemp("as a user"), request.param
    files = base / "models" / "diffusion_models"
    files.mkdir(parents=True)
    subprocess.run([COMFYUI_PYTHON, ROOT / "tests/host/core_files.py", files, "wan"], cwd=COMFYUI_DIR, check=True)
    with serve(base, on_cards=on_cards) as server:
        server.call("/lockstep/settings", {"devices": "0,0" if on_cards and CARDS == 1 else "auto"})
        yield server, on_cards


def test_check_passes_on_every_card_under_dynamic_vram(users, capsys):
    server, on_cards = users
    report = server.call("/lockstep/check", {})["text"]
    with capsys.disabled():
        print(f"\n{report}")
    assert report.endswith("OK")
    assert report.count("\nRank ") + report.count("\nLeft out") == max(2, CARDS * on_cards)
    assert f"dynamic VRAM {'on' if on_cards else 'off'}" in report


@pytest.mark.parametrize(
    ("settings", "weight_dtype"),
    [({"cfg_parallel": "off"}, "default"), ({"weights": "shard"}, "fp8_e4m3fn"), ({"transport": "shared"}, "default")],
    ids=str,
)
def test_the_switch_matches_stock_in_the_cards_dtype(users, settings, weight_dtype):
    server, on_cards = users
    prompt = plain(cfg=1.5)
    (loader,) = inputs_of(prompt, "UNETLoader")
    loader["weight_dtype"] = weight_dtype
    expected = latent(server, server.queue(prompt))
    with server.switched_on(**{"cfg_parallel": "on"} | settings):
        job = server.queue(prompt)
        found = latent(server, job)
    (ran,) = server.runs(job)
    assert (ran["notes"], ran["at_home"], len(ran["stages"])) == ([], 0, 1)
    assert difference(found, expected) < (0.04 if on_cards else 1e-4)


@pytest.fixture(scope="module")
def on_a_card():
    with scenarios(device="cuda") as results:
        yield results


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["first calls wan fp8", "placed int8 shard", "placed int8 offload"])
def test_quantised_files_with_loras_under_the_real_dynamic_vram(on_a_card, case):
    found = on_a_card(case)
    assert on_workers(found)
    assert on_workers(found["second ran"])
    assert max(found["first"], found["second"]) < 0.04


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["banded by the switch", "unet 2 sdxl 23"])
def test_cudnns_convolutions_in_bands_pass_their_proof(on_a_card, case):
    found = on_a_card(case)
    assert found["notes"] == []
    assert min(found["rows"]) > 0
    assert found["difference"] < 0.1


@pytest.mark.gpu
def test_a_rank_needs_little_more_than_half_of_stocks_working_memory(on_a_card):
    found = on_a_card("on a card: working memory")
    assert on_workers(found)
    assert len(found["ranks"]) == 2
    assert max(found["ranks"]) <= 0.65 * found["stock"]


@pytest.mark.gpu
def test_all_processes_together_hold_the_weights_once():
    script = ROOT / "benchmarks" / "ram.py"
    lines = subprocess.check_output([COMFYUI_PYTHON, script], env=environment("cuda"), encoding="utf-8").splitlines()
    multiples = [float(line.split()[-3].rstrip("×")) for line in lines if line.endswith("the file")]
    assert len(multiples) == 2
    assert max(multiples) <= 1.3


@pytest.mark.gpu
def test_the_most_used_models_match_stock_in_fp32_and_keep_their_products():
    with scenarios(device="cuda", arguments="--fp32-unet") as results:
        families = [results(f"family {job} 2") for job in JOBS]
        products = results("products int8_tensorwise"), results("products int8 with a LoRA")
    for found in families:
        assert on_workers(found)
        assert max(found["plain"], found["lora"]) < 1e-4
    for int8 in products:
        assert on_workers(int8)
        assert int8["ranks"] == [int8["stock"]] * 2
        assert int8["difference"] < 2e-2  # a last bit's difference can round an activation the other way


@pytest.mark.gpu
def test_cuda_graphs_match_stock_as_the_loras_the_size_and_the_layout_change(on_a_card):
    for name, found in on_a_card("on a card: graphs").items():
        assert on_workers(found), name
        assert found["difference"] < 0.04, name


@pytest.mark.gpu
def test_sage_stays_the_kernel():
    if subprocess.run([COMFYUI_PYTHON, "-c", "import sageattention"], capture_output=True).returncode:
        pytest.skip("needs sageattention in ComfyUI's Python")
    with scenarios(device="cuda", arguments="--use-sage-attention --bf16-unet") as results:
        for found in (results("family flux 2"), results("family wan 2")):  # their heads are as wide as Sage needs
            assert on_workers(found)
            assert max(found["plain"], found["lora"]) < 0.04
