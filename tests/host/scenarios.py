"""Runs the drop-in scenarios inside ComfyUI's Python, and writes what each gave to FOLDER/results.json.

    python scenarios.py FOLDER [PART_OF_A_NAME]

test_dropin.py judges them. They are ordered by rank count, so that each pool starts once.
"""

import json
import sys
import traceback
from functools import cache, partial
from itertools import pairwise

import bench
import core_files
from bench import ENGINE, JOBS, core, difference, lora_file, ours, random, sample, text, with_lora

# isort: split
import comfy.controlnet
import comfy.hooks
import comfy.model_management
import comfy.patcher_extension
import comfy.utils
import torch
from comfy_extras import nodes_cfg, nodes_custom_sampler, nodes_easycache, nodes_lt, nodes_rope, nodes_slg

import nodes


@cache
def expected(name, lora):
    file = JOBS[name]["file"]
    return sample(with_lora(core(file), lora_file(file), 0.7) if lora else core(file), name)


def matches(name, ranks):
    """Plain, with a LoRA, and plain again."""
    file = JOBS[name]["file"]
    model = ours(file, ranks)
    plain = sample(model, name)
    patched = sample(with_lora(model, lora_file(file), 0.7), name)
    return {
        "plain": difference(plain, expected(name, False)),
        "lora": difference(patched, expected(name, True)),
        "lora_effect": difference(expected(name, True), expected(name, False)),
        "restored": difference(sample(model, name), plain),
    }


def both(run, file="flux", **settings):
    return difference(run(ours(file, 2, **settings)), run(core(file)))


def advanced(model):
    j = JOBS["flux"]
    arguments = (5, 4, 3.0, "dpmpp_2m", "simple", j["positive"], j["negative"])
    first = nodes.KSamplerAdvanced().sample(model, "enable", *arguments, j["latent"], 0, 2, "enable")[0]
    return bench.streams(nodes.KSamplerAdvanced().sample(model, "disable", *arguments, first, 2, 4, "disable")[0])


def custom(model, name, cfg):
    j, custom = JOBS[name], nodes_custom_sampler
    guider = custom.CFGGuider.execute(model, j["positive"], j["negative"], cfg)[0]
    noise, sampler = custom.RandomNoise.execute(3)[0], custom.KSamplerSelect.execute("euler_ancestral")[0]
    sigmas = torch.tensor([0.909375, 0.725, 0.421875, 0.0])
    return bench.streams(custom.SamplerCustomAdvanced.execute(noise, guider, sampler, sigmas, j["latent"])[0])


def own_sampler(model):
    """As a third party would write one, with two evaluations a step."""

    def midpoint(denoise, x, sigmas, extra_args=None, **_):
        for sigma, following in pairwise(sigmas):
            middle = (sigma + following) / 2
            half = x + (middle - sigma) * (x - denoise(x, sigma[None], **extra_args)) / sigma
            x = x + (following - sigma) * (half - denoise(half, middle[None], **extra_args)) / middle
        return x

    j, sampler = JOBS["flux"], comfy.samplers.KSAMPLER(midpoint)
    arguments = (model, True, 1, 3.0, j["positive"], j["negative"], sampler, torch.tensor([1, 0.6, 0]), j["latent"])
    return bench.streams(nodes_custom_sampler.SamplerCustom.execute(*arguments)[0])


def areas(model):
    pooled = {"pooled_output": random(1, 16)}
    left, right = text(5, 3, area=(6, 8, 0, 0), **pooled), text(9, 4, area=(4, 6, 4, 6), strength=0.5, **pooled)
    return sample(model, "flux", positive=JOBS["flux"]["positive"] + left + right)


def masked(model):
    return sample(model, "flux", latent=JOBS["flux"]["latent"] | {"noise_mask": (random(1, 1, 10, 14) > 0).float()})


def text_mask(model):
    return sample(model, "qwen", positive=text(7, 0, attention_mask=torch.tensor([[1, 1, 1, 1, 0, 0, 0]])))


class Residuals(comfy.controlnet.ControlBase):
    def get_control(self, x, t, cond, *_):
        one = lambda seed: x.mean() + t.mean() * random(len(x), 35, 256, seed=seed)  # noqa: E731
        return {"input": [None, one(1)], "output": [one(2)]}

    def copy(self):
        return self


def controlled(model, name):
    with_control = {
        key: [[c, extra | {"control": Residuals()}] for c, extra in JOBS[name][key]] for key in ("positive",)
    }
    return sample(model, name, **with_control)


def diffusers_named_lora(model):
    layers = {
        "transformer_blocks.1.attn.to_k": 256,
        "single_transformer_blocks.0.proj_mlp": 1024,
        "norm_out.linear": 512,
    }
    tensors = {f"transformer.{name}.lora_A.weight": random(4, 256) / 16 for name in layers}
    tensors |= {f"transformer.{name}.lora_B.weight": 0.3 * random(rows, 4) for name, rows in layers.items()}
    return sample(with_lora(model, bench.save_lora("diffusers names", tensors)), "flux")


