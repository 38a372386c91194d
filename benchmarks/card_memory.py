"""The drop-in route's memory at full size, without a GPU. Run it with ComfyUI's Python.

First a forward's working memory on fake CUDA tensors, then what the planner makes of each template's file.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "host"))

from released import GB, MODELS, build, measure, planned

# isort: split
import comfy.model_patcher
import torch

CARDS = (12, 16, 24)
TAKEN = 1  # GB of each card, by CUDA and the display
IN_16_BITS = ("Z-Image",)  # the others' templates have their blocks' matrices in fp8 or int8


def working_row(name):
    found = measure(MODELS[name])
    stock, rank = found["stock"], max(found[way]["bytes"] for way in ("off the shortcut", "on the shortcut"))
    cells = [f"{stock['bytes'] / GB:.2f}", f"{rank / GB:.2f}", f"{rank / stock['bytes']:.3f}"]
    cells += [f"{found['planned'] / rank - 1:+.0%}", f"{found['first with room']['bytes'] / GB:.2f}"]
    return [*cells, f"{stock['syncs']}, {found['on the shortcut']['syncs']}"]


def fitting_row(name):
    model, host = build(MODELS[name]), torch.device("cpu")
    for key, weight in model.diffusion_model.named_parameters():
        if weight.ndim == 2 and "blocks." in key and name not in IN_16_BITS:
            weight.data = weight.to(torch.float8_e4m3fn)
    patcher = comfy.model_patcher.ModelPatcher(model, host, host)
    plans = [planned(patcher, MODELS[name], [size - TAKEN] * 2)[1] for size in CARDS]
    cells = [f"{plan.placement}, {plan.ram / GB:.0f}" + " (too little)" * (not plan.fits) for plan in plans]
    return [f"{patcher.model_size() / GB:.0f}", *cells]


def table(head, row):
    print(f"| Model | {' | '.join(head)} |\n{'|---' * (len(head) + 1)}|")
    for name in MODELS:
        print(f"| {name} | {' | '.join(row(name))} |", flush=True)
    print()


if __name__ == "__main__":
    with torch.inference_mode():
        table(["Stock", "One of two", "Ratio", "Planner", "With the proof", "Waits for the card"], working_row)
        table(["File", *(f"2 × {size} GB" for size in CARDS)], fitting_row)
