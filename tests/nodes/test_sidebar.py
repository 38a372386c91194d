"""The sidebar, in a browser on a real ComfyUI."""

import re
import time

import pytest
from comfy_home import needs_comfy
from comfy_server import until
from graphs import START, inputs_of
from plain_graphs import PAIR, latent, plain, with_node_before_the_sampler
from playwright.sync_api import expect
from visitor import MARKUP, demo, drop, held, on_canvas, open_sidebar

pytestmark = [pytest.mark.host, needs_comfy]


@pytest.fixture(params=["dark", pytest.param("light", marks=pytest.mark.long)])
def sidebar(request, page, tmp_path):
    """In each theme. Its last look is left in the test's folder."""
    page.evaluate("theme => app.extensionManager.setting.set('Comfy.ColorPalette', theme)", request.param)
    yield open_sidebar(page)
    page.screenshot(path=tmp_path / "sidebar.png")


def watch(page, selector):
    """Gives a function that lists the texts which that part of the sidebar has had since."""
    page.evaluate(
        """selector => {
            const element = document.querySelector(selector), texts = (window.texts = []);
            const note = () => texts.at(-1) === element.textContent || texts.push(element.textContent);
            new MutationObserver(note).observe(element, { childList: true });
        }""",
        f".lockstep {selector}",
    )
    return lambda: page.evaluate("texts")


def test_the_switch_and_its_settings(server, sidebar):
    switch = sidebar.get_by_role("switch", name="Use all GPUs")
    expect(switch).not_to_be_checked()
    switch.click()
    until(lambda: server.call("/lockstep/settings")["enabled"], 10)
    sidebar.get_by_text("Settings", exact=True).click()
    ulysses = sidebar.get_by_label("ulysses")
    ulysses.fill("3")
    ulysses.press("Enter")
    expect(sidebar.locator(".refusal")).to_contain_text("cannot be divided")
    expect(ulysses).to_have_value("0")
    sidebar.get_by_label("weights").select_option("offload")
    until(lambda: server.call("/lockstep/settings")["weights"] == "offload", 10)
    server.call("/lockstep/settings", {"enabled": False, "weights": "auto"})
    expect(switch).not_to_be_checked()
    expect(sidebar.get_by_label("weights")).to_have_value("auto")
    sidebar.get_by_text("Settings", exact=True).click()


@pytest.mark.parametrize("route", ["pipeline", "drop-in"])
def test_a_running_job_shows_its_model_and_step_and_a_cancel_its_true_time(server, sidebar, route):
    server.call("/lockstep/unload", {})
    prompt, name = (
        (demo(steps=1000, batch_size=4), "demo")
        if route == "pipeline"
        else (plain(steps=2000, sampler_name="euler"), "wan")
    )
    with server.switched_on():
        queued, job = time.monotonic(), server.queue(prompt)
        expect(sidebar.locator(".hint")).to_have_text(re.compile(rf"Sampling .*{name}.*: \d\d+ of \d000 steps done"))
        expect(sidebar.locator(".models")).to_contain_text([name] * 2)
        expect(sidebar.locator(".job h3")).to_contain_text("This job")
        server.call("/interrupt", {})
        assert server.outcome(job)[0] == "execution_interrupted"
        elapsed, (run,) = time.monotonic() - queued, server.runs(job)
        expect(sidebar.locator(".job h3")).to_have_text(f"Last job, cancelled: {run['total']:.1f} s")
        assert elapsed / 2 < run["total"] < elapsed
        assert sum(seconds for _, seconds in run["seconds"]) == pytest.approx(run["total"], abs=0.1)
        expect(sidebar.locator(".state")).to_have_text("idle")
        expect(sidebar.locator(".models")).to_contain_text([name] * 2)
        assert min(held(server)) > 0


def test_wans_pair_shows_both_samplers_and_the_whole_time(server, sidebar):
    with server.switched_on():
        latent(server, job := server.queue(plain(PAIR)))
    runs = server.runs(job)
    expect(sidebar.locator(".run")).to_contain_text([run["model"] for run in runs])
    expect(sidebar.locator(".run .stage")).to_have_count(2)
    total = server.status()["prompt"]["total"]
    expect(sidebar.locator(".job h3")).to_have_text(f"Last job: {total:.1f} s")
    assert total >= sum(run["total"] for run in runs) > 0


def test_the_state_is_working_until_the_sampler_ends(server, page, sidebar):
    server.call("/lockstep/start", {})
    expect(sidebar.locator(".state")).to_have_text("idle")
    states = watch(page, ".state")
    with server.switched_on():
        latent(server, server.queue(plain(steps=8)))
    expect(sidebar.locator(".job h3")).to_contain_text("Last job")
    until(lambda: "working" in states() and states()[-1] == "idle", 10)
    assert states()[-2:] == ["working", "idle"]
    assert states().count("working") == 1


def test_a_node_that_cannot_be_split_is_named_by_its_title(server, sidebar):
    with server.switched_on():
        latent(server, server.queue(with_node_before_the_sampler(plain(), "LockedPatch", "My <b>secret</b> sauce")))
    note = sidebar.locator(".note")
    expect(note).to_contain_text("To use all GPUs, try the graph without “My <b>secret</b> sauce”.")
    expect(note).to_contain_text("on one GPU, because")
    assert not re.search("patches_replace|_thread|pickle|ModelSampling", note.text_content())


def test_measure_shows_progress_and_then_a_table(server, page, sidebar):
    prompt = plain(cfg=1.0)
    inputs_of(prompt, "Empty")[0].update(width=48, length=5)  # a size of no other test, for auto learns from this
    with server.switched_on():
        latent(server, server.queue(prompt))
    progress = watch(page, ".measuring span")
    sidebar.get_by_role("button", name="Measure").click()
    expect(sidebar.locator("table")).to_contain_text("stock ComfyUI, one card", timeout=120_000)
    expect(sidebar.locator("table")).to_contain_text("ulysses 2")
    assert sidebar.locator(".output pre").text_content().startswith("| Cards | Link | Model | Size |")
    assert any("layout 2 of" in text for text in progress())
    expect(sidebar.locator(".measuring")).to_be_hidden()


def test_interrupt_cancels_and_the_next_job_runs(server):
    job = server.queue(demo(steps=1000, batch_size=8))
    until(lambda: (server.status()["progress"] or {}).get("phase") == "sample")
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


@pytest.mark.long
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


@pytest.mark.long
def test_stop_ends_a_start_and_the_job_fails_with_a_plain_message(server, sidebar):
    server.call("/lockstep/stop", {})
    job = server.queue(demo(seed=41))
    expect(sidebar.locator(".state")).to_have_text("starting")
    sidebar.get_by_role("button", name="Stop").click()
    event, details, _ = server.outcome(job)
    assert event == "execution_error"
    assert details["exception_message"].startswith("The workers were stopped while they were starting.")
    expect(sidebar.locator(".state")).to_have_text("stopped")
    expect(sidebar.locator(".job h3")).to_contain_text("Last job, failed")
    expect(sidebar.locator(".rank")).to_have_count(0)


def test_it_says_when_lockstep_needs_an_update(server, sidebar):
    server.call("/hiding", {"seam": "RUN_PROMPT", "how": "missing"})
    try:
        with server.switched_on():
            expect(sidebar.locator(".notices")).to_contain_text("Lockstep needs an update")
    finally:
        server.call("/hiding", {})
    expect(sidebar.locator(".notices")).to_have_count(0)
