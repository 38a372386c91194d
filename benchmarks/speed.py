"""One rank, diffusers' own context parallelism and Lockstep, interleaved in one run.

    python benchmarks/speed.py [--ranks 2] [--repeats 7] [--models flux small ...] [--links loopback slow] [--layouts]

On CPU ranks (one thread each) the models are mid-size; on GPUs they have their full width. Weights are random and
blocks are few. The slow link is loopback throttled inside a network namespace, which needs Linux and root. The
link through shared memory is slowed to the same rate. The variable TRANSPORT sets Parallel Config's transport.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DIFFUSERS_VERBOSITY": "error"}
os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
os.environ["USE_HUB_KERNELS"] = "0"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import diffusers
import figures
import stock
import tiny
import torch
from comfyui_lockstep import Engine, Parallel, Pipeline
from denoise import denoise

CUDA = torch.cuda.is_available()
THROTTLE = "ip link set lo up && tc qdisc add dev lo root tbf rate 500mbit burst 256kb latency 2s"
ROPE = {"attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}


def pick(mid, full):
    return full if CUDA else mid


def square(mid, full):
    return dict.fromkeys(("width", "height"), pick(mid, full))


def wan():
    heads = pick(6, 40)
    sizes = {"num_attention_heads": heads, "attention_head_dim": 128, "ffn_dim": pick(2048, 13824), "num_layers": 3}
    return tiny.wan(diffusers.ChronoEditPipeline, 36, vision=True, **sizes)


def z_image():
    heads = pick(6, 30)
    return tiny.z_image(
        dim=128 * heads, n_heads=heads, n_kv_heads=heads, n_layers=2, n_refiner_layers=1, axes_dims=[32, 48, 48]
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
    "qwen": (lambda: tiny.qwen(num_layers=3, num_attention_heads=pick(6, 24), **ROPE), square(528, 1328)),
    "z_image": (z_image, square(528, 1024)),
    "chronoedit": (wan, {"width": pick(400, 1280), "height": pick(368, 720), "images": 1}),
    "ltx2": (
        lambda: tiny.ltx(heads=pick(6, 32), width=128, layers=3),
        {"width": pick(352, 768), "height": pick(352, 512), "frames": pick(65, 121)},
    ),
}

GUIDED, BATCH = {"guided": {"cfg": 3.0}}, {"batch of 2": {"batch_size": 2}}
MORE_JOBS = {"flux": GUIDED | BATCH, "qwen": GUIDED | BATCH, "z_image": GUIDED, "chronoedit": GUIDED, "ltx2": GUIDED}


class Peer:
    def __init__(self, ranks, scratch, apart=False):
        """With `apart`, each process runs the whole job by itself."""
        command = [sys.executable, Path(__file__).with_name("peer.py"), scratch / f"store {ranks} {os.getpid()}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        self.processes = [
            subprocess.Popen(
                command, env=os.environ | {"RANK": str(rank), "WORLD_SIZE": str(1 if apart else ranks)}, **pipes
            )
            for rank in range(ranks)
        ]

    def __call__(self, folder, settings):
        for process in self.processes:
            print(json.dumps([str(folder), settings]), file=process.stdin, flush=True)
        answers = [json.loads(process.stdout.readline()) for process in self.processes]
        return max(answers, key=lambda answer: answer.get("steps", float("inf")))

    def close(self):
        for process in self.processes:
            process.kill()


def lockstep(engine, ranks, **config):
    config["transport"] = os.environ.get("TRANSPORT", "auto")
    parallel = Parallel(",".join(f"cuda:{rank}" if CUDA else "cpu" for rank in range(ranks)), **config)

    def run(folder, settings):
        images = [stock.picture(64, 64)] * settings["images"]
        pipeline, settings = Pipeline(str(folder), parallel=parallel), settings | {"images": images}
        report = denoise(pipeline, "a fox", engine, **settings)
        (stage,) = report.stages
        return {
            "steps": stage.step_seconds * settings["steps"],
            "layout": figures.short(stage.layout),
            "sent": max(stage.bytes_sent) / settings["steps"],
        }

    return run


def compare(contenders, folder, settings, rounds):
    """Each one's answers, round by round. One that fails gives its error."""
    found = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            if not isinstance(found[name], str):
                answer = run(folder, settings)
                found[name] = answer.get("error") or [*found[name], answer]
    return found


