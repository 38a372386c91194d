"""Times a whole job on two cards with only one, beside stock ComfyUI. The models and graphs are those of whole_job.py.

    python benchmarks/one_card.py [--models wan z_image] [--repeats 3] [--link-rate 31e6]

A first job runs for real, with both ranks on the one card. After that rank 1 answers at once, and rank 0 gets back what
it sends, through the real link. Rank 0 then has the card, the bus and the host's work that it would have beside a
partner that is never late. The pictures are wrong, and the time is a best case.

Where there are two cards or only CPUs, two real ranks are timed too, which shows how much too good that case is.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import whole_job
from comfy_server import until
from dropin import processor
from figures import ratio, ratios
from whole_job_graphs import CUDA, GRAPHS

PACK = Path(__file__).with_name("one_card_ranks.py")
HAS_TWO = torch.cuda.device_count() != 1


@contextmanager
def idle_share(server, shares):
    """Adds the part of the time in which the first card ran no kernel. A CPU is idle while no process of ours runs."""
    ended = threading.Event()
    comfyui = psutil.Process(server.pid)
    processes = [comfyui, *(child for child in comfyui.children() if child.environ().get("RANK") == "0")]
    samples = []

    def sample():
        while not ended.wait(0.1):
            samples.append(torch.cuda.utilization(0) if CUDA else min(100, sum(p.cpu_percent() for p in processes)))

    sampler = threading.Thread(target=sample)
    sampler.start()
    yield
    ended.set()
    sampler.join()
    shares.append(1 - statistics.mean(samples) / 100)


def row(folder, model, repeats):
    alone = Path(os.environ["ONE_CARD_FLAG"])
    seconds = {"stock": [], "real": [], "alone": []}
    idle = []

    def timed(server):
        if CUDA:  # stock and ours take turns on the card, and each has it to itself once it is warm
            for other in {ours, stock} - {server}:
                other.call("/free", {"unload_models": True})
            time.sleep(2)
            whole_job.run(whole_job.new_graph(folder, model), server)
        with idle_share(ours, idle if alone.exists() and server is ours else []):
            return whole_job.run(whole_job.new_graph(folder, model), server)

    with whole_job.servers(folder, 1, PACK) as (ours, stock):
        until(lambda: ours.status()["state"] == "idle")
        for server in (ours, ours, stock):
            whole_job.run(whole_job.new_graph(folder, model), server)
        for _ in range(repeats):
            seconds["stock"].append(timed(stock)[0])
            if HAS_TWO:
                seconds["real"].append(timed(ours)[0])
            alone.touch()
            elapsed, job = timed(ours)
            alone.unlink()
            seconds["alone"].append(elapsed)
        ways = whole_job.where(ours, job)
    speeds = [ratio(ratios(seconds["stock"], seconds[name])) if seconds[name] else "" for name in ("alone", "real")]
    cells = [f"{statistics.median(seconds['stock']):.2f} s", *speeds, f"{statistics.median(idle):.0%}", ways]
    print(f"| {model} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--link-rate", type=float, default=0, help="bytes a second to slow shared memory down to")
    arguments = parser.parse_args()
    print(f"{processor()}, torch {torch.__version__}\n")
    print("| Model | Stock | Two ranks, timed on one | Two real ranks | Idle | Where it ran |")
    print("|---" * 6 + "|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(LOCKSTEP_LINK_RATE=str(arguments.link_rate), ONE_CARD_FLAG=str(folder / "alone"))
        whole_job.prepare(folder)
        for model in arguments.models:
            row(folder, model, arguments.repeats)


if __name__ == "__main__":
    main()
