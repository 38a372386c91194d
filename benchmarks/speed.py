"""One rank, diffusers' own context parallelism and Lockstep, interleaved in one run.

    python benchmarks/speed.py [--ranks 2] [--repeats 5] [--models flux small ...] [--links loopback slow]

On CPU ranks (one thread each) the models are mid-size; on GPUs they have their full width. Weights are random and
there are six blocks. The slow link is loopback throttled inside a network namespace, which needs Linux and root.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DIFFUSERS_VERBOSITY": "error"}
os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import diffusers
import stock
import tiny
import torch
from comfyui_lockstep import Engine, Parallel, Pipeline, generate

CUDA = torch.cuda.is_available()
THROTTLE = "ip link set lo up && tc qdisc add dev lo root tbf rate 500mbit burst 256kb latency 2s"
ROPE = {"attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}


def pick(mid, full):
    return full if CUDA else mid


def square(mid, full):
    return dict.fromkeys(("width", "height"), pick(mid, full))


def wan():
    heads = pick(6, 40)
    sizes = {"num_attention_heads": heads, "attention_head_dim": 128, "ffn_dim": pick(2048, 13824), "num_layers": 6}
    return tiny.wan(diffusers.ChronoEditPipeline, 36, vision=True, **sizes)


def z_image():
    heads = pick(6, 30)
    return tiny.z_image(
        dim=128 * heads, n_heads=heads, n_kv_heads=heads, n_layers=4, n_refiner_layers=1, axes_dims=[32, 48, 48]
    )


# name: (builder, settings)
MODELS = {
    "flux": (
        lambda: tiny.flux(text=pick(77, 512), num_single_layers=4, num_attention_heads=pick(6, 24), **ROPE),
        square(528, 1008),
    ),
    "small": (
        lambda: tiny.flux(num_layers=6, num_single_layers=12, num_attention_heads=2, **ROPE),
        square(272, 272) | {"steps": 4},
    ),
    "qwen": (lambda: tiny.qwen(num_layers=6, num_attention_heads=pick(6, 24), **ROPE), square(528, 1328)),
    "z_image": (z_image, square(528, 1024)),
    "chronoedit": (wan, {"width": pick(400, 1280), "height": pick(368, 720), "images": 1}),
    "ltx2": (
        lambda: tiny.ltx(heads=pick(6, 32), width=128, layers=6),
        {"width": pick(352, 768), "height": pick(352, 512), "frames": pick(65, 121)},
    ),
}


class Peer:
    def __init__(self, ranks, scratch):
        command = [sys.executable, Path(__file__).with_name("peer.py"), scratch / f"store {ranks} {os.getpid()}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        self.processes = [
            subprocess.Popen(command, env=os.environ | {"RANK": str(rank), "WORLD_SIZE": str(ranks)}, **pipes)
            for rank in range(ranks)
        ]

    def __call__(self, folder, settings):
        for process in self.processes:
            print(json.dumps([str(folder), settings]), file=process.stdin, flush=True)
        return [json.loads(process.stdout.readline()) for process in self.processes][0]  # noqa: RUF015

    def close(self):
        for process in self.processes:
            process.kill()


def lockstep(engine, ranks, **config):
    parallel = Parallel(",".join(f"cuda:{rank}" if CUDA else "cpu" for rank in range(ranks)), **config)

    def run(folder, settings):
        start, images = time.perf_counter(), [stock.picture(64, 64)] * settings["images"]
        # A new prompt each time, so that no cached embedding flatters the whole job's time.
        prompt = f"{time.monotonic_ns() % 10**5:05}"
        report = generate(
            Pipeline(str(folder), parallel=parallel), prompt, engine=engine, **settings | {"images": images}
        ).report
        layout = report.stages[0].layout
        return {
            "job": time.perf_counter() - start,
            "steps": report.seconds["sample"],
            "layout": f"{layout}, {layout.chunks} group(s)",
        }

    return run


def compare(contenders, folder, settings, repeats):
    """Each one's times, after a first round that warms up. One that fails gives its error."""
    found = {name: [] for name in contenders}
    for turn in range(repeats + 1):
        for name, run in contenders.items():
            if not isinstance(found[name], str):
                answer = run(folder, settings)
                found[name] = answer.get("error") or found[name] + [answer] * bool(turn)
    return found


