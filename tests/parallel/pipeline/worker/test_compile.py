"""Blocks compiled by Inductor stay exact as the layout, the LoRAs and the size change."""

import pytest
import stock
from cases import CASES, LAYOUTS
from comfyui_lockstep import Lora
from faults import needs_fork
from safetensors.torch import load_file, save_file


@pytest.mark.long
@needs_fork
def test_no_stale_graph_is_replayed(frail, make_lora, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    ulysses, ring = (LAYOUTS[name][1] | {"compile": True} for name in ("2-ulysses", "2-ring"))
    # The blocks share their code, so a LoRA on the second alone must not run the first's graph.
    lora = Lora(str(tmp_path / "lora.safetensors"), 0.8)
    save_file({key: t for key, t in load_file(make_lora("wan").path).items() if "blocks.1.ffn" in key}, lora.path)
    frail.check("wan", 2, ulysses)
    frail.check("wan", 2, ring)
    frail.check("wan", 2, ring, loras=(lora,))
    model, prompt, settings = CASES["wan"]
    expected = stock.run(frail.models[model], prompt, **settings | {"width": 80})
    stock.assert_matches(frail.run("wan", 2, ulysses, width=80), expected)
    assert list((tmp_path / "inductor").rglob("*.so")), "Inductor built kernels"
