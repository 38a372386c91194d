"""Whole jobs through ComfyUI's HTTP API, from Queue to the saved file, against a ComfyUI that has no Lockstep.

    python benchmarks/whole_job.py [--models wan z_image] [--rows first warm lora longer] [--repeats 5] [--starts 3]
        [--link-rate 31e6] [--cold]
    python benchmarks/whole_job.py --models z_image sdxl own_loop --rows queue unequal alone

Each contender is a server of its own, and they take turns. Ours has Use all GPUs on, and no other setting. The rows:

    first   the first job after a start, once the page has been open for 30 s
    warm    a new prompt, picture and seed
    lora    the same with a new strength for the LoRAs, which only Wan has
    longer  the same with a prompt of a length that no job has had. Wan pads all to one length, so only Z-Image has it
    queue   12 jobs that are queued at once, after a queue like it. The ceiling is a stock ComfyUI on each card, each
            with its share of the jobs. Z-Image has the slow link here
    unequal the same with 2 to 8 steps, in a random order
    alone   one job after such queues, against a Lockstep that is set to one job at a time, in the column for stock

With --cold, the models' files are not in RAM when a first job starts. That needs Linux.
"""

import argparse
import itertools
import json
import os
import random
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
from whole_job_graphs import CUDA, GRAPHS, QUEUED_GRAPHS

MODELS_PACK = ROOT / "benchmarks/whole_job_models.py"
RANKS = max(2, torch.cuda.device_count())
PAGE_OPEN_SECONDS = 30
QUEUE_ROWS = ("queue", "unequal", "alone")
ROWS = ("first", "warm", "lora", "longer", *QUEUE_ROWS)
JOBS = 12
STEPS = {"queue": (4,), "unequal": (2, 8, 3, 6, 2, 4)}  # of a card's jobs, in turn
SLOW_LINK = 31e6
_numbers = itertools.count()
# What each row changes in the graph, given the round
WARM_ROWS = {
    "wan": {"warm": lambda turn: {}, "lora": lambda turn: {"strength": 1 - next(_numbers) / 1000}},
    "z_image": {"warm": lambda turn: {}, "longer": lambda turn: {"longer": turn}},
}


def start(folder, is_ours, card, packs=(), **settings):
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
        (base / "user/lockstep.json").write_text(json.dumps({"enabled": True} | settings))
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


def new_graph(folder, model, graphs=GRAPHS, **changes):
    number = next(_numbers)
    shutil.copy(folder / "picture.png", folder / f"input/{number}.png")
    return graphs[model](number, **changes)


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
    return ", ".join([*ways, *(note for run in runs["vaes"] + runs["runs"] for note in run["notes"])])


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


def run_queues(folder, model, steps):
    """Each server gets a job for each of its numbers of steps. Gives the slowest's seconds, and all jobs' ids."""
    graphs = {
        server: [new_graph(folder, model, QUEUED_GRAPHS, steps=one) for one in own] for server, own in steps.items()
    }
    began = time.time()
    with ThreadPoolExecutor(len(graphs)) as threads:
        jobs = list(threads.map(lambda server: list(map(server.queue, graphs[server])), graphs))
    ends = []
    for server, own in zip(graphs, jobs, strict=True):
        while not server.call(f"/history/{own[-1]}"):
            time.sleep(0.5)
        for event, details, _ in map(server.outcome, own):
            assert event == "execution_success", details
            ends.append(details["timestamp"] / 1000)
    return max(ends) - began, jobs[0]


def cards_of(server, jobs):
    """For each job: the number of the helper that ran it, S if it was split, and else 0."""
    runs = [server.call(f"/lockstep/jobs/{job}") for job in jobs]
    marks = ["S" if any(run["stages"] for run in job["runs"]) else "0" for job in runs]
    return "".join(job["card"]["card"][-1] if job["card"] else mark for job, mark in zip(runs, marks, strict=True))


def queue_row(folder, model, row, repeats, ours, stocks):
    share = list(itertools.islice(itertools.cycle(STEPS[row]), JOBS // RANKS))
    stock, _ = run_queues(folder, model, {stocks[0]: share})  # once, for the share of the ceiling does not depend on it
    rounds = []
    ways = []
    for turn in range(repeats):
        shuffled = random.Random(turn).sample(RANKS * share, RANKS * len(share))
        ceiling, _ = run_queues(folder, model, dict.fromkeys(stocks, share))
        seconds, jobs = run_queues(folder, model, {ours: shuffled})
        rounds.append({"stock": RANKS * stock, "ceiling": RANKS * ceiling, "ours": seconds})
        ways.append(cards_of(ours, jobs))
    show(model, row, rounds, " ".join(ways))


def alone_row(folder, model, repeats, ours):
    with start(folder, True, 0, one_job_at_a_time=True) as without:
        without.wait_for_start()
        rounds = []
        for _ in range(1 + 2 * repeats):
            seconds = {}
            for name, server in {"stock": without, "ours": ours}.items():
                seconds[name], job = run(new_graph(folder, model, QUEUED_GRAPHS), server)
            rounds.append(seconds)
    show(model, "alone", rounds[1:], where(ours, job))


def queue_rows(folder, model, arguments):
    os.environ["LOCKSTEP_LINK_RATE"] = str(arguments.link_rate or (SLOW_LINK if model == "z_image" else 0))
    with servers(folder, RANKS) as (ours, *stocks):
        ours.wait_for_start()
        run_queues(folder, model, dict.fromkeys(stocks, (4,)))
        run_queues(folder, model, {ours: [4]})
        seconds, jobs = run_queues(folder, model, {ours: [4] * JOBS})
        print(
            f"| {model} | the queue that starts the helper | | | {seconds:.1f} s | | {cards_of(ours, jobs)} |",
            flush=True,
        )
        until(lambda: all(card["doing"] == "No job" for card in (ours.status()["queue"] or {}).get("cards", ())))
        run_queues(folder, model, {ours: [4] * 2 * RANKS})
        for row in STEPS:
            if row in arguments.rows:
                queue_row(folder, model, row, arguments.repeats, ours, stocks)
        if "alone" in arguments.rows:
            alone_row(folder, model, arguments.repeats, ours)
    os.environ["LOCKSTEP_LINK_RATE"] = str(arguments.link_rate)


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
    parser.add_argument("--models", nargs="+", choices=GRAPHS | QUEUED_GRAPHS, default=list(GRAPHS | QUEUED_GRAPHS))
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
            if model in GRAPHS and "first" in arguments.rows:
                first_row(folder, model, arguments)
            if WARM_ROWS.get(model, {}).keys() & arguments.rows:
                warm_rows(folder, model, arguments)
            if model in QUEUED_GRAPHS and set(QUEUE_ROWS) & set(arguments.rows):
                queue_rows(folder, model, arguments)


if __name__ == "__main__":
    main()
