"""ComfyUI's video models. Most latents give 5 frames of 5 by 5 tokens, which neither 2 nor 3 ranks share evenly."""

import comfy.clip_vision
import torch
from comfy.ldm.wan import model_animate
from comfy.ldm.wan.model import AudioProjModel
from comfy.nested_tensor import NestedTensor
from comfy_extras import nodes_ar_video, nodes_custom_sampler, nodes_lt

from .case import Case, build, random
from .others import OPS, MadeCase

LATENT = (1, 16, 5, 10, 10)
FOUR_FRAMES = (1, 16, 4, 10, 10)  # where a reference makes the fifth


def video(channels=16, frames=5, side=10, seed=3):
    return random(1, channels, frames, side, side, seed=seed)


def mask(*kept, channels=1, frames=5, side=10):
    """1 where the model is to generate, and 0 in the frames that it is given."""
    ones = torch.ones(1, channels, frames, side, side)
    ones[:, :, list(kept)] = 0
    return ones


def from_first_frame(channels=16, side=10):
    return {"samples": video(channels, side=side, seed=0), "noise_mask": mask(0, side=side)}


def vision(tokens=2, width=1280, seed=4):
    output = comfy.clip_vision.Output()
    output.penultimate_hidden_states = output.last_hidden_state = random(1, tokens, width, seed=seed)
    return output


PADDED = {"attention_mask": torch.tensor([[1] * 6 + [0] * 2])}
POOLED = {"pooled_output": random(1, 16, seed=5)}
START = {"concat_latent_image": video(), "concat_mask": mask(0)}
CLIP = {"clip_vision_output": vision()}
REFERENCE = {"reference_latents": [video(frames=1, seed=6)]}

WAN = {"image_model": "wan2.1", "dim": 192, "num_heads": 3, "ffn_dim": 384, "num_layers": 2, "text_dim": 32}
CAMERA = START | {"camera_conditions": video(24, side=80, seed=7)}
SCAIL = CLIP | REFERENCE | {"pose_video_latent": video(frames=4, side=5, seed=7)}
SCAIL_MASKS = {
    "ref_mask_28ch": (video(28, seed=8) > 0).float().movedim(1, 2),
    "driving_mask_28ch": (video(28, frames=4, side=5, seed=9) > 0).float().movedim(1, 2),
}


def wan(kind, model_type, extra=None, latent=LATENT, make=None, run=None, **config):
    arguments = kind, WAN | {"model_type": model_type} | config, latent, (8, 32), extra or {}
    return MadeCase(*arguments, make=make) if make else Case(*arguments, run=run)


def causal_forcing(model, case):
    """Blocks of 3 frames and of 2, at cfg 1, since the sampler's key cache has no room for a negative prompt."""
    (sampler,) = nodes_ar_video.SamplerARVideo.execute(3)
    (sigmas,) = nodes_custom_sampler.BasicScheduler.execute(model, "simple", 2, 1.0)
    prompts = case.conditioning(1), case.conditioning(2)
    return nodes_custom_sampler.SamplerCustom.execute(model, True, 1, 1.0, *prompts, sampler, sigmas, case.start())[0]


def animate(kind, config):
    """No option sizes the motion encoder, so this cuts it from faces of 512 pixels to faces of 8."""
    model = build(kind, config)
    encoder = model.diffusion_model.motion_encoder.enc
    last = model_animate.EqualConv2d(64, 512, 4, bias=False)
    encoder.net_app.convs = torch.nn.ModuleList([*encoder.net_app.convs[:2], last])
    for layer in encoder.modules():
        if isinstance(layer, model_animate.EqualConv2d | model_animate.EqualLinear):
            layer.scale = 1.0  # the random weights are scaled already
    return model


def humo(kind, config):
    """No option sizes the audio projection, which has 39 million weights."""
    model = build(kind, config)
    model.diffusion_model.audio_proj = AudioProjModel(8, 5, channels=16, intermediate_dim=16, operations=OPS)
    return model


LTX = {"image_model": "ltxv", "num_layers": 5, "num_attention_heads": 3, "attention_head_dim": 16}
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
    **{"meanflow_sum": True, "hidden_size": 384, "axes_dim": [16, 56, 56]},  # or its fixed embedders outweigh it
}
HUNYUAN15_LATENT = (1, 32, 5, 5, 5)
HUNYUAN15_PROMPT = {"pooled_output": None, "conditioning_byt5small": random(1, 2, 1472, seed=5)}
HUNYUAN15_PROMPT |= {"clip_vision_output": vision(2, 1152)}

