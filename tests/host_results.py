"""Has host/run.py run scenarios in ComfyUI's Python, and gives what they found."""

import json
import os
import subprocess
from pathlib import Path

from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON


class Results(dict):
    def __call__(self, name):
        assert "error" not in self[name], self[name]["error"]
        return self[name]["value"]

    def all(self, kind, count):
        found = {name.removeprefix(f"{kind} "): self(name) for name in self if name.startswith(f"{kind} ")}
        assert len(found) == count
        return found


def environment(device="cpu", arguments="", comfyui=COMFYUI_DIR):
    return os.environ | {"COMFYUI_DIR": str(comfyui), "LOCKSTEP_TEST_DEVICE": device, "COMFYUI_ARGUMENTS": arguments}


def run(folder, *names, device="cpu", arguments="", comfyui=COMFYUI_DIR):
    output, script = folder / "results.json", Path(__file__).parent / "host" / "run.py"
    variables = environment(device, arguments, comfyui)
    subprocess.run([COMFYUI_PYTHON, script, output, *names], env=variables, check=True, timeout=3600)
    return Results(json.loads(output.read_text()))


def on_workers(found):
    """Whether they ran every forward. A job that was left to ComfyUI matches stock too."""
    return found["notes"] == [] and found["at home"] == 0 < found["forwards"]
