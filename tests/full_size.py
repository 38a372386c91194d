"""The released models at full size without their values: sparse folders, run on fake CUDA tensors as one rank of many.

A fake tensor has no values, so anything that would sync with the device raises.
"""

import json
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache

import diffusers as d
import sparse
import torch
import torch.distributed as dist
from comfyui_lockstep.parallel.context.exchange import Group, Groups
from comfyui_lockstep.parallel.context.links.distributed import DistributedLink
from comfyui_lockstep.parallel.pipeline.worker.components import Components
from comfyui_lockstep.parallel.pipeline.worker.decode import decode_share
from comfyui_lockstep.parallel.pipeline.worker.denoiser import Denoiser
from comfyui_lockstep.parallel.pipeline.worker.loop import run_stage
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
KL = {"latent_channels": 16, "block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "sample_size": 1024}
KL |= {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "shift_factor": 0.1,
}
EULER = d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
UNIPC = d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
I2V = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
NEWER = dict.fromkeys(("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod"), True)

FLUX = (lambda: d.FluxTransformer2DModel(guidance_embeds=True), lambda: d.AutoencoderKL(**KL), EULER)
_LTX_VAE = lambda: d.AutoencoderKLLTX2Video(spatial_compression_ratio=32, temporal_compression_ratio=8)  # noqa: E731
# name: (pipeline, transformer, VAE, scheduler)
MODELS = {
    "flux": ("FluxPipeline", *FLUX),
    "kontext": ("FluxKontextPipeline", *FLUX),
    "qwen": ("QwenImagePipeline", d.QwenImageTransformer2DModel, d.AutoencoderKLQwenImage, EULER),
    "qwen_edit": ("QwenImageEditPlusPipeline", d.QwenImageTransformer2DModel, d.AutoencoderKLQwenImage, EULER),
    "qwen_edit_2511": (
        "QwenImageEditPlusPipeline",
        lambda: d.QwenImageTransformer2DModel(zero_cond_t=True),
        d.AutoencoderKLQwenImage,
        EULER,
    ),
    "z_image": ("ZImagePipeline", d.ZImageTransformer2DModel, lambda: d.AutoencoderKL(**KL), EULER),
    "chronoedit": ("ChronoEditPipeline", lambda: d.ChronoEditTransformer3DModel(**I2V), d.AutoencoderKLWan, UNIPC),
    "wan": ("WanPipeline", d.WanTransformer3DModel, d.AutoencoderKLWan, UNIPC),
    "wan_i2v": ("WanImageToVideoPipeline", lambda: d.WanTransformer3DModel(**I2V), d.AutoencoderKLWan, UNIPC),
    "wan22_i2v": (
        "WanImageToVideoPipeline",
        lambda: d.WanTransformer3DModel(in_channels=36),
        d.AutoencoderKLWan,
        UNIPC,
    ),
    "ltx2": ("LTX2Pipeline", lambda: d.LTX2VideoTransformer3DModel(rope_type="split"), _LTX_VAE, EULER),
    "ltx23": (
        "LTX2Pipeline",
        lambda: d.LTX2VideoTransformer3DModel(rope_type="split", use_prompt_embeddings=False, **NEWER),
        _LTX_VAE,
        EULER,
    ),
}
SIZES = {
    "flux": {"width": 1008, "height": 1008},
    "qwen": {"width": 1328, "height": 1328},
    "z_image": {"width": 1024, "height": 1024},
    "chronoedit": {"width": 1280, "height": 720, "images": [torch.zeros(720, 1280, 3)]},
    "ltx2": {"width": 1536, "height": 1024, "frames": 121, "two_stage": True},
}


def write_folder(root, name, fp8=False):
    """With `fp8`, the blocks' linear layers are scaled fp8."""
    pipeline, transformer, vae, scheduler = MODELS[name]
    folder = root / f"{name}{'-fp8' * fp8}"
    if folder.exists():
        return folder
    builders = {"transformer": transformer, "vae": vae}
    if "wan22" in name:
        builders["transformer_2"] = transformer
    if "ltx" in name:
        builders |= {"audio_vae": d.AutoencoderKLLTX2Audio, "latent_upsampler": d.LTX2LatentUpsamplerModel}
    index = {"_class_name": pipeline, "boundary_ratio": 0.9 if "wan22" in name else None}
    for part, build in builders.items():
        with torch.device("meta"):
            module = build()
        module.save_config(folder / part)
        tensors = {key: tensor.bfloat16() for key, tensor in module.state_dict().items()}
        for key, tensor in list(tensors.items()):
            if fp8 and tensor.ndim == 2 and key.endswith(".weight") and ("blocks." in key or "layers." in key):
                tensors[key], tensors[f"{key}_scale"] = tensor.to(torch.float8_e4m3fn), torch.empty(())
        sparse.write(folder / part / "diffusion_pytorch_model.safetensors", tensors)
        index[part] = ["diffusers", type(module).__name__]
    scheduler.save_config(folder / "scheduler")
    index["scheduler"] = ["diffusers", type(scheduler).__name__]
    for part in ("text_encoder", "text_encoder_2", "image_encoder", "vocoder", "connectors"):
        sparse.write(folder / part / "model.safetensors", {})
        (folder / part / "config.json").write_text("{}")
        index[part] = ["transformers", "Absent"]
    for part in ("tokenizer", "tokenizer_2", "image_processor"):
        (folder / part).mkdir()
        (folder / part / "tokenizer_config.json").write_text("{}")
        index[part] = ["transformers", "Absent"]
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def encoded(name, outline):
    """Shaped as the family's `encode` would give them."""
    request, folder = outline.request, outline.folder
    half = lambda *shape: torch.empty(shape, dtype=torch.bfloat16)  # noqa: E731
    count = outline.works[0].branches
    if "ltx" in name:
        side = 32 * (1 + request.two_stage)
        frames, height, width = request.frames // 8 + 1, request.height // side, request.width // side
        audio, widths = (
            torch.empty(outline.family.audio_shape(folder, request)),
            (4096, 2048) if "23" in name else (3840,) * 2,
        )
        text = {"text": half(1, 1024, widths[0]), "audio_text": half(1, 1024, widths[1])}
        noise = [half(1, 128, frames, 2 * height, 2 * width), audio]
        return {"latents": [torch.empty(1, 128, frames, height, width), audio], "noise": noise} | dict.fromkeys(
            ("positive", "negative"), text
        )
    shape = outline.family.latent_shape(folder, request)
    if outline.family.video or name == "chronoedit":
        image = {"image": half(1, 257, 1280)} if folder.config("transformer").get("image_dim") else {}
        start = {"condition": torch.empty(1, 20, *shape[2:])} if request.images else {}
        return {"latents": [torch.empty(shape)], "branches": [{"text": half(1, 512, 4096)} | image] * count} | start
    branch = {
        "FLUX.1": {"text": half(1, 512, 4096), "pooled": half(1, 768), "guidance": torch.empty(1)},
        "Qwen-Image": {"text": half(1, 101, 3584), "mask": torch.ones(1, 101, dtype=torch.bool)},
        "Z-Image": {"text": [half(45, 2560)]},
    }[outline.family.name]
    references = [half(*shape[:-2], 104, 156) for _ in request.images if request.denoise == 1]
    return {"latents": [half(*shape)], "branches": [branch] * count, "references": references}


class Peak(TorchDispatchMode):
    """The most bytes that were on the fake card at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def set(self, key, size):
        self.now += size - self.sizes.pop(key, 0)
        self.sizes |= {key: size} if size else {}
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        out = func(*args, **kwargs or {})
        for tensor in tree_leaves(out):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == "cuda":
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    weakref.finalize(storage, self.set, id(storage), 0)
                    self.set(id(storage), storage.nbytes())
        return out


class _FusedAttention(torch.overrides.TorchFunctionMode):
    """Without a card to ask, SDPA falls back on plain matrix products. With one, it takes a fused kernel."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        q, k, v = args[:3] or (kwargs[name] for name in ("query", "key", "value"))
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, False)[0]