def ratio(above, below, factor=1):
    return figures.ratio([factor * a["steps"] / b["steps"] for a, b in zip(above, below, strict=True)])


def row(found, ranks):
    def cell(name):
        if isinstance(runs := found.get(name, ""), str):
            return "fails" if runs else ""
        return ratio(found["one rank"], runs, factor=ranks if name == "ceiling" else 1)

    one, last = statistics.median(run["steps"] for run in found["one rank"]), found["auto"][-1]
    share = ratio(found["ceiling"], found["auto"], factor=1 / ranks) if "ceiling" in found else ""
    cells = [f"{one:.2f} s", *map(cell, ("ceiling", "diffusers", "auto")), share, f"{last['sent'] / 2**20:.1f} MB"]
    return " | ".join([*cells, last["layout"], *(cell(name) for name in ("ulysses", "ring") if name in found)])


def measure(arguments, link, scratch):
    ranks, repeats = arguments.ranks, arguments.repeats
    alone, diffusers_own, apart = peers = Peer(1, scratch), Peer(ranks, scratch), Peer(ranks, scratch, apart=True)
    os.environ["LOCKSTEP_TIMINGS"] = str(scratch / f"timings {link}.json")
    try:
        with Engine() as engine:
            contenders = {"one rank": alone, "auto": lockstep(engine, ranks)}
            contenders |= {"ceiling": apart} if link == "loopback" else {}
            for name in ("ulysses", "ring") if arguments.layouts else ():
                contenders[name] = lockstep(engine, ranks, cfg_parallel="off", **{name: ranks})
            for model in (model for model in arguments.models if link == "loopback" or model != "small"):
                folder, settings = scratch / model, {"steps": pick(1, 8), "images": 0, "cfg": 1.0} | MODELS[model][1]
                unguided = contenders | {"diffusers": diffusers_own}
                if isinstance(error := compare(unguided, folder, settings, 1)["diffusers"], str):  # to warm up
                    print(f"diffusers on {model}: {error}", file=sys.stderr)
                jobs = {"unguided": {}} | (MORE_JOBS.get(model, {}) if link == "loopback" else {})
                for job, changes in jobs.items():
                    found = compare(contenders if changes else unguided, folder, settings | changes, repeats)
                    print(f"| {link} | {model} | {job} | {row(found, ranks)} |", flush=True)
    finally:
        for peer in peers:
            peer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=max(2, torch.cuda.device_count()))
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--links", nargs="+", choices=("loopback", "slow"), default=["loopback", *["slow"] * (not CUDA)]
    )
    parser.add_argument("--layouts", action="store_true", help="also time Ulysses and ring")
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
        columns = ["Link", "Model", "Job", "One rank", "Ceiling", "diffusers", "auto", "Share of the ceiling"]
        columns += ["Sent a step", "auto chose", *(["Ulysses", "Ring"] if arguments.layouts else [])]
        print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
        if "loopback" in arguments.links:
            measure(arguments, "loopback", Path(scratch))
        if "slow" in arguments.links:
            again = [sys.executable, __file__, *sys.argv[1:], "--inside", scratch]
            os.environ["LOCKSTEP_LINK_RATE"] = str(500e6 / 8 / 2)  # loopback's two directions share its rate
            if subprocess.run(["unshare", "-n", "sh", "-c", f'{THROTTLE} && exec "$@"', "sh", *again]).returncode:
                sys.exit("The slow link was not measured. It needs Linux, root and iproute2.")


if __name__ == "__main__":
    main()