MOCHI = {
    **{"image_model": "mochi_preview", "depth": 2, "num_heads": 3, "hidden_size_x": 48, "hidden_size_y": 24},
    **{"in_channels": 12, "learn_sigma": False, "qk_norm": True, "qkv_bias": False},
    **{"out_bias": True, "posenc_preserve_area": True, "timestep_scale": 1000.0, "use_t5": True, "t5_feat_dim": 32},
    "mlp_ratio_x": 12288 / 48,  # the blocks assert the full width of their MLP
}

_COSMOS = {
    **{"max_img_h": 16, "max_img_w": 16, "max_frames": 8, "in_channels": 16, "out_channels": 16, "patch_spatial": 2},
    **{"patch_temporal": 1, "model_channels": 72, "num_heads": 3, "num_blocks": 2, "crossattn_emb_channels": 32},
    **{"pos_emb_cls": "rope3d", "use_adaln_lora": True, "adaln_lora_dim": 16},
}
COSMOS = _COSMOS | {
    **{"image_model": "cosmos", "block_x_format": "THWBD", "affline_emb_norm": True, "rope_t_extrapolation_ratio": 2.0},
    **{"extra_per_block_abs_pos_emb": True, "extra_per_block_abs_pos_emb_type": "learnable"},
}
PREDICT2 = _COSMOS | {
    **{"image_model": "cosmos_predict2", "in_channels": 17, "pos_emb_learnable": True},
    **{"rope_h_extrapolation_ratio": 3.0, "rope_w_extrapolation_ratio": 3.0, "rope_enable_fps_modulation": False},
}

KANDINSKY = {
    **{"image_model": "kandinsky5", "model_dim": 48, "axes_dims": (4, 6, 6), "ff_dim": 96, "time_dim": 32},
    **{"num_text_blocks": 2, "num_visual_blocks": 2, "in_text_dim": 32, "in_text_dim2": 16},
}

# The 3B model: plain and shifted windows in turn, and later blocks whose weights text and video share.
SEEDVR = {
    **{"image_model": "seedvr2", "vid_dim": 48, "heads": 3, "head_dim": 20, "rope_dim": 20, "txt_in_dim": 32},
    **{"num_layers": 4, "mm_layers": 2, "norm_eps": 1e-5, "mlp_type": "swiglu", "vid_out_norm": True},
}


def seedvr_prompts(model):
    model.diffusion_model.positive_conditioning = random(8, 32, seed=1)
    model.diffusion_model.negative_conditioning = random(8, 32, seed=2)


