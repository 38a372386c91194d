"""Patches in every block that go by `cond_or_uncond`. Each takes a MODEL and an ExitStack."""

import comfy.ldm.modules.attention as comfy_attention
import torch


def _in_every_block(model, change):
    def block(arguments, extra):
        x = extra["original_block"](arguments)["img"]
        return {"img": change(x, arguments["transformer_options"]["cond_or_uncond"])}

    model = model.clone()
    for number in range(len(model.model.diffusion_model.blocks)):
        model.set_model_patch_replace(block, "dit", "double_block", number)
    return model


def by_prompt(model, undo=None):
    def change(x, prompts):
        parts = zip(x.chunk(len(prompts)), prompts, strict=True)
        return torch.cat([part if prompt else part + 0.3 * part.roll(1, 1) for part, prompt in parts])

    return _in_every_block(model, change)


def mixing_prompts(model, undo):
    return _in_every_block(model, lambda x, prompts: x + 0.3 * x.mean(1, keepdim=True).flip(0))


def kernel_by_prompt(model, undo):
    def override(attention, q, k, v, *args, **kwargs):
        q.data_ptr()
        gains = torch.tensor([1.0 if prompt else 3.0 for prompt in kwargs["transformer_options"]["cond_or_uncond"]])
        return attention(q, k, v * gains.view(-1, *[1] * (v.ndim - 1)), *args, **kwargs)

    model = by_prompt(model)
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return model


def image_prompt(model, undo=None):
    """As IPAdapter does, it replaces each cross-attention, and adds one on keys that differ by the prompt."""

    def attention(q, k, v, extra):
        heads, prompts = extra["n_heads"], extra["cond_or_uncond"]
        keys = torch.randn(2, 1, 4, q.shape[-1], generator=torch.Generator().manual_seed(0)).to(q)
        keys = torch.cat([keys[prompt].repeat(len(q) // len(prompts), 1, 1) for prompt in prompts])
        attend = comfy_attention.optimized_attention
        return attend(q, k, v, heads) + 0.5 * attend(q, keys, keys, heads)

    model = model.clone()
    for number in range(12):
        for place in ("input", "middle", "output"):
            model.set_model_attn2_replace(attention, place, number)
    return model
