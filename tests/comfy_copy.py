"""Copies of ComfyUI that differ as a later version might, or whose dynamic VRAM runs on a CPU."""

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
    "pins": "comfy/model_patcher.py",
}
# By file, the conditions that keep dynamic VRAM off a CPU, and what each becomes.
_AS_ON_A_CARD = {
    "comfy/model_patcher.py": {
        r"load_device is not None and \S+is_device_cpu\(load_device\)": "False",
        r'self.load_device == torch.device\("cpu"\)': "False",
        r'self.load_device != torch.device\("cpu"\)': "True",
        r"torch.cuda.cudart\(\).cudaHostUnregister\(pin.data_ptr\(\)\)": "0",
        r"module_mem > 16 \* 1024": "module_mem > 2048",  # or no layer of the tiniest models would stream
    },
    "comfy/ops.py": {r'(?<="_v"\) and )\S+is_device_cpu\(device\)': "False", r"s.weight.device != device:": "True:"},
    "comfy/model_prefetch.py": {r"\n +or .*(NUM_STREAMS == 0|_cpu\(device\)|_non_blocking\(device\))": ""},
    "comfy/pinned_memory.py": {r"torch.cuda.cudart\(\).cudaHostRegister\(.*, 1\)": "0"},
    "comfy/model_management.py": {r"MAX_PINNED_MEMORY = -1": "MAX_PINNED_MEMORY = 2**30"},
}
DYNAMIC = "--enable-dynamic-vram"  # the argument that such a copy needs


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


def _replace(file, changes):
    text = file.read_text("utf-8")
    for pattern, new in changes.items():
        text, count = re.subn(pattern, new, text)
        assert count, f"{file.name} has no {pattern}"
    file.write_text(text, "utf-8")


def dynamic(folder, is_newer=False):
    copy = newer(folder) if is_newer else _copy(folder)
    shutil.copytree(ROOT / "tests/aimdo", copy / "comfy_aimdo")
    for name, changes in _AS_ON_A_CARD.items():
        _replace(copy / name, changes)
    if is_newer:
        _replace(copy / "comfy/ops.py", {r"args.fast_disk": 's._pin_state["fast_disk"]'})
    return copy
