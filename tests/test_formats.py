"""Every file format gives the layers of its dequantised reference, and stays as small in memory. Needs no ComfyUI.

The file is a small FLUX under the makers' names, with fused layers.
"""

import json

import comfy_kitchen.tensor as kitchen
import gguf
import pytest
import torch
from comfyui_lockstep import InputError
from comfyui_lockstep.parallel.catalog import describe_model, model_sizes, open_file
from comfyui_lockstep.parallel.sampling.denoiser import Denoiser
from comfyui_lockstep.parallel.weights.patches import Patch
from safetensors.torch import save_file

W, FP8 = 256, torch.float8_e4m3fn
LINEAR = {
    "img_in": (W, 64),
    "txt_in": (W, W),
    "final_layer.linear": (64, W),
    "final_layer.adaLN_modulation.1": (2 * W, W),
}
LINEAR |= {f"{name}_in.{end}_layer": (W, W) for name in ("time", "vector") for end in ("in", "out")}
LINEAR |= {"single_blocks.0.linear1": (7 * W, W), "single_blocks.0.linear2": (W, 5 * W)}
LINEAR |= {"single_blocks.0.modulation.lin": (3 * W, W)}
for side in ("img", "txt"):
    shapes = {
        "mod.lin": (6 * W, W),
        "attn.qkv": (3 * W, W),
        "attn.proj": (W, W),
        "mlp.0": (4 * W, W),
        "mlp.2": (W, 4 * W),
    }
    LINEAR |= {f"double_blocks.0.{side}_{name}": shape for name, shape in shapes.items()}
NORMS = [
    f"{block}norm.{kind}_norm.scale"
    for kind in ("query", "key")
    for block in ("single_blocks.0.", "double_blocks.0.img_attn.", "double_blocks.0.txt_attn.")
]
# A layer of the loaded model: the file's layer, and its rows in order.
PROBES = {
    "transformer_blocks.0.attn.to_k": ("double_blocks.0.img_attn.qkv", [*range(W, 2 * W)]),
    "single_transformer_blocks.0.proj_mlp": ("single_blocks.0.linear1", [*range(3 * W, 7 * W)]),
    "transformer_blocks.0.ff.net.2": ("double_blocks.0.img_mlp.2", [*range(W)]),
    "norm_out.linear": ("final_layer.adaLN_modulation.1", [*range(W, 2 * W), *range(W)]),
}


def cast(dtype):
    return lambda w: ({"weight": w.to(dtype)}, w.to(dtype).float(), None)


def scaled(key="weight_scale", blocks=0, dtype=torch.float32, entry=None, storage=FP8):
    def make(w):
        parts = w.view(len(w), blocks, -1) if blocks else w
        scale = ((parts.abs().amax(-1, keepdim=True) if blocks else w.abs().max()) / 448).to(dtype)
        data = (parts / scale).clamp(-448, 448).to(FP8)
        tensors = {"weight": data.view(w.shape).view(storage), key: scale, "input_scale": torch.tensor(0.3)}
        return tensors, (data.float() * scale.float()).view(w.shape), entry

    return make


def by_kitchen(layout, entry, **options):
    def make(w):
        data, params = layout.quantize(w, **options)
        scales = {"weight_scale": params.scale.view(torch.uint8) if "mx" in entry["format"] else params.scale}
        if entry["format"] == "nvfp4":
            scales = {"weight_scale": params.block_scale, "weight_scale_2": params.scale}
        return {"weight": data} | scales, layout.dequantize(data, params), entry

    return make


E4M3, INT8 = {"format": "float8_e4m3fn"}, {"format": "int8_tensorwise"}
# name: (how a layer is stored, where the file says so)
FORMATS = {
    "bf16": (cast(torch.bfloat16), None),
    "fp16": (cast(torch.float16), None),
    "plain e4m3": (cast(FP8), None),
    "plain e5m2": (cast(torch.float8_e5m2), None),
    "old scalar": (scaled("scale_weight"), "marker"),
    "old bf16 scale": (scaled("scale_weight", dtype=torch.bfloat16), "marker"),
    "old block-wise": (scaled("scale_weight", blocks=4), "marker"),
    "header": (scaled(entry=E4M3), "header"),
    "header with prefix": (scaled(entry=E4M3, storage=torch.uint8), "prefixed header"),
    "per layer": (scaled(entry=E4M3), "layer"),
    "mixed": (lambda w: (scaled(entry=E4M3) if len(w) > 2 * W else cast(torch.bfloat16))(w), "layer"),
    "int8": (by_kitchen(kitchen.TensorWiseINT8Layout, INT8), "layer"),
    "int8 by row": (by_kitchen(kitchen.TensorWiseINT8Layout, INT8, per_channel=True), "header"),
    "int8 convrot": (
        by_kitchen(
            kitchen.TensorWiseINT8Layout,
            INT8 | {"convrot": True, "convrot_groupsize": 64},
            per_channel=True,
            convrot=True,
            convrot_groupsize=64,
        ),
        "layer",
    ),
    "nvfp4": (by_kitchen(kitchen.TensorCoreNVFP4Layout, {"format": "nvfp4"}), "header"),
    "mxfp8": (by_kitchen(kitchen.TensorCoreMXFP8Layout, {"format": "mxfp8"}), "layer"),
}


