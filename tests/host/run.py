"""Runs the drop-in scenarios in ComfyUI's Python, and writes what each gave to a JSON file.

python run.py RESULTS.json [PATTERN]

Only the scenarios in whose names that regular expression is found are run. tests/nodes/dropin/ judges them.
"""

import json
import re
import sys
import time
import traceback
from pathlib import Path

import comfyui  # noqa: F401

# isort: split
import torch
from scenarios import (
    apart,
    bands,
    cards,
    edits,
    families,
    faults,
    files,
    generated,
    graphs,
    losses,
    machines,
    newer,
    packs,
    patches,
    proofs,
    samplers,
    tiles,
    waits,
)

# By rank count, so that each pool starts once.
SCENARIOS = families.on(1) | families.on(3) | patches.SCENARIOS | packs.on(3) | bands.on(3)
SCENARIOS |= families.on(2) | {"diffusers imported": lambda: "diffusers" in sys.modules}
SCENARIOS |= samplers.SCENARIOS | apart.SCENARIOS | tiles.SCENARIOS | edits.SCENARIOS | packs.on(2)
SCENARIOS |= proofs.SCENARIOS | generated.SCENARIOS | bands.on(2) | bands.SCENARIOS
SCENARIOS |= (
    files.SCENARIOS
    | faults.SCENARIOS
    | losses.SCENARIOS
    | newer.SCENARIOS
    | waits.SCENARIOS
    | cards.SCENARIOS
    | graphs.SCENARIOS
    | machines.SCENARIOS
)

if __name__ == "__main__":
    results, (output, *pattern) = {}, sys.argv[1:]
    for name, scenario in SCENARIOS.items():
        if re.search("|".join(pattern), name):
            start = time.monotonic()
            try:
                with torch.inference_mode():
                    results[name] = {"value": scenario()}
            except Exception:
                results[name] = {"error": traceback.format_exc()}
            print(f"{name} ({time.monotonic() - start:.1f} s):", *results[name].values(), flush=True)
    Path(output).write_text(json.dumps(results))
