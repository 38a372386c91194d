"""Runs a small version of every class in `comfy.supported_models` with and without Lockstep, and writes the table.

    python tests/host/sweep.py [--ranks 3] [--output docs/models.md] [--batch | --ways] [CLASS ...]

Run it with ComfyUI's Python, or by `make sweep`. It fails if a result differs, or if fewer than 90% are split.
With --batch it writes nothing, and checks that a batch of two, and guidance, give stock's result on two ranks.
With --ways it checks the same of a batch that is cut under a patch, and of blocks that run in turns.
"""

import argparse
import logging
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from comfyui import ENGINE, ROOT, difference, spread

# isort: split
import comfy.supported_models
import torch
from comfyui_version import __version__
from scenarios.apart import batched, in_layout
from zoo import CASES, UNBUILT

MARK = "<!-- tests/host/sweep.py writes all that follows -->"
EXACT, MOSTLY, ENOUGH = 1e-4, 0.5, 0.9


@dataclass(frozen=True)
class Row:
    name: str
    difference: float
    gathers: int = 0
    share: float = 0.0  # of the linear layers' work, which was split
    shortcut: bool = False
    cause: str = ""  # why ComfyUI ran it

    def __str__(self):
        split = "yes" if self.share >= MOSTLY else f"no: {self.cause}" if self.cause else "in part"
        figures = " | | " if self.cause else f"{self.gathers} | {self.share:.0%} | {'yes' if self.shortcut else 'no'}"
        return f"| {self.name} | {split} | {figures} | {self.difference:.0e} |".replace("0e+00", "0")


def measure(name, ranks):
    case = CASES[name]
    model = case.load()
    found = difference(case.sample(spread(model, ranks, ulysses=ranks)), case.sample(model))
    if not ENGINE.report.stages:
        return Row(name, found, cause=ENGINE.report.notes[0].partition("because ")[2].rstrip("."))
    stage = ENGINE.report.stages[0]
    share = (1 - stage.busiest_share) / (1 - 1 / ranks)
    return Row(name, found, round(stage.gathers / stage.forwards[0]), share, stage.shortcuts > 0)


@torch.inference_mode()
def differs_apart(name, guided):
    case, cfg = (CASES[name], 1.5) if guided else (batched(CASES[name]), 1.0)
    model = case.load()
    try:
        expected = case.sample(model, cfg)
    except Exception as error:
        print(f"{name}: stock ComfyUI takes no such batch ({type(error).__name__})", flush=True)
        return False
    found = difference(case.sample(spread(model, 2), cfg), expected)
    print(f"{name}: {found:.0e}", *(stage.layout for stage in ENGINE.report.stages), flush=True)
    return found > EXACT


def differs_in_a_batch(name):
    return differs_apart(name, guided=False) or differs_apart(name, guided=True)


@torch.inference_mode()
def differs_in_other_ways(name):
    case = CASES[name]
    model = case.load()
    wrapped = model.clone()
    wrapped.set_model_unet_function_wrapper(lambda run, given: run(given["input"], given["timestep"], **given["c"]))
    found = {
        "in turns": in_layout("keys 2 in turns", name, model, partial(case.sample, steps=1)),
        "by items": in_layout("cfg 2", name, wrapped, partial(case.sample, cfg=1.5, steps=1)),
    }
    for way, facts in found.items():
        print(f"{name}, {way}: {facts['difference']:.0e}", *facts["layouts"], *facts["notes"], flush=True)
    return any(facts["difference"] > EXACT for facts in found.values())


def page(rows, unbuilt, ranks):
    split = sum(row.share >= MOSTLY for row in rows)
    lines = [
        f"ComfyUI {__version__}, on {ranks} ranks: {split} of {len(rows)} classes are split, and the largest",
        f"difference is {max(row.difference for row in rows):.0e}.",
        "",
        "| Class | Split | Gathers | Share split | Shortcut | Difference |",
        "|---|---|---|---|---|---|",
        *map(str, rows),
        "",
        "Not built:",
        "",
        *(f"- {name}: {UNBUILT.get(name, 'the sweep has no small version of it yet')}" for name in unbuilt),
    ]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "models.md")
    parser.add_argument("--batch", action="store_true")
    parser.add_argument("--ways", action="store_true")
    parser.add_argument("classes", nargs="*", help="only these, and write nothing")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    names = arguments.classes or sorted((kind.__name__ for kind in comfy.supported_models.models), key=str.lower)
    if arguments.batch or arguments.ways:
        built = filter(CASES.__contains__, names)
        wrong = list(filter(differs_in_other_ways if arguments.ways else differs_in_a_batch, built))
        sys.exit(f"These differ from stock ComfyUI: {', '.join(wrong)}" if wrong else 0)
    rows = []
    for name in filter(CASES.__contains__, names):
        with torch.inference_mode():
            rows.append(measure(name, arguments.ranks))
        print(rows[-1], flush=True)
    if not arguments.classes:
        introduction = arguments.output.read_text("utf-8").partition(MARK)[0] if arguments.output.exists() else ""
        table = page(rows, [name for name in names if name not in CASES], arguments.ranks)
        arguments.output.write_text(f"{introduction}{MARK}\n\n{table}", "utf-8")
    if wrong := [row.name for row in rows if row.difference > EXACT]:
        sys.exit(f"These differ from stock ComfyUI: {', '.join(wrong)}")
    if sum(row.share >= MOSTLY for row in rows) < ENOUGH * len(rows):
        sys.exit(f"Fewer than {ENOUGH:.0%} are split.")


if __name__ == "__main__":
    main()
