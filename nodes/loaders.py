"""The pipeline route's loaders. They only describe a model: the workers load it when a sampler runs."""

import logging
from dataclasses import replace

from ..parallel.common import specs
from ..parallel.common.errors import InputError
from ..parallel.files import folder
from . import host
from .inputs import CATEGORY, PARALLEL, PIPELINE, Inputs, choice, number, value

log = logging.getLogger(__name__)


class LockstepLoadPipeline:
    CATEGORY = CATEGORY
    DESCRIPTION = "A diffusers folder or Hub id: FLUX.1, Qwen-Image, Z-Image, ChronoEdit, Wan or LTX-2."
    RETURN_TYPES = ("LOCKSTEP_PIPELINE",)
    RETURN_NAMES = ("pipeline",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "model": choice(["demo", *host.names("diffusers")], "A folder in models/diffusers. demo needs none."),
                "dtype": choice(specs.DTYPES, "auto is bf16, or fp16 on cards without it, or fp32 on a CPU."),
            },
            "optional": {
                "parallel": PARALLEL,
                "hub_id": value("", "owner/name on Hugging Face, to download and use in place of model."),
                "quantize": choice(
                    specs.QUANTIZE, "Store the transformer and text encoder in fewer bits. nf4 needs bitsandbytes."
                ),
            },
        }

    def load(
        self, model: str, dtype: str, parallel: specs.Parallel | None = None, hub_id: str = "", quantize: str = "none"
    ) -> tuple[specs.Pipeline]:
        if hub_id.strip():
            if not (repository := folder.hub_id(hub_id)):
                raise InputError(f"hub_id is {hub_id!r}. Write owner/name, or leave it empty to use model.")
            if model != "demo":
                log.warning("hub_id is set, so %s is used in place of %s.", repository, model)
            model = f"hub:{repository}"
        elif model != "demo":
            model = str(host.find("diffusers", model))
        return (specs.Pipeline(model, dtype, quantize, parallel=parallel or specs.Parallel()),)


class LockstepLoadLora:
    CATEGORY = CATEGORY
    DESCRIPTION = "Adds a LoRA, DoRA, LoKr or LoHa to a pipeline. Chain it for several. Changing one reloads no model."
    RETURN_TYPES = ("LOCKSTEP_PIPELINE",)
    RETURN_NAMES = ("pipeline",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "pipeline": PIPELINE,
                "lora_name": choice(host.names("loras"), "A file in models/loras."),
                "strength": number(1.0, -100, 100, "How strongly it applies. It may be negative.", step=0.01),
            },
            "optional": {
                "apply_to": choice(
                    tuple(specs.APPLY_TO), "Which of Wan 2.2's two transformers it is for.", advanced=True
                )
            },
        }

    def load(
        self, pipeline: specs.Pipeline, lora_name: str, strength: float, apply_to: str = "all"
    ) -> tuple[specs.Pipeline]:
        lora = specs.Lora(str(host.find("loras", lora_name)), strength, apply_to)
        return (replace(pipeline, loras=(*pipeline.loras, lora)),)
