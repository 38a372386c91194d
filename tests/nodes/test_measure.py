"""Measure, in a browser on a real ComfyUI. The gate of stand_ins/gate.py holds it, or slows it, in any step."""

import re

import psutil
import pytest
from comfy_home import needs_comfy
from comfy_server import until
from graphs import inputs_of
from plain_graphs import PAIR, latent, plain, with_node_before_the_sampler, with_real_vae
from playwright.sync_api import expect
from visitor import Visit, demo, held, in_steps, open_page, open_sidebar

pytestmark = [pytest.mark.host, needs_comfy]
long = pytest.mark.long
STEPS = 3  # of each turn
BROKEN_OR_CUT = """cells => cells.filter((cell) => {
    const words = document.createRange();
    words.selectNodeContents(cell);
    const frame = cell.closest("div");
    return words.getClientRects().length !== 1 || frame.scrollWidth > frame.clientWidth;
}).map((cell) => cell.textContent)"""


def sized(prompt, width):
    """Each test has a width of its own, for `auto` learns from Measure."""
    inputs_of(prompt, "Empty")[0].update(width=width, length=5)
    return prompt


def table(text):
    """The rows of the layouts, by name."""
    heading, *rows = (line[2:-2].split(" | ") for line in text.partition("\n\n")[0].splitlines() if line[:2] == "| ")
    return {row[4]: dict(zip(heading, row, strict=True)) for row in rows}


def measurement(server):
    return server.status()["measurement"]


def doing(server):
    return server.status()["buttons"].get("measure", "")


def rig(visit, delay_of):
    """Measures, with that many seconds added to each step of a turn. Gives the turns."""
    server, turns = visit.server, []
    visit.hold()
    visit.press("Measure")
    until(lambda: doing(server))
    while until(lambda: server.call("/gate") or not doing(server)) and doing(server):
        turns.append(doing(server).partition(", ")[2])
        server.call("/gate", {"passes": STEPS, "delay": delay_of(turns[-1])})
    visit.open_gate()
    return turns


def test_it_ends_in_a_verdict_a_chart_and_the_whole_job_which_can_be_copied(visit):
    server = visit.server
    visit.switch_on()
    latent(server, server.queue(with_real_vae(sized(plain(cfg=1.0, steps=6), 48))))
    files, history = set((server.base / "output").rglob("*")), server.call("/history").keys()
    visit.press("Measure")
    visit.shows(".verdict").to_contain_text("wan.safetensors at 48 × 64, 5 frames", timeout=120_000)
    visit.wait_for_buttons()
    found = measurement(server)
    visit.shows(".contender").to_contain_text(["1 CPU: stock ComfyUI", "2 CPUs share each picture"])
    visit.shows(".measurement").to_contain_text("2 CPUs: ulysses 2")
    visit.shows(".whole").to_contain_text([re.compile(r"Loading .*Sampling .*VAE .*The rest")] * 2)
    alone, together = (dict(zip(found["parts"], job["seconds"], strict=True)) for job in found["whole_job"])
    assert alone["Sampling"] == pytest.approx(6 * found["rows"][0]["seconds"])
    assert min(alone["VAE"], together["VAE"], together["Loading"], together["The rest"]) > 0
    assert (set((server.base / "output").rglob("*")), server.call("/history").keys()) == (files, history)

    visit.sidebar.get_by_text("Table", exact=True).click()
    layouts, _ = visit.find("table").all()
    expect(layouts.locator("tr > :nth-child(2)")).to_have_text(
        ["Seconds a step", *(f"{row['seconds']:.3f}" for row in found["rows"])]
    )
    assert visit.find("td:not(:first-child)").evaluate_all(BROKEN_OR_CUT) == []
    layouts.scroll_into_view_if_needed()
    visit.page.screenshot(path=visit.folder / "table.png")

    visit.page.context.grant_permissions(["clipboard-read"])
    visit.press("Copy")
    assert visit.page.evaluate("navigator.clipboard.readText()") == found["markdown"]
    assert found["verdict"] in found["markdown"]
    assert all(float(row["Difference from one card"]) < 1e-4 for row in table(found["markdown"]).values())


