"""LoRAs as people have them give the result of PEFT, diffusers or ComfyUI, whichever reads the file, or are refused."""

import subprocess
from pathlib import Path

import comfy_home
import peft
import pytest
import stock
import tiny
import torch
from cases import ODD
from comfyui_lockstep import InputError, Lora
from damage import edit_json, edit_tensors, still_warm
from safetensors.torch import load_file, save_file

PATTERNS = {"rank_pattern": {"to_k": 2}, "alpha_pattern": {r"^transformer_blocks\.[01]\.attn\.to_q": 3}}


def draw(*shape):
    return 0.2 * torch.randn(shape)


def check(pools, models, path, pipe, strength=1.0, **more):
    result = pools.run(2, models["flux"], "a fox", (Lora(str(path), strength),), **ODD | more)
    stock.assert_matches(result, stock.run(None, "a fox", pipe=pipe, **ODD))


def train(models, folder, **config):
    """Saves an adapter with PEFT. Gives its file, and the pipeline that has it."""
    torch.manual_seed(0)
    pipe = stock.load(models["flux"])
    targets = ["to_q", "to_k", "proj_mlp", "proj_out"]
    adapted = peft.get_peft_model(
        pipe.transformer, peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, **config)
    )
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data += draw(*parameter.shape) / 2
    adapted.save_pretrained(folder)
    return folder / "adapter_model.safetensors", pipe


@pytest.mark.parametrize("config", [PATTERNS, PATTERNS | {"use_rslora": True}, {"use_dora": True}])
def test_a_peft_folder_has_pefts_scale(pools, models, tmp_path, config):
    check(pools, models, *train(models, tmp_path, **config))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_adapters_config_is_read_again_as_windows_saves_it(pools, models, tmp_path, encoding):
    (path, pipe), config = train(models, tmp_path), tmp_path / "adapter_config.json"
    clean = config.read_text()
    edit_json(config, lora_alpha=1)
    pools.run(2, models["flux"], "a fox", (Lora(str(path)),), **ODD)
    config.write_text(clean, encoding=encoding, newline="\r\n")
    check(pools, models, path, pipe)


@pytest.mark.parametrize(
    "parallel",
    [
        {"weights": "shard"},
        pytest.param({"weights": "offload"}, marks=pytest.mark.long),
        pytest.param({"compile": True}, marks=pytest.mark.long),
    ],
)
def test_a_peft_dora_takes_a_strength_and_follows_a_lora(pools, models, make_lora, tmp_path, parallel):
    path, _ = train(models, tmp_path / "peft", use_dora=True)
    tensors = {key.replace("base_model.model.", "transformer."): x for key, x in load_file(path).items()}
    save_file({key.replace("vector", "vector.weight"): x for key, x in tensors.items()}, tmp_path / "dora.safetensors")
    loras = (make_lora("flux"), Lora(str(tmp_path / "dora.safetensors"), 0.6))
    result = pools.run(2, models["flux"], "a fox", loras, parallel=parallel, **ODD)
    stock.assert_matches(result, stock.run(models["flux"], "a fox", loras, **ODD))


def test_an_adapters_name_in_the_keys_does_not_matter(jobs, make_lora, tmp_path):
    lora, path = make_lora("flux", 0.8), tmp_path / "named.safetensors"
    save_file({key.replace(".weight", ".my_style.weight"): x for key, x in load_file(lora.path).items()}, path)
    stock.assert_matches(jobs.run("flux", 2, loras=(Lora(str(path), 0.8),)), jobs.expected("flux", (lora,)))


def test_xlabs_layout_is_read_as_diffusers_reads_it(pools, models, tmp_path):
    sizes = {"single_blocks.1.processor.qkv_lora": (144, 48), "single_blocks.1.processor.proj_lora": (48, 240)}
    for stream in "12":
        sizes[f"double_blocks.0.processor.qkv_lora{stream}"] = (144, 48)
        sizes[f"double_blocks.0.processor.proj_lora{stream}"] = (48, 48)
    tensors, path = {}, tmp_path / "xlabs.safetensors"
    for layer, (rows, columns) in sizes.items():
        tensors |= {f"{layer}.down.weight": draw(4, columns), f"{layer}.up.weight": draw(rows, 4)}
    save_file(tensors, path)
    check(pools, models, path, stock.load(models["flux"], [Lora(str(path))]))


