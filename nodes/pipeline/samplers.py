"""The pipeline route's samplers."""

from typing import TYPE_CHECKING, Any, TypedDict

from ...parallel.common import specs
from ...parallel.common.aliases import Keywords
from ...parallel.common.errors import InputError
from ...parallel.common.report import Result
from ...parallel.pool.client.comfyui import host
from ..inputs import CATEGORY, PIPELINE, Input, Inputs, choice, number, socket, value

if TYPE_CHECKING:
    from torch import Tensor


_NO_LORA = "none"
_SHIFT = number(0.0, 0, 100, "The schedule's shift, which some LoRAs set. 0 is the model's own.", advanced=True)


class Audio(TypedDict):
    """ComfyUI's AUDIO."""

    waveform: "Tensor"
    sample_rate: int


def _text_and_size(width: int, height: int) -> dict[str, Input]:
    return {
        "pipeline": PIPELINE,
        "prompt": value("", "What to make, or how to change the image.", multiline=True),
        "negative": value("", "What to avoid. It has no effect while cfg is 1.", multiline=True),
        "width": number(width, 16, specs.MAX_SIDE, "The output's width in pixels.", step=16),
        "height": number(height, 16, specs.MAX_SIDE, "The output's height in pixels.", step=16),
    }


def _sampling(steps: int, cfg: float) -> dict[str, Input]:
    return {
        "seed": number(0, 0, 2**64 - 1, "Gives the same result on any number of GPUs.", control_after_generate=True),
        "steps": number(steps, 1, specs.MAX_STEPS, "Denoising steps."),
        "cfg": number(cfg, 0, 100, "Classifier-free guidance. 1 is off, and takes half the work.", step=0.1),
    }


def _sample(pipeline: specs.Pipeline, video: bool, settings: Keywords) -> Result:
    batches = [settings.pop(name, None) for name in ("image", "image2", "image3")]
    if any(batch is not None and len(batch) != 1 for batch in batches):
        raise InputError("An image input holds a batch. Pick one image with ImageFromBatch.")
    with host.job() as watcher:
        from ...parallel.pipeline.client.generate import generate

        images = [batch[0] for batch in batches if batch is not None]
        return generate(pipeline, watcher=watcher, video=video, images=images, **settings)


class LockstepImageSampler:
    CATEGORY = CATEGORY
    DESCRIPTION = "Makes or edits an image on all of the pipeline's GPUs at once, with the result that one would give."
    RETURN_TYPES = ("IMAGE", "LATENT")
    FUNCTION = "sample"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": _text_and_size(1024, 1024)
            | {"batch_size": number(1, 1, specs.MAX_BATCH, "How many images to make.")}
            | _sampling(28, 1.0),
            "optional": {
                "guidance": number(3.5, 0, 100, "FLUX.1 dev and Kontext: the embedded guidance.", step=0.1),
                "image": socket("IMAGE", "The image to edit; or, with denoise below 1, to start from."),
                "reasoning_steps": number(
                    0, 0, specs.MAX_STEPS, "ChronoEdit: steps of temporal reasoning. 0 is off.", advanced=True
                ),
                "reasoning_frames": number(
                    29, 5, specs.MAX_FRAMES, "ChronoEdit: the frames that it reasons over.", step=4, advanced=True
                ),
                "cfg_truncation": number(
                    1.0, 0, 1, "Z-Image: guidance stops at this part of the way to a clean image.", advanced=True
                ),
                "cfg_normalization": number(
                    0.0,
                    0,
                    100,
                    "Z-Image: caps guidance at this multiple of the unguided norm. 0 is off.",
                    advanced=True,
                ),
                "denoise": number(1.0, 0, 1, "Image-to-image: how much of the image is redrawn.", step=0.01),
                "image2": socket("IMAGE", "Qwen-Image-Edit-2509 and -2511: a second reference."),
                "image3": socket("IMAGE", "Qwen-Image-Edit-2509 and -2511: a third reference."),
                "shift": _SHIFT,
            },
        }

    def sample(self, pipeline: specs.Pipeline, **settings: Any) -> tuple["Tensor", dict[str, "Tensor"]]:
        result = _sample(pipeline, False, settings)
        return result.images, {"samples": result.latents}


class LockstepVideoSampler:
    CATEGORY = CATEGORY
    DESCRIPTION = (
        "Makes a video, with sound for LTX-2, on all of the pipeline's GPUs at once. Feed Create Video with it."
    )
    RETURN_TYPES = ("IMAGE", "AUDIO", "FLOAT")
    RETURN_NAMES = ("frames", "audio", "fps")
    FUNCTION = "sample"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": _text_and_size(768, 512)
            | {
                "frames": number(121, 1, specs.MAX_FRAMES, "8k + 1 for LTX-2, and 4k + 1 for Wan.", step=4),
                "fps": number(24.0, 1, 240, "Frames a second.", step=1),
            }
            | _sampling(40, 3.0)
            | {"two_stage": value(False, "LTX-2: sample at half size, upsample, and refine in three more steps.")},
            "optional": {
                "stage2_lora": choice(
                    [_NO_LORA, *host.names("loras")], "LTX-2: the distilled LoRA, for stage 2 alone."
                ),
                "image": socket("IMAGE", "The first frame."),
                "audio_cfg": number(0.0, 0, 100, "LTX-2: guidance for the sound. 0 follows cfg.", advanced=True),
                "stg": number(0.0, 0, 100, "LTX-2: spatio-temporal guidance. 0 is off.", advanced=True),
                "modality_scale": number(
                    1.0, 0, 100, "LTX-2: guidance that ties the sound to the picture. 1 is off.", advanced=True
                ),
                "rescale": number(0.0, 0, 1, "LTX-2: counters guidance's excess contrast. 0 is off.", advanced=True),
                "stg_block": number(-1, -1, 1000, "LTX-2: the block that stg skips. -1 is the makers'.", advanced=True),
                "distilled": value(False, "LTX-2: the distilled models' own schedule, of 8 steps."),
                "shift": _SHIFT,
            },
        }

    def sample(
        self, pipeline: specs.Pipeline, stage2_lora: str = _NO_LORA, **settings: Any
    ) -> tuple["Tensor", Audio | None, float]:
        if stage2_lora != _NO_LORA:
            settings["stage2_lora"] = specs.Lora(str(host.find("loras", stage2_lora)))
        result = _sample(pipeline, True, settings)
        audio = None if result.audio is None else Audio(waveform=result.audio[None], sample_rate=result.sample_rate)
        return result.images, audio, result.fps
