"""Starts a worker when run by its path. ComfyUI imports the pack under a name of its own, from a folder that need not
be on any path, so this makes the package importable without running its nodes."""

import sys
import types
from pathlib import Path

if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    package = types.ModuleType("comfyui_lockstep")
    package.__path__ = [str(Path(__file__).parents[3])]
    sys.modules["comfyui_lockstep"] = package

    from comfyui_lockstep.parallel.pool.worker.main import main

    main()
