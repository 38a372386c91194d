"""The queue stays ComfyUI's, a helper's trouble is never the user's, and the cards are never held twice."""

import signal

import pytest
from comfy_server import until
from plain_graphs import plain, with_node_before_the_sampler
from queues import (
    card_of,
    comfyui_busy,
    helpers,
    holding,
    is_gone,
    job,
    notes,
    queue,
    record,
    run_on_stock,
    runs,
    shown,
    start_helpers,
    wait_for_empty_queue,
)
from visitor import held

pytestmark = [pytest.mark.host, pytest.mark.long]


def helpers_line(server):
    return shown(server)["cards"][1]


def on_the_helper(server, graph):
    """Queues a job that is being held, and waits until the helper is in its second step."""
    prompt_id = queue(server, graph)
    until(lambda: (line := helpers_line(server))["job"] == prompt_id and line["done"] == 2, 30)
    return prompt_id


def events(server, prompt_ids):
    return [server.outcome(prompt_id)[0] for prompt_id in prompt_ids]


def test_a_helper_is_closed(ours):
    (helper,) = helpers(ours)
    assert [connection.status for connection in helper.net_connections("inet")] == ["ESTABLISHED"]
    assert [note for note in notes(ours) if note[0] == "browser"] == []
    assert [file.stem for file in ours.base.glob("*.bystander")] == [str(ours.pid)]
    assert [file.path for file in helper.open_files() if file.path.endswith((".db", ".lock", ".log"))] == []


def test_a_helper_that_starts_leaves_the_temp_folder_alone(ours):
    (mine := ours.base / "temp/mine.txt").touch()
    helpers(ours)[0].kill()
    until(lambda: not shown(ours)["cards"])
    start_helpers(ours, plain())
    assert mine.exists()


def test_the_sidebar_has_a_line_for_each_card(ours):
    graph = job()
    with comfyui_busy(ours), holding(ours, graph):
        prompt_id = on_the_helper(ours, graph)
        own, other = shown(ours)["cards"]
    assert [own[key] for key in ("card", "doing", "node", "total")] == ["CPU 0", "The running job", "Holder", 4]
    assert other == {
        "card": "CPU 1",
        "doing": "Waiting job 1",
        "job": prompt_id,
        "node": "Labour",
        "done": 2,
        "total": 4,
    }


@pytest.mark.parametrize("way", ["delete", "clear"])
def test_a_job_that_leaves_the_queue_leaves_the_helper_at_once(ours, way):
    graph = job()
    before = helpers(ours)
    with comfyui_busy(ours), holding(ours, graph):
        prompt_id = on_the_helper(ours, graph)
        ours.call("/queue", {way: [prompt_id]})
        following = queue(ours, job())
        until(lambda: shown(ours)["ready"] == 1, 10)
    ours.outcome(following)
    assert (card_of(ours, following), helpers(ours)) == ("CPU 1", before)
    assert (ours.call(f"/history/{prompt_id}"), runs(ours, graph, "Tally")) == ({}, [])


def test_cancel_ends_the_job_that_comfyui_waits_for_and_no_other(ours):
    graph = job()
    with holding(ours, graph):
        with comfyui_busy(ours):
            prompt_id = on_the_helper(ours, graph)
        until(lambda: shown(ours)["cards"][0]["doing"] == "Waiting for CPU 1")
        following = queue(ours, job())
        ours.call("/interrupt", {})
        assert events(ours, [prompt_id, following]) == ["execution_interrupted", "execution_success"]
        until(lambda: helpers_line(ours)["doing"] == "No job", 10)
    assert (runs(ours, graph), runs(ours, graph, "Tally")) == ([True], [])


def test_a_job_put_in_front_goes_first_and_the_results_wait(ours, stock):
    graphs = [job(), job()]
    with comfyui_busy(ours):
        second = queue(ours, graphs[1])
        until(lambda: shown(ours)["ready"] == 1)
        first = queue(ours, graphs[0], front=True)
    assert record(ours, [first, second]) == run_on_stock(stock, graphs)
    assert card_of(ours, second) == "CPU 1"


@pytest.mark.parametrize("blow", [signal.SIGTERM, getattr(signal, "SIGSTOP", signal.SIGTERM)], ids=["dies", "freezes"])
def test_comfyui_runs_the_job_of_a_helper_that_fails(ours, stock, blow):
    graph = job()
    (helper,) = helpers(ours)
    with holding(ours, graph):
        with comfyui_busy(ours):
            prompt_id = on_the_helper(ours, graph)
        helper.send_signal(blow)
        until(lambda: runs(ours, graph) == [False, True], 60)
    assert record(ours, [prompt_id]) == run_on_stock(stock, [graph])
    until(lambda: is_gone(helper), 10)


