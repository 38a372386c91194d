"""Servers with the packs of queue_packs/, jobs made of their nodes, and ways to get a job onto a helper."""

import itertools
import json
import shutil
import subprocess
from contextlib import contextmanager, suppress
from functools import partial

import psutil
from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON
from comfy_server import serve, until
from graphs import ROOT
from PIL import Image

_tags = itertools.count()
_copy = partial(shutil.copytree, copy_function=shutil.copyfile, dirs_exist_ok=True)  # Wine 8 has no links


def install(base, devices=None, models=None):
    """Lockstep too, with the switch on, if it has `devices`."""
    packs = base / "custom_nodes"
    _copy(ROOT / "tests/queue_packs", packs, ignore=shutil.ignore_patterns("__pycache__"))
    _copy(ROOT / "tests/stand_ins", packs / "stand_ins")
    for name in ("user", "output"):
        (base / name).mkdir()
    (base / "output/note.txt").write_text("first")
    Image.new("RGB", (16, 16)).save(base / "output/note.png")
    if models:
        _copy(models, base / "models/diffusion_models")
    if devices:
        _copy(ROOT, packs / "lockstep", ignore=shutil.ignore_patterns(".*", "tests", "docs", "out", "benchmarks"))
        (base / "user/lockstep.json").write_text(json.dumps({"enabled": True, "devices": devices}))
    return base


def write_wan(folder):
    subprocess.run([COMFYUI_PYTHON, ROOT / "tests/host/core_files.py", folder, "wan"], cwd=COMFYUI_DIR, check=True)
    return folder


def serve_queue(base, *args, **kwargs):
    return serve(base, *args, OMP_NUM_THREADS="1", **kwargs)


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def job(*chores, milliseconds=100, labour="Labour", **inputs):
    """A picture goes through a labour and those nodes, and is saved. Its nodes have a tag that no other job has."""
    tag = f"job {next(_tags)}"
    graph = {
        "blank": node("EmptyImage", width=16, height=16, batch_size=1, color=0),
        "labour": node(labour, image=["blank", 0], tag=tag, milliseconds=milliseconds),
    }
    for chore in chores:
        graph[chore] = node(chore, image=[list(graph)[-1], 0], tag=tag, **inputs.get(chore, {}))
    last = [list(graph)[-1], 0]
    return graph | {
        "save": node("SaveImage", images=last, filename_prefix="q"),
        "tally": node("Tally", image=last, tag=tag),
    }


def tag_of(graph):
    return graph["labour"]["inputs"]["tag"]


def queue(server, graph, **more):
    extra = {"extra_pnginfo": {"workflow": {"id": "of the tests"}}}
    reply = server.call("/prompt", {"prompt": graph, "extra_data": extra} | more)
    assert not reply.get("node_errors") and "prompt_id" in reply, reply
    return reply["prompt_id"]


def notes(server):
    """Each run of a chore: its class, its tag, and whether it was in a helper."""
    lines = [line for file in server.base.glob("*.notes") for line in file.read_text().splitlines()]
    return [tuple(json.loads(line)) for line in lines]


def runs(server, graph, kind="Labour"):
    """For each run of that node of the job, whether it was in a helper."""
    return sorted(is_helper for what, tag, is_helper in notes(server) if (what, tag) == (kind, tag_of(graph)))


def helpers(server):
    found = []
    for child in psutil.Process(server.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if any("helper" in part and "entry.py" in part for part in child.cmdline()) else []
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def shown(server):
    return server.status()["queue"] or {"cards": [], "ready": 0, "note": ""}


def card_of(server, prompt_id):
    """The helper's that has run the job, if one has."""
    card = server.call(f"/lockstep/jobs/{prompt_id}")["card"]
    return card["card"] if card and card["ahead"] else None


def wait_for_empty_queue(server, seconds=120):
    until(lambda: server.call("/prompt")["exec_info"]["queue_remaining"] == 0, seconds)


@contextmanager
def holding(server, graph):
    """The job's labour stays in its second step meanwhile, wherever it runs."""
    file = server.base / f"hold {tag_of(graph)}"
    file.touch()
    try:
        yield
    finally:
        file.unlink()


@contextmanager
def comfyui_busy(server):
    """ComfyUI has a long job meanwhile, so that helpers take those that are queued."""
    graph = job(labour="Holder")
    with holding(server, graph):
        prompt_id = queue(server, graph)
        until(lambda: runs(server, graph, "Holder"))
        try:
            yield
        finally:
            server.call("/interrupt", {"prompt_id": prompt_id})
            server.outcome(prompt_id)


def start_helpers(server, *others):
    """By a queue that looks long, and is then cleared. They import the packs of the `others` too."""

    def are_ready():
        cards = shown(server)["cards"]
        return cards and all(card["doing"].startswith("Waiting job") for card in cards[1:])

    with comfyui_busy(server):
        try:
            for graph in (*others, *(job(labour="Holder", milliseconds=2000) for _ in range(24))):
                queue(server, graph)
            until(are_ready, 300)
        finally:
            server.call("/queue", {"clear": True})
    until(lambda: all(card["doing"] == "No job" for card in shown(server)["cards"]))


def content(file):
    """safetensors writes a header's entries in any order."""
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return (json.loads(data[8:end]), data[end:]) if file.suffix == ".latent" else data


def record(server, prompt_ids):
    """All that a user gets of those jobs: the history in its order, and the bytes of the files that it names."""
    wait_for_empty_queue(server, 600)
    found = []
    for prompt_id, entry in server.call("/history").items():
        if prompt_id in prompt_ids:
            named = [item for output in entry["outputs"].values() for items in output.values() for item in items]
            files = [content(server.base / item["type"] / item["subfolder"] / item["filename"]) for item in named]
            event, details = entry["status"]["messages"][-1]
            error = [details.get(key) for key in ("node_id", "exception_type", "exception_message")]
            found.append((prompt_ids.index(prompt_id), event, error, entry["outputs"], entry["meta"], files))
    return found


def forget_outputs(server):
    """So that the next files have the same numbers on every server."""
    for file in (server.base / "output").rglob("*_.*"):
        file.unlink()


def run_on_stock(stock, graphs):
    forget_outputs(stock)
    return record(stock, [queue(stock, graph) for graph in graphs])
