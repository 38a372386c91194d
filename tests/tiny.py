"""Complete tiny pipelines of the real diffusers classes, with the real VAE factors and a byte-level tokenizer.

Transformers get unit-gain noise and peaked attention, so that one stray key moves the result far past the tolerance.
"""

import diffusers as d
import torch
import transformers as t
from diffusers.pipelines.ltx2 import LTX2Vocoder
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<pad>", "</s>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
SPECIAL += ["<|video_pad|>"]
VOCABULARY = {token: i for i, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
TEXT = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 0}
LLM = TEXT | {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def tokenizer(length=512):
    core = Tokenizer(models.BPE(VOCABULARY, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    template = "{% for m in messages %}<|im_start|>{{ m['content'] }}<|im_end|>{% endfor %}"
    return t.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", model_max_length=length, chat_template=template
    )


def scramble(module, peak=1.6):
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim > 1 and name.endswith("weight"):
                parameter.copy_(torch.randn(parameter.shape) / parameter[0].numel() ** 0.5)
            elif name.endswith("weight"):
                qk = any(
                    part in name for part in ("norm_q", "norm_k", "added_q", "added_k", "q_norm", "k_norm", "y_norm")
                )
                parameter.copy_((peak if qk else 1) + 0.1 * torch.randn(parameter.shape))
            else:
                parameter.copy_(0.2 * torch.randn(parameter.shape))
    return module.eval()


def image_vae():
    return d.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(4, 4, 8, 8),
        latent_channels=16,
        norm_num_groups=2,
        sample_size=64,
        shift_factor=0.11,
        scaling_factor=0.36,
        use_quant_conv=False,
        use_post_quant_conv=False,
        mid_block_add_attention=False,
    )


def flux(kind=d.FluxPipeline, text=77, **config):
    clip = t.CLIPTextConfig(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, **TEXT)
    sizes = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 3, "guidance_embeds": True}
    sizes |= {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)} | config
    return kind(
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=sizes["guidance_embeds"]),
        vae=image_vae(),
        text_encoder=t.CLIPTextModel(clip),
        tokenizer=tokenizer(77),
        text_encoder_2=t.T5EncoderModel(t.T5Config(d_model=64, d_kv=8, d_ff=64, num_layers=1, num_heads=2, **TEXT)),
        tokenizer_2=tokenizer(text),
        transformer=scramble(d.FluxTransformer2DModel(joint_attention_dim=64, pooled_projection_dim=16, **sizes)),
    )


def qwen(kind=d.QwenImagePipeline, **config):
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    encoder = t.Qwen2_5_VLConfig(
        text_config=LLM | {"rope_parameters": rope},
        vision_config=vision | {"fullatt_block_indexes": []},
        vision_start_token_id=4,
        vision_end_token_id=5,
        image_token_id=6,
        video_token_id=7,
    )
    sizes = {"num_layers": 2, "num_attention_heads": 5, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)} | config
    more = {}
    if kind is not d.QwenImagePipeline:
        more["processor"] = t.Qwen2VLProcessor(t.Qwen2VLImageProcessor(), tokenizer(4096), t.Qwen2VLVideoProcessor())
    return kind(
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02),
        # Shallow, because the edit pipelines encode every reference at a megapixel.
        vae=d.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=0, dim_mult=[1, 1, 1, 1]),
        text_encoder=t.Qwen2_5_VLForConditionalGeneration(encoder),
        tokenizer=tokenizer(4096),
        transformer=scramble(d.QwenImageTransformer2DModel(joint_attention_dim=16, **sizes)),
        **more,
    )


def z_image(**config):
    sizes = {"dim": 96, "n_heads": 6, "n_kv_heads": 6, "n_layers": 2, "axes_dims": [4, 6, 6]} | config
    return d.ZImagePipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=image_vae(),
        text_encoder=t.Qwen3Model(t.Qwen3Config(head_dim=8, **LLM)),
        tokenizer=tokenizer(),
        transformer=scramble(d.ZImageTransformer2DModel(cap_feat_dim=16, **sizes)),
    )


