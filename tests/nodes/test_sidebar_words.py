"""What the page says is true, is on screen, and leads somewhere. In a browser on a real ComfyUI."""

import re
import time

import psutil
import pytest
from comfy_home import needs_comfy
from comfy_server import until
from graphs import START
from plain_graphs import latent, plain, with_node_before_the_sampler
from playwright.sync_api import expect
from visitor import TOAST, blank, close_side_panel, drop, in_steps

pytestmark = [pytest.mark.host, needs_comfy]
long = pytest.mark.long
DRAWN_TITLES = """() => {
    const drawn = new Set();
    const { ctx } = app.canvas;
    ctx.fillText = (words) => drawn.add(words);
    app.canvas.draw(true, true);
    delete ctx.fillText;
    app.canvas.draw(true, true);
    return [...drawn].filter((words) => words.startsWith("Lockstep"));
}"""


@long
def test_a_job_without_lockstep_has_the_one_reason_that_applies(visit):
    server, prompt = visit.server, plain(steps=1)

    def says(prompt, reason):
        assert server.outcome(server.queue(prompt))[0] == "execution_success"
        visit.shows(".headline").to_have_text(f"Ran without Lockstep, because {reason}.")

    says(prompt, "Use all GPUs was off")
    visit.switch_on(ulysses=2)
    assert server.status()["prompt"]["headline"].endswith("was off."), "it goes by the switch as it was"
    latent(server, server.queue(prompt))
    says(prompt, "ComfyUI answered from its cache. To sample again, change the seed")
    own = {"class_type": "OwnSampler", "inputs": {"steps": 2, "unread": time.time()}, "_meta": {"title": "Its own"}}
    says(blank(1) | {"a": own}, "this graph has a sampler of its own, “Its own”, which runs on one card")
    says(blank(2), "this graph has no sampler")


def test_fields_read_a_decimal_comma_and_refuse_in_whole_sentences(visit):
    visit.type("step_cache", "0,08")
    until(lambda: visit.server.call("/lockstep/settings")["step_cache"] == 0.08, 10)
    expect(visit.field("step_cache")).to_have_value("0.08")
    visit.type("step_cache", "8 %")
    refusal = "step_cache is '8 %'. It must be a number from 0 to 1. For now, step_cache stays 0.08."
    visit.shows(".step_cache .refusal").to_have_text(refusal)
    visit.server.call("/lockstep/fields", {"enabled": "yes"})
    visit.shows(".enabled .refusal").to_contain_text("For now, Use all GPUs stays off.")
    visit.fold_settings()


def test_no_style_of_the_front_end_reaches_the_sidebar_through_a_class(visit):
    expect(visit.field("ring").locator("xpath=../..")).to_have_css("box-shadow", "none")
    classes = visit.sidebar.evaluate("all => [...all.querySelectorAll('*')].flatMap(one => [...one.classList])")
    assert "lockstep-ring" in classes
    assert [name for name in classes if not name.startswith("lockstep-")] == []
    visit.fold_settings()


@long
def test_a_job_queued_from_inside_a_field_takes_what_was_typed(visit):
    """The setting is slow to arrive, as over a network."""
    server, page = visit.server, visit.page
    visit.switch_on()
    page.evaluate("prompt => app.loadApiJson(prompt, 'typed')", plain())
    page.evaluate("""() => {
        const fetchApi = app.api.fetchApi.bind(app.api);
        const pause = (path) => new Promise((end) => setTimeout(end, path.endsWith("/fields") ? 1000 : 0));
        app.api.fetchApi = (path, options) => pause(path).then(() => fetchApi(path, options));
    }""")
    try:
        visit.field("ring").fill("2")
        with page.expect_response("**/prompt") as reply:
            page.keyboard.press("Control+Enter")
    finally:
        page.evaluate("delete app.api.fetchApi")
    latent(server, job := reply.value.json()["prompt_id"])
    assert [stage["layout"] for run in server.runs(job) for stage in run["stages"]] == ["ring 2"]
    visit.fold_settings()


@long
def test_a_worker_that_is_killed_while_idle_is_told_of_and_replaced(visit):
    server = visit.server
    server.call("/lockstep/stop", {})  # so that the kills of other tests do not count against the restarts
    visit.switch_on(ulysses=2)
    latent(server, server.queue(plain()))
    before = server.workers()
    psutil.Process(min(before)).kill()
    visit.shows(".loss").to_have_text(re.compile("^A worker was lost.* idle: it was killed.* New workers are starting"))
    visit.shows(".loss").to_contain_text("New workers have taken over.", timeout=120_000)
    assert len(server.workers() - before) == len(server.workers()) == 2
    latent(server, job := server.queue(plain()))
    assert "start" not in dict(server.runs(job)[0]["seconds"])
    visit.shows(".loss").to_be_empty()