def stacked(model):
    return sample(with_lora(with_lora(model, lora_file("flux"), -0.4), lora_file("flux", 50), 1.3), "flux")


def ltx_guidance(model):
    model = nodes_lt.LTXVSpatioTemporalGuidance.execute(model, 1.0, "1", 0.0, 1.0)[0]
    return sample(nodes_lt.LTXVModalityGuidance.execute(model, 2.0, 0.0, 1.0)[0], "ltx2")


STOCK = {
    "KSamplerAdvanced": partial(both, advanced),
    "SamplerCustomAdvanced": partial(both, partial(custom, name="ltx2", cfg=3.0), "ltx2"),
    "a third party's sampler": partial(both, own_sampler),
    "areas": partial(both, areas),
    "noise mask": partial(both, masked),
    "text mask": partial(both, text_mask, "qwen", cfg_parallel="off"),
    "CFGNorm": partial(both, lambda model: sample(nodes_cfg.CFGNorm.execute(model, 1.0)[0], "flux")),
    "no embedded guidance": partial(both, partial(sample, name="flux", positive=text(7, 0, guidance=None))),
    "FLUX ControlNet": partial(both, partial(controlled, name="kontext"), cfg_parallel="off"),
    "Qwen ControlNet": partial(both, partial(controlled, name="qwen_edit"), "qwen", cfg_parallel="off"),
    "LoRA with diffusers' names": partial(both, diffusers_named_lora),
    "stacked LoRAs": partial(both, stacked),
    "LTX-2 guidance": partial(both, ltx_guidance, "ltx2"),
    "shard": partial(both, stacked, weights="shard"),
    "offload": partial(both, stacked, weights="offload"),
}


def layouts():
    """The stock two-stage graph: guided, then unguided."""
    model, found = ours("ltx2", 2, cfg_parallel="on"), []
    for cfg in (3.0, 1.0):
        custom(model, "ltx2", cfg)
        found += [[str(stage.layout), stage.forwards] for stage in ENGINE.report.stages]
    return found


def traffic():
    """Tensors sent as conditioning in each step, and calls that load."""
    sent, loads, model = [], [], ours("flux", 2)
    sample(model, "flux")
    call = ENGINE.pool.supervisor.call

    def spy(method, *args, **kwargs):
        sent.extend([len(kwargs["keep"])] if method == "predict" else [])
        return call(method, *args, **kwargs)

    ENGINE.pool.supervisor.call = spy
    comfy.utils.set_progress_bar_global_hook(lambda value, total, *_, **__: loads.append(total))
    try:
        sample(with_lora(model, lora_file("flux")), "flux")
    finally:
        del ENGINE.pool.supervisor.call
        comfy.utils.set_progress_bar_global_hook(None)
    return {"sent": sent, "bars": sorted(set(loads))}


def in_turn():
    """Two LoRAs and a second model in turn, with a cancel before each."""
    base, management, found = ours("flux", 2), comfy.model_management, []
    pids = [rank["pid"] for rank in ENGINE.pool.ranks]
    models = [
        (with_lora(base, lora_file("flux", seed)), with_lora(core("flux"), lora_file("flux", seed))) for seed in (0, 50)
    ]
    runs = [(*pair, "flux") for pair in models] + [(ours("wan", 2), core("wan"), "wan"), (base, core("flux"), "flux")]
    for index, (model, oracle, name) in enumerate(runs * 2):
        victim, _, victim_name = runs[index % 4 - 1]
        call = ENGINE.pool.supervisor.call

        def interrupting(method, phase, watcher, *args, call=call, **kwargs):
            if method == "predict":
                answers = iter([False])  # so that the cancel comes once the step has been sent
                watcher.cancelled = lambda: (
                    next(answers, None) is None and not management.interrupt_current_processing()
                )
            return call(method, phase, watcher, *args, **kwargs)

        ENGINE.pool.supervisor.call = interrupting
        try:
            sample(victim, victim_name)
            return "no cancel"
        except management.InterruptProcessingException:
            del ENGINE.pool.supervisor.call
        found.append(difference(sample(model, name), sample(oracle, name)))
    return {"differences": found, "same_workers": pids == [rank["pid"] for rank in ENGINE.pool.ranks]}


def freed():
    model = ours("flux", 2)
    before = sample(model, "flux")
    held = [rank["held"] for rank in ENGINE.memory]
    comfy.model_management.unload_all_models()
    return {
        "before": held,
        "after": [r["held"] for r in ENGINE.memory],
        "again": difference(sample(model, "flux"), before),
    }


def fp8():
    plain, found = sample(ours("flux", 2), "flux"), {"full": ENGINE.memory[0]["held"]}
    found["difference"] = difference(sample(ours("flux", 2, "fp8_e4m3fn"), "flux"), plain)
    return found | {"held": ENGINE.memory[0]["held"], "models": len(ENGINE.memory[0]["models"])}


def _changed(model, change):
    change(model := model.clone())
    return model


