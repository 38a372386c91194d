"""The sidebar, in a browser on a real ComfyUI."""

import pytest
from comfy_home import needs_comfy
from comfy_server import until
from graphs import START, inputs_of
from playwright.sync_api import expect
from visitor import MARKUP, demo, drop, held, on_canvas, open_sidebar

pytestmark = [pytest.mark.host, needs_comfy]


def test_interrupt_cancels_and_the_next_job_runs(server):
    job = server.queue(demo(steps=1000, batch_size=8))
    until(lambda: (status := server.status())["state"] == "working" and not (status["job"] or {}).get("stages"))
    server.call("/interrupt", {})
    assert server.outcome(job)[0] == "execution_interrupted"
    assert (server.status()["state"], server.status()["error"]) == ("idle", "")
    assert server.run(demo(seed=2)).is_file()
    assert "start" not in dict(server.status()["job"]["seconds"])


def test_start_here_shows_previews_and_the_layout(server, page):
    server.call("/free", {"free_memory": True})  # or ComfyUI may answer from its cache
    drop(page, START)
    sidebar, before = open_sidebar(page), on_canvas(page)
    expect(sidebar.locator(".models")).to_have_text(["No model loaded"] * 2)
    page.evaluate("""() => {
        window.seen = [];
        app.api.addEventListener("b_preview", () => seen.push("preview"));
        const state = document.querySelector(".lockstep .state");
        new MutationObserver(() => seen.push(state.textContent)).observe(state, { childList: true });
    }""")
    page.get_by_test_id("queue-button").click()
    expect(sidebar.locator(".models")).to_have_text(["demo"] * 2)
    expect(sidebar.locator(".state")).to_have_text("idle")
    assert {"working", "preview"} <= set(page.evaluate("seen"))

    job = server.status()["job"]
    (stage,) = job["stages"]
    expect(sidebar.locator(".stage")).to_contain_text(stage["layout"])
    expect(sidebar.locator(".shard span")).to_have_text([str(shard["tokens"]) for shard in stage["branches"][0]])
    expect(sidebar.locator(".phase")).to_contain_text([phase for phase, _ in job["seconds"]])
    config = "app.rootGraph.findNodesByType('LockstepParallelConfig')[0]"
    assert stage["layout"] in page.evaluate(f"{config}.badges.map(badge => badge().text)")
    after = on_canvas(page)
    assert after["output"] == before["output"]
    saved = [[node.get("widgets_values") for node in graph["workflow"]["nodes"]] for graph in (before, after)]
    assert saved[0] == saved[1]


def test_markup_in_a_name_or_an_error_shows_as_text(server, page):
    sidebar, prompt = open_sidebar(page), demo()
    inputs_of(prompt, "LoadPipeline")[0]["model"] = MARKUP
    server.run(prompt)
    expect(sidebar.locator(".models").first).to_contain_text(MARKUP)
    expect(sidebar.locator(".layout")).to_contain_text(MARKUP)
    (server.base / "models/diffusers" / MARKUP / "vae/config.json").unlink()
    inputs_of(prompt, "Sampler")[0]["seed"] = 3
    assert server.outcome(server.queue(prompt))[0] == "execution_error"
    expect(sidebar.locator(".error")).to_contain_text(MARKUP)
    assert sidebar.locator("img").count() == 0
    assert page.evaluate("window.injected") is None


def test_sidebar_buttons(server, page):
    sidebar = open_sidebar(page)
    sidebar.get_by_role("button", name="Check").click()
    expect(sidebar.locator("pre")).to_contain_text("Rank 1: cpu", timeout=120_000)
    assert sidebar.locator("pre").text_content().endswith("\nOK")
    assert min(held(server)) > 0
    sidebar.get_by_role("button", name="Unload").click()
    expect(sidebar.locator(".models")).to_have_text(["No model loaded"] * 2)
    assert held(server) == [0, 0]
    sidebar.get_by_role("button", name="Stop").click()
    expect(sidebar.locator(".state")).to_have_text("stopped")
    expect(sidebar.locator(".rank")).to_have_count(0)
