"""The workflows, memory, cancel and the front end, in one real ComfyUI with one pool of two ranks."""

import shutil
import subprocess

import av
import graphs
import numpy as np
import PIL.Image
import pytest
import torch
from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON, needs_comfy
from comfy_server import serve, until
from graphs import FRAMES, NAMES, ROOT, START, WORKFLOWS, inputs_of
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import save_file
from stock import picture

pytestmark = [pytest.mark.host, needs_comfy]
QUICK = (
    START,
    "drop-in-flux1-dev",
    "drop-in-ltx2-two-stage",
    "drop-in-wan2.2-image-to-video",
    "pipeline-ltx2-two-stage",
)
WORKFLOW_CASES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in NAMES]
MARKUP = "<img src=x onerror=window.injected=1>"


@pytest.fixture(scope="module")
def server(tmp_path_factory, models, make_lora):
    base = tmp_path_factory.mktemp("comfyui")
    for folder in ("input", "models/diffusers", "models/diffusion_models", "models/loras"):
        (base / folder).mkdir(parents=True)
    picture(200, 88).save(base / "input" / "example.png")
    shutil.copytree(ROOT / "demo/model", base / "models/diffusers" / MARKUP)
    files = base / "models/diffusion_models"
    (base / "models/checkpoints").symlink_to(files)
    shutil.copy(make_lora("ltx2", seed=9).path, base / "models/loras/stage2.safetensors")
    layer = "diffusion_model.transformer_blocks.0.attn1.to_v"
    lora = {f"{layer}.lora_A.weight": torch.eye(4, 48), f"{layer}.lora_B.weight": torch.eye(48, 4)}
    save_file(lora, base / "models/loras/distilled.safetensors")
    writer = subprocess.Popen([COMFYUI_PYTHON, ROOT / "tests/host/core_files.py", files], cwd=COMFYUI_DIR)
    with writer, serve(base) as server:
        server.queue(demo(seed=9))  # the pool starts while the models are built
        for name in set(graphs.TINY_FOLDERS.values()) - {"demo"}:
            (base / "models/diffusers" / name).symlink_to(models[name])
        assert writer.wait() == 0
        yield server


def demo(**settings):
    prompt = graphs.api(START)
    inputs_of(prompt, "Sampler")[0].update(settings)
    return prompt


def blank(color):
    image = {"class_type": "EmptyImage", "inputs": {"width": 8, "height": 8, "batch_size": 1, "color": color}}
    return {"a": image, "b": {"class_type": "PreviewImage", "inputs": {"images": ["a", 0]}}}


def held(server):
    return [rank["held"] for rank in server.status()["ranks"]]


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
        assert len(frames) == FRAMES
        assert any(samples.any() for samples in sound) == ("ltx" in name)
        pixels = frames[-1]
    assert pixels.std(axis=(0, 1)).max() > 0
    if sizes := [(inputs["height"], inputs["width"]) for inputs in inputs_of(prompt, "") if "width" in inputs]:
        scale = 2 if inputs_of(prompt, "LatentUpsampler") else 1
        assert pixels.shape[:2] == (scale * sizes[0][0], scale * sizes[0][1])


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "left the cache"])
@pytest.mark.parametrize("route", ["pipeline", "drop-in"])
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


def test_interrupt_cancels_and_the_next_job_runs(server):
    job = server.queue(demo(steps=1000, batch_size=8))
    until(lambda: (status := server.status())["state"] == "working" and not (status["job"] or {}).get("stages"))
    server.call("/interrupt", {})
    assert server.outcome(job)[0] == "execution_interrupted"
    assert (server.status()["state"], server.status()["error"]) == ("idle", "")
    assert server.run(demo(seed=2)).is_file()
    assert "start" not in dict(server.status()["job"]["seconds"])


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
    assert [error["type"] for node in errors for error in node["errors"]] == ["value_not_in_list"]

    # A value that comes over a link escapes ComfyUI's own check of the list.
    inputs[key], prompt["path"] = ["path", 0], {"class_type": "StandIn", "inputs": {"part": "name", "model": path}}
    event, details, _ = server.outcome(server.queue(prompt))
    assert event == "execution_error"
    assert "is not in ComfyUI's" in details["exception_message"]


@pytest.fixture(scope="module")
def page(server):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    server.call("/settings", {"Comfy.TutorialCompleted": True})
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")
        page.route(lambda url: not url.startswith((server.url, "blob:")), lambda route: route.abort())
        page.goto(server.url)
        page.locator(".lockstep-tab-button").wait_for(timeout=120_000)
        page.wait_for_function("app.extensionManager.workflow.activeWorkflow && !app.extensionManager.spinner")
        yield page


def drop(page, name):
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(WORKFLOWS / f"{name}.json")], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 760, "y": 770, "data": data})
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename.startsWith(name)", arg=name)


def open_sidebar(page):
    if not page.locator("div.lockstep").is_visible():
        page.locator(".lockstep-tab-button").click()
    return page.locator("div.lockstep")


def on_canvas(page):
    return page.evaluate("app.graphToPrompt()")


@pytest.mark.parametrize("name", WORKFLOW_CASES)
def test_dropped_workflow_gives_its_twins_prompt(page, name):
    drop(page, name)
    kinds = [node["type"] for node in graphs.ui(name)["nodes"]]
    assert page.evaluate("kinds => kinds.filter(kind => !LiteGraph.registered_node_types[kind])", kinds) == []
    assert on_canvas(page)["output"] == graphs.api(name)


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


def test_help_page_opens(page):
    drop(page, START)
    page.evaluate("app.canvas.selectItems(app.rootGraph.findNodesByType('LockstepParallelConfig'))")
    page.get_by_test_id("info-button").click()
    first_sentence = (ROOT / "js/docs/LockstepParallelConfig.md").read_text("utf-8").split(". ")[0]
    expect(page.get_by_text(first_sentence)).to_be_visible()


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


def test_templates_browser_lists_the_workflows(page):
    page.set_viewport_size({"width": 1780, "height": 860})  # a narrow dialog has no room for Sort by
    page.locator(".templates-tab-button").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("button", name="lockstep").click()
    dialog.get_by_role("combobox", name="Sort by").click()  # by default, in the file system's order
    page.get_by_role("option", name="A → Z").click()
    cards = dialog.locator("[data-testid^='template-workflow-'] h3")
    expect(cards.first).to_have_text(START)
    expect(cards).to_have_count(len(NAMES))
    assert sorted(title.strip() for title in cards.all_text_contents()) == NAMES
    expect(dialog.get_by_role("img", name=START)).to_have_js_property("naturalWidth", 320)
    dialog.get_by_role("button", name="Close dialog").click()
    expect(dialog).to_be_hidden()
