"""The sidebar, in a browser on a real ComfyUI. test_measure.py has Measure."""

import io
import re
import time

import graphs
import PIL.Image
import psutil
import pytest
import records
from comfy_home import needs_comfy
from comfy_server import serve, until
from graphs import START, inputs_of
from plain_graphs import PAIR, latent, plain, with_node_before_the_sampler, with_real_vae
from playwright.sync_api import expect
from visitor import (
    MARKUP,
    TAB,
    TOAST,
    Visit,
    blank,
    demo,
    drop,
    gated,
    held,
    in_steps,
    on_canvas,
    open_page,
    open_sidebar,
)

pytestmark = [pytest.mark.host, needs_comfy]
long = pytest.mark.long
BADGES = "app.rootGraph.findNodesByType('LockstepParallelConfig')[0].badges.map(badge => badge().text)"


def blue_share(element):
    """Of its pixels as they are drawn."""
    pixels = PIL.Image.open(io.BytesIO(element.screenshot())).convert("RGB")
    colours = pixels.getcolors(pixels.width * pixels.height)
    return sum(count for count, (red, _, blue) in colours if blue > red + 100) / (pixels.width * pixels.height)


def test_the_switch_can_be_seen_and_follows_the_server(visit):
    switch = visit.sidebar.get_by_role("switch", name="Use all GPUs")
    expect(switch).not_to_be_checked()
    assert blue_share(switch) == 0
    switch.click()
    until(lambda: visit.server.call("/lockstep/settings")["enabled"], 10)
    assert blue_share(switch) > 0.4
    visit.server.call("/lockstep/settings", {"enabled": False})
    expect(switch).not_to_be_checked()


def test_a_wrong_setting_is_kept_with_its_message_until_it_is_mended(visit):
    def settings():
        return visit.server.call("/lockstep/settings")

    visit.field("ulysses").fill("3")
    visit.page.keyboard.press("Tab")
    visit.page.keyboard.type("1")  # at once, in ring
    visit.shows(".ulysses .refusal").to_contain_text("Set ulysses to 0, 1 or 2")
    expect(visit.field("ulysses")).to_have_value("3")
    expect(visit.field("ring")).to_have_value("1")
    visit.page.keyboard.press("Enter")
    until(lambda: settings()["ring"] == 1, 10)

    visit.type("memory_gb", "8 GB")
    visit.field("attention").select_option("sage")
    visit.field("transport").select_option("nccl")
    visit.shows(".memory_gb .refusal").to_contain_text("must be a number")
    visit.shows(".attention .refusal").to_contain_text("Install SageAttention")
    visit.shows(".transport .refusal").to_contain_text("needs two or more GPUs")
    expect(visit.field("memory_gb")).to_have_value("8 GB")
    assert [settings()[name] for name in ("ulysses", "memory_gb", "attention", "transport")] == [0, 0, "auto", "auto"]

    visit.type("devices", "cpu, cpu, cpu")  # which makes 3 right
    visit.shows(".ulysses .refusal").to_be_empty()
    assert settings()["ulysses"] == 3
    visit.field("attention").select_option("auto")
    visit.shows(".attention .refusal").to_be_empty()
    visit.shows(".transport .refusal").not_to_be_empty()
    visit.fold_settings()


