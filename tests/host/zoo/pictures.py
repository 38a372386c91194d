"""ComfyUI's transformers for pictures, built small. The latents give 7 x 11 tokens, and PixArt's 5 x 29."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import comfy.ops
import comfy.supported_models
import torch
from comfy.ldm.anima.model import LLMAdapter
from comfy.ldm.hunyuan_video.model import ByT5Mapper
from comfy.ldm.modules.diffusionmodules.mmdit import TimestepEmbedder

from .case import Case, load, random

OPS = comfy.ops.disable_weight_init


def build_forced(kind, config, shrink, file):
    supported = getattr(comfy.supported_models, kind)(config)
    supported.unet_config |= config
    supported.set_inference_dtype(torch.float32, None)
    model = supported.get_model(file or {})
    if shrink:
        shrink(model.diffusion_model)
    return model


@dataclass(frozen=True)
class Forced(Case):
    """For a class that fixes some of its sizes. The config wins over the class's `unet_extra_config`."""

    shrink: Callable | None = None  # swaps layers of fixed size before the weights are set; it gets the network
    file: dict | None = None  # tensors that `get_model` reads

    def load(self):
        return load(self.kind, self.config, self.prepare, partial(build_forced, shrink=self.shrink, file=self.file))


@dataclass(frozen=True)
class Prompted(Case):
    """For a class that reads the prompt from the rest of the conditioning."""

    prompt: Callable | None = None  # takes a seed and gives those entries

    def conditioning(self, seed):
        return [[text, extra | self.prompt(seed)] for text, extra in super().conditioning(seed)]


def mask(tokens=8, padding=0):
    return (torch.arange(tokens) < tokens - padding).long()[None]


def token_ids(seed):
    return torch.randint(63, (8,), generator=torch.Generator().manual_seed(seed))


def fill_positions(model):
    positions = model.diffusion_model.pos_embed
    positions.copy_(0.2 * random(*positions.shape))


def fill_empty_caption(model):
    model.diffusion_model.y_embedder.y_embedding.zero_()


def shrink_adapter(network):
    network.llm_adapter = LLMAdapter(32, 32, 32, num_layers=2, num_heads=2, operations=OPS)
    network.llm_adapter.embed = OPS.Embedding(64, 32)


def shrink_time(network):
    """Z-Image's time vector is 256 wide, and its blocks expect one no wider than themselves."""
    network.t_embedder = TimestepEmbedder(network.dim, operations=OPS)


def shrink_glyphs(network):
    network.byt5_in = ByT5Mapper(32, 32, 32, network.hidden_size, use_res=False, operations=OPS)


def renumber_time_token(model):
    """Its own number needs a vocabulary of 150,000."""
    model.diffusion_model.tms_token_id = 63


def hidream_o1_prompt(seed):
    return {"text_input_ids": torch.cat([token_ids(seed)[:-1], torch.tensor([63])])[None]}


LATENT_4, LATENT_16, LATENT_128 = (1, 4, 14, 22), (1, 16, 14, 22), (1, 128, 7, 11)
FRAME, PIXELS = (1, 16, 1, 14, 22), (1, 3, 112, 176)
POOLED, UNPADDED, PADDED = {"pooled_output": random(1, 16)}, {"attention_mask": mask()}, {"attention_mask": mask(8, 2)}
AXES = [4, 6, 6]
HEADS = {"num_attention_heads": 3, "attention_head_dim": 16, "num_layers": 2}