@long
def test_it_measures_the_job_that_it_has_waited_for_and_comfyuis_cancel_ends_it(visit):
    server = visit.server
    visit.switch_on()
    visit.reload()  # newer front ends keep their Cancel aimed at an API's job, of whose end they never hear
    latent(server, visit.queue(sized(plain(cfg=1.0), 96)))
    visit.hold()
    running, waiting = visit.queue(in_steps(steps=50)), visit.queue(in_steps(steps=1))
    visit.wait_at_gate()
    visit.press("Measure")
    visit.shows(".busy").to_contain_text("Measure: waiting its turn")
    server.call("/interrupt", {"prompt_id": running})
    server.outcome(running)
    visit.hold(1)
    until(lambda: "warming up" in doing(server))
    assert server.outcome(waiting)[0] == "execution_success"
    visit.page.get_by_role("button", name="Cancel current run").click()
    visit.shows(".message").to_have_text("Measure was cancelled.")

    visit.open_gate()
    latent(server, server.queue(sized(plain(cfg=1.0), 112)))
    visit.shows(".message").to_be_empty()
    visit.hold()
    job = server.queue(in_steps())
    visit.wait_at_gate()
    server.call("/interrupt", {})
    assert server.outcome(job)[0] == "execution_interrupted"
    visit.press("Measure")
    visit.shows(".verdict").to_contain_text("112 × 64", timeout=120_000)

    visit.wait_for_buttons()

    server.call("/history", {"clear": True})  # so that the next is the very first job
    job = server.queue(sized(in_steps(cfg=1.0), 144))
    visit.wait_at_gate()
    visit.press("Measure")
    visit.shows(".busy").to_contain_text("Measure: waiting its turn")
    visit.open_gate()
    visit.shows(".verdict").to_contain_text("wan.safetensors at 144 × 64", timeout=120_000)
    assert measurement(server)["job"]["id"] == job
    expect(visit.find(".measurement h3").first).to_have_text(re.compile(r"the job that ended at \d+:\d\d"))


@long
def test_its_result_outlasts_a_reload_a_second_tab_other_buttons_and_a_cancelled_measure(visit, browser):
    server = visit.server

    def layout():
        latent(server, job := server.queue(sized(in_steps(cfg=3.0, sampler_name="euler"), 80)))
        stages = server.runs(job)[0]["stages"]
        return stages[0]["layout"] if stages else "stock ComfyUI"

    visit.switch_on()
    layout()
    visit.hold(STEPS)
    visit.press("Measure")
    visit.wait_at_gate()
    visit.reload()
    visit.shows(".busy").to_contain_text("stock ComfyUI, round 1")
    server.call("/gate", {"delay": 0.5})  # far above the noise, so that the rounds agree
    visit.wait_for_buttons()
    visit.open_gate()
    first = measurement(server)
    visit.shows(".verdict").to_contain_text("80 × 64")
    seconds = {row["label"].partition(": ")[2]: row["seconds"] for row in first["rows"]}
    assert {"stock ComfyUI", "cfg 2", "ulysses 2"} <= seconds.keys()
    chosen = layout()
    assert seconds[chosen] == min(seconds.values())

    visit.hold(3 * STEPS)  # so that it has timed one layout, and no other
    visit.press("Measure")
    visit.wait_at_gate()
    visit.press("Cancel")
    visit.shows(".message").to_have_text("Measure was cancelled.")
    visit.open_gate()
    assert layout() == chosen
    visit.press("Unload")
    visit.wait_for_buttons()
    visit.shows(".verdict").to_have_text(first["verdict"])
    other = Visit(server, open_page(browser, server))
    open_sidebar(other.page)
    other.shows(".verdict").to_have_text(first["verdict"])
    other.page.context.close()


