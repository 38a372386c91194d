"""ComfyUI's own templates, with no Lockstep node in them, give the same results with the switch on as with it off."""

import re

import comfy_copy
import pytest
import records
import templates
import torch
from comfy_home import needs_comfy
from comfy_server import serve
from graphs import inputs_of
from safetensors.torch import load_file, save_file

pytestmark = [pytest.mark.host, needs_comfy]
ON, OFF = {"enabled": True, "ulysses": 2}, {"enabled": False, "ulysses": 0}
SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustomAdvanced")
# Each template, and the tiny file that each of its samplers runs.
TEMPLATES = [
    pytest.param("image_z_image_turbo", ["z_image"], id="Z-Image Turbo", marks=pytest.mark.long),
    pytest.param("video_wan2_2_14B_i2v", ["wan22_i2v", "wan22_i2v_low"], id="Wan 2.2"),
    pytest.param("image_qwen_image_edit_2511", ["qwen_2511"], id="Qwen-Image-Edit", marks=pytest.mark.long),
    pytest.param("video_ltx2_3_i2v", ["ltx23", "ltx23"], id="LTX-2.3", marks=pytest.mark.long),
    pytest.param("video_minimax_h3_i2v", ["minimax_h3"], id="MiniMax-H3", marks=pytest.mark.long),
]


@pytest.fixture
def switch(server):
    yield lambda settings: server.call("/lockstep/settings", settings)
    server.call("/lockstep/settings", OFF)


@pytest.mark.parametrize(("name", "files"), TEMPLATES)
def test_a_template_runs_on_two_ranks_and_matches_the_switch_off(server, page, switch, name, files):
    prompt = templates.on_tiny_files(page, name)
    watched = [key for key, node in prompt.items() if node["class_type"] in SAMPLERS or "Decode" in node["class_type"]]
    assert len(watched) > len(files)

    switch(OFF)
    job, expected = records.run(server, prompt, watched)
    assert server.runs(job) == []

    switch(ON)
    job, found = records.run(server, prompt, watched)
    for key in watched:
        assert records.difference(found[key], expected[key]) < 1e-4, prompt[key]["class_type"]
    for run, file in zip(server.runs(job), files, strict=True):
        assert f"({file}.safetensors)" in run["model"]
        assert (run["notes"], run["at_home"]) == ([], 0)
        assert run["stages"]
        for stage in run["stages"]:
            assert [[shard["rank"] for shard in row if shard["tokens"]] for row in stage["branches"]] == [[0, 1]]


@pytest.mark.long
def test_a_template_runs_int8_files_with_comfyuis_products_and_the_shortcut(server, page, switch, tmp_path):
    prompt = templates.on_tiny_files(page, "video_wan2_2_14B_i2v")
    (decode,) = (key for key, node in prompt.items() if node["class_type"] == "VAEDecode")
    for inputs in inputs_of(prompt, "UNETLoader"):
        inputs["unet_name"] = "wan22_i2v int8.safetensors"
    for inputs in inputs_of(prompt, "PrimitiveInt"):
        inputs["value"] = {20: 4, 10: 2}.get(inputs["value"], inputs["value"])  # steps
    inputs_of(prompt, "WanImageToVideo")[0].update(width=512, height=288)  # more tokens than the prompt has
    sampler, _ = inputs_of(prompt, "KSamplerAdvanced")
    prompt["count"] = {"class_type": "CountInt8", "inputs": {"model": sampler["model"], "folder": str(tmp_path)}}
    sampler["model"] = ["count", 0]

    def run(settings):
        switch(settings)
        job, found = records.run(server, prompt, [decode])
        return server.runs(job), found[decode]

    _, expected = run(OFF)
    runs, found = run(ON)
    assert server.status()["transport"] == "shared memory"
    for inputs in inputs_of(prompt, "ModelSamplingSD3"):
        inputs["shift"] *= 1 + 2e-7
    _, nudged = run(OFF)
    # The product rounds each activation to 8 bits, so a change in the last bit moves stock's own result this far.
    assert records.difference(found, expected) < 1.5 * records.difference(nudged, expected) < 0.05
    assert [int(file.read_text()) for file in tmp_path.iterdir()] == [18, 18]  # nine in each of its two blocks
    assert [(run["notes"], run["at_home"]) for run in runs] == [([], 0)] * 2
    for (stage,) in (run["stages"] for run in runs):
        assert stage["shortcuts"] > 0
        assert [[shard["rank"] for shard in row if shard["tokens"]] for row in stage["branches"]] == [[0, 1]]


def _write_wan_lora(model, path):
    """On every matrix of the blocks, as the template's are."""
    torch.manual_seed(0)
    lora = {}
    for key, weight in load_file(model).items():
        if key.startswith("blocks.") and weight.ndim == 2:
            layer = f"diffusion_model.{key.removesuffix('.weight')}"
            lora[f"{layer}.lora_down.weight"] = torch.randn(4, weight.shape[1]) / weight.shape[1] ** 0.5
            lora[f"{layer}.lora_up.weight"] = 0.1 * torch.randn(len(weight), 4)
    save_file(lora, path)


@pytest.mark.long
def test_wans_template_runs_fp8_files_with_their_loras_under_dynamic_vram(server, page, tmp_path):
    """As on a card without fp8 products, such as an RTX 3090. Nothing is set but the switch."""
    prompt = templates.on_tiny_files(page, "video_wan2_2_14B_i2v")
    for inputs in inputs_of(prompt, "UNETLoader"):
        inputs["unet_name"] = inputs["unet_name"].replace(".safetensors", " fp8.safetensors")
    for inputs in inputs_of(prompt, "PrimitiveBoolean"):  # the template's choice of four steps with LoRAs
        inputs["value"] = True
    for inputs in inputs_of(prompt, "LoraLoader"):
        inputs["lora_name"] = "wan.safetensors"
    watched = [key for key, node in prompt.items() if node["class_type"] in SAMPLERS or "Decode" in node["class_type"]]
    for name in ("models", "input"):
        (tmp_path / name).symlink_to(server.base / name)
    _write_wan_lora(
        server.base / "models/diffusion_models/wan22_i2v.safetensors", tmp_path / "models/loras/wan.safetensors"
    )

    with serve(tmp_path, comfy_copy.dynamic(tmp_path, is_newer=True), arguments=[comfy_copy.DYNAMIC]) as dynamic:
        _, expected = records.run(dynamic, prompt, watched)
        with dynamic.switched_on():
            job, found = records.run(dynamic, prompt, watched)
            assert dynamic.status()["transport"] == "shared memory"
        runs = dynamic.runs(job)
    assert len(re.findall(r"dynamic VRAM loading.* [1-9]\d+ patches", (tmp_path / "comfyui.log").read_text())) >= 2
    for key in watched:
        assert records.difference(found[key], expected[key]) < 1e-4, prompt[key]["class_type"]
    assert [(run["notes"], run["at_home"]) for run in runs] == [([], 0)] * 2
    for (stage,) in (run["stages"] for run in runs):
        assert stage["proofs"] == 1
        assert [[shard["rank"] for shard in row if shard["tokens"]] for row in stage["branches"]] == [[0, 1]]
