"""Has host/run.py run scenarios in ComfyUI's Python, each when a test first asks for it, and gives what they found."""

import json
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON


class Results:
    def __init__(self, process, pattern):
        self._process = process
        self._found = {}
        self.names = [name for name in self._answer() if re.search(pattern, name)]

    def _answer(self):
        line = self._process.stdout.readline()
        assert line, "the scenarios' process has ended"
        return json.loads(line)

    def __call__(self, name):
        if name not in self._found:
            print(name, file=self._process.stdin, flush=True)
            self._found[name] = self._answer()
        assert "error" not in self._found[name], self._found[name]["error"]
        return self._found[name]["value"]

    def all(self, kind, count):
        """Those that the pattern has let through, and whose names begin with `kind`."""
        found = {name.removeprefix(f"{kind} "): self(name) for name in self.names if name.startswith(f"{kind} ")}
        assert len(found) == count
        return found


def environment(device="cpu", arguments="", comfyui=COMFYUI_DIR):
    return os.environ | {"COMFYUI_DIR": str(comfyui), "LOCKSTEP_TEST_DEVICE": device, "COMFYUI_ARGUMENTS": arguments}


@contextmanager
def scenarios(pattern="", device="cpu", arguments="", comfyui=COMFYUI_DIR, **variables):
    command = [COMFYUI_PYTHON, Path(__file__).parent / "host" / "run.py"]
    variables = environment(device, arguments, comfyui) | variables
    process = subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with process:  # it ends when its input does
        yield Results(process, pattern)


def on_workers(found):
    """Whether they ran every forward. A job that was left to ComfyUI matches stock too."""
    return found["notes"] == [] and found["at home"] == 0 < found["forwards"]
