"""Draws the table of speeds in docs/performance.md as docs/images/speed.png.

python benchmarks/chart.py
"""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
BARS = {"diffusers": ("diffusers", "#999999", -0.2), "auto": ("Lockstep, auto", "#0072b2", 0.2)}

lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
tables = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]
heading = next(cells for cells in tables if cells[:2] == ["Link", "Model"])
rows = [dict(zip(heading, cells, strict=True)) for cells in tables if cells[0] in ("loopback", "slow")]

figure, panels = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
for panel, link in zip(panels, ("loopback", "slow"), strict=True):
    shown = [row for row in rows if (row["Link"], row["Job"]) == (link, "unguided")]
    for column, (label, colour, offset) in BARS.items():
        timed = {place + offset: row[column] for place, row in enumerate(shown) if row[column] != "fails"}
        speeds, spreads = zip(*(map(float, cell.split("±")) for cell in timed.values()), strict=True)
        panel.bar(list(timed), speeds, 0.4, yerr=spreads, color=colour, label=label)
        for place in (place for place, row in enumerate(shown) if row[column] == "fails"):
            panel.text(place + offset, 0.05, "fails", rotation=90, ha="center", color=colour)
    panel.axhline(1, color="black", linewidth=0.5)
    panel.set_xticks(range(len(shown)), [row["Model"] for row in shown], fontsize="small")
    panel.set_title(f"{link.capitalize()} link, unguided")
figure.supylabel("Two CPU ranks against one")
figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
figure.savefig(DOCS / "images" / "speed.png", dpi=90)
