"""ComfyUI's official templates, read from the package in its Python, and how they are cut down to the tiny models."""

import json
import subprocess
from functools import cache
from pathlib import Path

import graphs
from comfy_home import COMFYUI_PYTHON


@cache
def _folder():
    code = "import comfyui_workflow_templates_json as package; print(package.__path__[0])"
    return Path(subprocess.check_output([COMFYUI_PYTHON, "-c", code], text=True).strip()) / "templates"


def names():
    return [path.stem for path in _folder().glob("*.json")]


def ui(name):
    return json.loads((_folder() / f"{name}.json").read_bytes())


def links(workflow):
    """The download links of a UI workflow's nodes, in its subgraphs too."""
    parts = [workflow, *workflow.get("definitions", {}).get("subgraphs", ())] if "nodes" in workflow else []
    return [link for part in parts for node in part["nodes"] for link in node.get("properties", {}).get("models", ())]


def on_tiny_files(page, name):
    """The prompt that ComfyUI's page makes of a template, with other files and sizes and nothing else changed."""
    convert = "async workflow => { await app.loadGraphData(workflow); return (await app.graphToPrompt()).output; }"
    prompt = page.evaluate(convert, ui(name))
    for inputs in graphs.inputs_of(prompt, ""):
        inputs |= {key: size for key, size in graphs.SIZES.items() if key in inputs}
    for inputs in graphs.inputs_of(prompt, "LoadImage"):
        inputs["image"] = "example.png"
    return graphs.with_tiny_files(prompt)