COG = {"image_model": "cogvideox", "num_attention_heads": 3, "attention_head_dim": 16, "num_layers": 2}
COG |= {"time_embed_dim": 32, "text_embed_dim": 32, "use_rotary_positional_embeddings": True}
COG15 = COG | {"patch_size_t": 2}
COG15_LATENT = (1, 16, 9, 10, 10)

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
        make=animate,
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
        START | {"concat_mask": mask(0, -1, channels=4), "clip_vision_output": vision(4)},
        in_dim=36,
        flf_pos_embed_token_number=4,
    ),
    "WAN22_T2V": wan("WAN22_T2V", "t2v", latent=from_first_frame(48), in_dim=48, out_dim=48),
    "WAN21_T2V": wan("WAN21_T2V", "t2v"),
    "WAN21_I2V": wan("WAN21_I2V", "i2v", START | CLIP, in_dim=36),
    "WAN21_FunControl2V": wan("WAN21_FunControl2V", "i2v", CLIP | {"concat_latent_image": video(32)}, in_dim=48),
    "WAN21_Camera": wan("WAN21_Camera", "camera", CAMERA | CLIP, in_dim=32),
    "WAN22_Camera": wan("WAN22_Camera", "camera_2.2", CAMERA, in_dim=36),
    "WAN22_S2V": wan(
        "WAN22_S2V",
        "s2v",
        REFERENCE
        | {"audio_embed": random(1, 25, 32, 20, seed=7), "control_video": video()}
        | {"reference_motion": video(frames=19, seed=8)},
        num_layers=3,
        audio_dim=32,
        audio_inject_layers=[0, 2],
    ),
    "WAN21_HuMo": wan(
        "WAN21_HuMo",
        "humo",
        REFERENCE | {"audio_embed": random(1, 4, 8, 5, 16, seed=7)},
        latent=FOUR_FRAMES,
        make=humo,
        in_dim=36,
    ),
    "WAN_Animate2": wan(
        "WAN_Animate2",
        "animate2",
        START
        | CLIP
        | {"pose_video_latent": video(frames=4, seed=7), "clip_vision_output_pose": vision(seed=8)}
        | {"cross_attn_pose": random(1, 6, 32, seed=9)},
        in_dim=36,
    ),
    "WAN21_FlowRVS": wan("WAN21_FlowRVS", "flow_rvs"),
    "WAN21_SCAIL": wan("WAN21_SCAIL", "scail", SCAIL, latent=FOUR_FRAMES, in_dim=20),
    "WAN21_SCAIL2": wan("WAN21_SCAIL2", "scail2", SCAIL | SCAIL_MASKS, latent=FOUR_FRAMES, in_dim=20),
    "WAN22_WanDancer": wan(
        "WAN22_WanDancer",
        "wandancer",
        CLIP
        | {"concat_latent_image": video(side=8), "concat_mask": mask(0, side=8)}
        | {"clip_vision_output_ref": vision(seed=8), "audio_embed": random(1, 17, 35, seed=7), "fps": 30},
        latent=(1, 16, 5, 8, 8),  # the music layers cut each frame's tokens in 8
        in_dim=36,
        num_layers=3,
        audio_inject_layers=[0, 2],
        music_dim=32,
        music_latent_dim=32,
    ),
    "LTXV": Case("LTXV", LTX, from_first_frame(128, side=5), extra=PADDED | {"frame_rate": 24.0}),
    "GenmoMochi": Case("GenmoMochi", MOCHI, (1, 12, 5, 10, 10), extra=PADDED),
    "HunyuanVideo15_SR_Distilled": Case(
        "HunyuanVideo15_SR_Distilled",
        HUNYUAN15 | {"in_channels": 98, "meanflow": True},
        HUNYUAN15_LATENT,
        extra=HUNYUAN15_PROMPT | {"concat_latent_image": video(66, side=5), "noise_augmentation": 0.7},
    ),
    "HunyuanVideoSkyreelsI2V": Case(
        "HunyuanVideoSkyreelsI2V",
        HUNYUAN | {"in_channels": 32},
        LATENT,
        extra=POOLED | {"concat_latent_image": video()},
    ),
    "HunyuanVideoI2V": Case("HunyuanVideoI2V", HUNYUAN | {"in_channels": 33}, LATENT, extra=POOLED | START),
    "HunyuanVideo": Case("HunyuanVideo", HUNYUAN, LATENT, extra=POOLED),
    # The second image-to-video model is of the text-to-video class, and modulates its first frame apart.
    "HunyuanVideo first frame replaced": Case(
        "HunyuanVideo", HUNYUAN, from_first_frame(), extra=POOLED | {"guiding_frame_index": 0}
    ),
    "CosmosT2V": Case("CosmosT2V", COSMOS, LATENT, extra=PADDED),
    "CosmosI2V": Case("CosmosI2V", COSMOS | {"in_channels": 17}, from_first_frame(), extra=PADDED),
    "CosmosI2VPredict2": Case("CosmosI2VPredict2", PREDICT2, from_first_frame()),
    "Kandinsky5": Case(
        "Kandinsky5", KANDINSKY, LATENT, extra=POOLED | {"time_dim_replace": video(frames=1), "concat_mask": mask(0)}
    ),
    "SeedVR2": Case("SeedVR2", SEEDVR, LATENT, extra={"condition": video(17)}, prepare=seedvr_prompts),
    "CogVideoX_Inpaint": Case(
        "CogVideoX_Inpaint", COG15 | {"in_channels": 48}, COG15_LATENT, extra={"concat_latent_image": video(32, 9)}
    ),
    "CogVideoX_I2V": Case(
        "CogVideoX_I2V",
        COG15 | {"in_channels": 32, "ofs_embed_dim": 32},
        COG15_LATENT,
        extra={"concat_latent_image": video(frames=1)},
    ),
    "CogVideoX_T2V": Case("CogVideoX_T2V", COG, LATENT),
}
UNBUILT: dict[str, str] = {}