@contextmanager
def _one_rank_of(count):
    link = DistributedLink(FakeStore(), count - 1, count, "fake", "127.0.0.1")
    try:
        yield _Groups(count - 1, count, link)
    finally:
        dist.destroy_process_group()


class _Groups(Groups):
    def mine(self, groups, on_host=False):
        return Group(1, 0, self.traffic) if on_host else super().mine(groups)


@lru_cache(maxsize=1)
def _unloaded(model):
    return Denoiser(model, CUDA, lambda: None), FakeTensorMode(allow_non_fake_inputs=True)


def run(name, outline, plan, peak=None):
    """A step of each stage as the last rank, and with `peak` a tile of the decode. Gives latents and traffic."""
    family, model = outline.family, replace(outline.model("transformer", "bf16"), placement=plan.placement)
    parts = Components(outline.folder, torch.bfloat16, "none", CUDA, lambda: 0)
    (denoiser, mode), inputs = _unloaded(model), encoded(name, outline)
    with _one_rank_of(len(plan.working)) as groups, torch.no_grad(), ExitStack() as tracking:
        teams = [groups.team(layout) for layout in plan.layouts]
        with mode:
            inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(CUDA), inputs)
        steps = family.stages(parts, outline.request, inputs)
        for context in (mode, _FusedAttention(), *((peak,) if peak else ())):
            tracking.enter_context(context)
        if not denoiser.tokens:  # it has never run
            for stored in denoiser.source.weights.values():
                stored.tensors.update({k: torch.empty(t.shape, dtype=t.dtype) for k, t in stored.tensors.items()})
            denoiser.load(groups.everyone(), None, lambda: None)
        latents = inputs["latents"]
        for stage, team in zip(steps, teams, strict=True):
            if stage.entering == "upsample":
                parts._loaded["latent_upsampler"] = fake_module(outline.folder, "latent_upsampler")
            latents = stage.enter(latents) if stage.enter else latents
            one = replace(stage, steps=stage.steps[:1])
            latents = run_stage(denoiser, one, latents, team, {}, lambda: False, lambda *_: None)
        if peak:
            parts.drop()
            vae = fake_module(outline.folder, "vae", without="encoder.")
            decode_share(vae, family.vae_arguments(vae, latents), 0, 64, lambda: None)  # the first tile is a largest
        return latents, groups.traffic


def fake_module(folder, part, without="!"):
    config = folder.config(part)
    with torch.device("meta"):
        module = getattr(d, config["_class_name"]).from_config(config)
    shapes = {key: tensor.shape for key, tensor in module.state_dict().items()}
    place = {key: "cpu" if key.startswith(without) else CUDA for key in shapes}
    module.load_state_dict(
        {k: torch.empty(shapes[k], dtype=torch.bfloat16, device=place[k]) for k in shapes}, assign=True
    )
    return module.eval()
