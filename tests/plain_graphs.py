"""Tiny graphs that have no Lockstep node in them, for the switch."""

import itertools

import graphs
import numpy as np
from graphs import inputs_of
from safetensors.numpy import load_file

WAN, PAIR = "drop-in-wan2.1-text-to-video", "drop-in-wan2.2-image-to-video"
_seeds = itertools.count(1000)


def plain(name=WAN, **settings):
    """It saves the last sampler's latent, and has a seed that ComfyUI has not cached."""
    prompt = graphs.on_tiny_files(name)
    prompt = {key: node for key, node in prompt.items() if not node["class_type"].startswith(("Save", "LockstepPar"))}
    for node in prompt.values():
        if node["class_type"] == "LockstepLoadDiffusionModel":
            node["class_type"] = "UNETLoader"
            node["inputs"].pop("parallel")
    for inputs in inputs_of(prompt, "KSampler"):
        inputs |= {"seed" if "seed" in inputs else "noise_seed": next(_seeds)} | settings
    (decode,) = inputs_of(prompt, "VAEDecode")
    saving = {"samples": decode["samples"], "filename_prefix": "latent"}
    return prompt | {"save": {"class_type": "SaveLatent", "inputs": saving}}


def with_node_before_the_sampler(prompt, kind, title="", **inputs):
    (sampler,) = inputs_of(prompt, "KSampler")
    prompt[kind] = {"class_type": kind, "inputs": {"model": sampler["model"], **inputs}, "_meta": {"title": title}}
    sampler["model"] = [kind, 0]
    return prompt


def with_real_vae(prompt):
    samples = prompt["save"]["inputs"]["samples"]
    return prompt | {
        "real vae": {"class_type": "VAELoader", "inputs": {"vae_name": "wan vae 8.safetensors"}},
        "decode": {"class_type": "VAEDecode", "inputs": {"samples": samples, "vae": ["real vae", 0]}},
        "frames": {"class_type": "SaveImage", "inputs": {"images": ["decode", 0], "filename_prefix": "frames"}},
    }


def latent_file(server, job):
    event, details, _ = server.outcome(job)
    assert event == "execution_success", details
    (file,) = server.call(f"/history/{job}")[job]["outputs"]["save"]["latents"]
    return server.base / "output" / file["subfolder"] / file["filename"]


def latent(server, job):
    return load_file(latent_file(server, job))["latent_tensor"]


def difference(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()
