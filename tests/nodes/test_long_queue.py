"""A queue on the shared server, and one from ComfyUI's page. tests/parallel/ahead/ has the rest of working ahead."""

import re

import pytest
import queues
from comfy_home import needs_comfy
from comfy_server import until
from plain_graphs import latent
from playwright.sync_api import expect
from queues import card_of, comfyui_busy, holding, job, record
from visitor import Visit, blank, gated, in_steps, open_page, open_sidebar

pytestmark = [pytest.mark.host, needs_comfy]


def press_run(page, graph):
    """Gives the job's id, and all that the page has sent."""
    page.evaluate("graph => app.loadApiJson(graph, 'queue')", numbered(graph))
    with page.expect_response("**/prompt") as reply:
        page.get_by_test_id("queue-button").click()
    return {reply.value.json()["prompt_id"]: reply.value.request.post_data_json}


def numbered(graph):
    """The page wants numbers for ids."""
    ids = {name: str(number) for number, name in enumerate(graph, 1)}

    def relinked(inputs):
        return {name: [ids[value[0]], value[1]] if isinstance(value, list) else value for name, value in inputs.items()}

    return {ids[name]: queues.node(node["class_type"], **relinked(node["inputs"])) for name, node in graph.items()}


def test_a_helper_runs_waiting_jobs_while_comfyui_is_busy_and_gives_its_result(server):
    graphs = [in_steps(steps=1) | blank(0) for _ in range(8)]  # of a form whose time Lockstep does not know
    with server.switched_on():
        server.call("/gate", {"passes": 0})
        try:
            prompt_ids = [server.queue(gated(first := blank(1), first["b"]["inputs"], "images"))]
            prompt_ids += map(server.queue, graphs)
            until(lambda: queues.shown(server)["ready"])
        finally:
            server.call("/gate", {})
        found = [latent(server, prompt_id) for prompt_id in prompt_ids[1:]]
        ahead = [number for number, prompt_id in enumerate(prompt_ids[1:]) if card_of(server, prompt_id)]
    assert queues.helpers(server) == []
    assert (found[ahead[0]] == latent(server, again := server.queue(graphs[ahead[0]]))).all()
    assert server.call(f"/history/{again}")[again]["status"]["messages"][1][1]["nodes"].count("save") == 0


@pytest.mark.long
def test_jobs_from_the_page_give_stocks_files_on_three_ranks_and_show_their_progress(browser, tmp_path):
    graphs = [job(milliseconds=1000) for _ in range(5)]
    with queues.serve_queue(queues.install(tmp_path / "ours", "cpu,cpu,cpu")) as ours:
        ours.wait_for_start()
        queues.start_helpers(ours)
        page = open_page(browser, ours)
        open_sidebar(page)
        visit = Visit(ours, page)
        with holding(ours, graphs[0]):
            with comfyui_busy(ours):
                sent = press_run(page, graphs[0])
                until(lambda: queues.runs(ours, graphs[0]))
                for graph in graphs[1:]:
                    sent |= press_run(page, graph)
                until(lambda: queues.shown(ours)["ready"] >= 2)
            visit.shows(".queue .rank").to_have_count(3)
            visit.shows(".queue").to_contain_text("Waiting for CPU")
            visit.shows(".queue").to_contain_text("Labour2 of 4")
            expect(page).to_have_title(re.compile(r"\[50%\] Labour"))
            page.screenshot(path=tmp_path / "page.png")
        found = record(ours, list(sent))
        assert {"CPU 1", "CPU 2"} <= {card_of(ours, prompt_id) for prompt_id in sent}
        visit.shows(".headline").to_contain_text("while other cards ran other jobs")
        visit.sidebar.get_by_text("Settings", exact=True).click()
        visit.sidebar.get_by_label("Always one job at a time").check()
        until(lambda: not queues.helpers(ours), 10)
        visit.shows(".queue").to_have_count(0)
        page.close()
    with queues.serve_queue(queues.install(tmp_path / "stock")) as stock:
        assert found == record(stock, [stock.call("/prompt", body)["prompt_id"] for body in sent.values()])
