"""ComfyUI's most used models at their templates' sizes on a fake card. host/released.py runs them."""

import json
import subprocess
from pathlib import Path

import pytest
from comfy_home import COMFYUI_PYTHON, needs_comfy

pytestmark = [pytest.mark.host, needs_comfy]
MODELS = ("MiniMax-H3", "Wan 2.2", "Qwen-Image", "LTX-2.3", "Z-Image", "FLUX.2")
# With room to spare, a first forward also runs a block whole, to prove it.
WAYS = ("first on a full card", "off the shortcut", "on the shortcut")


def measure(folder, *names):
    script, output = Path(__file__).parents[1] / "host" / "released.py", folder / "results.json"
    subprocess.run([COMFYUI_PYTHON, script, output, *names], check=True, timeout=1800)
    return json.loads(output.read_text()).values()


def check_memory(found):
    peak = max(found[way]["bytes"] for way in WAYS)
    assert peak <= 0.65 * found["stock"]["bytes"]
    assert found["planned"] == pytest.approx(peak, rel=0.15)
    assert found["off the shortcut"]["shortcuts"] == 0
    # A gather of tokens that lie out of order sends their places to the card.
    assert found["on the shortcut"]["syncs"] <= found["stock"]["syncs"] + 1


def check_growth(few, many):
    assert few["first with room"]["proofs"] == many["first with room"]["proofs"] == 1
    for way in (*WAYS, "first with room"):
        assert many[way]["bytes"] <= 1.1 * few[way]["bytes"], way


def test_a_rank_needs_little_more_than_half_of_stocks_memory_however_many_blocks_there_are(tmp_path):
    few, more = measure(tmp_path, "Wan 2.2/2", "Wan 2.2/6")
    assert more["on the shortcut"]["shortcuts"] == 6
    check_memory(more)
    check_growth(few, more)


@pytest.mark.long
@pytest.mark.parametrize("model", MODELS)
def test_at_full_size(tmp_path, model):
    released, few, many = measure(tmp_path, model, f"{model}/4", f"{model}/40")
    check_memory(released)
    check_growth(few, many)


@pytest.mark.long
def test_a_vaes_band_needs_no_gather_and_about_half_the_memory_with_any_of_comfyuis_kernels(tmp_path):
    script, output = Path(__file__).parents[1] / "host" / "released_vaes.py", tmp_path / "results.json"
    subprocess.run([COMFYUI_PYTHON, script, output, ""], check=True, timeout=1800)
    results = json.loads(output.read_text())
    assert len(results) == 42
    for name, found in results.items():
        assert (found["gathers"], found["more syncs"], found["share of the result"]) == (0, 0, 0.5), name
        assert found["memory"] <= 0.6, name
        assert (found["calls of cuDNN"] > 0) == ("cuDNN" in name and "FLUX" not in name), name
