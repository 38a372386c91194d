"""The node classes without ComfyUI: what saved graphs rely on, their help, and runs on a real pool."""

import json
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import graphs
import numpy as np
import pytest
import stock
import torch
from comfyui_lockstep import NODE_CLASS_MAPPINGS, InputError
from comfyui_lockstep.nodes import config
from comfyui_lockstep.nodes.sidebar import state
from comfyui_lockstep.nodes.sidebar.buttons import Buttons
from comfyui_lockstep.nodes.sidebar.controls import Controls
from comfyui_lockstep.parallel.pipeline.files.folder import model_name
from graphs import ROOT, START, inputs_of

RECORD = json.loads((ROOT / "tests/node_record.json").read_bytes())
each_node = pytest.mark.parametrize("name", NODE_CLASS_MAPPINGS)


def declared(node):
    inputs = node.INPUT_TYPES()
    return [(group, key, *inputs[group][key]) for group in ("required", "optional") for key in inputs[group]]


def describe(node):
    """A node's entry in node_record.json."""
    inputs = []
    for group, key, kind, options in declared(node):
        entry = {"name": key, "group": group, "type": kind}
        if isinstance(kind, list):
            entry |= {"type": "COMBO", "choices": kind, "default": kind[0] if kind else None}
        inputs.append(
            entry | {k: options[k] for k in ("default", "min", "max", "control_after_generate") if k in options}
        )
    return {"inputs": inputs, "outputs": list(node.RETURN_TYPES)}


def keeps_saved_graphs(old, new):
    """Graphs store widget values and links by position. Ranges and choices may grow, and so may the lists' ends."""

    def widens(was, now):
        grown = {"min": min, "max": max, "choices": lambda a, b: b + [choice for choice in a if choice not in b]}
        return now == was | {key: grow(was[key], now[key]) for key, grow in grown.items() if key in was and key in now}

    count = len(old["inputs"])
    return (
        len(new["inputs"]) >= count
        and all(map(widens, old["inputs"], new["inputs"]))
        and all(entry["group"] == "optional" for entry in new["inputs"][count:])
        and new["outputs"][: len(old["outputs"])] == old["outputs"]
    )


@pytest.mark.parametrize("name", sorted(RECORD.keys() | NODE_CLASS_MAPPINGS.keys()))
def test_saved_graphs_keep_working(name):
    now = describe(NODE_CLASS_MAPPINGS[name])
    assert name in RECORD, f"Add this to node_record.json: {json.dumps({name: now})}"
    assert keeps_saved_graphs(RECORD[name], now), json.dumps(now)


