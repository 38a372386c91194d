"""The workflows, memory and the front end, in one real ComfyUI with one pool of two ranks."""

import re

import av
import graphs
import numpy as np
import PIL.Image
import pytest
from comfy_home import needs_comfy
from comfy_server import until
from graphs import FRAMES, H3_FRAMES, NAMES, ROOT, START, inputs_of
from playwright.sync_api import expect
from visitor import TOAST, blank, close_side_panel, demo, drop, held, on_canvas

pytestmark = [pytest.mark.host, needs_comfy]
long = pytest.mark.long
QUICK = ("drop-in-flux1-dev",)  # test_sidebar.py drops and runs the demo
WORKFLOW_CASES = [pytest.param(name, marks=() if name in QUICK else long) for name in NAMES]


@pytest.mark.parametrize("name", WORKFLOW_CASES)
def test_workflow_runs_on_two_ranks_and_saves(server, name):
    drop_in = name.startswith("drop-in")
    prompt = graphs.on_tiny_files(name) if drop_in else graphs.on_tiny_folder(name)
    file = server.run(prompt)
    job = server.status()["job"]
    assert any(f"({loader.get(key)})" in job["model"] for loader in inputs_of(prompt, "Lockstep") for key in loader)
    for stage in job["stages"]:
        assert sorted(shard["rank"] for row in stage["branches"] for shard in row if shard["tokens"]) == [0, 1]

    if inputs_of(prompt, "SaveImage"):
        pixels = np.array(PIL.Image.open(file))
    else:
        with av.open(file) as video:
            frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
        with av.open(file) as video:
            sound = [frame.to_ndarray() for stream in video.streams.audio for frame in video.decode(stream)]
        assert len(frames) == (H3_FRAMES if "minimax" in name else FRAMES)
        assert any(samples.any() for samples in sound) == ("ltx" in name or "minimax" in name)
        pixels = frames[-1]
    assert pixels.std(axis=(0, 1)).max() > 0
    if sizes := [(inputs["height"], inputs["width"]) for inputs in inputs_of(prompt, "") if "width" in inputs]:
        scale = 2 if inputs_of(prompt, "LatentUpsampler") else 1
        assert pixels.shape[:2] == (scale * sizes[0][0], scale * sizes[0][1])


@pytest.mark.parametrize("cached", [pytest.param(True, marks=long), False], ids=["cached", "left the cache"])
@pytest.mark.parametrize("route", [pytest.param("pipeline", marks=long), "drop-in"])
def test_free_releases_the_workers_weights(server, route, cached):
    prompt = demo() if route == "pipeline" else graphs.on_tiny_files("drop-in-flux1-dev")
    inputs_of(prompt, "Sampler")[0]["seed"] = int(cached)
    server.run(prompt)
    if not cached:
        server.run(blank(0))
    assert min(held(server)) > 0
    server.call("/free", {"unload_models": True})
    server.run(blank(1))  # ComfyUI leaves a request that comes just as a job ends until after the next job
    until(lambda: held(server) == [0, 0], 20)
    assert server.status()["state"] == "idle"


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("key", ["model", "stage2_lora", "unet_name"])
def test_a_graph_cannot_name_a_path_outside_the_model_folders(server, key, relative):
    outside = server.base / f"outside-{key}"
    if not outside.exists():
        inside = {"model": "diffusers/ltx2", "stage2_lora": "loras/stage2.safetensors"}
        outside.symlink_to(server.base / "models" / inside.get(key, "diffusion_models/flux.safetensors"))
    path = f"../../{outside.name}" if relative else str(outside)
    prompt = graphs.on_tiny_folder("pipeline-ltx2-two-stage")
    if key == "unet_name":
        prompt = graphs.on_tiny_files("drop-in-flux1-dev")
    (inputs,) = (inputs for inputs in inputs_of(prompt, "Lockstep") if key in inputs)
    inputs[key] = path
    errors = server.call("/prompt", {"prompt": prompt})["node_errors"].values()
    refusal = "custom_validation_failed" if key == "model" else "value_not_in_list"
    assert {error["type"] for node in errors for error in node["errors"]} == {refusal}

    # A value that comes over a link escapes ComfyUI's own check of the list.
    inputs[key], prompt["path"] = ["path", 0], {"class_type": "StandIn", "inputs": {"part": "name", "model": path}}
    event, details, _ = server.outcome(server.queue(prompt))
    assert event == "execution_error"
    assert "is not in ComfyUI's" in details["exception_message"]


