"""The cost model's projection for FLUX.1 at 1008² and 28 steps, beside figures published for two L20 cards.

    python benchmarks/projection.py

Only the one-card time is fitted. The links are assumed.
"""

from dataclasses import replace

from comfyui_lockstep import Parallel
from comfyui_lockstep.parallel.client.cost import Costs, Hardware
from comfyui_lockstep.parallel.client.layouts import choose_layouts
from comfyui_lockstep.parallel.common.layout import Layout
from comfyui_lockstep.parallel.common.work import Link, Work
from comfyui_lockstep.parallel.families import FAMILIES

ONE_CARD, TWO_CARDS = 23.26, 13.55
SHAPE = FAMILIES["FLUX.1"].shape(
    {"num_layers": 19, "num_single_layers": 38, "num_attention_heads": 24, "attention_head_dim": 128}
)
WORK = Work("sample", 3969 + 512, 1, 28)
LINKS = {
    "PCIe 4 through the host": Link(12e9, 30e-6),
    "PCIe 4 peer to peer": Link(22e9, 30e-6),
    "NVLink": Link(150e9, 15e-6),
}


def seconds(count, flops, link, layout=None):
    """With a layout, nothing overlaps."""
    shape = replace(SHAPE, beside=0) if layout else SHAPE
    hardware = Hardware((flops,) * count, ("",) * count, link, link)
    layout = layout or choose_layouts(Parallel(), [WORK], Costs(SHAPE, 2, hardware), fewer=False)[0]
    return WORK.steps * Costs(shape, 2, hardware).step_seconds(layout, WORK)


if __name__ == "__main__":
    flops = seconds(1, 1.0, LINKS["NVLink"]) / ONE_CARD
    print(f"Fitted {flops / 1e12:.0f} TFLOP/s. Published for plain Ulysses on two cards: {TWO_CARDS} s.\n")
    print("| Link | Plain Ulysses, 2 cards | 2 cards | 4 cards | 8 cards |\n|---|---|---|---|---|")
    for name, link in LINKS.items():
        plain = seconds(2, flops, link, Layout((0, 1), ulysses=2))
        cells = [f"{ONE_CARD / seconds(count, flops, link):.2f}×" for count in (2, 4, 8)]
        cells.insert(0, f"{plain:.2f} s ({plain / TWO_CARDS - 1:+.0%})")
        print(f"| {name}, {link.bandwidth / 1e9:.0f} GB/s | {' | '.join(cells)} |")
