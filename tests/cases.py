"""The jobs that the exactness tests run, and the layouts that they run them on."""

from functools import cache
from itertools import product

import stock
from stock import picture

PHOTO, WIDE, TALL = picture(90, 70), picture(200, 88, 1), picture(64, 100, 2)
ODD = {"width": 80, "height": 112, "steps": 3, "seed": 7}  # 35 tokens
GUIDED = {"cfg": 3.0, "negative": "blurry"}
CLIP = {"width": 96, "height": 160, "frames": 17, "fps": 25.0, "steps": 3, "seed": 5}  # 45 video and 17 audio tokens
TWO_STAGE = CLIP | {"width": 192, "height": 64, "two_stage": True}
ALL_GUIDANCE = GUIDED | {"audio_cfg": 5.0, "stg": 1.0, "modality_scale": 2.0, "rescale": 0.7}
WAN = ODD | GUIDED | {"width": 48, "frames": 9, "steps": 4}
EDIT = ODD | {"steps": 2}
PROMPTS = ("a fox", "a much longer prompt, about a heron that stands on one leg in the rain")

# name: (model, prompt, settings). "stage2_lora": True stands for a LoRA made for that model.
BASE = {
    "flux": ("flux", "a fox", ODD | GUIDED | {"guidance": 2.5}),
    "flux-batch": ("flux", "a fox", ODD | {"batch_size": 2}),
    "schnell-few-heads-and-text": ("schnell", "a", ODD),
    "schnell-few-tokens": ("schnell", "a", ODD | GUIDED | {"width": 16, "height": 32}),
    "qwen": ("qwen", "a fox!", ODD | GUIDED),
    "qwen-masked": ("qwen", PROMPTS, ODD | GUIDED),
    "qwen-long": ("qwen", "a fox " * 100, ODD),
    "z_image-turbo": ("z_image", "a fox", ODD),
    "z_image-masked": (
        "z_image",
        PROMPTS,
        ODD | GUIDED | {"steps": 4, "cfg_truncation": 0.2, "cfg_normalization": 1.1},
    ),
    "chronoedit": ("chronoedit", "add a hat", ODD | GUIDED | {"images": [PHOTO], "batch_size": 2}),
    "chronoedit-reasoning": (
        "chronoedit",
        "add a hat",
        ODD | GUIDED | {"images": [PHOTO], "steps": 5, "reasoning_steps": 2, "reasoning_frames": 9},
    ),
    "ltx2": ("ltx2", "rain", CLIP | ALL_GUIDANCE),
    "ltx2-few-tokens": ("ltx2", "rain", CLIP | GUIDED | {"width": 32, "height": 32, "frames": 9, "stg": 0.5}),
    "ltx2-two-stage": ("ltx2", "rain", TWO_STAGE | GUIDED | {"stage2_lora": True}),
}
VARIANTS = {
    "kontext": ("kontext", "add a hat", EDIT | GUIDED | {"images": [WIDE]}),
    "qwen_edit": ("qwen_edit", "add a hat", EDIT | {"images": [WIDE]}),
    "qwen_edit_2509": ("qwen_edit_2509", "add a hat", EDIT | GUIDED | {"images": [TALL]}),
    "qwen_edit_2511": ("qwen_edit_2511", "join them", EDIT | {"images": [WIDE, TALL, PHOTO]}),
    "flux-img2img": ("flux", "a fox", ODD | {"images": [PHOTO], "denoise": 0.6, "steps": 5}),
    "qwen-img2img": ("qwen", "a fox", ODD | GUIDED | {"images": [PHOTO], "denoise": 0.5, "steps": 5}),
    "z_image-img2img": ("z_image", "a fox", ODD | {"images": [PHOTO], "denoise": 0.6, "steps": 5, "batch_size": 2}),
    "ltx2-i2v": ("ltx2", "rain", CLIP | GUIDED | {"images": [PHOTO]}),
    "ltx2-distilled": ("ltx2", "rain", CLIP | {"distilled": True, "steps": 8}),
    "ltx23": ("ltx23", "rain", CLIP | ALL_GUIDANCE),
    "ltx23-i2v-distilled-two-stage": ("ltx23", "rain", TWO_STAGE | {"images": [PHOTO], "distilled": True, "steps": 8}),
    "ltx25-i2v": ("ltx25", "rain", CLIP | ALL_GUIDANCE | {"images": [PHOTO]}),
    "wan": ("wan", "waves", WAN),
    "wan_i2v": ("wan_i2v", "waves", WAN | {"images": [PHOTO]}),
    "wan22": ("wan22", "waves", WAN),
    "wan22_i2v": ("wan22_i2v", "waves", WAN | {"images": [PHOTO]}),
    "wan22_5b": ("wan22_5b", "waves", WAN | {"width": 96, "height": 160, "images": [PHOTO]}),
}
CASES = BASE | VARIANTS

