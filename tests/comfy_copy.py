"""Copies of ComfyUI that differ as a later version might."""

import re
import shutil

from comfy_home import COMFYUI_DIR
from graphs import ROOT

# Each stand-in in newer/, and the file that it changes.
_NEWER = {
    "attention": "comfy/ldm/modules/attention.py",
    "products": "comfy/quant_ops.py",
    "minimax": "comfy/ldm/minimax/vae.py",
    "memory": "comfy/model_management.py",
}


def _copy(folder):
    large = shutil.ignore_patterns(".*", "__pycache__", "*.safetensors")
    top = {"custom_nodes", "models", "input", "output", "temp", "user", "tests", "tests-unit"}

    def unwanted(path, names):
        return large(path, names) | (top if path == str(COMFYUI_DIR) else set())

    return shutil.copytree(str(COMFYUI_DIR), folder / "ComfyUI", ignore=unwanted)


def renamed(folder, names):
    """With those names changed throughout."""
    copy, pattern = _copy(folder), re.compile(rf"\b({'|'.join(names)})\b".encode())
    for file in copy.rglob("*.py"):
        file.write_bytes(pattern.sub(rb"\1_2", file.read_bytes()))
    return copy


def newer(folder):
    copy = _copy(folder)
    shutil.copytree(ROOT / "tests/newer", copy / "comfy/newer")
    for name, path in _NEWER.items():
        with (copy / path).open("a") as file:
            file.write(f"\nfrom comfy.newer.{name} import install as _install\n_install(globals())\n")
    with (copy / "comfy/cli_args.py").open("a") as file:
        file.write("\nargs.disable_comfy_compiler = False\n")
    return copy
