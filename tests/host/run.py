"""Runs the drop-in scenarios in ComfyUI's Python. tests/nodes/dropin/ judges what they give.

python run.py PATTERN    runs those in whose names that regular expression is found, and prints their results
python run.py            prints all names, then runs each that it reads, and answers with a line of JSON
"""

import json
import os
import re
import sys
import time
import traceback

from comfyui import always_share_a_first_job, keep_pools

# isort: split
import torch
from scenarios import (
    apart,
    bands,
    cards,
    dynamic,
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
    transactions,
    waits,
    weights,
)

SCENARIOS = families.on(1) | families.on(3) | packs.on(3) | bands.on(3) | families.on(2) | packs.on(2) | bands.on(2)
for module in (apart, bands, cards, dynamic, edits, faults, files, generated, graphs, losses, machines, newer):
    SCENARIOS |= module.SCENARIOS
for module in (patches, proofs, samplers, tiles, transactions, waits, weights):
    SCENARIOS |= module.SCENARIOS


def run(name):
    start = time.monotonic()
    try:
        with torch.inference_mode():
            result = {"value": SCENARIOS[name]()}
    except Exception:
        result = {"error": traceback.format_exc()}
    print(f"{name} ({time.monotonic() - start:.1f} s):", *result.values(), flush=True)
    return result


def serve():
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # for whatever ComfyUI prints
    print(json.dumps(list(SCENARIOS)), file=answers)
    for line in sys.stdin:
        print(json.dumps(run(line.strip())), file=answers)


if __name__ == "__main__":
    keep_pools()
    always_share_a_first_job()
    if sys.argv[1:]:
        for name in filter(re.compile(sys.argv[1]).search, SCENARIOS):
            run(name)
    else:
        serve()