def median(runs, key="steps"):
    return statistics.median(run[key] for run in runs)


def row(link, model, guided, found):
    def cell(name):
        if isinstance(runs := found.get(name, "n/a"), str):
            return "cannot run" if name in found else runs
        times = [run["steps"] for run in runs]
        return f"{median(found['one rank']) / median(runs):.2f}× ±{50 * (max(times) - min(times)) / median(runs):.0f}%"

    cells = [cell(name) for name in ("diffusers", "auto", "ulysses", "ring", "cfg")]
    one, chosen = f"{median(found['one rank']):.2f} s", found["auto"][-1]["layout"]
    return f"| {link} | {model} | {'yes' if guided else 'no'} | {one} | {' | '.join(cells)} | {chosen} |"


def measure(arguments, link, scratch):
    ranks, peers = arguments.ranks, [Peer(1, scratch), Peer(arguments.ranks, scratch)]
    try:
        with Engine() as single, Engine() as engine:
            for model in (model for model in arguments.models if link == "loopback" or model != "small"):
                for guided in (False, True)[: 1 + (model != "small")]:
                    settings = {"steps": pick(1, 8), "images": 0, "cfg": 1.0 + 2 * guided} | MODELS[model][1]
                    contenders = {"one rank": peers[0], "diffusers": peers[1], "auto": lockstep(engine, ranks)}
                    contenders["ulysses"] = lockstep(engine, ranks, ulysses=ranks, cfg_parallel="off")
                    contenders["ring"] = lockstep(engine, ranks, ring=ranks, cfg_parallel="off")
                    if guided and ranks % 2 == 0:
                        contenders["cfg"] = lockstep(engine, ranks, cfg_parallel="on")
                    found = compare(contenders, scratch / model, settings, arguments.repeats)
                    print(row(link, model, guided, found), flush=True)
                    if isinstance(found["diffusers"], str) and not guided:
                        print(f"diffusers on {model}: {found['diffusers']}", file=sys.stderr)
            if link == "loopback" and "flux" in arguments.models:
                settings = {"steps": pick(4, 28), "images": 0, "cfg": 1.0} | MODELS["flux"][1]
                found = compare(
                    {"stock": peers[0], "pool": lockstep(single, 1)}, scratch / "flux", settings, arguments.repeats
                )
                ratio = median(found["pool"], "job") / median(found["stock"], "job")
                print(f"A whole FLUX job on one rank through the pool: {ratio:.3f}× the stock time", file=sys.stderr)
    finally:
        for peer in peers:
            peer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=max(2, torch.cuda.device_count()))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--links", nargs="+", choices=("loopback", "slow"), default=["loopback", *["slow"] * (not CUDA)]
    )
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return measure(arguments, "slow", arguments.inside)
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.models:
            torch.manual_seed(0)
            pipe = MODELS[model][0]()
            if "shift_terminal" in pipe.scheduler.config:  # with it, the stock schedule of one step is NaN
                pipe.scheduler.register_to_config(shift_terminal=None)
            tiny.save(pipe, Path(scratch) / model)
        print("| Link | Model | Guided | One rank | diffusers | auto | Ulysses | Ring | CFG | auto chose |")
        print("|---" * 10 + "|", flush=True)
        if "loopback" in arguments.links:
            measure(arguments, "loopback", Path(scratch))
        if "slow" in arguments.links:
            again = [sys.executable, __file__, *sys.argv[1:], "--inside", scratch]
            if subprocess.run(["unshare", "-n", "sh", "-c", f'{THROTTLE} && exec "$@"', "sh", *again]).returncode:
                sys.exit("The slow link was not measured. It needs Linux, root and iproute2.")


if __name__ == "__main__":
    main()
