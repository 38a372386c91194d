"""The drop-in route against ComfyUI's own models on the same files. host/scenarios.py does the running."""

import json
import subprocess
from pathlib import Path

import pytest
from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON, needs_comfy

pytestmark = [pytest.mark.host, needs_comfy]
JOBS = (
    *("flux", "schnell", "kontext", "img2img", "qwen", "qwen_edit", "qwen_edit_2511", "z_image", "chronoedit"),
    *("wan", "wan_i2v", "wan22_i2v", "wan22_5b", "ltx2", "ltx2_i2v", "ltx23", "ltx23_i2v"),
)


class Results(dict):
    def __call__(self, name):
        assert "error" not in self[name], self[name]["error"]
        return self[name]["value"]

    def all(self, kind, count):
        found = {name.removeprefix(f"{kind} "): self(name) for name in self if name.startswith(f"{kind} ")}
        assert len(found) == count
        return found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("single fíles"), Path(__file__).parent / "host" / "scenarios.py"
    subprocess.run([COMFYUI_PYTHON, script, folder], cwd=COMFYUI_DIR, check=True, timeout=1200)
    return Results(json.loads((folder / "results.json").read_text()))


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("job", JOBS)
def test_ksampler_matches_core_with_and_without_a_lora(results, job, ranks):
    found = results(f"match {job} {ranks}")
    assert found["plain"] < 1e-4
    assert found["lora"] < 1e-4 < 0.05 < found["lora_effect"]
    assert found["restored"] == 0


def test_stock_nodes_work_unchanged(results):
    assert not {name: found for name, found in results.all("stock", 15).items() if not found < 1e-4}


def test_what_cannot_reach_the_workers_is_refused_by_name(results):
    assert not {name: message for name, message in results.all("refusal", 14).items() if name not in (message or "")}


def test_the_layout_follows_the_number_of_conditions(results):
    assert results("layouts") == [["cfg 2 × ring 1 × ulysses 1", [3, 3]], ["cfg 1 × ring 1 × ulysses 2", [3, 3]]]


def test_conditioning_is_sent_once_and_a_new_lora_loads_no_model(results):
    found = results("traffic")
    assert found["sent"][0] > 0
    assert found["sent"][1:] == [0, 0]
    assert found["bars"] == [3], "the sampler's steps alone, and no bar for loading blocks"


def test_models_and_loras_in_turn_with_cancels_between(results):
    found = results("in_turn")
    assert len(found["differences"]) == 8
    assert max(found["differences"]) < 1e-4
    assert found["same_workers"]


def test_unload_models_frees_the_workers_and_the_next_job_loads_again(results):
    found = results("freed")
    assert all(found["before"])
    assert found["after"] == [0, 0]
    assert found["again"] == 0


def test_weight_dtype_stores_fp8(results):
    found = results("fp8")
    assert found["held"] < found["full"] / 3
    assert 1e-4 < found["difference"] < 0.1


def test_comfyui_never_imports_diffusers(results):
    assert results("diffusers imported") is False


def test_a_changed_internal_breaks_this_route_alone(results):
    message, pipelines = results("broken_internal")
    assert "tested with ComfyUI 0.33" in message
    assert pipelines == 1


def test_full_size_keys_convert_with_none_missing_or_left_over(results):
    for name, found in results.all("full", 11).items():
        assert found["keys"] == [], name
        assert found["file"] == found["model"] > 6e9, name
