"""The stock diffusers pipeline as the speed benchmark's peer: alone, or with its own `ulysses_anything`.

Reads one JSON job a line, and rank 0 answers with its times.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import stock
from diffusers import ContextParallelConfig

RANK, SIZE, CUDA = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.cuda.is_available()


def work_around_the_cpu():
    """diffusers assumes an accelerator, and an all_gather that takes uneven parts."""
    torch.accelerator.device_count = lambda: 1
    torch._C._get_accelerator = lambda: torch.device("cpu")
    all_gather = dist.all_gather

    def padded(parts, tensor, group=None):
        longest = max(part.numel() for part in parts)
        flat = [tensor.new_empty(longest) for _ in parts]
        all_gather(flat, torch.nn.functional.pad(tensor.flatten(), (0, longest - tensor.numel())), group)
        for part, received in zip(parts, flat, strict=True):
            part.copy_(received[: part.numel()].view_as(part))

    dist.all_gather = padded


def now():
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def load(folder):
    pipe = stock.load(folder)
    if CUDA:
        pipe.to(f"cuda:{RANK}", torch.bfloat16)
    if SIZE > 1:
        pipe.transformer.enable_parallelism(config=ContextParallelConfig(ulysses_degree=SIZE, ulysses_anything=True))
    return pipe


class Denoised(Exception):
    pass


def run(pipe, folder, settings):
    marks = []
    if SIZE > 1:
        dist.barrier()

    def first_forward(*_):
        if not marks:
            if SIZE > 1:
                dist.barrier()  # so that no rank's slow text encoder counts as denoising
            marks.append(now())

    def before_decode(*_):
        raise Denoised

    with (
        contextlib.suppress(Denoised),
        pipe.vae.decoder.register_forward_pre_hook(before_decode),
        pipe.transformer.register_forward_pre_hook(first_forward),
        pipe.transformer.register_forward_hook(lambda *_: marks.append(now())),
    ):
        stock.run(folder, "a fox", pipe=pipe, **settings | {"images": [stock.picture(64, 64)] * settings["images"]})
    return {"steps": marks[-1] - marks[0]}


if __name__ == "__main__":
    answers, sys.stdout, loaded = sys.stdout, sys.stderr, {}
    if CUDA:
        torch.cuda.set_device(RANK)
    if SIZE > 1:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if CUDA else "cpu:gloo", f"file://{sys.argv[1]}", rank=RANK, world_size=SIZE
        )
        if not CUDA:
            work_around_the_cpu()
    for line in sys.stdin:
        folder, settings = json.loads(line)
        try:
            loaded = {folder: loaded.get(folder) or load(folder)}
            answer = run(loaded[folder], Path(folder), settings)
        except (ValueError, RuntimeError, AssertionError) as error:
            answer = {"error": f"{type(error).__name__}: {str(error).splitlines()[0][:150]}"}
        print(json.dumps(answer), file=answers, flush=True)