@long
def test_stop_ends_it_in_its_first_row(visit):
    server = visit.server
    # The workflow that ComfyUI opens with has an error of its own, for its models are absent.
    visit.page.evaluate("app.extensionManager.command.execute('Comfy.NewBlankWorkflow')")
    visit.switch_on()
    latent(server, server.queue(sized(in_steps(cfg=1.0), 160)))
    visit.hold(STEPS)
    visit.press("Measure")
    visit.wait_at_gate()
    visit.shows(".busy").to_contain_text("stock ComfyUI")
    visit.shows(".state").to_have_text("working")
    visit.press("Stop")
    visit.shows(".message").to_have_text("Measure was cancelled.")
    visit.shows(".state").to_have_text("stopped")
    assert not server.workers()
    expect(visit.page.get_by_test_id("error-overlay")).to_have_count(0)


@long
def test_contenders_take_turns_and_a_disturbed_round_gets_no_verdict(visit):
    server = visit.server
    visit.switch_on()
    latent(server, server.queue(sized(in_steps(cfg=1.0), 176)))
    turns = rig(visit, lambda turn: 0.5 if turn.startswith("stock") else 0)
    names = [row["label"].partition(": ")[2] for row in measurement(server)["rows"]]
    assert turns == ["warming up", *(f"{name}, round {number}" for number in (1, 2, 3) for name in names)]
    visit.shows(".verdict").to_contain_text("was disturbed")
    visit.shows(".measurement").to_have_class("lockstep-measurement lockstep-disturbed")


@long
@pytest.mark.parametrize(("winner", "width"), [("stock ComfyUI", 192), ("keys 2", 272)])
def test_the_next_job_does_what_the_verdict_says_and_gives_its_figure(visit, winner, width):
    server = visit.server

    def run(width):
        latent(server, job := server.queue(sized(in_steps(cfg=1.0), width)))
        return [stage["layout"] for stage in server.runs(job)[0]["stages"]] or ["stock ComfyUI"]

    visit.switch_on()
    run(width)
    rig(visit, lambda turn: 0.5 if turn.startswith(winner) else 0.75)
    visit.shows(".outlook").to_have_text("Jobs of this model and size now run that way.")
    rows = measurement(server)["rows"]
    assert min(rows, key=lambda row: row["seconds"])["label"].endswith(winner)
    (figure,) = re.findall(r"[\d.]+×", measurement(server)["verdict"])
    assert run(width) == run(width) == [winner]
    if winner == "stock ComfyUI":
        visit.shows(".verdict").to_contain_text("1 CPU is fastest")
        visit.shows(".headline").to_have_text("Ran on 1 CPU, because more cards would be no faster for this job.")
    else:
        visit.shows(".headline").to_contain_text(f"Measure found its sampling {figure} as fast as on one.")
    server.call("/lockstep/settings", {"ulysses": 2})
    run(208)
    visit.shows(".headline").to_have_text(re.compile(r"^Ran on 2 CPUs in [\d.]+ s\.$"))


@long
def test_it_says_so_when_a_worker_is_killed(visit):
    server = visit.server
    server.call("/lockstep/stop", {})  # so that the kills of other tests do not count against the restarts
    visit.switch_on()
    latent(server, server.queue(sized(in_steps(cfg=1.0), 288)))
    earlier = measurement(server)
    visit.hold(2 * STEPS + 1)
    visit.press("Measure")
    visit.wait_at_gate()
    psutil.Process(min(server.workers())).kill()
    visit.open_gate()
    visit.shows(".message").to_have_text(re.compile("^Measure failed: Rank .* it was killed.* Measure again.$"))
    assert measurement(server) == earlier
    server.wait_for_start()
    assert len(server.workers()) == 2


@long
def test_it_names_a_layout_that_the_job_cannot_take(visit):
    server = visit.server
    visit.switch_on(cfg_parallel="off")
    prompt = with_node_before_the_sampler(sized(plain(cfg=3.0), 304), "StandInCache")
    latent(server, server.queue(prompt))
    visit.press("Measure")
    visit.shows(".verdict").to_contain_text("304 × 64", timeout=120_000)
    visit.shows(".measurement .note").to_contain_text(["cfg 2 was not timed, because this model, or a patch on it"])
    assert "2 CPUs: cfg 2" not in [row["label"] for row in measurement(server)["rows"]]


