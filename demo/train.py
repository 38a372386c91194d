"""Train the demo model: a tiny FLUX pipeline that draws coloured shapes at 64 x 64.

`python demo/train.py` rewrites demo/model from a fixed seed. The VAE is trained first, then the
transformer and both text encoders together by flow matching. All pictures are drawn on the spot.
"""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import CLIPTextConfig, CLIPTextModel, PreTrainedTokenizerFast, T5Config, T5EncoderModel

COLOURS = {
    "red": (0.9, 0.1, 0.1),
    "green": (0.1, 0.7, 0.2),
    "blue": (0.1, 0.25, 0.9),
    "yellow": (0.95, 0.85, 0.1),
    "purple": (0.6, 0.15, 0.75),
    "black": (0.08, 0.08, 0.08),
}
SHAPES = ("circle", "square", "triangle")
# "picture" and "of" are not in the vocabulary, so the model learns to pass over unknown words.
PHRASES = ("a {} {}", "a {} {}", "{} {}", "a {} {} .", "a picture of a {} {}")
SIZE, CHANNELS, TEXT_TOKENS, TEXT_WIDTH = 64, 8, 12, 32


def draw(count: int) -> tuple[torch.Tensor, list[str]]:
    """Pictures [count, 3, 64, 64] in -1..1, each one shape on a light ground, and their prompts."""
    colour, shape, phrase = (torch.randint(len(kind), (count,)) for kind in (COLOURS, SHAPES, PHRASES))
    radius = 15 + 8 * torch.rand(count, 1, 1)
    centre = SIZE / 2 + (SIZE / 2 - 3 - radius) * (2 * torch.rand(2, count, 1, 1) - 1)
    grid = torch.arange(SIZE) + 0.5
    x, y = grid[None, :] - centre[0], grid[:, None] - centre[1]
    distances = torch.stack(
        [
            torch.hypot(x, y) - radius,
            torch.maximum(x.abs(), y.abs()) - 0.9 * radius,
            torch.maximum(y - radius, (2 * x.abs() - y - radius) / math.sqrt(5)),
        ]
    )
    cover = (0.5 - distances[shape, torch.arange(count)]).clamp(0, 1)[:, None]
    paint = torch.tensor(list(COLOURS.values()))[colour][:, :, None, None]
    prompts = [PHRASES[p].format(list(COLOURS)[c], SHAPES[s]) for c, s, p in zip(colour, shape, phrase, strict=True)]
    return 2 * (cover * paint + (1 - cover) * 0.94) - 1, prompts


def build() -> Any:
    vocabulary = {word: i for i, word in enumerate(["<pad>", "<unk>", "a", *COLOURS, *SHAPES, "</s>"])}
    end = vocabulary["</s>"]
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.normalizer = normalizers.Lowercase()
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", end)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", eos_token="</s>", model_max_length=TEXT_TOKENS
    )
    text = {"vocab_size": len(vocabulary), "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": end}
    clip = CLIPTextConfig(
        hidden_size=TEXT_WIDTH,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=TEXT_TOKENS,
        **text,
    )
    t5 = T5Config(d_model=TEXT_WIDTH, d_kv=16, d_ff=64, num_layers=1, num_heads=2, dropout_rate=0.0, **text)
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 16, 32, 32),
        latent_channels=CHANNELS,
        norm_num_groups=4,
        sample_size=256,
        use_quant_conv=False,
        use_post_quant_conv=False,
        mid_block_add_attention=False,
    )
    transformer = FluxTransformer2DModel(
        in_channels=4 * CHANNELS,
        num_layers=2,
        num_single_layers=4,
        attention_head_dim=24,
        num_attention_heads=4,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        axes_dims_rope=(4, 10, 10),
    )
    return FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=2.0),
        vae=vae,
        text_encoder=CLIPTextModel(clip),
        tokenizer=tokenizer,
        text_encoder_2=T5EncoderModel(t5),
        tokenizer_2=tokenizer,
        transformer=transformer,
    )


def fit(modules: Iterable[torch.nn.Module], loss: Callable[[], torch.Tensor], steps: int, rate: float) -> None:
    parameters = [p for module in modules for p in module.parameters()]
    optimiser = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, pct_start=0.05)
    for step in range(steps):
        value = loss()
        optimiser.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step} of {steps}: loss {value.item():.4f}", flush=True)


def train_vae(vae: Any) -> None:
    def loss() -> torch.Tensor:
        pictures = draw(8)[0]
        posterior = vae.encode(pictures).latent_dist
        error = vae.decode(posterior.sample()).sample - pictures
        return error.square().mean() + 0.2 * error.abs().mean() + 2e-6 * posterior.kl().mean()

    fit([vae], loss, steps=2000, rate=2e-3)


def train_denoiser(pipe: Any) -> None:
    with torch.no_grad():
        batches = [draw(64) for _ in range(200)]
        latents = torch.cat([pipe.vae.encode(pictures).latent_dist.mode() for pictures, _ in batches])
    shift, scale = latents.mean().item(), 1 / latents.std().item()
    pipe.vae.register_to_config(shift_factor=shift, scaling_factor=scale)
    side = SIZE // 8
    clean = pipe._pack_latents((latents - shift) * scale, len(latents), CHANNELS, side, side)
    prompts = [prompt for _, batch in batches for prompt in batch]
    words = pipe.tokenizer(prompts, padding="max_length", return_tensors="pt").input_ids
    empty = pipe.tokenizer("", padding="max_length", return_tensors="pt").input_ids
    positions = pipe._prepare_latent_image_ids(1, side // 2, side // 2, "cpu", torch.float32)

    def loss() -> torch.Tensor:
        chosen = torch.randint(len(clean), (48,))
        # Some prompts are dropped, so that cfg above 1 has an unconditional model to work with.
        ids = torch.where(torch.rand(len(chosen), 1) < 0.05, empty, words[chosen])
        sigma = torch.sigmoid(1.2 * torch.randn(len(chosen)) + 0.9)
        noise = torch.randn_like(clean[chosen])
        velocity = pipe.transformer(
            hidden_states=torch.lerp(clean[chosen], noise, sigma[:, None, None]),
            encoder_hidden_states=pipe.text_encoder_2(ids)[0],
            pooled_projections=pipe.text_encoder(ids).pooler_output,
            timestep=sigma,
            img_ids=positions,
            txt_ids=torch.zeros(TEXT_TOKENS, 3),
        ).sample
        return F.mse_loss(velocity, noise - clean[chosen])

    fit([pipe.transformer, pipe.text_encoder, pipe.text_encoder_2], loss, steps=8000, rate=1.5e-3)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    pipeline = build()
    train_vae(pipeline.vae)
    train_denoiser(pipeline)
    # The demo's usual settings. Its latents have no known colours, but its VAE is small enough to make previews.
    pipeline.register_to_config(_lockstep={"width": SIZE, "height": SIZE, "steps": 12}, _lockstep_preview_by_vae=True)
    pipeline.to(dtype=torch.float16).save_pretrained(Path(__file__).parent / "model")