def _hooked():
    hooks = comfy.hooks.create_hook_lora(comfy.utils.load_torch_file(str(bench.FOLDER / lora_file("flux"))), 1.0, 0.0)
    return sample(ours("flux", 2), "flux", positive=text(7, 0, hooks=hooks))


def _dora():
    key = "diffusion_model.img_in"
    tensors = {f"{key}.lora_up.weight": random(256, 4), f"{key}.lora_down.weight": random(4, 64)}
    return with_lora(ours("flux", 2), bench.save_lora("dora", tensors | {f"{key}.dora_scale": random(256, 1)}))


def _patched(change):
    return lambda: sample(_changed(ours("flux", 2), change), "flux")


REFUSALS = {
    "SkipLayerGuidance": lambda: sample(
        nodes_slg.SkipLayerGuidanceDiT.execute(ours("flux", 2), 3.0, 0, 1, "1", "1")[0], "flux"
    ),
    "ScaleROPE": lambda: sample(nodes_rope.ScaleROPE.execute(ours("flux", 2), 2.0, 0, 1, 0, 1, 0)[0], "flux"),
    "EasyCache": lambda: sample(
        nodes_easycache.EasyCacheNode.execute(ours("flux", 2), 0.2, 0.1, 0.9, False)[0], "flux"
    ),
    "attn1_patch": _patched(lambda model: model.set_model_attn1_patch(print)),
    "diffusion_model.forward": _patched(lambda model: model.add_object_patch("diffusion_model.forward", print)),
    "wrapper mine": _patched(lambda model: model.add_wrapper_with_key("diffusion_model", "mine", print)),
    "attention override": _patched(
        lambda m: m.model_options["transformer_options"].update(optimized_attention_override=print)
    ),
    "forward_orig": lambda: setattr(ours("flux", 2).model.diffusion_model, "forward_orig", print),
    "layer img_in": lambda: ours("flux", 2).model.diffusion_model.img_in(random(1, 64)),
    "hook LoRA": _hooked,
    "DoRA": lambda: sample(_dora(), "flux"),
    "merging": lambda: ours("flux", 2).get_key_patches(),
    "time_dim_concat": lambda: sample(
        ours("wan", 2), "wan", positive=text(7, 0, time_dim_concat=random(1, 16, 1, 6, 10))
    ),
    "CLIP vision": lambda: sample(ours("chronoedit", 2), "wan22_i2v"),
}


def refusal(name):
    try:
        REFUSALS[name]()
    except bench.pack.InputError as error:
        return str(error)


def full_size(name):
    """The released model's keys, from ComfyUI's class on the meta device, against diffusers' class."""
    sys.path.insert(0, str(bench.ROOT / "tests"))
    import sparse

    catalog, placement = (__import__(f"a pack.parallel.{m}", fromlist=["_"]) for m in ("catalog", "weights.placement"))
    weights = core_files.build(*core_files.FULL[name], torch.device("meta")).diffusion_model.state_dict()
    file = catalog.open_file(sparse.write(bench.FOLDER / "full.safetensors", weights, torch.bfloat16))
    model = placement.build_empty(file.family.transformer, file.source)
    return {"file": sum(s.shape and torch.Size(s.shape).numel() for s in file.source.weights.values())} | {
        "model": sum(p.numel() for p in model.parameters()),
        "keys": sorted(file.source.weights.keys() ^ dict(model.named_parameters()).keys()),
    }


def broken_internal():
    del sys.modules["a pack.nodes.dropin.model"]
    kept = vars(comfy.patcher_extension).pop("WrappersMP")
    try:
        ours("flux", 2)
    except bench.pack.LockstepError as error:
        return [str(error), len(bench.pack.NODE_CLASS_MAPPINGS["LockstepLoadPipeline"]().load("demo", "auto"))]
    finally:
        comfy.patcher_extension.WrappersMP = kept


SCENARIOS = {f"match {name} {ranks}": partial(matches, name, ranks) for ranks in (1, 3, 2) for name in JOBS}
SCENARIOS |= {f"refusal {name}": partial(refusal, name) for name in REFUSALS}
SCENARIOS |= {f"stock {name}": run for name, run in STOCK.items()}
SCENARIOS |= {run.__name__: run for run in (layouts, traffic, in_turn, freed, fp8)}
SCENARIOS |= {"diffusers imported": lambda: "diffusers" in sys.modules, "broken_internal": broken_internal}
SCENARIOS |= {f"full {name}": partial(full_size, name) for name in core_files.FULL}

if __name__ == "__main__":
    comfy.utils.set_progress_bar_enabled(False)
    results, (_, *wanted) = {}, core_files.ARGUMENTS
    for name, scenario in SCENARIOS.items():
        if not wanted or any(part in name for part in wanted):
            try:
                with torch.inference_mode():
                    results[name] = {"value": scenario()}
            except Exception:
                results[name] = {"error": traceback.format_exc()}
            print(name, *results[name].values(), flush=True)
    (bench.FOLDER / "results.json").write_text(json.dumps(results))
