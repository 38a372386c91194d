"""Where ComfyUI is: COMFYUI_DIR, else comfy-cli's default workspace; COMFYUI_PYTHON, else its .venv."""

import os
from pathlib import Path

import pytest

COMFYUI_DIR = Path(os.environ.get("COMFYUI_DIR") or Path.home() / "comfy" / "ComfyUI")
_IN_VENV = "Scripts/python.exe" if os.name == "nt" else "bin/python"
COMFYUI_PYTHON = Path(os.environ.get("COMFYUI_PYTHON") or COMFYUI_DIR / ".venv" / _IN_VENV)
FRONT_END = os.environ.get("COMFYUI_FRONT_END")  # a folder to serve in the place of the pinned front end

HAS_COMFYUI = (COMFYUI_DIR / "main.py").is_file() and COMFYUI_PYTHON.is_file()

needs_comfy = pytest.mark.skipif(
    not HAS_COMFYUI,
    reason=f"no ComfyUI at {COMFYUI_DIR} with a Python at {COMFYUI_PYTHON}; set COMFYUI_DIR and COMFYUI_PYTHON",
)
