"""The table of models is backed by tests, cell by cell; and the docs' examples and links hold."""

import re
from pathlib import Path

import pytest
from cases import CASES, DROP_IN_BASE, DROP_IN_FROM_IMAGES, DROP_IN_VARIANTS, LAYOUTS, MATRIX

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# A row's cases in test_exact.py, and its jobs in nodes/dropin/test_models.py.
ROWS = {
    "FLUX.1 dev, schnell": (["flux", "schnell-few-tokens"], ["flux", "schnell"]),
    "FLUX.1 Kontext": (["kontext"], ["kontext"]),
    "Qwen-Image": (["qwen"], ["qwen"]),
    "Qwen-Image-Edit, -2509, -2511": (
        ["qwen_edit", "qwen_edit_2509", "qwen_edit_2511"],
        ["qwen_edit", "qwen_edit_2511"],
    ),
    "Z-Image Turbo, base": (["z_image-turbo", "z_image-masked"], ["z_image"]),
    "Image-to-image with FLUX.1, Qwen-Image, Z-Image": (
        ["flux-img2img", "qwen-img2img", "z_image-img2img"],
        ["flux from an image", "qwen from an image", "z_image from an image"],
    ),
    "ChronoEdit": (["chronoedit", "chronoedit-reasoning"], ["chronoedit"]),
    "LTX-2 with audio, from text or an image": (
        ["ltx2", "ltx2-two-stage", "ltx2-i2v", "ltx2-distilled"],
        ["ltx2", "ltx2_i2v"],
    ),
    "LTX-2.3": (["ltx23", "ltx23-i2v-distilled-two-stage"], ["ltx23", "ltx23_i2v"]),
    "Wan 2.1, from text or an image": (["wan", "wan_i2v"], ["wan", "wan_first_last"]),
    "Wan 2.2 pair and 5B": (["wan22", "wan22_i2v", "wan22_5b"], ["wan22_i2v", "wan22_5b"]),
}


def backed(column, cases, jobs):
    layouts = {case: [LAYOUTS[layout][1] for tested, layout in MATRIX if tested == case] for case in cases}
    if column == "Drop-in":
        return set(jobs) <= {*DROP_IN_BASE, *DROP_IN_VARIANTS, *(f"{x} from an image" for x in DROP_IN_FROM_IMAGES)}
    if column == "CFG parallel":
        guided = [case for case in cases if CASES[case][2].get("cfg", 1) != 1]
        return guided and all(any(x.get("cfg_parallel") == "on" for x in layouts[case]) for case in guided)
    degree = column.lower()
    return all(any(degree == "pipeline" or x.get(degree, 1) > 1 for x in layouts[case]) for case in cases)


def test_every_cell_of_the_table_of_models_has_its_test():
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    table = re.search(r"^\| Model \| Pipeline .*?\n\n", page, re.M | re.S)[0]
    (_, *columns), _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in table.strip().splitlines()
    )
    assert [row[0] for row in rows] == list(ROWS)
    for model, *cells in rows:
        assert cells == ["yes" if backed(column, *ROWS[model]) else "no" for column in columns], model


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_troubleshooting_quotes_real_messages():
    source = "".join(
        path.read_text(encoding="utf-8") for part in ("parallel", "nodes") for path in (ROOT / part).rglob("*.py")
    )
    source = re.sub(r'"\s+f?"', "", source)
    lines = (ROOT / "docs/guide/messages.md").read_text(encoding="utf-8").splitlines()
    quotes = [
        quote for line in lines if line.startswith("| `") for quote in re.findall("`(.+?)`", line.split(" | ")[0])
    ]
    pieces = [piece.strip() for quote in quotes for piece in re.split(r"…|cuda:N|\b[NM]\b|^NCCL", quote)]
    assert len(quotes) > 40
    assert [piece for piece in pieces if piece not in source] == []