def plain_tensors():
    torch.manual_seed(0)
    tensors = {f"{layer}.weight": torch.randn(shape) / shape[1] ** 0.5 for layer, shape in LINEAR.items()}
    tensors |= {f"{layer}.bias": torch.randn(shape[0]).bfloat16() for layer, shape in LINEAR.items()}
    return tensors | {name: torch.ones(128).bfloat16() for name in NORMS}


def write(path, make, declared, prefix=""):
    tensors, reference, entries = plain_tensors(), {}, {}
    for layer in LINEAR:
        stored, reference[layer], entries[layer] = make(tensors[f"{layer}.weight"])
        tensors |= {f"{layer}.{key}": tensor for key, tensor in stored.items()}
        if declared == "layer" and entries[layer]:
            tensors[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(entries[layer]).encode()), dtype=torch.uint8)
    if declared == "marker":
        tensors["scaled_fp8"] = torch.zeros(2, dtype=FP8)
    listed = {prefix * (declared == "prefixed header") + layer: entry for layer, entry in entries.items()}
    metadata = {"_quantization_metadata": json.dumps({"layers": listed})} if "header" in (declared or "") else None
    save_file({prefix + key: tensor for key, tensor in tensors.items()}, path, metadata)
    return reference


def write_gguf(path, kind, prefix):
    writer, reference = gguf.GGUFWriter(path, "flux"), {}
    for key, tensor in plain_tensors().items():
        if tensor.ndim == 2:
            data = gguf.quantize(tensor.numpy(), kind)
            reference[key.removesuffix(".weight")] = torch.from_numpy(gguf.dequantize(data, kind))
            writer.add_tensor(prefix + key, data, raw_dtype=kind)
        else:
            writer.add_tensor(prefix + key, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return reference


def load(path, dtype):
    model = describe_model(path, open_file(path).family, dtype, "none")
    denoiser = Denoiser(model, torch.device("cpu"), lambda: None)
    denoiser.load(None, lambda: None)
    return denoiser


def check(path, reference, tolerance=1e-5):
    denoiser, biases = load(path, "fp32"), plain_tensors()
    for patched in (False, True):
        for name, (layer, rows) in PROBES.items():
            weight, up, down = (
                reference[layer],
                torch.randn(LINEAR[layer][0], 2),
                0.1 * torch.randn(2, LINEAR[layer][1]),
            )
            if patched:  # beside the stored weight, so nothing is rounded again
                denoiser.bind(None, denoiser.route([Patch("a LoRA", f"{layer}.weight", "lora", [up, down], 0.5)]), True)
                weight = weight + 0.5 * up @ down
            x = torch.randn(5, weight.shape[1])
            expected = x @ weight[rows].T + biases[f"{layer}.bias"][rows]
            torch.testing.assert_close(denoiser.module.get_submodule(name)(x), expected, atol=tolerance, rtol=1e-5)
    half = load(path, "bf16")
    assert half.nbytes < 1.1 * path.stat().st_size
    sizes = model_sizes(half.model)
    assert sizes.outside + sizes.blocks == half.nbytes
    assert all(type(parameter.data) is torch.Tensor for parameter in half.module.parameters())


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("name", FORMATS)
def test_safetensors_formats(tmp_path, name, prefix):
    path = tmp_path / "ein Modell ü.safetensors"
    check(path, write(path, *FORMATS[name], prefix))


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_1", "BF16", "F16"])
def test_gguf_formats(tmp_path, kind, prefix):
    path = tmp_path / "model.GGUF"
    # diffusers dequantises in fp16, and the gguf package in fp32.
    check(path, write_gguf(path, gguf.GGMLQuantizationType[kind], prefix), tolerance=5e-3 if kind[0] == "Q" else 1e-5)


def _saved(tensors):
    return lambda path: save_file({key: torch.zeros(2, 2) for key in tensors}, path)


def _truncated(path):
    write(path, *FORMATS["bf16"])
    path.write_bytes(path.read_bytes()[:-1000])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: write(path, scaled(entry={"format": "fp3"}), "layer"), "the format 'fp3' is unknown"),
        (lambda path: write(path, lambda w: ({"weight": w.to(FP8)}, w, E4M3), "layer"), "has no scale"),
        (lambda path: write(path, lambda w: ({"weight": w.to(torch.uint8)}, w, None), None), "unknown format"),
        (
            lambda path: write(path, lambda w: ({"weight": w, "weight_scale": w[:3, :2].clone()}, w, None), None),
            "does not fit",
        ),
        (_truncated, "truncated or damaged"),
        (lambda path: path.write_bytes(b""), "truncated or damaged"),
        (lambda path: path.write_text("<html>Access denied</html>"), "truncated or damaged"),
        (_saved(["lora_unet_double_blocks_0_img_attn_qkv.lora_up.weight"]), "is a LoRA"),
        (_saved(["decoder.conv_in.weight", "encoder.conv_in.weight"]), "is a VAE"),
        (_saved(["encoder.block.0.layer.0.SelfAttention.q.weight"]), "is a text encoder"),
        (_saved(["model.diffusion_model.input_blocks.0.0.weight"]), "is not a model that Lockstep runs"),
        (_saved(["double_blocks.0.img_mod.lin.weight"]), "incomplete"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(tmp_path, make, message):
    make(path := tmp_path / "chosen.safetensors")
    with pytest.raises(InputError, match=f"chosen.safetensors.*{message}"):
        open_file(path)


def test_a_pickle_is_never_opened(tmp_path):
    torch.save({}, path := tmp_path / "model.ckpt")
    with pytest.raises(InputError, match="Pickled files are never opened"):
        open_file(path)