@long
@pytest.mark.parametrize("route", ["pipeline", "drop-in"])
def test_a_running_job_shows_its_model_and_step_and_a_cancel_its_true_time(visit, route):
    server = visit.server
    server.call("/lockstep/unload", {})
    name = "demo" if route == "pipeline" else "wan.safetensors"
    visit.switch_on(ulysses=2)
    queued = time.monotonic()
    job = server.queue(demo(steps=1000, batch_size=4) if name == "demo" else plain(steps=2000, sampler_name="euler"))
    visit.shows(".hint").to_have_text(re.compile(rf"Sampling {name}: \d\d+ of \d000 steps done"))
    visit.shows(".models").to_contain_text([name] * 2)
    visit.shows(".job h3").to_have_text("This job")
    server.call("/interrupt", {})
    assert server.outcome(job)[0] == "execution_interrupted"
    elapsed = time.monotonic() - queued
    (run,) = server.runs(job)
    total = server.status()["prompt"]["total"]
    visit.shows(".job h3").to_have_text(f"Last job, cancelled: {total:.1f} s")
    assert elapsed / 2 < run["total"] < total + 0.01 < elapsed + 0.01
    assert sum(seconds for _, seconds in run["seconds"]) == pytest.approx(run["total"], abs=0.1)
    visit.shows(".state").to_have_text("idle")
    visit.shows(".models").to_contain_text([name] * 2)
    assert min(held(server)) > 0


@long
def test_a_job_runs_between_wans_samplers_and_fails_if_its_saving_does(visit):
    server, prompt = visit.server, plain(PAIR)
    _, second = inputs_of(prompt, "KSamplerAdvanced")
    prompt["save"]["inputs"]["filename_prefix"] = "../outside"
    prompt["save"]["_meta"] = {"title": "Save it"}
    visit.switch_on(ulysses=2)
    visit.hold()
    job = server.queue(gated(prompt, second, "latent_image"))
    visit.wait_at_gate()
    assert [run["outcome"] for run in server.runs(job)] == ["done"]
    visit.shows(".hint").to_have_text("ComfyUI is running the job's other nodes.")
    visit.shows(".state").to_have_text("working")
    visit.shows(".headline").to_have_text("Running on 2 CPUs.")

    visit.open_gate()
    assert server.outcome(job)[0] == "execution_error"
    visit.shows(".job h3").to_contain_text("Last job, failed")
    visit.shows(".headline").to_have_text("It failed in “Save it”.")
    visit.shows(".job .error").to_contain_text("outside the output folder")
    visit.shows(".run").to_contain_text(["wan22_i2v.safetensors", "wan22_i2v_low.safetensors"])
    assert server.status()["prompt"]["total"] >= sum(run["total"] for run in server.runs(job)) > 0

    server.run(blank(7))
    visit.shows(".headline").to_contain_text("Ran without Lockstep")
    visit.shows(".job .error").to_be_empty()


@long
def test_the_gain_comes_first_and_the_detail_is_in_a_fold(visit):
    visit.switch_on(ulysses=2)
    latent(visit.server, visit.server.queue(plain("drop-in-z-image-turbo")))
    total = visit.server.status()["prompt"]["total"]
    visit.shows(".headline").to_have_text(f"Ran on 2 CPUs in {total:.1f} s.")
    assert not re.search("ulysses|replicate|Lumina", visit.find(".job").inner_text())
    visit.sidebar.get_by_text("Details").click()
    visit.shows(".run").to_contain_text("z_image.safetensors")
    visit.shows(".stage").to_contain_text("2 CPUs share each picture, and split attention by heads.")
    assert "Lumina" not in visit.sidebar.inner_text()
    longest = visit.find(".phase").filter(has_text=re.compile("sample|load")).locator(".lockstep-bar").all()
    assert max(map(blue_share, longest)) > 0.05
    visit.sidebar.get_by_text("Details").click()


def test_a_fallback_raises_one_toast_which_names_the_node_at_fault(visit):
    server, page = visit.server, visit.page
    title = f"My <b>secret</b> sauce {time.time()}"

    def run():
        prompt = with_node_before_the_sampler(plain(steps=1), "LockedPatch", title)
        latent(server, server.queue(with_node_before_the_sampler(prompt, "HarmlessPatch", "Innocent")))

    page.locator(TAB).click()
    expect(visit.sidebar).to_be_hidden()
    visit.switch_on(ulysses=2)
    run()
    run()
    toasts = page.locator(TOAST, has_text=f"To use all GPUs, try the graph without “{title}”.")
    expect(toasts).to_be_visible()
    open_sidebar(page)
    visit.shows(".headline").to_contain_text(f"without “{title}”.")
    expect(toasts).to_have_count(1)
    headline = visit.find(".headline").text_content()
    assert headline.startswith("Ran on 1 CPU, because one of its patches")
    assert not re.search("Innocent|patches_replace|_thread|pickle|ModelSampling", headline)
    visit.shows(".note").to_have_count(0)


