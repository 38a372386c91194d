"""ComfyUI's UNets, built small. Every latent gives 7 x 11 tokens at one of the levels with attention."""

from types import SimpleNamespace

from .case import Case, random
from .pictures import LATENT_4, POOLED, Forced, Prompted


def levels(down, up, middle):
    """One residual block a level, and the numbers of transformer blocks, from the outermost level inwards."""
    return {
        "channel_mult": [1] * (len(down) - 1) + [2],
        "num_res_blocks": [1] * len(down),
        "transformer_depth": down,
        "transformer_depth_output": [depth for depth in up for _ in range(2)],
        "transformer_depth_middle": middle,  # -1 leaves a residual block there, and -2 nothing
    }


def unclip(kind, width):
    image = SimpleNamespace(image_embeds=random(1, width))
    extra = {"unclip_conditioning": [{"clip_vision_output": image, "strength": 1.0, "noise_augmentation": 0.1}]}
    return Forced(kind, SD2 | vector(2 * width), LATENT_4, extra=extra)


def vector(width):
    return {"num_classes": "sequential", "adm_in_channels": width}


def pooled_prompt(seed):
    return {"pooled_output": random(1, 16, seed=seed)}


UNET = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 32, "context_dim": 32}
UNET |= {"use_spatial_transformer": True, "use_linear_in_transformer": True, "legacy": False}
SD = UNET | levels([1, 1, 0], [1, 1, 0], 1)
SD1 = SD | {"use_linear_in_transformer": False}
SD2 = SD | {"num_head_channels": 16}
XL = SD2 | vector(16 + 6 * 256) | levels([0, 1, 2], [0, 1, 2], 2)
REFINER = SD2 | vector(16 + 5 * 256) | levels([0, 2, 0], [0, 2, 0], 2)
X4 = UNET | levels([0, 1, 1], [0, 1, 1], 1) | {"in_channels": 7, "disable_self_attentions": [True, True, False]}
WITH_IMAGE = {"in_channels": 8}
IMAGE = {"concat_latent_image": random(*LATENT_4, seed=3)}
COARSE = {"concat_image": random(1, 3, 14, 22), "noise_augmentation": 0.1}
# ComfyUI projects every prompt that is not 768 wide.
CAMERA = {"cc_projection.weight": random(32, 36) / 6, "cc_projection.bias": 0.2 * random(32)}

SVD = SD2 | WITH_IMAGE | {"use_temporal_resblock": True, "use_temporal_attention": True, "video_kernel_size": [3, 1, 1]}
SVD |= {"extra_ff_mix_layer": True, "use_spatial_context": True, "merge_strategy": "learned_with_images"}
FRAMES = (5, 4, 7, 11)
START = {"concat_latent_image": random(1, 4, 7, 11, seed=3)}
MOTION = START | {"motion_bucket_id": 127, "fps": 6, "augmentation_level": 0.0}
ORBIT = START | {"elevation": [10.0] * 5, "azimuth": [0.0, 72.0, 144.0, 216.0, 288.0]}

STAGE_C = {"stable_cascade_stage": "c", "c_cond": 48, "c_hidden": [48, 48], "nhead": [3, 3]}
STAGE_C |= {"blocks": [[1, 2], [2, 1]], "c_clip_text": 32, "c_clip_text_pooled": 16}
STAGE_B = {"stable_cascade_stage": "b", "c_cond": 48, "c_hidden": [16, 32, 48, 48], "nhead": [-1, -1, 3, 3]}
STAGE_B |= {"blocks": [[1, 1, 2, 1], [1, 2, 1, 1]], "block_repeat": [[1, 1, 1, 1], [2, 2, 1, 1]], "c_clip": 16}
PRIOR = {"stable_cascade_prior": random(1, 16, 5, 8)}

_CASES = [
    Forced("SDXL", XL, LATENT_4, extra=POOLED),
    Forced("SDXLRefiner", REFINER, LATENT_4, extra=POOLED),
    Forced("SSD1B", XL | levels([0, 1, 2], [0, 1, 3], -1), LATENT_4, extra=POOLED),
    Forced("Segmind_Vega", XL | levels([0, 1, 2], [0, 1, 2], -1), LATENT_4, extra=POOLED),
    Forced("KOALA_700M", XL | levels([0, 1, 2], [0, 1, 2], -2), LATENT_4, extra=POOLED),
    Forced("KOALA_1B", XL, LATENT_4, extra=POOLED),
    Forced("SDXL_instructpix2pix", XL | WITH_IMAGE, LATENT_4, extra=POOLED | IMAGE),
    Case("SD15", SD1, LATENT_4),
    Case("SD15_instructpix2pix", SD1 | WITH_IMAGE, LATENT_4, extra=IMAGE),
    Forced("Stable_Zero123", SD1 | WITH_IMAGE, LATENT_4, (1, 36), IMAGE, file=CAMERA),
    Forced("SD20", SD2, LATENT_4),
    unclip("SD21UnclipL", 768),
    unclip("SD21UnclipH", 1024),
    Forced("SD_X4Upscaler", X4, LATENT_4, extra=COARSE),
    Forced("LotusD", SD2 | vector(4), LATENT_4),
    Forced("SVD_img2vid", SVD | vector(768), FRAMES, (1, 32), MOTION),
    Forced("SV3D_u", SVD | vector(256), FRAMES, (1, 32), ORBIT),
    Forced("SV3D_p", SVD | vector(1280), FRAMES, (1, 32), ORBIT),
    Case("Stable_Cascade_C", STAGE_C, (1, 16, 7, 11), extra=POOLED),
    Prompted("Stable_Cascade_B", STAGE_B, (1, 4, 56, 88), extra=PRIOR, prompt=pooled_prompt),
]
CASES: dict[str, Case] = {case.kind: case for case in _CASES}
UNBUILT: dict[str, str] = {}
