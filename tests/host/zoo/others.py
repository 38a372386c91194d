"""ComfyUI's audio and 3D models, and its classes that are not diffusion models."""

from collections.abc import Callable
from dataclasses import dataclass

import comfy.ops
import comfy.supported_models
import torch
from comfy.ldm.ace.lyric_encoder import ConformerEncoder
from comfy.ldm.audio.embedders import NumberConditioner
from comfy.ldm.minimax_music import dit as music
from comfy.nested_tensor import NestedTensor

from .case import Case, build, random

OPS = comfy.ops.disable_weight_init


def fill_norms_and_frequencies(model):
    for name, parameter in model.named_parameters():
        if name.endswith("gamma"):
            parameter.data += 1
    for name, buffer in model.diffusion_model.named_buffers():
        if name.endswith("inv_freq"):
            buffer.copy_(10000 ** -(torch.arange(len(buffer)) / len(buffer)))
        elif name.endswith("beta"):
            buffer.zero_()


@dataclass(frozen=True)
class MadeCase(Case):
    """For a case with a `make` of its own. Its layers and its forward pass are still ComfyUI's."""

    prepare: Callable = fill_norms_and_frequencies


def stable_audio(kind, config):
    """The class demands weights for its embedders of seconds, and makes them 768 wide whatever the prompt's width."""
    features = config["timestep_features_type"]
    embedder = NumberConditioner(768, fourier_features_type=features).state_dict()
    file = {"prompt.padding_embedding": torch.zeros(config["cond_token_dim"])}
    file |= {f"seconds_{which}.{key}": value for which in ("start", "total") for key, value in embedder.items()}
    supported = getattr(comfy.supported_models, kind)(config)
    supported.set_inference_dtype(torch.float32, None)
    model = supported.get_model({f"conditioner.conditioners.{key}": value for key, value in file.items()})
    for name, wide in list(model.named_children()):
        if isinstance(wide, NumberConditioner):
            setattr(model, name, NumberConditioner(config["cond_token_dim"], wide.min_val, wide.max_val, features))
    return model


def ace_step(kind, config):
    """No option sizes the lyric encoder, which has 80 million weights."""
    model, width = build(kind, config), config["lyric_hidden_size"]
    model.diffusion_model.lyric_encoder = ConformerEncoder(
        width, width, attention_heads=3, linear_units=96, num_blocks=2, static_chunk_size=0, operations=OPS
    )
    return model


