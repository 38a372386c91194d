"""Seeded mixed jobs of both routes in one real ComfyUI. LOCKSTEP_SOAK_JOBS sets how many."""

import copy
import os
import random
import subprocess
import time
from collections import Counter

import numpy as np
import PIL.Image
import psutil
import pytest
import stock
import torch
from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON, needs_comfy
from comfy_server import serve, until
from graphs import ROOT, inputs_of
from plain_graphs import PAIR, difference, latent, plain, with_node_before_the_sampler
from safetensors.torch import save_file
from visitor import demo

pytestmark = [pytest.mark.host, needs_comfy, pytest.mark.long]

JOBS = int(os.environ.get("LOCKSTEP_SOAK_JOBS", "24"))
LINKS = ("shared", "gloo")
CONFIGS = [{}, {"ulysses": 2}, {"ring": 2}, {"weights": "shard"}, {"weights": "offload"}]
SKIP = {
    "double_layers": "1",
    "single_layers": "",
    "scale": 2,
    "start_percent": 0,
    "end_percent": 1,
    "rescaling_scale": 0,
}
MB = 2**20


def write_files(base):
    files, loras = base / "models/diffusion_models", base / "models/loras"
    for folder in (files, loras, base / "input"):
        folder.mkdir(parents=True)
    stock.picture(200, 88).save(base / "input" / "example.png")
    subprocess.run([COMFYUI_PYTHON, ROOT / "tests/host/core_files.py", files], cwd=COMFYUI_DIR, check=True)
    layer = "diffusion_model.blocks.0.self_attn.v"
    lora = {f"{layer}.lora_A.weight": torch.eye(4, 256), f"{layer}.lora_B.weight": torch.eye(256, 4)}
    save_file(lora, loras / "style.safetensors")
    (files / "cut.safetensors").write_bytes((files / "wan.safetensors").read_bytes()[:100_000])
    (loras / "cut.safetensors").write_bytes((loras / "style.safetensors").read_bytes()[:200])


def drop_in_prompts():
    def patched(kind, **inputs):
        return with_node_before_the_sampler(plain(), kind, **inputs)

    batch = plain(cfg=1.0)
    inputs_of(batch, "Empty")[0]["batch_size"] = 2
    return [
        *(plain(), plain(cfg=1.0), batch, plain(PAIR), plain("drop-in-flux1-dev")),
        patched("LoraLoaderModelOnly", lora_name="style.safetensors", strength_model=0.8),
        patched("SkipLayerGuidanceDiT", **SKIP),
        patched("NAGuidance", nag_scale=5, nag_alpha=0.5, nag_tau=1.5),
        patched("LockedPatch"),
    ]


def bad_prompts():
    model, pipeline = plain(), demo()
    inputs_of(model, "UNETLoader")[0]["unet_name"] = "cut.safetensors"
    (sampler,) = inputs_of(pipeline, "Sampler")
    inputs = {"pipeline": sampler["pipeline"], "lora_name": "cut.safetensors", "strength": 1}
    pipeline["lora"], sampler["pipeline"] = {"class_type": "LockstepLoadLora", "inputs": inputs}, ["lora", 0]
    return [model, pipeline]


