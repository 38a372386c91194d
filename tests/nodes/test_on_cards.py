"""The drop-in route on every card that is there, in a ComfyUI started as a user's is. The most telling come first.

With one card, two ranks share it. The tests that need no card to mean something also run on CPUs, as `long` ones.
"""

import subprocess

import pytest
import torch
from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON, needs_comfy
from comfy_server import serve
from graphs import ROOT, inputs_of
from host_results import environment, on_workers, run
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


@pytest.mark.parametrize("settings", [{"cfg_parallel": "off"}, {"weights": "shard"}, {"transport": "shared"}], ids=str)
@pytest.mark.parametrize("weight_dtype", ["default", "fp8_e4m3fn"])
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


@pytest.mark.gpu
def test_a_rank_needs_little_more_than_half_of_stocks_working_memory(tmp_path):
    found = run(tmp_path, "^on a card: working", device="cuda")("on a card: working memory")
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
def test_the_most_used_models_match_stock_in_fp32_and_keep_their_products(tmp_path):
    names = [f"family {job} 2" for job in JOBS]
    found = run(tmp_path, *names, "products int8", device="cuda", arguments="--fp32-unet")
    for name in names:
        assert on_workers(found(name))
        assert max(found(name)["plain"], found(name)["lora"]) < 1e-4
    for int8 in (found(name) for name in found if name.startswith("products")):
        assert on_workers(int8)
        assert int8["ranks"] == [int8["stock"]] * 2
        assert int8["difference"] < 2e-2  # a last bit's difference can round an activation the other way


@pytest.mark.gpu
def test_cuda_graphs_match_stock_as_the_loras_the_size_and_the_layout_change(tmp_path):
    for name, found in run(tmp_path, "^on a card: graphs", device="cuda")("on a card: graphs").items():
        assert on_workers(found), name
        assert found["difference"] < 0.04, name


@pytest.mark.gpu
def test_sage_stays_the_kernel(tmp_path):
    if subprocess.run([COMFYUI_PYTHON, "-c", "import sageattention"], capture_output=True).returncode:
        pytest.skip("needs sageattention in ComfyUI's Python")
    names = [f"family {job} 2" for job in ("flux", "wan")]  # their heads are as wide as Sage needs
    found = run(tmp_path, *(f"{name}$" for name in names), device="cuda", arguments="--use-sage-attention --bf16-unet")
    for name in names:
        assert on_workers(found(name))
        assert max(found(name)["plain"], found(name)["lora"]) < 0.04
