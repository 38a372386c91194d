"""The drop-in route against stock ComfyUI on the same file, interleaved in one run. Run it with ComfyUI's Python.

    python benchmarks/dropin.py [--ranks 2] [--repeats 7] [--models wan "wan int8" ...] [--guided] [--batch 2]
        [--link-rate 31e6 | --exchange 0.5] [--wire 8-bit] [--one-rank] [--vae-memory]

Each contender is a ComfyUI in a process of its own. A whole KSampler node is timed, or a VAE's node: plain VAE Decode
and VAE Encode of a picture (FLUX) and a video (Wan), and for `vae` a video's VAE Decode (Tiled). On CPU ranks (one
thread each) the models are mid-size; on GPUs they have their full width. Weights are random and blocks are few.
`flux_deep` has 30 narrower blocks. These run only when named: `wan_long`, with four times the tokens; `wan patched`,
with a patch on every block; and `sdxl patched`, with FreeU and an image prompt.
 COMFYUI_ARGUMENTS holds arguments for all
contenders, such as "--fast --use-sage-attention".
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from figures import ratio, ratios

CUDA = torch.cuda.is_available()
MODELS = ("wan", "wan int8", "flux", "flux int8", "flux_deep", "flux2", "qwen", "z_image", "ltx2", "minimax_h3", "sdxl")
NAMED = ("wan_long", "wan patched", "sdxl patched")
PLAIN_VAES = ("picture decode", "picture encode", "video decode", "video encode")
USUAL = (*MODELS, "vae", *PLAIN_VAES)


class Contender:
    """One or more ComfyUIs that run a job at the same time. With no ranks, they run it as stock ComfyUI does."""

    def __init__(self, folder, limit, ranks=0, copies=1, weighing=False, rate=0):
        self.limit, self._threads = limit, ThreadPoolExecutor(copies)
        command = [sys.executable, Path(__file__).with_name("dropin_job.py"), folder, str(ranks)]
        self.processes = []
        for copy in range(copies):
            environment = os.environ | {"OMP_NUM_THREADS": "1", "LOCKSTEP_TEST_DEVICE": "cuda" if CUDA else "cpu"}
            environment["LOCKSTEP_TIMINGS"] = str(Path(folder) / f"timings {ranks} {rate}.json")
            environment["LOCKSTEP_LINK_RATE"] = str(rate)
            # As in a CPU rank, or stock ComfyUI's time would depend on what it happened to allocate before.
            environment |= {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(512 * 2**20)}
            if weighing:  # freed memory then goes back at once, so the process holds only what is in use
                environment["GLIBC_TUNABLES"] = "glibc.malloc.mmap_threshold=65536"
            environment.setdefault("COMFYUI_ARGUMENTS", "--use-pytorch-cross-attention")  # the fastest on a CPU too
            if CUDA and not ranks:
                environment["CUDA_VISIBLE_DEVICES"] = str(copy % torch.cuda.device_count())
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self.processes.append(subprocess.Popen(command, env=environment, **pipes))

    def __call__(self, job):
        """The slowest one's answer. Raises TimeoutError past the limit."""
        for process in self.processes:
            print(json.dumps(job), file=process.stdin, flush=True)
        lines = self._threads.map(lambda process: process.stdout.readline(), self.processes, timeout=self.limit)
        return max(map(json.loads, lines), key=lambda answer: answer["seconds"])

    def close(self):
        for process in self.processes:
            process.kill()


def processor():
    if CUDA:
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(": ")[2] if names else platform.processor()


def slow_the_link(contenders, job, folder, arguments):
    """Gives the contenders, with new ranks. A rank's work is its share of stock's step."""
    work = min(contenders["stock"](job)["seconds"] for _ in range(2)) / job["steps"] / arguments.ranks
    rate = contenders["all"](job)["sent"] / (arguments.exchange * work)
    return contenders | {"all": Contender(folder, arguments.limit, arguments.ranks, rate=rate)}


