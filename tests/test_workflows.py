"""The shipped workflows against the node classes and the official templates. No ComfyUI runs."""

import re

import graphs
import PIL.Image
import pytest
import templates
from comfy_home import needs_comfy
from comfyui_lockstep import NODE_CLASS_MAPPINGS
from graphs import NAMES, START, WORKFLOWS

FILE_LISTS = {"model", "unet_name", "ckpt_name", "stage2_lora"}  # their choices are the user's files
each_workflow = pytest.mark.parametrize("name", NAMES)


def test_start_here_is_first_and_every_workflow_has_a_twin_and_a_thumbnail():
    assert NAMES[0] == START
    assert sorted(path.stem for path in WORKFLOWS.glob("api/*.json")) == NAMES
    assert sorted(path.stem for path in WORKFLOWS.glob("*.jpg")) == NAMES
    assert {PIL.Image.open(path).format for path in WORKFLOWS.glob("*.jpg")} == {"JPEG"}


@each_workflow
def test_no_two_nodes_overlap(name):
    assert graphs.overlapping(graphs.ui(name)) == []


@each_workflow
def test_every_model_file_has_a_link_in_its_node(name):
    for node in graphs.ui(name)["nodes"]:
        links = node["properties"].get("models", [])
        assert [link["name"] for link in links] == graphs.files_of(node)
        for link in links:
            assert re.fullmatch(rf"https://huggingface.co/.+/resolve/.+/{link['name']}(\?download=true)?", link["url"])


@pytest.mark.host
@needs_comfy
def test_every_link_is_one_that_an_official_template_has():
    official = [link for name in templates.names() for link in templates.links(templates.ui(name))]
    ours = [link for name in NAMES for link in templates.links(graphs.ui(name))]
    assert ours
    assert [link for link in ours if link not in official] == []


@each_workflow
def test_the_note_names_every_model_file_and_seeds_are_fixed(name):
    nodes = graphs.ui(name)["nodes"]
    (note,) = (node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote")
    for inputs in graphs.inputs_of(graphs.api(name), ""):
        for key, value in inputs.items():
            if isinstance(value, str) and (value.endswith(".safetensors") or key == "model") and value != "demo":
                assert value in note
    samplers = [node for node in nodes if "Sampler" in node["type"] and node["type"] != "KSamplerSelect"]
    assert {"fixed" in node["widgets_values"] for node in samplers} == {True}


@each_workflow
def test_both_twins_fit_the_node_classes(name):
    prompt = graphs.api(name)
    ours = [node for node in graphs.ui(name)["nodes"] if node["type"].startswith("Lockstep")]
    assert len(ours) >= 2
    for node in ours:
        given, declared = prompt[str(node["id"])]["inputs"], NODE_CLASS_MAPPINGS[node["type"]].INPUT_TYPES()
        inputs = declared["required"] | declared["optional"]
        assert declared["required"].keys() <= given.keys() <= inputs.keys()
        widgets = []
        for key, (kind, options) in inputs.items():
            if isinstance(value := given.get(key), list):
                source = NODE_CLASS_MAPPINGS.get(prompt[value[0]]["class_type"])
                assert kind == (source.RETURN_TYPES[value[1]] if source else "IMAGE")
            elif key in given:
                widgets += [value, "fixed"] if options.get("control_after_generate") else [value]
                assert not isinstance(kind, list) or key in FILE_LISTS or value in kind
                assert options.get("min", value) <= value <= options.get("max", value)
        assert node["widgets_values"] == widgets