@long
def test_a_fallback_that_is_no_nodes_fault_names_none(visit):
    server = visit.server
    visit.switch_on(ulysses=2)
    visit.hold(1)
    job = server.queue(with_node_before_the_sampler(in_steps(steps=3), "HarmlessPatch", "Innocent"))
    visit.wait_at_gate()
    psutil.Process(min(server.workers())).kill()
    visit.open_gate()
    latent(server, job)
    visit.shows(".headline").to_contain_text("Ran partly on 1 CPU, because the workers have failed")
    visit.shows(".headline").not_to_contain_text(re.compile("Innocent|without|take out"))


@long
def test_start_waits_for_a_job_and_after_stop_the_workers_stay_stopped(visit):
    server = visit.server
    visit.switch_on(ulysses=2)
    visit.hold(1)
    job = server.queue(in_steps(steps=4))
    visit.wait_at_gate()
    visit.press("Start")
    visit.shows(".busy").to_contain_text("Start: waiting its turn")
    visit.press("Stop")
    until(lambda: not server.workers())
    visit.open_gate()
    event, details, _ = server.outcome(job)
    assert event == "execution_error"
    visit.wait_for_buttons()
    visit.shows(".job .error").to_have_text(details["exception_message"])
    visit.shows(".state").to_have_text("stopped")
    assert not server.workers()


@long
def test_stop_between_two_samplers_starts_no_new_workers(visit):
    server, prompt = visit.server, plain(PAIR)
    visit.switch_on(ulysses=2)
    visit.hold()
    job = server.queue(gated(prompt, inputs_of(prompt, "KSamplerAdvanced")[1], "latent_image"))
    visit.wait_at_gate()
    visit.press("Stop")
    visit.shows(".state").to_have_text("stopped")
    visit.open_gate()
    assert server.outcome(job)[0] == "execution_error"
    visit.shows(".job .error").to_contain_text("The workers were stopped")
    assert not server.workers()


@long
def test_stop_ends_a_start_and_the_job_fails_with_a_plain_message(visit):
    server = visit.server
    server.call("/lockstep/stop", {})
    job = server.queue(demo(seed=41, unread=time.time()))
    visit.shows(".state").to_have_text("starting")
    visit.press("Stop")
    event, details, _ = server.outcome(job)
    assert event == "execution_error"
    assert details["exception_message"].startswith("The workers were stopped while they were starting.")
    visit.shows(".state").to_have_text("stopped")
    visit.shows(".job h3").to_contain_text("Last job, failed")
    visit.shows(".rank").to_have_count(0)


@long
def test_check_shows_as_running_stop_ends_it_and_it_tests_the_new_devices(visit):
    server = visit.server
    server.call("/lockstep/stop", {})
    visit.press("Check")
    until(server.workers)
    visit.shows(".busy").to_contain_text("Check: comparing")
    visit.shows(".state").to_have_text(re.compile("starting|working"))
    visit.press("Stop")
    visit.shows(".message").to_have_text("Check was cancelled.")
    visit.shows(".state").to_have_text("stopped")
    assert not server.workers()

    server.call("/lockstep/start", {})
    visit.shows(".message").to_be_empty()
    visit.type("devices", "cpu,cpu,cpu")
    visit.press("Check")
    visit.shows(".check pre").to_contain_text("Rank 2: cpu", timeout=300_000)
    assert visit.find(".check pre").text_content().endswith("\nOK")
    visit.type("devices", "auto")
    visit.shows(".check").to_have_count(0)
    visit.fold_settings()


