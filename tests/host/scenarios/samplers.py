"""Stock samplers and guiders, and each input of Parallel Config, on two ranks."""

from functools import partial
from itertools import pairwise

import comfy.controlnet
import comfy.samplers
import torch
from bench import JOBS, compare, core, how_it_ran, sample, save, text, third_party, with_lora
from comfy_extras import nodes_cfg, nodes_custom_sampler, nodes_lt, nodes_torch_compile
from comfyui import ENGINE, difference, spread
from zoo import CASES
from zoo.case import random

import nodes


def _prompts(name):
    return JOBS[name].conditioning(1), JOBS[name].conditioning(2)


def advanced(model):
    arguments = (5, 4, 3.0, "dpmpp_2m", "simple", *_prompts("flux"))
    first = nodes.KSamplerAdvanced().sample(model, "enable", *arguments, JOBS["flux"].start(), 0, 2, "enable")[0]
    return nodes.KSamplerAdvanced().sample(model, "disable", *arguments, first, 2, 4, "disable")[0]


def custom(model, cfg=3.0):
    custom = nodes_custom_sampler
    guider = custom.CFGGuider.execute(model, *_prompts("ltx2"), cfg)[0]
    noise, sampler = custom.RandomNoise.execute(3)[0], custom.KSamplerSelect.execute("euler_ancestral")[0]
    sigmas = torch.tensor([0.909375, 0.725, 0.421875, 0.0])
    return custom.SamplerCustomAdvanced.execute(noise, guider, sampler, sigmas, JOBS["ltx2"].start())[0]


def own_sampler(model):
    """As a third party would write one, with two evaluations a step."""

    def midpoint(denoise, x, sigmas, extra_args=None, **_):
        for sigma, following in pairwise(sigmas):
            middle = (sigma + following) / 2
            half = x + (middle - sigma) * (x - denoise(x, sigma[None], **extra_args)) / sigma
            x = x + (following - sigma) * (half - denoise(half, middle[None], **extra_args)) / middle
        return x

    arguments = (*_prompts("flux"), comfy.samplers.KSAMPLER(midpoint), torch.tensor([1, 0.6, 0]), JOBS["flux"].start())
    return nodes_custom_sampler.SamplerCustom.execute(model, True, 1, 3.0, *arguments)[0]


def image_to_image(model):
    return nodes.KSampler().sample(model, 1, 2, 3.0, "euler", "simple", *_prompts("flux"), JOBS["flux"].start(), 0.6)[0]


def masked(model):
    return sample(model, "flux", latent=JOBS["flux"].start() | {"noise_mask": (random(1, 1, 10, 14) > 0).float()})


def text_mask(model):
    return sample(model, "qwen", positive=text(7, 0, attention_mask=torch.tensor([[1, 1, 1, 1, 0, 0, 0]])))


class Residuals(comfy.controlnet.ControlBase):
    def get_control(self, x, t, cond, *_):
        first, second = (x.mean() + t.mean() * random(len(x), 35, 256, seed=seed).to(x) for seed in (1, 2))
        return {"input": [None, first], "output": [second]}

    def copy(self):
        return self


def controlled(model, name):
    positive = [[prompt, extra | {"control": Residuals()}] for prompt, extra in JOBS[name].conditioning(1)]
    return sample(model, name, positive=positive)


def diffusers_named_lora(model):
    layers = {"transformer_blocks.1.attn.to_k": 256, "single_transformer_blocks.0.proj_mlp": 1024}
    tensors = {f"transformer.{name}.lora_A.weight": random(4, 256) / 16 for name in layers}
    tensors |= {f"transformer.{name}.lora_B.weight": 0.3 * random(rows, 4) for name, rows in layers.items()}
    return sample(nodes.LoraLoaderModelOnly().load_lora_model_only(model, save("named", tensors), 1.0)[0], "flux")


def stacked(model):
    return sample(with_lora(with_lora(model, -0.4), 1.3, seed=50), "flux")