@long
def test_with_nothing_to_measure_it_says_so_until_a_job_has_run(visit):
    visit.server.call("/history", {"clear": True})
    visit.switch_on()
    visit.press("Measure")
    visit.shows(".message").to_contain_text("no finished job that Lockstep has sampled. Queue your graph, and")
    latent(visit.server, visit.server.queue(plain()))
    visit.shows(".message").to_be_empty()


@long
def test_memory_is_this_models_alone_and_both_of_wans_samplers_count(server):
    with server.switched_on(ulysses=2):
        latent(server, server.queue(plain("drop-in-flux1-dev")))
        latent(server, server.queue(sized(plain(cfg=1.0), 224)))
        both = max(held(server))
        server.call("/lockstep/measure", {})
        stock, *others = (row["weights"] for row in measurement(server)["rows"])
        assert both > 1.5 * stock
        assert others == pytest.approx([stock] * len(others), rel=0.05)

        latent(server, server.queue(plain(PAIR)))
        server.call("/lockstep/measure", {})
    found = measurement(server)
    assert "wan22_i2v" in found["verdict"]
    assert found["whole_job"][0]["seconds"][1] > 1.3 * found["rows"][0]["seconds"], "each sampler has one step"


@long
def test_the_parts_of_the_whole_job_add_up_to_comfyuis_time_for_it(server):
    """The gate adds a known time to each step, and the same once more before the saving."""
    steps, delay = 8, 0.6

    def run():
        prompt = with_real_vae(sized(in_steps(cfg=1.0, steps=steps), 256))
        prompt["slow saving"] = {"class_type": "Gate", "inputs": {"value": ["decode", 0]}}
        prompt["frames"]["inputs"]["images"] = ["slow saving", 0]
        latent(server, server.queue(prompt))
        return server.status()["prompt"]["total"]

    with server.switched_on(ulysses=2):
        run()
        server.call("/gate", {"delay": delay})
        seconds = run()
        server.call("/lockstep/measure", {})
        server.call("/gate", {})
    found = measurement(server)
    assert [job["label"] for job in found["whole_job"]] == ["1 CPU", "2 CPUs"]
    for job in found["whole_job"]:
        parts = dict(zip(found["parts"], job["seconds"], strict=True))
        assert steps * delay < parts["Sampling"] < seconds * 1.2
        assert min(parts["Loading"], parts["VAE"]) > 0
        assert delay < parts["The rest"] < steps * delay / 2
    assert sum(found["whole_job"][1]["seconds"]) == pytest.approx(seconds, rel=0.3)
    assert "| Whole job | Loading | Sampling | VAE | The rest | Total |" in found["markdown"]


@long
def test_a_shared_vae_is_timed_both_ways(server):
    prompt = with_real_vae(sized(plain(cfg=1.0), 240))
    prompt["decode"]["class_type"] = "VAEDecodeTiled"
    prompt["decode"]["inputs"] |= {"tile_size": 64, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8}
    with server.switched_on():
        latent(server, job := server.queue(prompt))
        assert server.call(f"/lockstep/jobs/{job}")["vaes"]
        server.call("/lockstep/measure", {})
        assert server.status()["job"]["tiles"]
    alone, together = (job["seconds"][2] for job in measurement(server)["whole_job"])
    assert 0 < alone != together > 0


@long
def test_it_takes_a_pipeline_job_too(server):
    server.run(demo(seed=77, width=96, height=48))
    rows = table(server.call("/lockstep/measure", {})["text"])
    assert next(iter(rows)) == "one rank"
    assert all(float(row["Difference from one card"]) < 1e-4 and row["Size"] == "96 × 48" for row in rows.values())
    assert all(min(job["seconds"][:3]) > 0 for job in measurement(server)["whole_job"])
    assert server.run(demo(seed=78)).is_file()
