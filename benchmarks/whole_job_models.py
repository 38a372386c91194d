"""The models of whole_job.py: ComfyUI's own classes with random weights, and the nodes that load them from files.

    python whole_job_models.py MODELS_FOLDER     writes the files, with ComfyUI's Python

As a node pack it has loaders for the text encoders, the VAEs and SDXL, which ComfyUI's own take to be full size. It
also has a sampler with a loop of its own, as WanVideoWrapper has.
"""

import io
import json
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "host"))
    import comfyui  # noqa: F401
    import core_files
    import sentencepiece
    import spandrel.architectures.Compact
    import vaes
    from safetensors.torch import save_file
    from zoo.case import build, random, random_weights
    from zoo.unets import XL

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import comfy.utils
import folder_paths
import torch
from comfy.text_encoders import wan, z_image

CUDA = torch.cuda.is_available()
HEADS = 6
WIDTH = 128 * HEADS
TEXT_WIDTH = 2048 if CUDA else 256
VAES = {"flux": "comfy.sd.AutoencodingEngine", "sdxl": "comfy.sd.AutoencoderKL", "wan": "comfy.ldm.wan.vae.WanVAE"}
LORA_RANK = 16
# On a card the transformers have their released sizes, and Wan is in fp8 as in its template.
WAN = {"in_dim": 36} | ({} if CUDA else {"dim": WIDTH, "num_heads": HEADS, "ffn_dim": 3 * WIDTH, "num_layers": 12})
Z_IMAGE = {} if CUDA else {"dim": WIDTH, "n_heads": HEADS, "n_kv_heads": HEADS, "n_layers": 6}
UMT5 = {"d_model": TEXT_WIDTH, "d_ff": 4 * TEXT_WIDTH, "num_heads": TEXT_WIDTH // 64, "num_layers": 2, "vocab_size": 64}
QWEN = {"hidden_size": TEXT_WIDTH, "intermediate_size": 4 * TEXT_WIDTH, "num_hidden_layers": 24}
QWEN |= {"num_attention_heads": TEXT_WIDTH // 128, "num_key_value_heads": TEXT_WIDTH // 128}
ENCODERS = {
    "umt5xxl": (wan.te(), wan.WanT5Tokenizer, UMT5),
    "qwen3_4b": (z_image.te(), z_image.ZImageTokenizer, QWEN),
}


def text_encoder(name, weights, vocabulary):
    model, tokenizer, config = ENCODERS[name]
    return comfy.sd.CLIP(
        SimpleNamespace(clip=model, tokenizer=tokenizer, params={}),
        tokenizer_data={"spiece_model": vocabulary},
        state_dict=weights,
        model_options={f"{name}_model_config": config},
    )


class NarrowTextEncoder:
    RETURN_TYPES = ("CLIP",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": (list(ENCODERS),)}}

    def load(self, name):
        weights = comfy.utils.load_torch_file(folder_paths.get_full_path("text_encoders", f"{name}.safetensors"))
        vocabulary = weights.pop("spiece_model")
        return (text_encoder(name, weights, vocabulary),)


class NarrowVAE:
    RETURN_TYPES = ("VAE",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": (list(VAES),)}}

    def load(self, name):
        path = folder_paths.get_full_path("vae", f"{name}.safetensors")
        weights, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
        model = pkgutil.resolve_name(VAES[name])(**json.loads(metadata["arguments"]))
        with mock.patch(VAES[name], lambda **_: model):
            return (comfy.sd.VAE(weights),)


def sdxl(config):
    supported = comfy.supported_models.SDXL(config)
    supported.unet_config |= config
    supported.set_inference_dtype(torch.float16 if CUDA else torch.float32, None)
    return supported.get_model({})


class NarrowSDXL:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": (["sdxl.safetensors"],)}}

    def load(self, name):
        path = folder_paths.get_full_path("diffusion_models", name)
        weights, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
        model = sdxl(json.loads(metadata["config"]))
        model.load_model_weights(weights, assign=comfy.memory_management.aimdo_enabled)
        devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
        return (comfy.model_patcher.CoreModelPatcher(model, *devices),)


class Pooled:
    """Adds the vector that SDXL's own text encoders give."""

    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "add"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"conditioning": ("CONDITIONING",)}}

    def add(self, conditioning):
        return ([[text, {"pooled_output": text.mean(1)[:, :16]}] for text, _ in conditioning],)


class OwnLoader:
    RETURN_TYPES = ("OWN_MODEL",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": (["high.safetensors"],)}}

    def load(self, name):
        return (comfy.sd.load_diffusion_model(folder_paths.get_full_path("diffusion_models", name)),)


class OwnLoop:
    RETURN_TYPES = ("LATENT",)
    FUNCTION = "sample"

    @classmethod
    def INPUT_TYPES(cls):
        numbers = dict.fromkeys(("side", "frames", "steps", "seed"), ("INT", {"max": 2**32}))
        return {"required": {"network": ("OWN_MODEL",), "text": ("CONDITIONING",), **numbers}}

    def sample(self, network, text, side, frames, steps, seed):
        comfy.model_management.load_models_gpu([network])
        shape = 1, 36, (frames + 3) // 4, side // 8, side // 8
        like = {"device": network.load_device, "dtype": network.model.get_dtype_inference()}
        latents = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(**like)
        bar = comfy.utils.ProgressBar(steps)
        for step in range(steps):
            timestep = torch.tensor([1000 * (1 - step / steps)], device=network.load_device)
            latents[:, :16] -= network.model.diffusion_model(latents, timestep, text[0][0].to(**like)) / steps
            bar.update(1)
        return ({"samples": latents[:, :16].float().cpu()},)


NODES = NarrowTextEncoder, NarrowVAE, NarrowSDXL, Pooled, OwnLoader, OwnLoop
NODE_CLASS_MAPPINGS = {node.__name__: node for node in NODES}


def stored_weights(network, seed=0):
    """Drawn one at a time, for all of a released model's would not fit the RAM in fp32."""
    weights = {}
    for number, parameter in enumerate(network.named_parameters()):
        weights |= random_weights(SimpleNamespace(named_parameters=lambda one=parameter: [one]), 10_000 * seed + number)
        if CUDA:
            weights[parameter[0]] = weights[parameter[0]].bfloat16()
    return weights


def write_transformers(folder):
    config = core_files.Z_IMAGE | Z_IMAGE | {"cap_feat_dim": TEXT_WIDTH}
    weights = stored_weights(build("ZImage", config, torch.device("meta")).diffusion_model)
    save_file(weights, folder / "diffusion_models/z_image.safetensors", {"tiny": json.dumps(["ZImage", config])})
    config = core_files.WAN | WAN | {"text_dim": TEXT_WIDTH}
    network = build("WAN21_T2V", config, torch.device("meta")).diffusion_model
    for seed, name in enumerate(("high", "low")):
        weights = stored_weights(network, seed)
        metadata = {"config": json.dumps({"transformer": config})}
        stored = core_files.quantized(weights, "float8_e4m3fn") if CUDA else weights
        save_file(stored, folder / f"diffusion_models/{name}.safetensors", metadata)
        save_file(lora_for(weights, seed), folder / f"loras/{name}.safetensors")


def lora_for(weights, seed):
    """On every linear layer of the blocks, as the template's four-step LoRAs are."""
    lora = {}
    for key, weight in weights.items():
        if key.startswith("blocks.") and weight.ndim == 2:
            layer = f"diffusion_model.{key.removesuffix('.weight')}"
            rows, columns = weight.shape
            lora[f"{layer}.lora_down.weight"] = random(LORA_RANK, columns, seed=seed) / columns**0.5
            lora[f"{layer}.lora_up.weight"] = 0.05 * random(rows, LORA_RANK, seed=seed)
    return lora


def write_text_encoders(folder):
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([__doc__]), model_writer=pieces, model_type="char", vocab_size=64, minloglevel=2
    )
    vocabulary = torch.ByteTensor(list(pieces.getvalue()))
    for name in ENCODERS:
        weights = random_weights(text_encoder(name, [], vocabulary).cond_stage_model)
        weights = {key: weight.half() for key, weight in weights.items()}
        save_file(weights | {"spiece_model": vocabulary}, folder / f"text_encoders/{name}.safetensors")


def write_vaes(folder):
    with mock.patch(VAES["flux"], wraps=comfy.sd.AutoencodingEngine) as constructor:
        flux = vaes.flux(128 if CUDA else 32)
    save_file(flux.get_sd(), folder / "vae/flux.safetensors", {"arguments": json.dumps(constructor.call_args.kwargs)})
    arguments = vaes.WAN | ({"dim": 96} if CUDA else {"dim": 2, "num_res_blocks": 1})
    video = vaes.loaded(pkgutil.resolve_name(VAES["wan"])(**arguments), VAES["wan"])
    save_file(video.get_sd(), folder / "vae/wan.safetensors", {"arguments": json.dumps(arguments)})


def write_sdxl(folder):
    """With its VAE and an upscaler."""
    config = XL | {"model_channels": 320 if CUDA else 64, "context_dim": TEXT_WIDTH, "num_head_channels": 64}
    weights = stored_weights(sdxl(config).diffusion_model)
    save_file(weights, folder / "diffusion_models/sdxl.safetensors", {"config": json.dumps(config)})
    arguments = {"ddconfig": vaes._autoencoder(4, 128 if CUDA else 32), "embed_dim": 4}
    vae = vaes.loaded(comfy.sd.AutoencoderKL(**arguments), VAES["sdxl"])
    save_file(vae.get_sd(), folder / "vae/sdxl.safetensors", {"arguments": json.dumps(arguments)})
    upscaler = spandrel.architectures.Compact.Compact(num_feat=64 if CUDA else 32, num_conv=16, upscale=2)
    save_file(upscaler.state_dict(), folder / "upscale_models/compact.safetensors")


if __name__ == "__main__":
    models = Path(sys.argv[1])
    for kind in ("diffusion_models", "loras", "text_encoders", "upscale_models", "vae"):
        (models / kind).mkdir(parents=True)
    for write in (write_transformers, write_text_encoders, write_vaes, write_sdxl):
        write(models)
