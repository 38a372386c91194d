"""Jobs that a helper has run give what stock ComfyUI gives, and nothing in them happens twice or too early."""

import socket

import pytest
from comfy_server import until
from plain_graphs import plain
from queues import card_of, comfyui_busy, job, node, notes, queue, record, run_on_stock, runs, shown, tag_of

pytestmark = [pytest.mark.host, pytest.mark.long]


def run_ahead(ours, stock, graphs):
    """The helper has been at each before ComfyUI goes on. Gives the card of each whose results ComfyUI has used."""
    prompt_ids = []
    with comfyui_busy(ours):
        for graph in graphs:
            prompt_ids.append(queue(ours, graph))
            until(lambda graph=graph: runs(ours, graph) and shown(ours)["cards"][1]["doing"] == "No job", 30)
    assert record(ours, prompt_ids) == run_on_stock(stock, graphs)
    return [card_of(ours, prompt_id) for prompt_id in prompt_ids]


def test_a_queue_of_a_real_model_shares_the_cards_and_saves_stocks_files(ours, stock):
    graphs = [plain(steps=4) for _ in range(12)]
    prompt_ids = []
    with comfyui_busy(ours):
        prompt_ids += [queue(ours, graph) for graph in graphs]
        until(lambda: shown(ours)["ready"] >= 2)
    found = record(ours, prompt_ids)
    expected = run_on_stock(stock, graphs)
    whole = [number for number, prompt_id in enumerate(prompt_ids) if not ours.runs(prompt_id)]
    assert [entry[:5] for entry in found] == [entry[:5] for entry in expected]
    assert [found[number] for number in whole] == [expected[number] for number in whole]
    assert len(whole) >= 8
    assert {card_of(ours, prompt_ids[number]) for number in whole} == {None, "CPU 1"}


@pytest.mark.parametrize("chore", ["Tally", "Paid", "NeverCached", "AlwaysChanged"])
def test_a_node_that_must_run_in_its_turn_does_and_so_does_all_after_it(ours, stock, chore):
    graph = job(chore, "ReadsPrompt")
    if chore == "Tally":
        del graph["tally"]
    assert run_ahead(ours, stock, [graph]) == ["CPU 1"]
    assert [runs(ours, graph, kind) for kind in ("Labour", chore, "ReadsPrompt")] == [[True], [False], [False]]


def test_a_node_that_writes_a_file_unasked_does_so_once_and_in_order(ours, stock):
    graphs = [job("WritesUnasked") for _ in range(3)]
    assert run_ahead(ours, stock, graphs) == ["CPU 1"] * 3
    written = [(server.base / "output/unasked.txt").read_text().splitlines() for server in (ours, stock)]
    assert written == [list(map(tag_of, graphs))] * 2


def test_a_node_that_calls_a_service_does_so_once(ours, stock):
    with socket.create_server(("127.0.0.1", 0)) as service:
        graph = job("Calls", Calls={"port": service.getsockname()[1]})
        assert run_ahead(ours, stock, [graph]) == ["CPU 1"]
        service.settimeout(0.5)
        for _ in (ours, stock):
            service.accept()[0].close()
        with pytest.raises(TimeoutError):
            service.accept()


def test_an_output_node_that_another_node_makes_runs_once_in_comfyui(ours, stock):
    graph = job("Expands")
    assert run_ahead(ours, stock, [graph]) == ["CPU 1"]
    assert [note for note in notes(ours) if note[1] == f"{tag_of(graph)} within"] == [
        ("Tally", f"{tag_of(graph)} within", False)
    ]


def test_a_skipped_node_keeps_what_it_shows_and_sees_the_whole_prompt(ours, stock):
    graph = job("Shows", "ReadsPrompt")
    assert run_ahead(ours, stock, [graph]) == ["CPU 1"]
    assert runs(ours, graph, "Shows") == runs(ours, graph, "ReadsPrompt") == [True]
    assert (ours.base / f"temp/{tag_of(graph)}.txt").exists()


