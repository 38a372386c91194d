"""ComfyUI's video models. Most latents give 5 frames of 5 by 5 tokens, which neither 2 nor 3 ranks share evenly."""

import comfy.clip_vision
import torch
from comfy.ldm.wan import model_animate
from comfy.nested_tensor import NestedTensor
from comfy_extras import nodes_ar_video, nodes_custom_sampler, nodes_lt

from .case import Case, random

LATENT = (1, 16, 5, 10, 10)


def video(channels=16, frames=5, side=10, seed=3):
    return random(1, channels, frames, side, side, seed=seed)


def mask(*kept, channels=1, frames=5, side=10):
    """1 where the model is to generate, and 0 in the frames that it is given."""
    ones = torch.ones(1, channels, frames, side, side)
    ones[:, :, list(kept)] = 0
    return ones


def from_first_frame(channels=16, side=10):
    return {"samples": video(channels, side=side, seed=0), "noise_mask": mask(0, side=side)}


def vision(tokens=17, width=1280, seed=4):
    output = comfy.clip_vision.Output()
    output.penultimate_hidden_states = output.last_hidden_state = random(1, tokens, width, seed=seed)
    return output


PADDED = {"attention_mask": torch.tensor([[1] * 6 + [0] * 2])}
POOLED = {"pooled_output": random(1, 16, seed=5)}
START = {"concat_latent_image": video(), "concat_mask": mask(0)}
CLIP = {"clip_vision_output": vision()}
REFERENCE = {"reference_latents": [video(frames=1, seed=6)]}

WAN = {"image_model": "wan2.1", "dim": 48, "num_heads": 3, "ffn_dim": 96, "num_layers": 2, "text_dim": 32}
CAMERA = START | {"camera_conditions": video(24, side=80, seed=7)}
SCAIL = CLIP | REFERENCE | {"pose_video_latent": video(side=5, seed=7)}


def wan(kind, model_type, extra=None, latent=LATENT, prepare=None, run=None, **config):
    return Case(kind, WAN | {"model_type": model_type} | config, latent, extra=extra or {}, prepare=prepare, run=run)


def causal_forcing(model, case):
    """Blocks of 3 frames and of 2, at cfg 1, since the sampler's key cache has no room for a negative prompt."""
    (sampler,) = nodes_ar_video.SamplerARVideo.execute(3)
    (sigmas,) = nodes_custom_sampler.BasicScheduler.execute(model, "simple", 2, 1.0)
    prompts = case.conditioning(1), case.conditioning(2)
    return nodes_custom_sampler.SamplerCustom.execute(model, True, 1, 1.0, *prompts, sampler, sigmas, case.start())[0]


def small_faces(model):
    """Cuts Animate's motion encoder, which no option sizes, from faces of 512 pixels to faces of 8."""
    encoder = model.diffusion_model.motion_encoder.enc
    last = model_animate.EqualConv2d(64, 512, 4, bias=False)
    encoder.net_app.convs = torch.nn.ModuleList([*encoder.net_app.convs[:2], last.requires_grad_(False)])
    for seed, (name, parameter) in enumerate(encoder.named_parameters()):
        if name.endswith("weight"):  # these layers divide by the root of their width themselves
            parameter.data = random(*parameter.shape, seed=seed)


LTX = {"image_model": "ltxv", "num_layers": 2, "num_attention_heads": 3, "attention_head_dim": 16}
LTX |= {"cross_attention_dim": 48, "caption_channels": 32, "causal_temporal_positioning": True}
LTX23 = LTX | {
    **{"image_model": "ltxav", "rope_type": "split", "frequencies_precision": "float64"},
    **{"use_middle_indices_grid": True, "av_ca_timestep_scale_multiplier": 1000, "cross_attention_adaln": True},
    **{"apply_gated_attention": True, "caption_proj_before_connector": True, "caption_projection_first_linear": False},
    **{"audio_num_attention_heads": 3, "audio_attention_head_dim": 8, "audio_cross_attention_dim": 24},
    **{"connector_num_attention_heads": 2, "connector_attention_head_dim": 24, "connector_num_layers": 1},
    **{"audio_connector_attention_head_dim": 12, "connector_apply_gated_attention": True},
}
LTX_PROMPT = {"frame_rate": 24.0, "unprocessed_ltxav_embeds": True}
LTX_AUDIO = {"samples": random(1, 8, 11, 16, seed=1)}


def ltxav(latent, extra):
    return Case("LTXAV", LTX23, nodes_lt.LTXVConcatAVLatent.execute(latent, LTX_AUDIO)[0], (8, 72), extra)