NEW = {"name": "new", "group": "optional", "type": "INT", "default": 0}
CHANGES = {
    "optional last input": (True, lambda inputs, outputs: inputs.append(NEW)),
    "new choice": (True, lambda inputs, outputs: inputs[3]["choices"].append("new")),
    "wider range": (True, lambda inputs, outputs: inputs[1].update(max=999)),
    "required last input": (False, lambda inputs, outputs: inputs.append(NEW | {"group": "required"})),
    "input in the middle": (False, lambda inputs, outputs: inputs.insert(5, NEW)),
    "input removed": (False, lambda inputs, outputs: inputs.pop()),
    "inputs swapped": (False, lambda inputs, outputs: inputs.insert(1, inputs.pop(2))),
    "new default": (False, lambda inputs, outputs: inputs[1].update(default=2)),
    "new type": (False, lambda inputs, outputs: inputs[1].update(type="FLOAT")),
    "narrower range": (False, lambda inputs, outputs: inputs[1].update(min=1)),
    "choice removed": (False, lambda inputs, outputs: inputs[3]["choices"].pop()),
    "output moved": (False, lambda inputs, outputs: outputs.insert(0, "INT")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_record_tells_safe_changes_from_breaking_ones(change):
    (safe, apply), changed = CHANGES[change], describe(NODE_CLASS_MAPPINGS["LockstepParallelConfig"])
    apply(**changed)
    assert keeps_saved_graphs(describe(NODE_CLASS_MAPPINGS["LockstepParallelConfig"]), changed) == safe


@each_node
def test_every_input_has_a_tooltip_and_is_on_the_help_page(name):
    page = (ROOT / "js/docs" / f"{name}.md").read_text("utf-8")
    for _, key, _, options in declared(NODE_CLASS_MAPPINGS[name]):
        assert options["tooltip"].strip()
        assert f"`{key}`" in page


def status():
    controls = Controls(Path("unused.json"))
    return json.loads(json.dumps(state.status(controls, Buttons(controls))))


@pytest.fixture
def run(pools, monkeypatch):
    """Gives the outputs of a prompt's sampler, from the suite's warm pool of two ranks."""
    (devices, engine), module = pools.of(2), import_module("comfyui_lockstep.parallel.pipeline.client.generate")
    monkeypatch.setattr(module, "generate", partial(module.generate, engine=engine))
    monkeypatch.setattr(state, "ENGINE", engine)

    def run(prompt):
        inputs_of(prompt, "ParallelConfig")[0]["devices"] = devices

        @cache
        def outputs(key):
            if prompt[key]["class_type"] == "LoadImage":
                return (torch.from_numpy(np.array(stock.picture(200, 88)))[None] / 255,)
            node, inputs = NODE_CLASS_MAPPINGS[prompt[key]["class_type"]], prompt[key]["inputs"]
            inputs = {name: outputs(x[0])[x[1]] if isinstance(x, list) else x for name, x in inputs.items()}
            return getattr(node(), node.FUNCTION)(**inputs, **dict.fromkeys(node.INPUT_TYPES().get("hidden", ()), key))

        return outputs(next(key for key, node in prompt.items() if node["class_type"].endswith("Sampler")))

    return run


def test_start_here_draws_red_and_reports_its_layout(run):
    prompt = graphs.api(START)
    images, _ = run(prompt)
    assert images.shape == (1, 64, 64, 3)
    assert ((images[..., 0] > 0.7) & (images[..., 1:].amax(-1) < 0.3)).float().mean() > 0.05
    assert prompt[config.node_that_gave(state.ENGINE.report.parallel)]["class_type"] == "LockstepParallelConfig"
    assert ["demo" in rank["models"] for rank in status()["ranks"]] == [True, True]


def test_image_nodes_with_a_lora_match_the_stock_pipeline(run, models, make_lora):
    prompt, lora = (
        graphs.on_tiny_folder("pipeline-image-to-image", lambda name: str(models[name])),
        make_lora("flux", 0.7),
    )
    (sampler,) = inputs_of(prompt, "Sampler")
    inputs = {"pipeline": sampler["pipeline"], "lora_name": lora.path, "strength": lora.strength}
    prompt["lora"], sampler["pipeline"] = {"class_type": "LockstepLoadLora", "inputs": inputs}, ["lora", 0]
    images, latent = run(prompt)
    settings = {key: sampler[key] for key in ("width", "height", "steps", "seed", "denoise")}
    expected = stock.run(models["flux"], sampler["prompt"], (lora,), images=[stock.picture(200, 88)], **settings)
    torch.testing.assert_close(latent["samples"], expected["latents"], atol=1e-4, rtol=0)
    assert images.shape == (1, graphs.HEIGHT, graphs.WIDTH, 3)


def test_video_sampler_gives_what_create_video_takes(run, models, make_lora):
    lora = make_lora("ltx2", seed=9).path
    frames, audio, fps = run(graphs.on_tiny_folder("pipeline-ltx2-two-stage", lambda name: str(models[name]), lora))
    assert (frames.shape, fps) == ((graphs.FRAMES, graphs.HEIGHT, graphs.WIDTH, 3), 24)
    assert audio["waveform"].shape[:2] == (1, 2)
    assert audio["waveform"].shape[2] / audio["sample_rate"] == pytest.approx(len(frames) / fps, abs=0.1)
    assert [stage["name"] for stage in status()["job"]["stages"]] == ["stage 1", "stage 2"]


def test_a_model_on_the_wrong_sampler_names_the_right_one(run, models):
    with pytest.raises(InputError, match="Connect it to Lockstep Video Sampler"):
        run(graphs.on_tiny_folder("pipeline-flux1-dev", lambda name: str(models["ltx2"])))
    assert "Lockstep Video Sampler" in status()["error"]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("models/flux1-dev.safetensors", "flux1-dev.safetensors"),
        ("models/FLUX.1-dev/transformer", "FLUX.1-dev"),
        ("models/Wan2.2/transformer_2", "Wan2.2 (transformer_2)"),
        ("hub/models--Qwen--Qwen-Image/snapshots/75e0b4be/transformer", "Qwen/Qwen-Image"),
    ],
)
def test_the_sidebar_names_a_model_as_the_user_does(path, name):
    assert model_name(Path(path)) == name