def test_the_frontier_lies_before_what_is_no_plain_data(ours, stock):
    graph = job("Boxes", "Unboxes")
    assert run_ahead(ours, stock, [graph]) == ["CPU 1"]
    assert (runs(ours, graph), runs(ours, graph, "Unboxes")) == ([True], [False])


def test_a_lazy_input_that_is_never_asked_for_never_runs(ours, stock):
    graph = job("Chooses", Chooses={"other": ["unused", 0]})
    graph["unused"] = node("Fails", image=["blank", 0], tag=tag_of(graph))
    assert run_ahead(ours, stock, [graph]) == ["CPU 1"]
    assert runs(ours, graph, "Fails") == []


def reading_the_picture():
    return job() | {"blank": node("LoadImage", image="note.png [output]")}


@pytest.mark.parametrize("reading", [reading_the_picture, lambda: job("ReadsNote")], ids=["declared", "undeclared"])
def test_a_job_that_reads_what_an_earlier_one_writes_gets_that(ours, stock, reading):
    graphs = [reading(), job("WritesNote"), reading()]
    assert run_ahead(ours, stock, graphs) == ["CPU 1", "CPU 1", None]
    assert runs(ours, graphs[2]) == [False, True]


def test_a_number_that_comfyui_has_cached_is_not_drawn_anew(ours):
    def drawing():
        graph = job()
        graph["empty"] = node("EmptyImage", width=1, height=1, batch_size=1, color=0)
        graph["draws"] = node("Draws", image=["empty", 0], tag="the same")
        graph["blank"]["inputs"]["color"] = ["draws", 0]
        return graph

    ours.run(drawing())
    later = drawing()
    with comfyui_busy(ours):
        prompt_id = queue(ours, later)
        until(lambda: shown(ours)["ready"])
        queue(ours, earlier := drawing(), front=True)
    ours.outcome(prompt_id)
    assert runs(ours, earlier)
    assert (runs(ours, later), card_of(ours, prompt_id)) == ([False, True], None)


def test_a_node_that_writes_in_the_saved_workflow_runs_in_comfyui(ours, stock):
    assert run_ahead(ours, stock, [job("Signs")]) == [None]


def test_a_pack_that_has_changed_comfyui_changes_the_helper_too(ours, stock):
    graph = job()
    graph["scale"] = node("ImageScaleBy", image=["labour", 0], upscale_method="area", scale_by=2.0)
    graph["save"]["inputs"]["images"] = ["scale", 0]
    assert run_ahead(ours, stock, [graph]) == ["CPU 1"]


def test_a_real_error_appears_once_and_one_of_the_helpers_never(ours, stock):
    graphs = [job("Fails"), job("FailsAhead"), job()]
    assert run_ahead(ours, stock, graphs) == [None, None, "CPU 1"]
    logs = [(server.base / "comfyui.log").read_text() for server in (ours, stock)]
    assert logs[0].count("is no good") == logs[1].count("is no good") > 0
    assert "AssertionError" not in logs[0]


def test_comfyui_runs_a_job_with_a_node_that_the_helper_lacks(ours, stock):
    graphs = [job("OnlyInComfyUI"), job()]
    with comfyui_busy(ours):
        prompt_ids = [queue(ours, graph) for graph in graphs]
        until(lambda: runs(ours, graphs[1]) and shown(ours)["cards"][1]["doing"] == "No job")
    assert record(ours, prompt_ids) == run_on_stock(stock, graphs)
    assert [card_of(ours, prompt_id) for prompt_id in prompt_ids] == [None, "CPU 1"]


def test_a_workflow_that_keeps_failing_on_the_helper_stays_in_comfyui_and_the_sidebar_says_why(ours):
    graphs = [job("FailsAhead", milliseconds=200) for _ in range(6)]
    with comfyui_busy(ours):
        prompt_ids = [queue(ours, graph) for graph in graphs]
        note = until(lambda: shown(ours)["note"], 30)
    assert note == "Jobs go one at a time, because the node FailsAhead failed on another card."
    assert [entry[1] for entry in record(ours, prompt_ids)] == ["execution_success"] * 6
    assert sum(sum(runs(ours, graph)) for graph in graphs) == 2
