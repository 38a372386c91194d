"""A queue from ComfyUI's page. tests/parallel/ahead/ has the rest of working ahead, which needs no browser."""

import re

import pytest
import queues
from comfy_home import needs_comfy
from comfy_server import until
from playwright.sync_api import expect
from queues import card_of, comfyui_busy, holding, job, record
from visitor import Visit, open_page, open_sidebar

pytestmark = [pytest.mark.host, pytest.mark.long, needs_comfy]


def press_run(page, graph):
    """Gives the job's id. The workflow's own id goes into the file, and so must be the same on every server."""
    page.evaluate("graph => app.loadApiJson(graph, 'queue')", graph)
    page.evaluate("app.rootGraph.id = '00000000-0000-4000-8000-000000000001'")
    with page.expect_response("**/prompt") as reply:
        page.get_by_test_id("queue-button").click()
    return reply.value.json()["prompt_id"]


def numbered(graph):
    """The page wants numbers for ids."""
    ids = {name: str(number) for number, name in enumerate(graph, 1)}

    def relinked(inputs):
        return {name: [ids[value[0]], value[1]] if isinstance(value, list) else value for name, value in inputs.items()}

    return {ids[name]: queues.node(node["class_type"], **relinked(node["inputs"])) for name, node in graph.items()}


def test_jobs_from_the_page_give_stocks_files_on_three_ranks_and_show_their_progress(browser, tmp_path):
    graphs = [job(milliseconds=1000) for _ in range(5)]
    with queues.serve_queue(queues.install(tmp_path / "stock")) as stock:
        stock.call("/settings", {"Comfy.TutorialCompleted": True})
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(stock.url)
        page.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow && !app.extensionManager.spinner")
        expected = record(stock, [press_run(page, numbered(graph)) for graph in graphs])
        page.close()
    with queues.serve_queue(queues.install(tmp_path / "ours", "cpu,cpu,cpu")) as ours:
        ours.wait_for_start()
        queues.start_helpers(ours)
        page = open_page(browser, ours)
        open_sidebar(page)
        visit = Visit(ours, page)
        with holding(ours, graphs[0]):
            with comfyui_busy(ours):
                prompt_ids = [press_run(page, numbered(graphs[0]))]
                until(lambda: queues.runs(ours, graphs[0]))
                prompt_ids += [press_run(page, numbered(graph)) for graph in graphs[1:]]
                until(lambda: queues.shown(ours)["ready"] >= 2)
            visit.shows(".lockstep-queue .lockstep-rank").to_have_count(3)
            visit.shows(".lockstep-queue").to_contain_text("Waiting for CPU")
            visit.shows(".lockstep-queue").to_contain_text("Labour2 of 4")
            expect(page).to_have_title(re.compile(r"\[50%\] Labour"))
            page.screenshot(path=tmp_path / "page.png")
        assert record(ours, prompt_ids) == expected
        assert {"CPU 1", "CPU 2"} <= {card_of(ours, prompt_id) for prompt_id in prompt_ids}
        visit.shows(".lockstep-headline").to_contain_text("while other cards ran other jobs")
        visit.sidebar.get_by_text("Settings", exact=True).click()
        visit.sidebar.get_by_label("Always one job at a time").check()
        until(lambda: not queues.helpers(ours), 10)
        visit.shows(".lockstep-queue").to_have_count(0)
        page.close()