def test_the_workers_hold_nothing_while_a_helper_works_and_split_again_afterwards(ours):
    alone = ours.queue(plain())
    ours.outcome(alone)
    assert ours.runs(alone)[0]["stages"]
    assert any(held(ours))
    graph = job()
    with comfyui_busy(ours), holding(ours, graph):
        on_the_helper(ours, graph)
        assert held(ours) == [0, 0]
        beside = queue(ours, plain(), front=True)
        ours.call("/interrupt", {})
        ours.outcome(beside)
        assert held(ours) == [0, 0]
        last = queue(ours, plain())
    ours.outcome(last)
    assert (ours.runs(beside), ours.call(f"/lockstep/jobs/{beside}")["card"]) == ([], {"card": "CPU 0", "ahead": False})
    assert ours.runs(last)[0]["stages"]


def test_a_job_with_a_lockstep_node_gets_all_cards_and_the_helpers_job_waits_again(ours):
    graph = job()
    with holding(ours, graph):
        with comfyui_busy(ours):
            prompt_id = on_the_helper(ours, graph)
            own = queue(ours, with_node_before_the_sampler(plain(), "LockstepParallelModel"), front=True)
        assert events(ours, [own]) == ["execution_success"]
    assert events(ours, [prompt_id]) == ["execution_success"]
    assert ours.runs(own)[0]["stages"]
    assert runs(ours, graph) == [False, True]


def test_a_job_that_one_card_cannot_hold_is_split_after_all(ours):
    graph = job()
    with holding(ours, graph):
        with comfyui_busy(ours):
            prompt_id = on_the_helper(ours, graph)
            large = queue(ours, with_node_before_the_sampler(plain(), "TooLargeForOne"), front=True)
        assert events(ours, [large]) == ["execution_success"]
    assert events(ours, [prompt_id]) == ["execution_success"]
    assert ours.runs(large)[0]["stages"]


@pytest.mark.parametrize("route", ["/free", "/lockstep/unload"])
def test_freeing_memory_empties_the_helper(ours, route):
    def run_ahead():
        graph = job()
        graph["kept"] = {"class_type": "Shows", "inputs": {"image": ["blank", 0], "tag": f"kept {len(route)}"}}
        graph["labour"]["inputs"]["image"] = ["kept", 0]
        with comfyui_busy(ours):
            queue(ours, graph)
            until(lambda: shown(ours)["ready"] == 1)
        wait_for_empty_queue(ours)
        return notes(ours).count(("Shows", f"kept {len(route)}", True))

    assert [run_ahead(), run_ahead()] == [1, 1]
    ours.call(route, {"free_memory": True})
    assert run_ahead() == 2


def test_finished_results_wait_within_a_limit(ours):
    ours.call("/ram", {"total": 8 * 5000})  # the picture of one job has 3072 bytes
    try:
        with comfyui_busy(ours):
            prompt_ids = [queue(ours, job()) for _ in range(8)]
            until(lambda: "fill an eighth of the RAM" in shown(ours)["note"], 30)
            assert shown(ours)["ready"] == 2
        assert set(events(ours, prompt_ids)) == {"execution_success"}
    finally:
        ours.call("/ram", {})


@pytest.mark.parametrize(
    ("route", "body"),
    [("stop", {}), ("settings", {"enabled": False}), ("settings", {"one_job_at_a_time": True})],
    ids=["Stop", "the switch", "the setting"],
)
def test_helpers_end_at_once_and_no_job_is_lost(ours, route, body):
    graph = job()
    (helper,) = helpers(ours)
    try:
        with holding(ours, graph):
            with comfyui_busy(ours):
                prompt_id = on_the_helper(ours, graph)
            ours.call(f"/lockstep/{route}", body)
            until(lambda: is_gone(helper), 10)
        assert events(ours, [prompt_id]) == ["execution_success"]
        assert runs(ours, graph) == [False, True]
    finally:
        ours.call("/lockstep/settings", {"enabled": True, "one_job_at_a_time": False})


def test_without_ram_for_a_helper_jobs_go_one_at_a_time_and_the_sidebar_says_why(two_ranks):
    server = two_ranks
    server.call("/lockstep/stop", {})
    server.call("/ram", {"available": 2**31})
    try:
        with comfyui_busy(server):
            for _ in range(24):
                queue(server, job(labour="Holder"))
            note = until(lambda: shown(server)["note"], 30)
            server.call("/queue", {"clear": True})
    finally:
        server.call("/ram", {})
    assert note == "Jobs go one at a time, because a second ComfyUI needs 3 GB of free RAM, and there are 2 GB."
    assert helpers(server) == []