def minimax_music(kind, config):
    """The class has no options at all, and 2.4 billion weights."""
    model, width, condition = build(kind, config, device="meta"), 120, 32
    dit, channels = model.diffusion_model.diffusion_transformer, 2 * 128 + condition
    model.diffusion_model.latent_conditioners[0] = OPS.Conv1d(4096, condition, 3, padding=1)
    dit.preprocess_conv = OPS.Conv1d(channels, channels, 1, bias=False)
    dit.to_timestep_embed[0], dit.to_timestep_embed[2] = OPS.Linear(256, width), OPS.Linear(width, width)
    dit.transformer.project_in = OPS.Linear(channels, width, bias=False)
    dit.transformer.project_out = OPS.Linear(width, 128, bias=False)
    blocks = (music.TransformerBlock(width, width // 3, 128, torch.float32, None, OPS) for _ in range(2))
    dit.transformer.layers = torch.nn.ModuleList(blocks)
    model.diffusion_model.to_empty(device="cpu")
    model.device = None
    return model


# Cross-attention has 2 key heads, for the prompt is half as wide as the model.
STABLE_AUDIO = {"audio_model": "dit1.0", "embed_dim": 128, "num_heads": 4, "depth": 2, "cond_token_dim": 64}
STABLE_AUDIO |= {"global_cond_dim": 128, "timestep_features_type": "learned"}
STABLE_AUDIO3 = STABLE_AUDIO | {
    **{"embed_dim": 96, "num_heads": 3, "io_channels": 256, "project_cond_tokens": True, "global_cond_dim": 64},
    **{"global_cond_shared_embed": True, "global_cond_type": "adaLN", "timestep_features_type": "expo"},
    **{"attn_kwargs": {"qk_norm": "rms", "differential": True}, "norm_type": "rms_norm"},
    **{"num_memory_tokens": 6, "local_add_cond_dim": 257},
}
ACE = {
    **{"audio_model": "ace", "num_layers": 2, "num_attention_heads": 3, "attention_head_dim": 16, "mlp_ratio": 2.5},
    **{"text_embedding_dim": 32, "lyric_encoder_vocab_size": 16, "lyric_hidden_size": 48, "ssl_latent_dims": [8, 8]},
    "max_position": 256,
}
ACE15 = {
    **{"audio_model": "ace1.5", "hidden_size": 64, "num_heads": 4, "num_kv_heads": 2, "head_dim": 16},
    **{"intermediate_size": 96, "encoder_hidden_size": 64, "encoder_num_heads": 4, "encoder_intermediate_size": 96},
    **{"num_dit_layers": 2, "num_lyric_layers": 2, "num_timbre_layers": 2, "text_hidden_dim": 32, "fsq_dim": 64},
    "sliding_window": 16,  # shorter than the latent, as in a song
}
ACE15_PROMPT = {"conditioning_lyrics": random(1, 11, 32, seed=3), "audio_codes": [list(range(0, 64000, 1280))]}
HUNYUAN3D = {"image_model": "hunyuan3d2", "hidden_size": 48, "num_heads": 3, "context_in_dim": 32}
HUNYUAN3D |= {"depth": 2, "depth_single_blocks": 2}
HUNYUAN3D21 = {"image_model": "hunyuan3d2_1", "hidden_size": 48, "num_heads": 3, "context_dim": 32}
HUNYUAN3D21 |= {"depth": 3, "num_moe_layers": 2, "guidance_cond_proj_dim": None}
TRIPO = {"image_model": "triposplat", "q_token_length": 125, "model_channels": 48, "num_head_channels": 16}
TRIPO |= {"cond_channels": 32, "num_blocks": 2}
TRIPO_LATENT = {"samples": NestedTensor((random(1, 125, 16), random(1, 1, 5, seed=1)))}

CASES: dict[str, Case] = {
    "StableAudio3": MadeCase("StableAudio3", STABLE_AUDIO3, (1, 256, 125), (8, 64), make=stable_audio),
    "StableAudio": MadeCase("StableAudio", STABLE_AUDIO, (1, 64, 124), (8, 64), make=stable_audio),
    "ACEStep": MadeCase(
        "ACEStep", ACE, (1, 8, 16, 125), extra={"conditioning_lyrics": torch.arange(11)[None]}, make=ace_step
    ),
    "ACEStep15": Case("ACEStep15", ACE15, (1, 64, 250), extra=ACE15_PROMPT),
    # Its prompt is 8 layers of a language model's states, with a frame for about every 3.4 of the latent.
    "MiniMaxMusic3": MadeCase(
        "MiniMaxMusic3",
        {"audio_model": "minimax_music3"},
        (1, 128, 130),
        (38, 8 * 4096),
        {"conditioning_scale": torch.ones(1, 1, 1)},
        make=minimax_music,
    ),
    # ComfyUI knows the mini model by its depth. The turbo models have the guidance embedding.
    "Hunyuan3Dv2mini": Case("Hunyuan3Dv2mini", HUNYUAN3D | {"depth": 8, "guidance_embed": True}, (1, 64, 125)),
    "Hunyuan3Dv2": Case("Hunyuan3Dv2", HUNYUAN3D, (1, 64, 125)),
    "Hunyuan3Dv2_1": Case("Hunyuan3Dv2_1", HUNYUAN3D21, (1, 64, 124)),
    "TripoSplat": Case("TripoSplat", TRIPO, TRIPO_LATENT, (11, 32), {"reference_latents": [random(1, 128, 2, 3)]}),
}
UNBUILT: dict[str, str] = {
    "RT_DETR_v4": "No sampler runs this object detector: its node calls the network on images directly.",
    "SAM3": "No sampler runs this segmenter: its nodes call the network on images directly.",
    "SAM31": "No sampler runs this segmenter: SAM3's nodes call the network on images directly.",
    "DepthAnything3": "No sampler runs this depth estimator: its nodes call the network on images directly.",
}