@long
def test_unload_frees_the_weights_and_a_dead_worker_takes_the_others_with_it(visit):
    server = visit.server
    server.call("/lockstep/stop", {})  # so that a job starts the workers, and none are kept ready
    server.run(demo(unread=time.time()))
    assert min(held(server)) > 0
    visit.press("Unload")
    visit.shows(".models").to_have_text(["No model loaded"] * 2)
    assert held(server) == [0, 0]
    psutil.Process(min(server.workers())).kill()
    visit.shows(".state").to_have_text("stopped")
    until(lambda: not server.workers(), 10)
    visit.shows(".loss").to_contain_text("Press Start for new workers.")


@long
def test_a_restart_of_comfyui_takes_every_message_away(browser, tmp_path):
    with serve(tmp_path) as server:
        own = Visit(server, open_page(browser, server))
        open_sidebar(own.page)
        own.type("ring", "5")
        own.shows(".ring .refusal").not_to_be_empty()
        own.press("Measure")
        own.shows(".message").to_contain_text("no finished job")
    own.shows(".hint").to_have_text("ComfyUI does not answer.")
    with serve(tmp_path, port=server.port):
        own.shows(".state").to_have_text("stopped")
        own.shows(".message").to_be_empty()
        own.shows(".ring .refusal").to_be_empty()
        expect(own.field("ring")).to_have_value("0")
    own.page.context.close()


@long
def test_interrupt_cancels_and_the_next_job_runs(server):
    server.call("/lockstep/start", {})
    job = server.queue(demo(steps=1000, batch_size=8))
    until(lambda: (server.status()["progress"] or {}).get("phase") == "sample")
    server.call("/interrupt", {})
    assert server.outcome(job)[0] == "execution_interrupted"
    assert (server.status()["state"], server.status()["error"]) == ("idle", "")
    assert server.run(demo(seed=2)).is_file()
    assert "start" not in dict(server.status()["job"]["seconds"])


def test_start_here_shows_previews_and_its_layout_on_its_own_node_alone(visit):
    server, page = visit.server, visit.page
    server.call("/free", {"free_memory": True})  # or ComfyUI may answer from its cache
    drop(page, START)
    before = on_canvas(page)
    page.evaluate("window.previews = 0; app.api.addEventListener('b_preview', () => (previews += 1))")
    last = (server.status()["prompt"] or {}).get("id")
    page.get_by_test_id("queue-button").click()
    until(lambda: server.status()["prompt"]["id"] != last and server.status()["prompt"]["outcome"] == "done")
    visit.shows(".headline").to_contain_text("Ran on 2 CPUs in")
    assert page.evaluate("previews") > 0

    job = server.status()["job"]
    (stage,) = job["stages"]
    visit.shows(".way").to_have_attribute("title", stage["layout"])
    visit.shows(".shard span").to_have_text([str(shard["tokens"]) for shard in stage["branches"][0]])
    visit.shows(".phase").to_contain_text([phase for phase, _ in job["seconds"]])
    assert stage["layout"] in page.evaluate(BADGES)
    after = on_canvas(page)
    assert after["output"] == before["output"]
    saved = [[node.get("widgets_values") for node in graph["workflow"]["nodes"]] for graph in (before, after)]
    assert saved[0] == saved[1]

    drop(page, "pipeline-image-to-image")  # whose config has the same id and inputs
    assert stage["layout"] not in page.evaluate(BADGES)