def ltx_guidance(model):
    model = nodes_lt.LTXVSpatioTemporalGuidance.execute(model, 1.0, "1", 0.0, 1.0)[0]
    return sample(nodes_lt.LTXVModalityGuidance.execute(model, 2.0, 0.0, 1.0)[0], "ltx2")


def with_an_object_in_the_options(model):
    """As RES4LYF's samplers leave there. Each rank has it at another address."""
    model = model.clone()
    model.model_options["transformer_options"]["helper"] = third_party.Plain()
    return sample(model, "wan", cfg=1.0, steps=30)


def on_two(run, name="flux", **settings):
    return compare(JOBS[name].load(), run, 2, **settings)


def blocks_entered_by_another_method():
    case = CASES["WAN_Animate2"]
    return compare(with_lora(case.load()), case.sample, 2, weights="shard")


def compiled(backend, patch=lambda model: model):
    """Against the model as it is without the compiler."""
    model = patch(core("wan"))
    found = sample(spread(nodes_torch_compile.TorchCompileModel.execute(model, backend)[0], 2, ulysses=2), "wan")
    return how_it_ran() | {"difference": difference(found, sample(model, "wan"))}


_BRANCHES_APART = {"ulysses": 1, "cfg_parallel": "on"}
_STOCK = {
    "KSamplerAdvanced": partial(on_two, advanced, **_BRANCHES_APART),
    "SamplerCustomAdvanced": partial(on_two, custom, "ltx2", **_BRANCHES_APART),
    "a third party's sampler": partial(on_two, own_sampler, **_BRANCHES_APART),
    "image to image": partial(on_two, image_to_image),
    "noise mask": partial(on_two, masked),
    "text mask": partial(on_two, text_mask, "qwen"),
    "CFGNorm": partial(on_two, lambda model: sample(nodes_cfg.CFGNorm.execute(model, 1.0)[0], "flux")),
    "FLUX ControlNet": partial(on_two, partial(controlled, name="kontext")),
    "Qwen ControlNet": partial(on_two, partial(controlled, name="qwen_edit_2511"), "qwen_edit_2511"),
    "LoRA with diffusers' names": partial(on_two, diffusers_named_lora),
    "stacked LoRAs": partial(on_two, stacked),
    "LTX-2 guidance": partial(on_two, ltx_guidance, "ltx2", ulysses=0, cfg_parallel="auto"),
    "an object in the options": partial(on_two, with_an_object_in_the_options, "wan"),
    "ring": partial(on_two, stacked, ulysses=1, ring=2),
    "shard": partial(on_two, stacked, weights="shard"),
    "shard with branches apart": partial(on_two, stacked, weights="shard", **_BRANCHES_APART),
    "shard outside the blocks' forward": blocks_entered_by_another_method,
    "offload": partial(on_two, stacked, weights="offload"),
    "memory_gb": partial(on_two, stacked, memory_gb=0.005),
    "attention sdpa": partial(on_two, stacked, attention="sdpa"),
}


def layouts():
    """The stock two-stage graph: guided, then unguided."""
    model, found = spread(core("ltx2"), 2, cfg_parallel="on"), []
    for cfg in (3.0, 1.0):
        custom(model, cfg)
        found += [[str(stage.layout), stage.forwards] for stage in ENGINE.report.stages]
    return found


def step_cache():
    found = {}
    for threshold in (1e-6, 1.0):
        facts = compare(core("flux"), partial(sample, name="flux", cfg=1.0, steps=8), 2, step_cache=threshold)
        found[str(threshold)] = [facts["difference"], ENGINE.report.stages[0].skipped]
    return found


SCENARIOS = {f"stock {name}": run for name, run in _STOCK.items()} | {"layouts": layouts, "step cache": step_cache}
SCENARIOS |= {
    "compiled by TorchCompileModel": partial(compiled, "inductor"),
    "compiled with a patch": partial(compiled, "eager", third_party.sharper_attention),
    "compiled by the config": partial(on_two, partial(sample, name="wan"), "wan", compile=True),
}