@pytest.mark.host
@pytest.mark.long
@comfy_home.needs_comfy
def test_doras_and_diffs_for_text_encoders_are_merged_as_comfyui_merges_them(pools, models, tmp_path):
    torch.manual_seed(0)
    pipe, path, tensors, weights = stock.load(models["flux"]), tmp_path / "lora.safetensors", {}, {}
    for name, by_row in (("ff.net.0.proj", True), ("ff.net.2", False), ("attn.to_q", False), ("attn.to_k", True)):
        layer = f"transformer.transformer_blocks.0.{name}"
        weights[f"{layer}.weight"] = pipe.transformer.transformer_blocks[0].get_submodule(name).weight
        rows, columns = weights[f"{layer}.weight"].shape
        tensors |= {f"{layer}.lora_up.weight": draw(rows, 4), f"{layer}.lora_down.weight": draw(4, columns)}
        tensors[f"{layer}.dora_scale"] = 1 + (draw(rows, 1) if by_row else draw(1, columns))
        tensors[f"{layer}.alpha"] = torch.tensor(2.0)
    for prefix, encoder in (
        ("clip_l.transformer.text_model", pipe.text_encoder),
        ("t5xxl.transformer", pipe.text_encoder_2),
    ):
        for key, weight in encoder.named_parameters():
            if weight.ndim == 1 or key == "shared.weight":
                name = f"text_encoders.{prefix}.{key.removeprefix('text_model.')}"
                weights[name] = weight
                tensors[name.replace(".weight", ".diff").replace(".bias", ".diff_b")] = draw(*weight.shape)
    save_file(tensors, path)
    save_file({key: weight.data for key, weight in weights.items()}, tmp_path / "weights")
    script = Path(comfy_home.__file__).parent / "host" / "merge_lora.py"
    subprocess.run(
        [comfy_home.COMFYUI_PYTHON, script, comfy_home.COMFYUI_DIR, tmp_path / "weights", path, "0.7"], check=True
    )
    for key, merged in load_file(tmp_path / "weights.merged").items():
        assert not torch.equal(weights[key], merged), key
        weights[key].data = merged
    check(pools, models, path, pipe, 0.7)
    pools.of(2)[1].unload()
    pipe.vae.enable_tiling()  # little memory has the encoders run layer by layer, and the VAE by tiles
    check(pools, models, path.rename(tmp_path / "unseen.safetensors"), pipe, 0.7, parallel={"memory_gb": 0.001})


def test_stage_twos_lora_patches_the_connectors_too(jobs, make_lora, tmp_path):
    (folder, prompt, settings), path = jobs.job("ltx2-two-stage"), tmp_path / "distilled.safetensors"
    tensors = tiny.lora_tensors(stock.load(folder).transformer, prefix="diffusion_model.")
    layer = "text_embedding_projection.aggregate_embed"
    save_file(tensors | {f"{layer}.lora_A.weight": draw(4, 48), f"{layer}.lora_B.weight": 5 * draw(16, 4)}, path)
    settings = settings | {"stage2_lora": Lora(str(path))}
    stock.assert_matches(jobs.pools.run(2, folder, prompt, **settings), stock.run(folder, prompt, **settings))


def test_layers_of_the_image_model_are_left_out_of_the_text_model(jobs, make_lora):
    lora = make_lora("wan_i2v")
    result = jobs.check("wan", 2, loras=(lora,))
    assert "4 layers are not in this model" in result.report.notes[0]


def added(key):
    return lambda path: edit_tensors(path, lambda old: old | {f"base_model.model.{key}": draw(4, 48)})


def configured(**changes):
    return lambda path: edit_json(path.with_name("adapter_config.json"), **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (added("proj_out.lora_gate"), "adapter_model.safetensors is not a LoRA.*lora_gate"),
        (added("proj_out.lora_A.second.weight"), "adapter_model.safetensors holds several adapters"),
        (lambda path: path.with_name("adapter_config.json").unlink(), "adapter_config.json, which is missing"),
        (configured(r=16), "has rank 4 .*adapter_config.json says 16"),
        (configured(lora_alpha="6"), 'adapter_config.json has lora_alpha as "6"'),
        (configured(use_dora=True), "no magnitudes.*adapter_config.json"),
        (configured(init_lora_weights="pissa"), "adapter_config.json has init_lora_weights"),
        (
            lambda path: edit_tensors(path, lambda old: {k.replace("blocks.1", "blocks.7"): x for k, x in old.items()}),
            "adapter_model.safetensors was made for another model. Choose a LoRA",
        ),
    ],
)
def test_a_lora_that_would_apply_in_part_is_refused(jobs, models, tmp_path, damage, message):
    path, _ = train(models, tmp_path)
    damage(path)
    with still_warm(jobs), pytest.raises(InputError, match=message):
        jobs.run("flux", 2, loras=(Lora(str(path)),))