OFF = {"cfg_parallel": "off"}
LAYOUTS = {
    "1": (1, {}),
    "2-ulysses": (2, OFF | {"ulysses": 2}),
    "2-ring": (2, OFF | {"ring": 2}),
    "2-cfg": (2, {"ulysses": 1, "ring": 1, "cfg_parallel": "on"}),
    "3-ulysses": (3, OFF | {"ulysses": 3}),
    "3-ring": (3, OFF | {"ring": 3}),
    "4-ulysses": (4, OFF | {"ulysses": 4}),
    "4-ring2-ulysses2": (4, OFF | {"ulysses": 2, "ring": 2}),
    "4-cfg2-ring2": (4, {"ulysses": 1, "ring": 2, "cfg_parallel": "on"}),
    "4-cfg2-ulysses2": (4, {"ulysses": 2, "ring": 1, "cfg_parallel": "on"}),
}
# The variants share their families' sharding, so one layout for each rank count covers every scheme.
MATRIX = [*product(BASE, LAYOUTS), *product(VARIANTS, ("1", "2-cfg", "3-ulysses", "4-ring2-ulysses2"))]
# The jobs in host/bench.py.
DROP_IN_BASE = (
    *("flux", "flux2", "qwen", "z_image", "krea2", "chroma", "sdxl"),
    *("wan", "wan_causal", "ltx23", "minimax_h3", "hunyuan_video15"),
)
DROP_IN_FROM_IMAGES = ("flux", "qwen", "z_image")
DROP_IN_VARIANTS = (
    *("schnell", "kontext", "flux2_edit", "qwen_edit", "qwen_edit_2511", "anima", "sd15"),
    *("chronoedit", "wan22_i2v", "wan22_5b", "wan_vace", "wan_animate", "wan_first_last"),
    *("ltx2", "ltx2_i2v", "ltx2_guides", "ltx23_i2v"),
)


class Jobs:
    """Runs a case on a pool, and once on the stock pipeline."""

    def __init__(self, pools, models, make_lora):
        self.pools, self.models, self.make_lora = pools, models, make_lora
        self.expected = cache(self._expected)

    def job(self, case):
        model, prompt, settings = CASES[case]
        if settings.get("stage2_lora"):
            settings = settings | {"stage2_lora": self.make_lora(model, seed=9)}
        return self.models[model], prompt, settings

    def _expected(self, case, loras=()):
        folder, prompt, settings = self.job(case)
        return stock.run(folder, prompt, loras, **settings)

    def run(self, case, ranks, parallel=None, **more):
        folder, prompt, settings = self.job(case)
        return self.pools.run(ranks, folder, prompt, parallel=parallel, **settings | more)

    def check(self, case, ranks, parallel=None, loras=(), **more):
        result = self.run(case, ranks, parallel, loras=loras, **more)
        stock.assert_matches(result, self.expected(case, loras))
        return result