SD3 = {"in_channels": 16, "out_channels": 16, "patch_size": 2, "input_size": None, "adm_in_channels": 16}
SD3 |= {"depth": 3, "num_blocks": 2, "mlp_ratio": 1.0}  # the depth sets the heads, which are 64 wide
SD3 |= {"num_patches": 144, "pos_embed_max_size": 12, "qk_norm": "rms", "x_block_self_attn_layers": [0]}
SD3["context_embedder_config"] = {"target": "torch.nn.Linear", "params": {"in_features": 32, "out_features": 192}}
AURA = {"dim": 48, "global_conddim": 48, "n_heads": 3, "n_layers": 4, "n_double_layers": 2}
AURA |= {"cond_seq_dim": 32, "max_seq": 144}
PIXART = {"hidden_size": 48, "num_heads": 3, "depth": 2, "caption_channels": 32, "model_max_length": 8}
PIXART |= {"input_size": 128, "pe_interpolation": 2}
STRIP = (1, 4, 10, 58)  # PixArt divides by zero where the sides average 32 or less
ALPHA = PIXART | {"image_model": "pixart_alpha", "micro_condition": True}
SIGMA = PIXART | {"image_model": "pixart_sigma", "micro_condition": False}
HYDIT = {"image_model": "hydit", "hidden_size": 48, "num_heads": 3, "depth": 4}
HYDIT |= {"text_states_dim": 32, "text_states_dim_t5": 32, "text_len": 8, "text_len_t5": 6}
HYDIT1 = HYDIT | {"image_model": "hydit1", "size_cond": True, "use_style_cond": True}
MT5 = PADDED | {"conditioning_mt5xl": random(1, 6, 32), "attention_mask_mt5xl": mask(6, 2)}