class Soak:
    def __init__(self, server):
        self.server, self.chance, self.seen = server, random.Random(2026), Counter()
        self.process = psutil.Process(server.pid)
        self.drop_in = [(prompt, latent(server, server.queue(prompt))) for prompt in drop_in_prompts()]
        cached = with_node_before_the_sampler(plain(steps=30), "StandInCache")
        self.long_jobs = [
            (job, latent(server, server.queue(job))) for job in (plain(steps=30), plain(steps=40, cfg=1.0), cached)
        ]
        self.pipeline = demo(steps=4)
        alone = copy.deepcopy(self.pipeline)
        inputs_of(alone, "ParallelConfig")[0]["devices"] = "cpu"
        self.picture = self.pixels(server.queue(alone))

    def pixels(self, job):
        event, details, files = self.server.outcome(job)
        assert event == "execution_success", details
        return np.array(PIL.Image.open(files[0]), int)

    def queue(self, prompt, link, **changes):
        """With a random config, and past ComfyUI's cache."""
        prompt, config = copy.deepcopy(prompt), self.chance.choice(CONFIGS) | {"transport": link}
        settings = {"enabled": True, "ulysses": 0, "ring": 0, "weights": "auto"} | config
        assert "error" not in self.server.call("/lockstep/settings", settings)
        self.server.wait_for_start()
        for inputs in inputs_of(prompt, "ParallelConfig"):
            inputs |= config
        for inputs in inputs_of(prompt, "Sampler"):
            inputs |= {"unread": self.chance.random()} | changes
        return self.server.queue(prompt)

    def run(self, kind, link):
        server, chance = self.server, self.chance
        if kind == "drop-in":
            prompt, expected = chance.choice(self.drop_in)
            assert difference(latent(server, job := self.queue(prompt, link)), expected) < 1e-4
            assert server.runs(job)
        elif kind == "pipeline":
            assert np.abs(self.pixels(self.queue(self.pipeline, link)) - self.picture).max() <= 1
        elif kind == "bad":
            assert server.outcome(self.queue(chance.choice(bad_prompts()), link))[0] == "execution_error"
        elif kind in ("kill", "stall"):
            self.lose_a_worker(kind, link)
        else:
            prompts = [self.pipeline] if kind == "kill a pipeline" else [plain(sampler_name="euler"), self.pipeline]
            job = self.queue(chance.choice(prompts), link, steps=1000)
            until(lambda: server.runs(job) and (server.status()["progress"] or {}).get("phase") == "sample")
            time.sleep(chance.random() / 5)
            if kind == "cancel":
                server.call("/interrupt", {})
            else:
                chance.choice(self.process.children()).kill()
            assert server.outcome(job)[0] == ("execution_interrupted" if kind == "cancel" else "execution_error")
        self.seen[kind] += 1

    def lose_a_worker(self, kind, link):
        """At any moment of a job of the switch's, from before its start to its end."""
        server, chance = self.server, self.chance
        self.run("drop-in", link)
        prompt, expected = chance.choice(self.long_jobs)
        worker, job = chance.choice(self.process.children()), self.queue(prompt, link)
        time.sleep(chance.uniform(0, 1.5))
        worker.kill() if kind == "kill" else worker.suspend()
        assert difference(latent(server, job), expected) < 1e-4
        self.seen["fell back"] += any(run["notes"] for run in server.runs(job))
        server.call("/lockstep/stop", {})

    def workers_use(self):
        """Workers that are starting have not imported torch yet, and their growth is no leak."""
        found = [(child.num_fds(), child.memory_info().rss // MB) for child in self.process.children()]
        return [] if self.server.status()["state"] == "starting" else found

    def use(self):
        """The server's own, with no pool."""
        self.server.call("/lockstep/stop", {})
        time.sleep(1)
        process = self.process
        return process.num_fds(), process.num_threads(), len(process.children()), process.memory_info().rss // MB


def test_soak_in_comfyui(tmp_path):
    write_files(tmp_path)
    with serve(tmp_path, LOCKSTEP_DEADLINE_SCALE="0.2") as server:
        soak, workers = Soak(server), []
        soak.run("drop-in", LINKS[0])
        before = soak.use()
        for link in LINKS:
            count = JOBS // len(LINKS)
            kinds = ["kill"] * (1 + count // 25) + ["stall", "kill a pipeline"] * (1 + count // 80)
            kinds += ["cancel", "bad"] * (1 + count // 10)
            kinds += soak.chance.choices(["drop-in", "pipeline"], [5, 1], k=count - len(kinds))
            soak.chance.shuffle(kinds)
            for kind in kinds:
                soak.run(kind, link)
                if kind == "drop-in":
                    workers += soak.workers_use()
        after = soak.use()
    fds, sizes = zip(*workers, strict=True)
    print(soak.seen, before, after, "in a worker:", max(fds), min(sizes), max(sizes))
    assert soak.seen["fell back"] > 0
    assert after[0] <= before[0] + 2, "the last request's socket may still be open"
    assert after[1] <= before[1] + 4, "asyncio keeps a few threads"
    assert after[2] == 0
    assert after[3] < before[3] + 200
    assert max(fds) < 80
    assert max(sizes) < min(sizes) + 400