@pytest.mark.parametrize("name", WORKFLOW_CASES)
def test_dropped_workflow_gives_its_twins_prompt(page, name):
    drop(page, name)
    kinds = [node["type"] for node in graphs.ui(name)["nodes"]]
    assert page.evaluate("kinds => kinds.filter(kind => !LiteGraph.registered_node_types[kind])", kinds) == []
    loaded = on_canvas(page)
    assert loaded["output"] == graphs.api(name)
    page.wait_for_function("!app.canvas.low_quality")  # at which no text is drawn
    assert graphs.overlapping(loaded["workflow"]) == []  # the page enlarges a node that its widgets do not fit


@long
@pytest.mark.parametrize("name", ["drop-in-flux1-dev", "drop-in-ltx2-two-stage", "pipeline-ltx2-two-stage"])
def test_missing_models_panel_offers_every_file(page, name):
    drop(page, name)
    page.get_by_test_id("error-overlay-see-errors").click()
    files = {file for node in graphs.ui(name)["nodes"] for file in graphs.files_of(node)}
    expect(page.get_by_test_id("missing-model-download")).to_have_count(len(files))
    for file in files:
        expect(page.get_by_role("button", name=f"Download {file}")).to_be_enabled()
    close_side_panel(page)


@long
def test_help_pages_open_with_nothing_cut_off(visit):
    page = visit.page
    drop(page, START)
    page.evaluate("app.canvas.selectItems(app.rootGraph.findNodesByType('LockstepParallelConfig'))")
    page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', true)")
    page.get_by_role("tab", name="Info").click()
    first_sentence = (ROOT / "js/docs/LockstepParallelConfig.md").read_text("utf-8").split(". ")[0]
    opening = page.get_by_text(first_sentence)
    expect(opening).to_be_visible()
    too_wide = """opening => [opening.parentElement, ...opening.parentElement.children]
        .filter(part => part.scrollWidth > part.clientWidth + 1 || part.getBoundingClientRect().right > innerWidth)
        .map(part => part.tagName)"""
    assert opening.evaluate(too_wide) == []
    page.screenshot(path=visit.folder / "help.png")
    close_side_panel(page)
    tables = [path.name for path in (ROOT / "js/docs").glob("*.md") if "|---" in path.read_text("utf-8")]
    assert tables == [], "the panel is too narrow for a table"


@long
def test_templates_list_the_demo_first_and_a_wide_workflow_opens_readable(visit):
    page, wide = visit.page, "drop-in-flux1-dev"
    page.locator(".templates-tab-button").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("button", name="lockstep").click()
    cards = dialog.locator("[data-testid^='template-workflow-'] h3")
    expect(cards.first).to_have_text(START)
    expect(dialog.get_by_role("img", name=START)).to_have_js_property("naturalWidth", 320)
    page.screenshot(path=visit.folder / "templates.png")
    cards.last.scroll_into_view_if_needed()  # it shows 24 at first
    expect(cards).to_have_count(len(NAMES))
    assert [title.strip() for title in cards.all_text_contents()] == NAMES
    dialog.get_by_test_id(f"template-workflow-{wide}").click()
    is_open = "name => app.extensionManager.workflow.activeWorkflow.filename.startsWith(name)"
    without_downloads = dialog.get_by_role("button", name="Just open")  # newer front ends offer the files first
    until(lambda: without_downloads.is_visible() or dialog.is_hidden(), 30)
    if without_downloads.is_visible():
        without_downloads.click()
    expect(dialog).to_be_hidden()
    page.wait_for_function(is_open, arg=wide)
    page.wait_for_function("app.canvas.ds.scale > 0.8 && !app.canvas.low_quality")
    expect(page.get_by_role("heading", name="Files")).to_be_in_viewport()
    assert "lockstep_template" not in on_canvas(page)["workflow"]["extra"], "a saved copy keeps the user's own view"


@long
def test_a_pipeline_workflow_links_to_its_model_and_takes_a_hub_id(visit):
    page = visit.page
    drop(page, "pipeline-z-image-turbo")
    link = "https://huggingface.co/Tongyi-MAI/Z-Image-Turbo"
    expect(page.get_by_role("link", name="its page")).to_have_attribute("href", link)
    page.get_by_test_id("queue-button").click()
    expect(page.locator(TOAST, has_text=f"get it from {link}")).to_be_visible()
    visit.close_toasts()
    page.get_by_test_id("error-overlay-see-errors").click()
    page.get_by_role("button", name=re.compile("details.*model|info.*model", re.I)).first.click()
    expect(page.get_by_text(f"get it from {link}").first).to_be_visible()
    page.screenshot(path=visit.folder / "refusal.png")
    close_side_panel(page)

    loader = "app.rootGraph.findNodesByType('LockstepLoadPipeline')[0]"
    page.evaluate(f"{loader}.widgets.find(widget => widget.name === 'hub_id').value = 'no id'")  # so none is fetched
    page.get_by_test_id("queue-button").click()
    visit.shows(".job .error").to_contain_text("hub_id is 'no id'")