@long
def test_the_badge_of_a_job_that_fell_back_shows_no_layout(visit):
    name, server, page = "drop-in-wan2.1-text-to-video", visit.server, visit.page
    drop(page, name)
    workflow = {"extra_pnginfo": {"workflow": {"id": page.evaluate("app.rootGraph.id")}}}

    def badges(prompt):
        inputs_of(prompt, "KSampler")[0]["unread"] = time.time()
        inputs_of(prompt, "LatentVideo")[0]["height"] = 112  # a size for which no Measure has found one card fastest
        job = server.call("/prompt", {"prompt": prompt, "extra_data": workflow})["prompt_id"]
        assert server.outcome(job)[0] == "execution_success"
        visit.shows(".job h3").to_have_text(f"Last job: {server.status()['prompt']['total']:.1f} s")
        return server.runs(job)[0], page.evaluate(BADGES)

    run, texts = badges(graphs.on_tiny_files(name))
    assert run["stages"][0]["layout"] in texts
    _, after = badges(with_node_before_the_sampler(graphs.on_tiny_files(name), "LockedPatch"))
    assert set(after) - set(texts) == {"ComfyUI on 1 CPU"}
    assert run["stages"][0]["layout"] not in after


def test_markup_in_a_name_or_an_error_shows_as_text(visit):
    server, prompt = visit.server, demo(unread=time.time())
    inputs_of(prompt, "LoadPipeline")[0]["model"] = MARKUP
    server.run(prompt)
    expect(visit.find(".models").first).to_contain_text(MARKUP)
    visit.shows(".layout").to_contain_text(MARKUP)
    config = server.base / "models/diffusers" / MARKUP / "vae/config.json"
    moved = config.rename(config.with_suffix(".moved"))
    inputs_of(prompt, "Sampler")[0]["seed"] = 3
    event = server.outcome(server.queue(prompt))[0]
    moved.rename(config)
    assert event == "execution_error"
    visit.shows(".job .error").to_contain_text(MARKUP)
    assert visit.sidebar.locator("img").count() == 0
    assert visit.page.evaluate("window.injected") is None


def test_it_says_when_lockstep_needs_an_update(visit):
    visit.server.call("/hiding", {"seam": "RUN_PROMPT", "how": "missing"})
    try:
        with visit.server.switched_on():
            visit.shows(".notices").to_contain_text("Lockstep needs an update")
    finally:
        visit.server.call("/hiding", {})
    visit.shows(".notices").to_have_count(0)


@long
def test_compile_the_step_cache_and_the_8_bit_wire_set_in_settings_reach_a_job_with_a_real_vae(visit):
    server, prompt = visit.server, with_real_vae(plain(steps=12, cfg=1.0, sampler_name="euler"))
    inputs_of(prompt, "Empty")[0].update(width=448, height=448, length=1)  # so that attention sends most of the bytes

    def run():
        job, found = records.run(server, prompt, ["decode"])
        return server.call(f"/lockstep/jobs/{job}")["runs"], found["decode"]

    def set_to(name, value):
        field = visit.field(name)
        if isinstance(value, bool):
            field.set_checked(value)
        elif name == "wire":
            field.select_option(value)
        else:
            visit.type(name, str(value))
        until(lambda: server.call("/lockstep/settings")[name] == value, 10)

    prompt["decode"]["inputs"]["unread"] = time.time()
    _, expected = run()
    set_to("enabled", True)
    set_to("ulysses", 2)
    (exact,), found = run()
    assert records.difference(found, expected) < 1e-4

    set_to("wire", "8-bit")
    (narrow,), found = run()
    assert 1e-5 < records.difference(found, expected) < 0.1
    assert narrow["stages"][0]["bytes"] < 0.6 * exact["stages"][0]["bytes"]

    set_to("step_cache", 0.5)
    set_to("compile", True)
    server.call("/lockstep/unload", {})
    (lossy,), found = run()
    (stage,) = lossy["stages"]
    assert records.difference(found, expected) < 0.5
    assert stage["bytes"] < 0.9 * narrow["stages"][0]["bytes"], "steps that the cache cuts short exchange less"
    assert (lossy["notes"], lossy["at_home"]) == ([], 0)
    for worker in map(psutil.Process, server.workers()):
        assert any("torchinductor" in mapped.path for mapped in worker.memory_maps()), "it has no compiled kernel"
    visit.shows(".headline").to_contain_text("Ran on 2 CPUs in")
    visit.shows(".stage").to_contain_text(["What they send is rounded to 8 bits."])
    visit.fold_settings()
