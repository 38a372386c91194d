"""What the loaders and Parallel Config list and refuse, in a real ComfyUI: the node at fault, and what to do."""

import re
import shutil
import time

import graphs
import pytest
import torch
from comfy_home import needs_comfy
from comfy_server import serve, until
from graphs import NAMES, inputs_of
from hub import LARGEST, serve_hub
from plain_graphs import WAN, difference, latent, plain
from safetensors.torch import load_file
from visitor import demo

pytestmark = [pytest.mark.host, needs_comfy]
long = pytest.mark.long
LOADERS = {"LockstepLoadDiffusionModel": "unet_name", "LockstepLoadCheckpoint": "ckpt_name"}


def failure(server, prompt):
    """The node that turns red, and its message."""
    event, details, _ = server.outcome(server.queue(prompt))
    assert event == "execution_error"
    return details["node_type"], details["exception_message"].strip()


def loading(file, loader="LockstepLoadDiffusionModel", prompt=None):
    prompt = prompt or plain()
    (node,) = (node for node in prompt.values() if node["class_type"] == "UNETLoader")
    node["class_type"] = loader
    node["inputs"] = {LOADERS[loader]: file} | ({"weight_dtype": "default"} if "Diffusion" in loader else {})
    return prompt


@pytest.fixture
def put(server):
    """Gives the path for a new file among the models, which are the checkpoints too."""
    paths = []
    yield lambda name: paths.append(server.base / "models/diffusion_models" / name) or paths[-1]
    for path in paths:
        path.unlink()


@pytest.mark.parametrize(
    ("loader", "count"), [("LockstepLoadDiffusionModel", 1), *(pytest.param(name, 5, marks=long) for name in LOADERS)]
)
def test_a_damaged_file_is_named(server, put, loader, count):
    whole = (server.base / "models/diffusion_models/wan.safetensors").read_bytes()
    torch.save({"weight": torch.zeros(1000)}, pickled := put("whole.ckpt"))
    contents = {
        "half.safetensors": whole[: len(whole) // 2],
        "page.safetensors": b"<html>Please log in</html>",
        "empty.sft": b"",
        "half.ckpt": pickled.read_bytes()[:2000],
        "page.pt": b"Please log in",
    }
    for name, content in list(contents.items())[:count]:
        put(name).write_bytes(content)
        message = f"{name} is truncated or damaged, or is no model file. Download it again."
        assert failure(server, loading(name, loader)) == (loader, message)
    if count == len(contents):
        assert "Could not detect model type" in failure(server, loading("whole.ckpt", loader))[1]


def test_the_loaders_list_and_run_all_that_comfyuis_do(server, put):
    weights = load_file(server.base / "models/diffusion_models/flux.safetensors")
    torch.save(weights, put("flux.pt"))
    put("other.ckpt").touch()
    for ours, stock in zip(LOADERS, ("UNETLoader", "CheckpointLoaderSimple"), strict=True):
        listed = [
            server.call(f"/object_info/{node}")[node]["input"]["required"][LOADERS[ours]] for node in (ours, stock)
        ]
        assert {"flux.pt", "other.ckpt"} <= set(listed[1][0]) <= set(listed[0][0])
    prompt = plain("drop-in-flux1-dev")
    expected = latent(server, server.queue(prompt))
    job = server.queue(loading("flux.pt", prompt=prompt))
    assert difference(latent(server, job), expected) < 1e-4
    assert [bool(run["stages"]) for run in server.runs(job)] == [True]


def test_degrees_that_do_not_fit_turn_parallel_config_red(server):
    for prompt in (demo(), graphs.on_tiny_files(WAN)):
        inputs_of(prompt, "ParallelConfig")[0]["ulysses"] = 3
        node, message = failure(server, prompt)
        assert node == "LockstepParallelConfig"
        assert re.search("2 devices by ulysses 3. Set ulysses to 0, 1 or 2", message)


def test_a_lora_for_another_model_turns_its_own_node_red(server):
    prompt = demo()
    (sampler,) = inputs_of(prompt, "Sampler")
    inputs = {"pipeline": sampler["pipeline"], "lora_name": "stage2.safetensors", "strength": 1}
    prompt["lora"] = {"class_type": "LockstepLoadLora", "inputs": inputs}
    sampler["pipeline"] = ["lora", 0]
    message = "stage2.safetensors was made for another model. Choose a LoRA that is made for this one, or leave it out."
    assert failure(server, prompt) == ("LockstepLoadLora", message)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("pipeline")])
def test_a_workflow_whose_folder_is_absent_says_where_to_get_it(server, name):
    prompt = graphs.api(name)
    (note,) = (node["widgets_values"][0] for node in graphs.ui(name)["nodes"] if node["type"] == "MarkdownNote")
    link = re.search(r"\((https://huggingface.co/[^)]+)\)", note)[1]
    errors = server.call("/prompt", {"prompt": prompt})["node_errors"].values()
    (loader,) = (node for node in errors if node["class_type"] == "LockstepLoadPipeline")
    assert loader["errors"][0]["details"].endswith(f"in hub_id to download it, or get it from {link}")


@long
def test_hub_id_alone_suffices(tmp_path):
    """From the Hub's cache, with the Hub itself turned off."""
    repository = tmp_path / "hub/models--someone--shapes"
    shutil.copytree(graphs.ROOT / "demo/model", repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    prompt = demo()
    inputs_of(prompt, "LoadPipeline")[0].update(model="FLUX.1-dev", hub_id="someone/shapes")
    with serve(tmp_path, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1") as server:
        assert server.run(prompt).is_file()
        assert server.status()["ranks"][0]["models"] == ["someone/shapes"]


@long
def test_a_cancel_ends_a_stalled_download_at_once(tmp_path):
    def from_the_hub(name):
        inputs_of(prompt := demo(), "LoadPipeline")[0]["hub_id"] = name
        return prompt

    with serve_hub() as hub, serve(tmp_path, HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path / "hub")) as server:
        hub.stalled = LARGEST
        job = server.queue(from_the_hub("some/model"))
        until(hub.has_stalled.is_set)
        time.sleep(1)  # for the other files
        cancelled = time.monotonic()
        server.call("/interrupt", {})
        assert server.outcome(job)[0] == "execution_interrupted"
        assert time.monotonic() - cancelled < 3
        assert "Check the spelling" in failure(server, from_the_hub("some/modle"))[1]


@long
def test_a_wrong_folder_names_the_file_the_fault_and_the_next_step(server):
    folder = shutil.copytree(server.base / "models/diffusers/flux", server.base / "models/diffusers/mixed up")
    inputs_of(prompt := graphs.on_tiny_folder("pipeline-flux1-dev"), "LoadPipeline")[0]["model"] = folder.name
    try:
        weights = "vae/diffusion_pytorch_model.safetensors"
        shutil.copy(graphs.ROOT / "demo/model" / weights, folder / weights)
        message = failure(server, prompt)[1]
        assert re.search(r"mixed up.vae .*diffusion_pytorch_model.*another model\. Replace that with", message)
        assert not re.search(r"\.weight|torch\.Size|ignore_mismatched_sizes", message)
        until(lambda: "another model: " in (server.base / "comfyui.log").read_text("utf-8"), 5)

        (folder / "vae/config.json").unlink()
        assert "config.json is missing. Download what it lacks" in failure(server, prompt)[1]

        (folder / "model_index.json").unlink()
        (node,) = server.call("/prompt", {"prompt": prompt})["node_errors"].values()
        assert "mixed up has no model_index.json directly in it. Download" in node["errors"][0]["details"]
    finally:
        shutil.rmtree(folder)
