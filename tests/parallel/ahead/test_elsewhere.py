"""Working ahead on three ranks, under dynamic VRAM, from a path with spaces, and not at all without its folder.

Nothing here needs what Windows lacks. `make test-windows` runs the first test.
"""

import shutil

import comfy_copy
import psutil
import pytest
import queues
from comfy_server import until
from plain_graphs import plain
from queues import card_of, comfyui_busy, helpers, holding, job, queue, record, run_on_stock, shown

pytestmark = [pytest.mark.host, pytest.mark.long]


def mixed_queue():
    return [graph for chores in ((), ("Shows",), ("WritesNote",), ("ReadsNote",)) for graph in (plain(), job(*chores))]


def run_whole(server, graphs):
    """No job is split, for a helper is held at a last job meanwhile. Gives the record, and the helpers' cards."""
    last = job()
    with holding(server, last):
        with comfyui_busy(server):
            queue(server, last)
            until(lambda: queues.runs(server, last))
            prompt_ids = [queue(server, graph, number=-100 + number) for number, graph in enumerate(graphs)]
            until(lambda: shown(server)["ready"] >= 4)
        server.outcome(prompt_ids[-1])
    return record(server, prompt_ids), [card_of(server, prompt_id) for prompt_id in prompt_ids]


def test_three_ranks_give_stocks_files_and_history_and_the_helpers_die_with_comfyui(tmp_path, wan):
    graphs = mixed_queue()
    with queues.serve_queue(queues.install(tmp_path / "stock", models=wan)) as stock:
        expected = run_on_stock(stock, graphs)
    with queues.serve_queue(queues.install(tmp_path / "Comfy ÜI portable", "cpu,cpu,cpu", wan)) as ours:
        until(lambda: ours.status()["state"] != "starting", 600)
        queues.start_helpers(ours, plain())
        found, cards = run_whole(ours, graphs)
        assert len(helpers(ours)) >= 2  # on Windows, a virtual environment's Python starts another
        children = psutil.Process(ours.pid).children(recursive=True)
    assert found == expected
    assert any(cards[::2]) and any(cards[1::2])
    until(lambda: all(map(queues.is_gone, children)), 20)


def test_under_dynamic_vram_a_helper_maps_comfyuis_file_and_gives_stocks_files(tmp_path, wan):
    graphs = mixed_queue()
    dynamic = {"comfyui": comfy_copy.dynamic(tmp_path, is_newer=True), "arguments": [comfy_copy.DYNAMIC]}
    with queues.serve_queue(queues.install(tmp_path / "stock", models=wan), **dynamic) as stock:
        expected = run_on_stock(stock, graphs)
    with queues.serve_queue(queues.install(tmp_path / "ours", "cpu,cpu,cpu", wan), **dynamic) as ours:
        ours.wait_for_start()
        queues.start_helpers(ours, plain())
        found, cards = run_whole(ours, graphs)
        with comfyui_busy(ours):
            queue(ours, plain())
            until(lambda: shown(ours)["ready"])
            mapped = [part.path for helper in helpers(ours) for part in helper.memory_maps()]
    assert "DynamicVRAM support detected and enabled" in (ours.base / "comfyui.log").read_text()
    assert found == expected
    assert any(cards[::2])
    assert str(ours.base / "models/diffusion_models/wan.safetensors") in mapped


def test_without_its_folder_the_switch_splits_job_after_job(tmp_path, wan):
    base = queues.install(tmp_path, "cpu,cpu", wan)
    shutil.rmtree(base / "custom_nodes/lockstep/parallel/ahead")
    with queues.serve_queue(base) as server:
        server.wait_for_start()
        prompt_ids = [queue(server, plain()) for _ in range(3)]
        assert [entry[1] for entry in record(server, prompt_ids)] == ["execution_success"] * 3
        assert all(server.runs(prompt_id)[0]["stages"] for prompt_id in prompt_ids)
        for action in ("unload", "stop"):
            assert server.call(f"/lockstep/{action}", {}) == {"text": ""}
        assert (server.status()["queue"], server.status()["notices"]) == (None, [])