def wan(kind=d.WanPipeline, channels=16, vision=False, pair=False, per_token=False, **config):
    sizes = {
        "num_attention_heads": 3,
        "attention_head_dim": 24,
        "text_dim": 16,
        "ffn_dim": 64,
        "num_layers": 2,
    } | config
    more = {}
    if vision:
        sizes |= {"image_dim": 16, "added_kv_proj_dim": sizes["num_attention_heads"] * sizes["attention_head_dim"]}
        clip = t.CLIPVisionConfig(
            hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=14
        )
        more |= {"image_encoder": t.CLIPVisionModel(clip), "image_processor": t.CLIPImageProcessor()}
    model = d.ChronoEditTransformer3DModel if kind is d.ChronoEditPipeline else d.WanTransformer3DModel
    if pair:
        more |= {"transformer_2": scramble(model(in_channels=channels, **sizes)), "boundary_ratio": 0.8}
    vae = {"base_dim": 8, "num_res_blocks": 1, "dim_mult": [1, 1, 2, 2]}
    if per_token:
        more["expand_timesteps"] = True
        vae |= {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    return kind(
        scheduler=d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        vae=d.AutoencoderKLWan(**vae),
        text_encoder=t.UMT5EncoderModel(t.UMT5Config(d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, **TEXT)),
        tokenizer=tokenizer(),
        transformer=scramble(model(in_channels=channels, **sizes)),
        **more,
    )


def ltx(newer=False, heads=3, width=16, layers=2, encoder=None, **config):
    """`newer` is from 2.3 on: gated attention, modulated text, and connectors that project for each modality."""
    video, audio = heads * width, heads * width // 2
    flags = ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod")
    transformer = d.LTX2VideoTransformer3DModel(
        in_channels=8,
        out_channels=8,
        num_attention_heads=heads,
        attention_head_dim=width,
        cross_attention_dim=video,
        audio_in_channels=8,
        audio_out_channels=8,
        audio_num_attention_heads=heads,
        audio_attention_head_dim=width // 2,
        audio_cross_attention_dim=audio,
        num_layers=layers,
        caption_channels=16,
        rope_type="split",
        use_prompt_embeddings=not newer,
        perturbed_attn=True,
        **dict.fromkeys(flags, newer),
        **config,
    )
    connectors = d.LTX2TextConnectors(
        caption_channels=16,
        text_proj_in_factor=3,
        video_connector_num_attention_heads=2,
        video_connector_attention_head_dim=video // 2 if newer else 8,
        video_connector_num_layers=1,
        audio_connector_num_attention_heads=2,
        audio_connector_attention_head_dim=audio // 2 if newer else 8,
        audio_connector_num_layers=1,
        rope_type="split",
        per_modality_projections=newer,
        video_hidden_dim=video,
        audio_hidden_dim=audio,
    )
    vae = d.AutoencoderKLLTX2Video(
        latent_channels=8,
        block_out_channels=(8, 16, 32, 64),
        decoder_block_out_channels=(8, 16, 32),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 4,
        decoder_spatial_padding_mode="zeros",
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )
    audio_vae = d.AutoencoderKLLTX2Audio(base_channels=8, num_res_blocks=1, latent_channels=2, mel_bins=16)
    for autoencoder in (vae, audio_vae):
        autoencoder.latents_mean.normal_(0, 0.3)
        autoencoder.latents_std.uniform_(0.5, 1.5)
    shifts = {"base_shift": 0.95, "max_shift": 2.05, "base_image_seq_len": 1024, "shift_terminal": 0.1}
    return d.LTX2Pipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts),
        vae=vae,
        audio_vae=audio_vae,
        text_encoder=encoder or t.Gemma3ForCausalLM(t.Gemma3TextConfig(head_dim=8, **LLM)),
        tokenizer=tokenizer(1024),
        connectors=connectors,
        transformer=scramble(transformer),
        vocoder=LTX2Vocoder(in_channels=32, hidden_channels=32, resnet_kernel_sizes=[3], resnet_dilations=[[1]]),
    )


def ltx25():
    text = LLM | {"head_dim": 8, "global_head_dim": 8}
    encoder = t.Gemma4UnifiedForConditionalGeneration(t.Gemma4UnifiedConfig(text_config=text))
    changes = {"ff_bias": False, "use_prompt_adaln_single": False, "use_keyframes_abs_pos_embedding": True}
    return ltx(newer=True, encoder=encoder, **changes)


_NARROW = {"num_attention_heads": 3, "attention_head_dim": 8, "axes_dims_rope": (2, 2, 4), "num_layers": 1}
BUILDERS = {
    "flux": flux,
    "schnell": lambda: flux(text=3, guidance_embeds=False, num_attention_heads=2),
    "kontext": lambda: flux(d.FluxKontextPipeline, num_single_layers=1, **_NARROW),
    "qwen": qwen,
    "qwen_edit": lambda: qwen(d.QwenImageEditPipeline, **_NARROW),
    "qwen_edit_2509": lambda: qwen(d.QwenImageEditPlusPipeline, **_NARROW),
    "qwen_edit_2511": lambda: qwen(d.QwenImageEditPlusPipeline, zero_cond_t=True, **_NARROW),
    "z_image": z_image,
    "chronoedit": lambda: wan(d.ChronoEditPipeline, 36, vision=True),
    "wan": wan,
    "wan_i2v": lambda: wan(d.WanImageToVideoPipeline, 36, vision=True),
    "wan22": lambda: wan(pair=True),
    "wan22_i2v": lambda: wan(d.WanImageToVideoPipeline, 36, pair=True),
    "wan22_5b": lambda: wan(per_token=True),
    "ltx2": ltx,
    "ltx23": lambda: ltx(newer=True),
    "ltx25": ltx25,
}


def save(pipe, folder):
    pipe.save_pretrained(folder)
    if isinstance(pipe, d.LTX2Pipeline):
        upsampler = d.LTX2LatentUpsamplerModel(in_channels=8, mid_channels=32, num_blocks_per_stage=1)
        upsampler.save_pretrained(folder / "latent_upsampler")
    return folder


class Models(dict):
    """Folders by name, built on first use."""

    def __init__(self, root):
        self.root = root

    def __missing__(self, name):
        torch.manual_seed(len(name))
        self[name] = save(BUILDERS[name](), self.root / name)
        return self[name]


def lora_tensors(transformer, seed=0, rank=4, prefix="transformer."):
    """A LoRA in PEFT's form for every linear layer in the blocks."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, layer in transformer.named_modules():
        if isinstance(layer, torch.nn.Linear) and name.split(".")[0].endswith(("blocks", "layers")):
            down = torch.randn(rank, layer.in_features, generator=generator) / layer.in_features**0.5
            tensors[f"{prefix}{name}.lora_A.weight"] = down
            tensors[f"{prefix}{name}.lora_B.weight"] = 0.1 * torch.randn(layer.out_features, rank, generator=generator)
    return tensors
