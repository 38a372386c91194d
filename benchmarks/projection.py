"""The cost model's projection for two consumer cards, against stock ComfyUI with fp8 and Sage on one of them.

    python benchmarks/projection.py

Nothing here is measured. The cards' rates and the links' are assumptions, and the host's time is left out.
"""

from dataclasses import replace

from comfyui_lockstep import Parallel
from comfyui_lockstep.parallel.client.cost import Costs, Hardware
from comfyui_lockstep.parallel.client.layouts import choose_layouts
from comfyui_lockstep.parallel.common.layout import Layout
from comfyui_lockstep.parallel.common.work import Link, Shape, Work
from figures import short

# Operations a second in fp8, which Sage's attention is taken to reach too; and the link through host memory, each way.
CARDS = {
    "2 × RTX 4090, PCIe 4 x16": (330e12, Link(20e9, 100e-6)),
    "2 × RTX 4090, PCIe 4 x8": (330e12, Link(11e9, 100e-6)),
    "2 × RTX 5060 Ti, PCIe 4 x8": (95e12, Link(11e9, 100e-6)),
    "2 × RTX 5060 Ti, PCIe 3 x8": (95e12, Link(5.5e9, 100e-6)),
}
MODELS = {
    "FLUX.1, 1024²": (Shape(24, 128, 57, 12, 22), 4096 + 512),
    "Z-Image, 1024²": (Shape(30, 128, 32, 12, 14), 4096 + 128),
    "Wan 14B, 480p × 81": (Shape(40, 128, 40, 11.4, 13), 32760),
}


def gain(card, model, branches=1, wire="exact"):
    (flops, link), (shape, tokens) = card, model
    work, costs = Work("sample", tokens, branches, 20), Costs(shape, 2, Hardware((flops,) * 2, ("",) * 2, link, link))
    (layout,) = choose_layouts(Parallel(wire=wire), [work], costs, fewer=True)
    speed = costs.step_seconds(Layout((0,)), work) / costs.step_seconds(layout, work)
    return f"{speed:.2f}×" + (f", {short(replace(layout, narrow=False))}" if len(layout.ranks) == 1 else "")


if __name__ == "__main__":
    print("| Cards | Model | Unguided | Unguided, 8-bit wire | Guided |\n|---|---|---|---|---|")
    for cards, card in CARDS.items():
        for name, model in MODELS.items():
            cells = gain(card, model), gain(card, model, wire="8-bit"), gain(card, model, branches=2)
            print(f"| {cards} | {name} | {' | '.join(cells)} |")
