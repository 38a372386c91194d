"""What needs no exchange goes to different ranks: a batch, areas and context windows. And the other schemes."""

import importlib
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock

from bench import JOBS, compare, fresh, sample, split_on, with_lora
from comfy.nested_tensor import NestedTensor
from comfy_extras import nodes_context_windows, nodes_freelunch
from comfyui import ENGINE, difference
from zoo import CASES
from zoo.case import random

from .samplers import Residuals

edits, items = (importlib.import_module(f"stand ins.{name}") for name in ("edits", "items"))
AUTO = {"ulysses": 0, "cfg_parallel": "auto"}


def counted(model, run, ranks=2, **settings):
    found = compare(model, run, ranks, **AUTO | settings)
    return found | {"exchanges": sum(sum(stage.exchanges) for stage in ENGINE.report.stages)}


def batched(job, count=2):
    """The job with that many different latents."""
    latent = job.start()["samples"]
    streams = [random(count, *x.shape[1:], seed=7) for x in (latent.unbind() if latent.is_nested else [latent])]
    return replace(job, latent={"samples": NestedTensor(streams) if latent.is_nested else streams[0]})


def batch(name, cfg=1.0, count=2):
    job = batched(JOBS[name], count)
    return counted(job.load(), partial(job.sample, cfg=cfg))


def batch_of_prompts_masks_and_residuals():
    extra = JOBS["flux"].extra | {"control": Residuals(), "mask": random(2, 10, 14).sigmoid(), "mask_strength": 1.0}
    positive = [[random(2, 7, 32, seed=4), extra]]
    latent = batched(JOBS["flux"]).start()
    return counted(JOBS["flux"].load(), lambda model: sample(model, "flux", 1.0, positive=positive, latent=latent))


def batch_of_frames():
    case = CASES["SVD_img2vid"]
    return counted(case.load(), case.sample)


def mixed(name, count, cfg):
    case = batched(CASES[name], count)
    return counted(case.load(), partial(case.sample, cfg=cfg))


def areas():
    def area(seed, left):
        return [[prompt, extra | {"area": (10, 8, 0, left), "strength": 0.8}] for prompt, extra in text(seed)]

    text = JOBS["flux"].conditioning
    return counted(JOBS["flux"].load(), partial(sample, name="flux", cfg=1.0, positive=area(3, 0) + area(4, 6)))


def prompts_in_turn():
    (first,), (second,) = JOBS["flux"].conditioning(3), JOBS["flux"].conditioning(4)
    first[1]["end_percent"], second[1]["start_percent"] = 0.3, 0.31
    return counted(JOBS["flux"].load(), partial(sample, name="flux", cfg=1.0, positive=[first, second]))


def windows(frames):
    node = nodes_context_windows.ContextWindowsManualNode
    model = node.execute(JOBS["wan"].load(), 4, 1, "standard_static", 1, False, "pyramid", 2, False)[0]
    return counted(model, partial(sample, name="wan", cfg=1.0, latent={"samples": random(1, 16, frames, 6, 10)}))


def in_layout(layout, name, model=None, run=None):
    with ENGINE.timings.measuring(), mock.patch.object(ENGINE.timings, "learn"):
        ENGINE.timings.trial = layout
        return counted(model or JOBS[name].load(), run or JOBS[name].sample)


def in_turns(name):
    """Its exchanges show whether the blocks did take turns. The second job must give the first one's bits."""
    model, results = with_lora(fresh(name)), []

    def run(model):
        results.append(JOBS[name].sample(model, 1.0))
        return results[-1]

    found, _ = (in_layout("keys 2 in turns", name, model, run) for _ in range(2))
    turns = ENGINE.report.stages[0].layout.turns
    later = ENGINE.report.stages[0].exchanges[0]
    in_layout("keys 2", name, model, run), in_layout("keys 2", name, model, run)
    more = (later - ENGINE.report.stages[0].exchanges[0]) / found["shortcuts"]
    return found | {
        "more exchanges a block": more / (turns - 1),
        "cold against warm": difference(results[0], results[2]),
    }


def by_items(name, patch):
    """Guided, with a patch. The bytes are a warm job's, against those of the same with its tokens split."""

    def run(model):
        with ExitStack() as undo:
            return sample(patch(model, undo) or model, name)

    def sent(**settings):
        for _ in range(2):
            run(split_on(model, 2, **settings))
        return ENGINE.report.stages[0].bytes_sent[0]

    model = JOBS[name].load()
    found = counted(model, run) | {
        "effect": difference(run(model), sample(model, name)),
        "bytes": sent(**AUTO) / sent(),
    }
    return found | {"plain afterwards": counted(model, partial(sample, name=name))["layouts"]}


def _free_u(model, undo):
    return nodes_freelunch.FreeU_V2.execute(items.image_prompt(model, undo), 1.3, 1.4, 0.9, 0.2)[0]


_BATCHES = ("flux", "kontext", "qwen_edit", "z_image", "wan22_i2v", "ltx2", "flux2", "krea2", "sdxl", "anima")
SCENARIOS = {f"apart batch of {name}": partial(batch, name) for name in _BATCHES}
SCENARIOS |= {
    "apart batch of four, guided": partial(batch, "wan", 3.0, 4),
    "apart batch of prompts, masks and residuals": batch_of_prompts_masks_and_residuals,
    "apart areas": areas,
    "apart windows": partial(windows, 7),
    "split batch of frames": batch_of_frames,
    "split batch that the model mixes": partial(mixed, "Hunyuan3Dv2_1", 2, 1.0),
    "split batch that a later block mixes": partial(mixed, "SeedVR2", 2, 1.0),
    "split prompts that the model mixes": partial(mixed, "SeedVR2", 1, 3.0),
    "split prompts in turn": prompts_in_turn,
    "split odd window": partial(windows, 10),
    **{f"keys {name}": partial(in_layout, "keys 2", name) for name in ("flux", "ltx2", "minimax_h3")},
    **{f"turns {name}": partial(in_turns, name) for name in ("flux", "wan", "qwen", "z_image", "minimax_h3")},
    "items each prompt in its own way": partial(by_items, "wan", items.by_prompt),
    "items prompts mixed": partial(by_items, "wan", items.mixing_prompts),
    "items a kernel that tells the prompts apart": partial(by_items, "wan", items.kernel_by_prompt),
    "items FreeU and an image prompt": partial(by_items, "sdxl", _free_u),
    "items code that stays changed": partial(by_items, "sdxl", edits.torch_method),
    "narrow": lambda: counted(JOBS["flux"].load(), JOBS["flux"].sample, wire="8-bit"),
}