class GuideVAE:
    """As much of LTX's VAE as LTXVAddGuide uses."""

    downscale_index_formula = (8, 32, 32)

    def encode(self, pixels):
        return video(128, frames=1, side=5, seed=int(pixels.mean().round()))


def ltxav_guides():
    """Three frames to generate, and a guide for the first and for the last."""
    prompt, latent = [[None, LTX_PROMPT]], {"samples": video(128, frames=3, side=5, seed=0)}
    for seed, frame, strength in (3, 0, 0.8), (4, -1, 0.5):
        image = torch.full((1, 8, 8, 3), float(seed))
        prompt, _, latent = nodes_lt.LTXVAddGuide.execute(prompt, prompt, GuideVAE(), latent, image, frame, strength)
    return ltxav(latent, prompt[0][1])


H3 = {
    **{"image_model": "minimax_h3", "hidden_size": 64, "num_attention_heads": 3, "attention_head_dim": 32},
    **{"num_layers": 2, "token_refiner_num_layers": 2, "ffn_hidden_size": 96, "text_dim": 32},
    **{"time_embed_hidden_size": 64, "time_embed_dim": 32, "rope_inv_freq_len": 4},
}
H3_FIRST_FRAME = {
    "minimax_keyframes": [{"resolved_frame_index": 0, "latent": random(1, 24, 1, 6, 10, seed=3)}],
    "minimax_token_tags": torch.tensor([1, 0, 0, 0, 1, 1, 1, 1]),
}
H3_LATENT = {"samples": NestedTensor((random(1, 24, 7, 6, 10), random(1, 32, 2, 11, seed=1)))}


def h3_frequencies(model):
    model.diffusion_model.rope.inv_freq.copy_(10000 ** -(torch.arange(4) / 4))


HUNYUAN = {
    **{"image_model": "hunyuan_video", "in_channels": 16, "out_channels": 16, "patch_size": [1, 2, 2], "theta": 256},
    **{"hidden_size": 48, "num_heads": 3, "axes_dim": [4, 6, 6], "depth": 2, "depth_single_blocks": 2},
    **{"context_in_dim": 32, "vec_in_dim": 16, "mlp_ratio": 4.0, "qkv_bias": True, "guidance_embed": True},
    **{"byt5": False, "meanflow": False, "meanflow_sum": False, "use_cond_type_embedding": False},
    "vision_in_dim": None,
}
HUNYUAN15 = HUNYUAN | {
    **{"in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "depth_single_blocks": 0, "vec_in_dim": None},
    **{"guidance_embed": False, "byt5": True, "use_cond_type_embedding": True, "vision_in_dim": 1152},
    "meanflow_sum": True,
}
HUNYUAN15_LATENT = (1, 32, 5, 5, 5)
HUNYUAN15_PROMPT = {"pooled_output": None, "conditioning_byt5small": random(1, 3, 1472, seed=5)}
HUNYUAN15_PROMPT |= {"clip_vision_output": vision(9, 1152)}

CASES: dict[str, Case] = {
    "MiniMaxH3": Case("MiniMaxH3", H3, H3_LATENT, extra=H3_FIRST_FRAME, prepare=h3_frequencies),
    "WAN21_Vace": wan(
        "WAN21_Vace",
        "vace",
        {"vace_frames": [video(32)], "vace_mask": [mask(0, channels=64)], "vace_strength": [0.8]},
        num_layers=4,
        vace_layers=2,
        vace_in_dim=96,
    ),
    "WAN22_Animate": wan(
        "WAN22_Animate",
        "animate",
        START | CLIP | {"pose_video_latent": video(frames=4, seed=7), "face_video_pixels": video(3, 13, 8, seed=8)},
        prepare=small_faces,
        in_dim=36,
        num_layers=5,  # one face block to every five
    ),
    "WAN21_CausalAR_T2V": wan("WAN21_CausalAR_T2V", "t2v", run=causal_forcing, causal_ar=True),
    "LTXAV": ltxav({"samples": video(128, side=5, seed=0)}, LTX_PROMPT),
    "LTXAV guides": ltxav_guides(),
    "HunyuanVideo15": Case(
        "HunyuanVideo15",
        HUNYUAN15,
        HUNYUAN15_LATENT,
        extra=HUNYUAN15_PROMPT | {"concat_latent_image": video(32, side=5), "concat_mask": mask(0, side=5)},
    ),
    "WAN21_I2V first-last-frame": wan(
        "WAN21_I2V",
        "i2v",
        START | {"concat_mask": mask(0, -1, channels=4), "clip_vision_output": vision(2 * 17)},
        in_dim=36,
        flf_pos_embed_token_number=2 * 17,
    ),
}
UNBUILT: dict[str, str] = {}