@long
def test_details_say_who_did_the_work_in_the_users_words(visit):
    server = visit.server
    visit.switch_on(ring=2)
    latent(server, server.queue(plain()))
    visit.shows(".way").to_have_text(
        re.compile(r"^2 CPUs share each picture, and pass their parts round a ring\. The result was checked against")
    )
    visit.shows(".layout").to_contain_text("Each worker holds the whole model.")
    visit.shows(".run").not_to_contain_text(re.compile("replicate|ring 2"))

    latent(server, server.queue(with_node_before_the_sampler(plain(), "LockedPatch")))
    visit.shows(".sharing").to_have_text("ComfyUI ran it on 1 CPU.")

    server.call("/lockstep/settings", {"ring": 0, "cfg_parallel": "on"})
    visit.hold(1)
    job = server.queue(in_steps(steps=3))
    visit.wait_at_gate()
    visit.shows(".way").to_have_text("2 CPUs each take their own prompt.")
    psutil.Process(min(server.workers())).kill()
    visit.open_gate()
    latent(server, job)
    visit.shows(".sharing").to_have_text("The workers began it, and ComfyUI finished it on 1 CPU.")
    visit.shows(".run").not_to_contain_text(re.compile("each take|holds the whole"))
    server.wait_for_start()


@long
def test_advice_names_the_settings_that_count(visit):
    server, advice = visit.server, "To use more, set devices to auto. The settings for this job are in"
    visit.switch_on(devices="cpu")
    latent(server, server.queue(plain()))
    visit.shows(".headline").to_have_text(
        f"Ran on 1 CPU, because the setting devices names only that one. {advice} the sidebar's Settings."
    )
    visit.shows(".overruled").to_be_empty()

    prompt = with_node_before_the_sampler(plain(), "LockstepParallelModel", parallel=["config", 0])
    inputs = {"devices": "cpu", "ulysses": 0, "ring": 0, "cfg_parallel": "auto"}
    prompt["config"] = {"class_type": "LockstepParallelConfig", "inputs": inputs, "_meta": {"title": "My cards"}}
    latent(server, server.queue(prompt))
    visit.shows(".headline").to_contain_text(f"{advice} the node “My cards”.")
    visit.shows(".overruled").to_contain_text("overrules the switch and these settings. Change them in the node “My")

    latent(server, server.queue(with_node_before_the_sampler(plain(), "LockstepParallelModel")))
    visit.shows(".overruled").to_contain_text("in a Lockstep Parallel Config node, once you connect one")


@long
def test_a_refusal_is_on_screen_at_once(visit):
    page = visit.page

    def refusal(words):
        page.keyboard.press("Control+Enter")
        toast = page.locator(TOAST, has_text=words)
        expect(toast).to_have_count(1)
        expect(toast.get_by_text(words)).to_be_in_viewport(ratio=1)
        page.screenshot(path=visit.folder / f"{words[:9]}.png")
        visit.close_toasts()

    drop(page, "pipeline-flux1-dev")
    refusal("The folder 'FLUX.1-dev' is not in models/diffusers. Write black-forest-labs/FLUX.1-dev in hub_id")
    drop(page, START)
    page.evaluate("app.rootGraph.findNodesByType('LockstepParallelConfig')[0].widgets[1].value = 3")
    refusal("The work cannot be divided among 2 devices by ulysses 3. Set ulysses to 0, 1 or 2.")
    close_side_panel(page)


@long
def test_new_nodes_show_their_whole_titles(visit):
    page = visit.page
    page.evaluate("app.extensionManager.command.execute('Comfy.NewBlankWorkflow')")
    kinds = page.evaluate("Object.keys(LiteGraph.registered_node_types).filter(kind => kind.startsWith('Lockstep'))")
    add = """kinds => kinds.map((kind, number) => {
        const node = app.rootGraph.add(LiteGraph.createNode(kind));
        node.pos = [400 + 20 * number, 100 + 40 * number];
        Object.assign(app.canvas.ds, { scale: 1, offset: [0, 0] });
        return node.title;
    })"""
    titles = page.evaluate(add, kinds)
    assert {"Lockstep Parallel Model", "Lockstep Parallel VAE"} < set(titles)
    assert sorted(page.evaluate(DRAWN_TITLES)) == sorted(titles)
    page.evaluate("app.rootGraph.clear()")