STREAMS = {"hidden_size": 48, "num_heads": 3, "depth": 2, "depth_single_blocks": 2, "axes_dim": AXES, "theta": 10000}
STREAMS |= {"context_in_dim": 32, "vec_in_dim": None, "mlp_ratio": 4.0, "qkv_bias": True, "patch_size": 2}
FLUX = STREAMS | {"image_model": "flux", "in_channels": 16, "out_channels": 16, "txt_ids_dims": []}
FLUX |= {"vec_in_dim": 16, "guidance_embed": True}
SCHNELL = FLUX | {"guidance_embed": False}
FILL = POOLED | {"guidance": 30.0, "concat_latent_image": random(*LATENT_16, seed=3)}
FILL["concat_mask"] = (random(1, 1, 112, 176) > 0).float()
FLUX2 = FLUX | {"image_model": "flux2", "in_channels": 128, "out_channels": 128, "patch_size": 1, "vec_in_dim": None}
FLUX2 |= {"axes_dim": [4] * 4, "txt_ids_dims": [3], "theta": 2000, "mlp_ratio": 3.0, "mlp_silu_act": True}
FLUX2 |= {"global_modulation": True, "qkv_bias": False, "ops_bias": False}
FLUX2 |= {"default_ref_method": "index", "ref_index_scale": 10.0}
CHROMA = STREAMS | {"image_model": "chroma", "in_channels": 64, "out_channels": 64, "txt_ids_dims": []}
CHROMA |= {"in_dim": 64, "out_dim": 48, "hidden_dim": 64, "n_layers": 2}
RADIANCE = CHROMA | {"image_model": "chroma_radiance", "in_channels": 3, "out_channels": 3, "patch_size": 16}
RADIANCE |= {"nerf_hidden_size": 8, "nerf_mlp_ratio": 4, "nerf_depth": 2, "nerf_max_freqs": 8, "nerf_tile_size": 512}
RADIANCE |= {"nerf_final_head_type": "conv", "nerf_embedder_dtype": torch.float32}
RADIANCE |= {"use_x0": True, "use_sequential_txt_ids": False}
HUNYUAN = STREAMS | {"image_model": "hunyuan_video", "in_channels": 64, "out_channels": 64, "theta": 256}
HUNYUAN |= {"patch_size": [1, 1], "axes_dim": [8, 8], "byt5": True, "guidance_embed": False, "meanflow": False}
HUNYUAN |= {"use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False}
REFINER = HUNYUAN | {"in_channels": 128, "patch_size": [1, 1, 1], "axes_dim": AXES, "byt5": False}
REFINER |= {"guidance_embed": True, "meanflow": True}
EMPTY = {"samples": torch.zeros(1, 32, 1, 7, 11)}  # the refiner starts from no other latent
DRAFT = {"concat_latent_image": random(1, 32, 1, 7, 11, seed=3), "noise_augmentation": 0.1}

KREA = {"image_model": "krea2", "features": 64, "heads": 4, "kvheads": 2, "layers": 2}
KREA |= {"txtlayers": 3, "txtdim": 32, "txtheads": 2, "txtkvheads": 2}
COSMOS = {"image_model": "cosmos_predict2", "model_channels": 72, "num_heads": 3, "num_blocks": 2}
COSMOS |= {"in_channels": 16, "out_channels": 16, "patch_spatial": 2, "patch_temporal": 1, "crossattn_emb_channels": 32}
COSMOS |= {"max_img_h": 240, "max_img_w": 240, "max_frames": 128, "use_adaln_lora": True, "adaln_lora_dim": 16}
COSMOS |= {"pos_emb_cls": "rope3d", "pos_emb_learnable": True, "rope_enable_fps_modulation": False}
COSMOS |= {"rope_h_extrapolation_ratio": 4.0, "rope_w_extrapolation_ratio": 4.0}
T5_IDS = {"t5xxl_ids": token_ids(0), "t5xxl_weights": torch.ones(8)}

LUMINA = {"image_model": "lumina2", "dim": 64, "n_heads": 4, "n_kv_heads": 2, "n_layers": 2, "multiple_of": 16}
LUMINA |= {"in_channels": 16, "cap_feat_dim": 32, "qk_norm": True, "axes_dims": AXES, "axes_lens": [300, 512, 512]}
Z_IMAGE = LUMINA | {"dim": 48, "n_heads": 3, "n_kv_heads": 3, "rope_theta": 256.0, "ffn_dim_multiplier": 8 / 3}
Z_IMAGE |= {"z_image_modulation": True, "time_scale": 1000.0, "pad_tokens_multiple": 32}
Z_PIXELS = Z_IMAGE | {"image_model": "zimage_pixel", "in_channels": 3, "patch_size": 16, "use_x0": True}
Z_PIXELS |= {"decoder_in_channels": 768, "decoder_hidden_size": 48, "decoder_num_res_blocks": 2}
OMNI = {"hidden_size": 64, "num_attention_heads": 4, "num_kv_heads": 2, "num_layers": 2, "multiple_of": 16}
OMNI |= {"axes_dim_rope": AXES, "timestep_scale": 1000.0}
BOOGU = OMNI | {"image_model": "boogu", "num_double_stream_layers": 2, "instruction_feat_dim": 32}

PIXEL_DIT = {"image_model": "pixeldit_t2i", "hidden_size": 48, "num_groups": 3, "patch_depth": 3, "txt_embed_dim": 32}
# As many channels for a pixel as the released model has. A norm over only a few would magnify rounding errors.
PIXEL_DIT |= {"pixel_hidden_size": 16, "pixel_attn_hidden_size": 48, "pixel_num_groups": 3}
PID = PIXEL_DIT | {"image_model": "pid", "lq_hidden_dim": 32, "lq_num_res_blocks": 2, "pit_lq_inject": True}
PID |= {"lq_conv_padding_mode": "replicate", "lq_gate_per_token": True, "rope_ref_h": 2048, "rope_ref_w": 2048}
COARSE = PADDED | {"lq_latent": random(1, 16, 4, 6), "degrade_sigma": torch.tensor([0.1])}
HIDREAM = HEADS | {"image_model": "hidream", "num_single_layers": 2, "axes_dims_rope": [8, 4, 4], "patch_size": 2}
HIDREAM |= {"in_channels": 16, "out_channels": 16, "caption_channels": [32, 32], "text_emb_dim": 16}
HIDREAM["llama_layers"] = [0, 1, 2, 2]
O1_TEXT = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
O1_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rope_dims": [4, 2, 2]}
O1_VISION = {"hidden_size": 16, "num_heads": 2, "intermediate_size": 32, "depth": 1}
O1 = {"image_model": "hidream_o1", "text_config_overrides": O1_TEXT, "vision_config_overrides": O1_VISION}

QWEN = HEADS | {"image_model": "qwen_image", "joint_attention_dim": 32, "axes_dims_rope": AXES}
LENS = HEADS | {"image_model": "lens", "enc_hidden_dim": 16, "selected_layer_index": (0, 1), "axes_dims_rope": AXES}
JOY = {"image_model": "joyimage", "hidden_size": 48, "num_attention_heads": 3, "num_layers": 2, "text_dim": 32}
JOY["rope_dim_list"] = AXES
IDEOGRAM = HEADS | {"image_model": "ideogram4", "intermediate_size": 128, "adaln_dim": 32, "llm_features_dim": 32}
IDEOGRAM["mrope_section"] = [4, 2, 2]
KANDINSKY = {"image_model": "kandinsky5", "model_dim": 48, "ff_dim": 128, "time_dim": 32, "num_visual_blocks": 2}
KANDINSKY |= {"in_text_dim": 32, "in_text_dim2": 16, "visual_embed_dim": 64}
KANDINSKY |= {"axes_dims": AXES, "rope_scale_factor": (1.0, 1.0, 1.0)}
ERNIE = {"image_model": "ernie", "hidden_size": 48, "num_attention_heads": 3, "num_layers": 2, "ffn_hidden_size": 128}
ERNIE |= {"text_in_dim": 32, "rope_axes_dim": AXES}

_CASES = [
    Case("SD3", SD3, LATENT_16, extra=POOLED, prepare=fill_positions),
    Case("AuraFlow", AURA, LATENT_4),
    Case("PixArtAlpha", ALPHA, STRIP, extra={"width": 464, "height": 80}, prepare=fill_empty_caption),
    Case("PixArtSigma", SIGMA, STRIP, prepare=fill_empty_caption),
    Case("HunyuanDiT", HYDIT, LATENT_4, extra=MT5),
    Case("HunyuanDiT1", HYDIT1, LATENT_4, extra=MT5),
    Case("Flux", FLUX, LATENT_16, extra=POOLED | {"guidance": 3.5}),
    Case("FluxInpaint", FLUX | {"in_channels": 96}, LATENT_16, extra=FILL),
    Case("FluxSchnell", SCHNELL, LATENT_16, extra=POOLED),
    Case("LongCatImage", SCHNELL | {"vec_in_dim": None, "txt_ids_dims": [1, 2]}, LATENT_16),
    Case("Flux2", FLUX2, LATENT_128, extra=UNPADDED | {"guidance": 4.0}),
    Case("Chroma", CHROMA, LATENT_16),
    Case("ChromaRadiance", RADIANCE, PIXELS),
    Forced(
        "HunyuanImage21",
        HUNYUAN,
        (1, 64, 7, 11),
        extra=UNPADDED | {"conditioning_byt5small": random(1, 6, 32)},
        shrink=shrink_glyphs,
    ),
    Case("HunyuanImage21Refiner", REFINER, EMPTY, extra=UNPADDED | DRAFT),
    Case("Krea2", KREA, FRAME, (8, 96)),
    Case("CosmosT2IPredict2", COSMOS, FRAME),
    Forced("Anima", COSMOS | {"image_model": "anima"}, FRAME, extra=T5_IDS, shrink=shrink_adapter),
    Case("Lumina2", LUMINA, LATENT_16, extra=UNPADDED),
    Forced("ZImage", Z_IMAGE, LATENT_16, extra=UNPADDED, shrink=shrink_time),
    Forced("ZImagePixelSpace", Z_PIXELS, PIXELS, extra=UNPADDED, shrink=shrink_time),
    Case("Omnigen2", OMNI | {"image_model": "omnigen2", "text_feat_dim": 32}, LATENT_16, extra=UNPADDED),
    Case("Boogu", BOOGU, LATENT_16, extra=UNPADDED),
    Case("PixelDiTT2I", PIXEL_DIT, PIXELS, extra=PADDED),
    Case("PiD", PID, PIXELS, extra=COARSE),
    Case("HiDream", HIDREAM, LATENT_16, extra=POOLED | {"conditioning_llama3": random(1, 3, 6, 32)}),
    Prompted("HiDreamO1", O1, (1, 3, 224, 352), (8, 1), prepare=renumber_time_token, prompt=hidream_o1_prompt),
    Case("QwenImage", QWEN, FRAME),
    Case("MageFlow", QWEN | {"image_model": "mage_flow"}, LATENT_128),
    Case("Lens", LENS, LATENT_128, extra=UNPADDED),
    Forced("JoyImage", JOY, FRAME, extra={"reference_latents": [random(*FRAME, seed=3)]}),
    Forced("Ideogram4", IDEOGRAM, LATENT_128, extra=UNPADDED),
    Case("Kandinsky5Image", KANDINSKY, LATENT_16, extra=POOLED | UNPADDED),
    Case("ErnieImage", ERNIE, LATENT_128),
]
CASES: dict[str, Case] = {case.kind: case for case in _CASES}
UNBUILT: dict[str, str] = {}
