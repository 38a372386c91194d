"""Placements, quantisation, LoRAs and the memory that workers keep, on real pools."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import stock
import tiny
import torch
from cases import CASES, ODD
from comfyui_lockstep import InputError, Lora, Watcher
from safetensors.torch import load_file, save_file

FAMILIES = ["flux", "qwen-masked", "z_image-turbo", "chronoedit", "ltx2"]
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


class Loads(Watcher):
    blocks = 0

    def progress(self, phase, done, total):
        self.blocks += phase == "load"


def scaled_fp8(folder):
    """The folder with a scaled-fp8 transformer, and with that transformer dequantised for the stock pipeline."""
    packed, plain = (folder.with_name(f"{folder.name} {kind}") for kind in ("fp8", "dequantised"))
    if not packed.exists():
        tensors, rounded = load_file(folder / WEIGHTS), load_file(folder / WEIGHTS)
        for key, weight in list(tensors.items()):
            if weight.ndim == 2 and key.endswith(".weight"):
                scale = tensors[f"{key}_scale"] = weight.abs().max() / 448
                tensors[key] = (weight / scale).to(torch.float8_e4m3fn)
                rounded[key] = tensors[key].float() * scale
        for copy, weights in ((packed, tensors), (plain, rounded)):
            save_file(weights, shutil.copytree(folder, copy) / WEIGHTS)
    return packed, plain


@pytest.fixture(scope="module")
def fp8_expected():
    return {}


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.long), 3])
@pytest.mark.parametrize("weights", [pytest.param("replicate", marks=pytest.mark.long), "shard", "offload"])
@pytest.mark.parametrize("case", FAMILIES)
def test_every_placement_is_exact_with_a_lora_and_with_fp8(jobs, make_lora, fp8_expected, case, weights, ranks):
    (model, prompt, settings), parallel, loads = CASES[case], {"weights": weights}, Loads()
    loras = (make_lora(model, 0.8),)
    first = jobs.check(case, ranks, parallel)
    patched = jobs.check(case, ranks, parallel, loras, watcher=loads)
    assert (patched.latents - first.latents).abs().max() > 0.01
    assert torch.equal(jobs.run(case, ranks, parallel, watcher=loads).latents, first.latents)
    assert loads.blocks == 0
    assert first.report.placement.startswith(weights)

    packed, plain = scaled_fp8(jobs.models[model])
    if case not in fp8_expected:
        fp8_expected[case] = stock.run(plain, prompt, loras, **settings)
    stock.assert_matches(
        jobs.pools.run(ranks, packed, prompt, loras, parallel=parallel, **settings), fp8_expected[case]
    )


@pytest.mark.parametrize("weights", ["shard", "offload"])
@pytest.mark.parametrize(
    "case", ["kontext", "qwen_edit_2509", "flux-img2img", "ltx23-i2v-distilled-two-stage", "wan22_i2v"]
)
def test_the_variants_run_under_every_placement(jobs, case, weights):
    jobs.check(case, 2, {"weights": weights})


def test_sharded_weights_stay_in_step_when_branches_do_not_divide(jobs):
    (stage,) = jobs.check("ltx2-few-tokens", 2, {"weights": "shard", "cfg_parallel": "on"}).report.stages
    assert stage.layout.cfg == 2


@pytest.mark.parametrize(("quantize", "size", "error"), [("fp8", 0.5, 0.15), ("int8", 0.5, 0.05), ("nf4", 0.4, 0.6)])
def test_quantize_shrinks_the_weights_and_is_alike_under_every_placement(jobs, make_lora, quantize, size, error):
    engine, loras = jobs.pools.of(2)[1], (make_lora("flux"),)
    engine.unload()
    full, held = jobs.run("flux", 2, loras=loras).latents, engine.memory[1].held
    replicated = jobs.run("flux", 2, loras=loras, quantize=quantize).latents
    assert engine.memory[1].held < size * held
    assert 1e-3 < (replicated - full).norm() / full.norm() < error
    for weights in ("shard", "offload"):
        assert (
            jobs.run("flux", 2, {"weights": weights}, loras=loras, quantize=quantize).latents - replicated
        ).abs().max() < 1e-4
    assert not [path for path in Path(tempfile.gettempdir()).glob("lockstep-*") if any(path.glob("*_.safetensors"))]


@pytest.mark.parametrize("case", ["qwen", "z_image-turbo", "chronoedit", "ltx2"])
def test_half_precision_and_a_quantised_encoder_run(jobs, case):
    folder, prompt, settings = jobs.job(case)
    expected = stock.run(folder, prompt, pipe=stock.load(folder, dtype=torch.bfloat16), **settings)["latents"]
    found = jobs.run(case, 2, dtype="bf16", quantize="fp8").latents.float()
    assert (found - expected).norm() / expected.norm() < 0.3


def test_with_little_memory_auto_offloads_streams_the_encoder_and_tiles(pools, models):
    settings = ODD | {"width": 128, "height": 128}
    pools.of(2)[1].unload()
    result = pools.run(2, models["flux"], "with little memory", parallel={"memory_gb": 0.001}, **settings)
    stock.assert_matches(result, stock.run(models["flux"], "with little memory", tiled=True, **settings))
    assert result.report.placement.startswith("offload (replicate needs")
    assert "Decoding by tiles" in result.report.notes[0]


def test_a_new_seed_encodes_nothing_and_unloading_frees_everything(pools, models):
    engine, folder = pools.of(2)[1], models["flux"]
    first = pools.run(2, folder, "a prompt to keep", **ODD)
    on_rank_0, on_rank_1 = (rank.held for rank in engine.memory)
    assert on_rank_0 > on_rank_1 > 0, "the text encoders are on one rank"
    engine.unload()
    assert [rank.held for rank in engine.memory] == [0, 0]
    pools.run(2, folder, "a prompt to keep", **ODD | {"seed": 8})
    decoder = sum(tensor.nbytes for tensor in load_file(next(folder.glob("vae/*.safetensors"))).values())
    assert engine.memory[0].held == engine.memory[1].held + decoder, "no text encoder was loaded again"
    assert torch.equal(pools.run(2, folder, "a prompt to keep", **ODD).latents, first.latents)


def test_a_file_that_changes_on_disk_is_read_again(pools, models, tmp_path):
    folder = shutil.copytree(models["flux"], tmp_path / "flux")
    pools.run(2, folder, "a fox", **ODD)
    save_file({key: 0.9 * tensor for key, tensor in load_file(folder / WEIGHTS).items()}, tmp_path / "new")
    (tmp_path / "new").replace(folder / WEIGHTS)
    stock.assert_matches(pools.run(2, folder, "a fox", **ODD), stock.run(folder, "a fox", **ODD))


def run_with(pools, folder, path, tensors, metadata=None):
    save_file(tensors, path, metadata)
    return pools.run(2, folder, "a fox", (Lora(str(path), 0.9),), **ODD)


@pytest.mark.parametrize("prefix", ["", "diffusion_model.", "base_model.model.", "lora_transformer_", "lycoris_"])
def test_loras_are_read_under_any_prefix(jobs, make_lora, tmp_path, prefix):
    lora, renamed = make_lora("flux", 0.9), {}
    for key, tensor in load_file(lora.path).items():
        layer, half = key.removeprefix("transformer.").split(".lora_")
        layer = prefix + (layer.replace(".", "_") if prefix.endswith("_") else layer)
        renamed[f"{layer}.lora_{'down' if half[0] == 'A' else 'up'}.weight"] = tensor * (2 if half[0] == "A" else 1)
        renamed[f"{layer}.alpha"] = torch.tensor(2.0)  # of rank 4
    result = run_with(jobs.pools, jobs.models["flux"], tmp_path / "lora.safetensors", renamed)
    stock.assert_matches(result, stock.run(jobs.models["flux"], "a fox", (lora,), **ODD))


def test_a_kohya_lora_with_fused_layers_and_a_text_encoder_is_its_merge(pools, models, tmp_path):
    pipe, draw = stock.load(models["flux"]), lambda *shape: 0.2 * torch.randn(shape)
    double, single = pipe.transformer.transformer_blocks[1].attn, pipe.transformer.single_transformer_blocks[0]
    clip = next(layer for name, layer in pipe.text_encoder.named_modules() if name.endswith("mlp.fc1"))
    layers = {
        "lora_unet_double_blocks_1_img_attn_qkv": [double.to_q, double.to_k, double.to_v],
        "lora_unet_single_blocks_0_linear1": [single.attn.to_q, single.attn.to_k, single.attn.to_v, single.proj_mlp],
        "lora_te1_text_model_encoder_layers_0_mlp_fc1": [clip],
    }
    tensors = {}
    for name, targets in layers.items():
        heights = [layer.out_features for layer in targets]
        up, down = draw(sum(heights), 4), draw(4, targets[0].in_features)
        tensors |= {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down}
        for layer, delta in zip(targets, (up @ down).split(heights), strict=True):
            layer.weight.data = layer.weight.data + 0.9 * delta
    result = run_with(pools, models["flux"], tmp_path / "kohya.safetensors", tensors)
    stock.assert_matches(result, stock.run(None, "a fox", pipe=pipe, **ODD))


@pytest.mark.parametrize("rslora", [False, True])
def test_the_alpha_in_a_peft_header_counts(pools, models, tmp_path, rslora):
    tensors, path = tiny.lora_tensors(stock.load(models["flux"]).transformer), tmp_path / "peft.safetensors"
    targets = sorted({key.removeprefix("transformer.").split(".lora_")[0] for key in tensors})
    header = {"transformer.r": 4, "transformer.lora_alpha": 6, "transformer.target_modules": targets}
    header["transformer.use_rslora"] = rslora
    result = run_with(
        pools, models["flux"], path, tensors, {"lora_adapter_metadata": json.dumps(header), "format": "pt"}
    )
    stock.assert_matches(result, stock.run(models["flux"], "a fox", (Lora(str(path), 0.9),), **ODD))


def test_a_lora_for_one_of_a_pair_leaves_the_other_alone(jobs, make_lora):
    (model, prompt, settings), lora = CASES["wan22"], make_lora("wan22")
    pipe = stock.load(jobs.models[model])
    pipe.load_lora_weights(lora.path, load_into_transformer_2=True)
    result = jobs.run("wan22", 2, loras=(Lora(lora.path, apply_to="low_noise"),))
    stock.assert_matches(result, stock.run(None, prompt, pipe=pipe, **settings))


def test_a_wrong_lora_for_stage_two_is_refused_before_stage_one(jobs, make_lora):
    with pytest.raises(InputError, match="made for another model"):
        jobs.run("ltx2-two-stage", 2, stage2_lora=make_lora("z_image"))
    assert jobs.pools.of(2)[1].report.stages == []