def row(contenders, job, folder, arguments):
    for contender in contenders.values():  # to write the file, load and warm up
        contender(job | {"steps": 1})
    if arguments.exchange:
        contenders = slow_the_link(contenders, job, folder, arguments)
    for _ in range(2):  # `auto` may try two ways
        contenders["all"](job)
    rounds = [{name: contender(job) for name, contender in contenders.items()} for _ in range(arguments.repeats)]
    if arguments.exchange:
        contenders["all"].close()
    seconds = {name: [found[name]["seconds"] for found in rounds] for name in contenders}
    speeds = {name: ratios(seconds["stock"], seconds[name]) for name in contenders}
    ceiling = [arguments.ranks * speed for speed in speeds["ceiling"]]
    one = ratio(speeds["one"]) if "one" in speeds else ""
    cells = [ratio(ceiling), one, ratio(speeds["all"]), ratio(ratios(speeds["all"], ceiling))]
    stock, last = statistics.median(seconds["stock"]), rounds[-1]["all"]
    cells += [f"{last['sent'] / 2**20:.1f} MB", last["layout"]]
    return f"| {job['model']} | {stock:.2f} s | {' | '.join(cells)} |"


def weigh(arguments):
    """Peak memory above idle, without the weights."""
    print("| Model | Stock | The fullest rank | Share | Layout |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        contenders = [Contender(folder, arguments.limit, ranks, weighing=True) for ranks in (0, arguments.ranks)]
        try:
            for model in filter(PLAIN_VAES.__contains__, arguments.models):
                job = {"model": model, "steps": 0, "batch": 1, "cfg": 1.0, "weigh": True}
                stock, rank = (contender(job) for contender in contenders)
                sizes = " | ".join(f"{found['peak'] / 2**20:.0f} MB" for found in (stock, rank))
                print(f"| {model} | {sizes} | {rank['peak'] / stock['peak']:.2f} | {rank['layout']} |", flush=True)
        finally:
            for contender in contenders:
                contender.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=max(2, torch.cuda.device_count()))
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--models", nargs="+", choices=(*USUAL, *NAMED), default=USUAL)
    parser.add_argument("--steps", type=int, default=8 if CUDA else 4)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--guided", action="store_true")
    parser.add_argument("--wire", default="exact")
    parser.add_argument("--link-rate", type=float, default=0, help="bytes a second to slow shared memory down to")
    parser.add_argument("--exchange", type=float, help="slow it so that exchanging takes this part of a rank's work")
    parser.add_argument("--one-rank", action="store_true", help="also time a pool of one rank")
    parser.add_argument("--vae-memory", action="store_true", help="weigh the plain VAEs on CPU ranks, on Linux")
    parser.add_argument("--limit", type=float, default=180, help="seconds that one job may take")
    arguments = parser.parse_args()
    print(f"{processor()}, torch {torch.__version__}\n")
    if arguments.vae_memory:
        return weigh(arguments)
    speeds = f"Ceiling | 1 rank | {arguments.ranks} ranks | Share of the ceiling"
    print(f"| Model | Stock | {speeds} | Sent a step | Layout |")
    print("|---" * 8 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "stock": Contender(folder, arguments.limit),
            "all": Contender(folder, arguments.limit, ranks=arguments.ranks, rate=arguments.link_rate),
            "ceiling": Contender(folder, arguments.limit, copies=arguments.ranks),
        }
        if arguments.one_rank:
            contenders["one"] = Contender(folder, arguments.limit, ranks=1)
        try:
            for model in arguments.models:
                job = {"model": model, "steps": arguments.steps, "batch": arguments.batch, "wire": arguments.wire}
                print(row(contenders, job | {"cfg": 3.0 if arguments.guided else 1.0}, folder, arguments), flush=True)
        except TimeoutError:
            sys.exit(f"{model} did not finish in {arguments.limit:.0f} s. Leave it out, or raise --limit.")
        finally:
            for contender in contenders.values():
                contender.close()


if __name__ == "__main__":
    main()
