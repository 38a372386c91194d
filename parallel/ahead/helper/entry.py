"""Starts a helper when run by its path, as pool/worker/entry.py starts a worker."""

import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here.resolve()]
    sys.modules["comfyui_lockstep"] = ModuleType("comfyui_lockstep")
    sys.modules["comfyui_lockstep"].__path__ = [str(here.parents[2])]

    from comfyui_lockstep.parallel.ahead.helper.main import main

    main()
