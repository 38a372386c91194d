"""Whole jobs through ComfyUI's HTTP API, from Queue to the saved file, against a ComfyUI that has no Lockstep.

    python benchmarks/whole_job.py [--models wan z_image] [--rows first warm lora longer] [--repeats 5] [--starts 3]
        [--link-rate 31e6] [--cold]

Each contender is a server of its own, and they take turns. Ours has Use all GPUs on, and no other setting. The rows:

    first   the first job after a start, once the page has been open for 30 s
    warm    a new prompt, picture and seed
    lora    the same with a new strength for the LoRAs, which only Wan has
    longer  the same with a prompt of a length that no job has had. Wan pads all to one length, so only Z-Image has it

With --cold, the models' files are not in RAM when a first job starts. That needs Linux.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

import torch
from comfy_home import COMFYUI_PYTHON
from comfy_server import serve, until
from dropin import processor
from figures import ratio, ratios
from PIL import Image
from whole_job_graphs import CUDA, GRAPHS

MODELS_PACK = ROOT / "benchmarks/whole_job_models.py"
RANKS = max(2, torch.cuda.device_count())
PAGE_OPEN_SECONDS = 30
ROWS = ("first", "warm", "lora", "longer")
_numbers = itertools.count()
# What each row changes in the graph, given the round
WARM_ROWS = {
    "wan": {"warm": lambda turn: {}, "lora": lambda turn: {"strength": 1 - next(_numbers) / 1000}},
    "z_image": {"warm": lambda turn: {}, "longer": lambda turn: {"longer": turn}},
}


def start(folder, is_ours, card, packs=()):
    """The servers share their models and inputs."""
    base = Path(tempfile.mkdtemp(dir=folder))
    for name in ("custom_nodes", "user"):
        (base / name).mkdir()
    for name in ("models", "input"):
        (base / name).symlink_to(folder / name)
    for pack in (MODELS_PACK, ROOT / "tests/stand_ins", *packs):
        (base / "custom_nodes" / pack.name).symlink_to(pack)
    variables = {"LOCKSTEP_TIMINGS": str(folder / "timings.json")}
    if is_ours:
        (base / "custom_nodes/lockstep").symlink_to(ROOT)
        (base / "user/lockstep.json").write_text(json.dumps({"enabled": True}))
    elif CUDA:
        variables["CUDA_VISIBLE_DEVICES"] = str(card % torch.cuda.device_count())
    if not CUDA:  # each process as a CPU rank is
        variables |= {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(512 * 2**20)}
        variables["OMP_NUM_THREADS"] = "1"
    arguments = os.environ.get("COMFYUI_ARGUMENTS", "--use-pytorch-cross-attention").split()
    return serve(base, on_cards=CUDA, arguments=[*arguments, "--preview-method", "none"], **variables)


@contextmanager
def servers(folder, stock_copies, *packs):
    """Ours, with those node packs, and then the stock ones."""
    with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        starts = [start(folder, True, 0, packs), *(start(folder, False, card) for card in range(stock_copies))]
        yield list(threads.map(stack.enter_context, starts))


def new_graph(folder, model, **changes):
    number = next(_numbers)
    shutil.copy(folder / "picture.png", folder / f"input/{number}.png")
    return GRAPHS[model](number, **changes)


def run(graph, *running):
    """The slowest server's seconds from Queue to the end, and the job's id on the first."""
    queued = [(server, time.time(), server.queue(graph)) for server in running]
    seconds = []
    for server, began, job in queued:
        while not server.call(f"/history/{job}"):
            time.sleep(0.5)  # asking takes time from the job, whose end is stamped anyway
        event, details, _ = server.outcome(job)
        assert event == "execution_success", details
        seconds.append(details["timestamp"] / 1000 - began)
    return max(seconds), queued[0][2]


def where(server, job):
    """Of each VAE call and sampler that Lockstep has seen."""
    runs = server.call(f"/lockstep/jobs/{job}")
    ways = [f"{run['node']}: bands" for run in runs["vaes"] if run["stages"]]
    for run in runs["runs"]:
        ways.append(f"{run['node']}: {run['stages'][-1]['layout'] if run['stages'] else 'ComfyUI'}")
    return ", ".join(ways)


def drop_from_ram(folder):
    os.sync()
    for path in (folder / "models").rglob("*.safetensors"):
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_row(folder, model, arguments):
    rounds = []
    for _ in range(arguments.starts):
        with servers(folder, 1) as (ours, stock):
            opened = time.monotonic()
            for server in (ours, stock):
                server.call("/object_info")  # as the page does
            time.sleep(max(0, opened + PAGE_OPEN_SECONDS - time.monotonic()))
            graph = new_graph(folder, model)
            seconds = {}
            for name, server in {"stock": stock, "ours": ours}.items():
                if arguments.cold:
                    drop_from_ram(folder)
                seconds[name], job = run(graph, server)
            rounds.append(seconds)
            ways = where(ours, job)
    show(model, "first", rounds, ways)


def warm_rows(folder, model, arguments):
    with servers(folder, RANKS) as (ours, *stocks):
        until(lambda: ours.status()["state"] == "idle")
        run(new_graph(folder, model), ours)
        run(new_graph(folder, model), *stocks)
        for row, changes in WARM_ROWS[model].items():
            if row in arguments.rows:
                rounds = []
                for turn in range(1, arguments.repeats + 1):
                    seconds = {}
                    for name, running in {"stock": stocks[:1], "ceiling": stocks, "ours": [ours]}.items():
                        seconds[name], job = run(new_graph(folder, model, **changes(turn)), *running)
                    rounds.append(seconds)
                show(model, row, rounds, where(ours, job))


def show(model, row, rounds, ways):
    seconds = {name: [found[name] for found in rounds] for name in rounds[0]}
    speeds = ratios(seconds["stock"], seconds["ours"])
    cells = ["", ratio(speeds), ""]
    if "ceiling" in seconds:
        ceiling = [RANKS * speed for speed in ratios(seconds["stock"], seconds["ceiling"])]
        cells = [ratio(ceiling), ratio(speeds), ratio(ratios(speeds, ceiling))]
    print(
        f"| {model} | {row} | {statistics.median(seconds['stock']):.2f} s | {' | '.join(cells)} | {ways} |", flush=True
    )


def prepare(folder):
    (folder / "input").mkdir()
    Image.radial_gradient("L").convert("RGB").save(folder / "picture.png")
    environment = os.environ | {"LOCKSTEP_TEST_DEVICE": "cpu"}
    subprocess.run([COMFYUI_PYTHON, MODELS_PACK, folder / "models"], env=environment, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--link-rate", type=float, default=0, help="bytes a second to slow shared memory down to")
    parser.add_argument("--cold", action="store_true")
    arguments = parser.parse_args()
    os.environ["LOCKSTEP_LINK_RATE"] = str(arguments.link_rate)
    print(f"{processor()}, torch {torch.__version__}\n")
    print(f"| Model | Job | Stock | Ceiling | {RANKS} ranks | Share of the ceiling | Where it ran |")
    print("|---" * 7 + "|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(folder)
        for model in arguments.models:
            if "first" in arguments.rows:
                first_row(folder, model, arguments)
            if WARM_ROWS[model].keys() & arguments.rows:
                warm_rows(folder, model, arguments)


if __name__ == "__main__":
    main()
