"""The pipeline route's loaders. They only describe a model: the workers load it when a sampler runs."""

import logging
from dataclasses import replace

from ...parallel.common import specs
from ...parallel.common.dependencies import check_dependencies
from ...parallel.common.errors import InputError
from ...parallel.pipeline.files import folder
from ...parallel.pool.client.comfyui import host
from ..inputs import CATEGORY, PARALLEL, PIPELINE, Inputs, choice, number, value

log = logging.getLogger(__name__)
# Where the models of Lockstep's workflows come from. Each one's folder has the name after the slash.
_HUB_IDS = (
    "black-forest-labs/FLUX.1-dev",
    "black-forest-labs/FLUX.1-Kontext-dev",
    "diffusers/LTX-2.3-Distilled-Diffusers",
    "Lightricks/LTX-2",
    "nvidia/ChronoEdit-14B-Diffusers",
    "Qwen/Qwen-Image",
    "Qwen/Qwen-Image-Edit-2511",
    "Tongyi-MAI/Z-Image-Turbo",
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers",
)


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

    @classmethod
    def VALIDATE_INPUTS(cls, model: str | None, hub_id: str | None = "") -> bool | str:
        """In the place of ComfyUI's check of the list. A linked input is None here, and `load` checks it."""
        if model is None or hub_id is None or str(hub_id).strip() or model in ["demo", *host.names("diffusers")]:
            return True
        if lack := host.lacking_index(model):
            return lack
        absent = f"The folder {specs.shown(model)} is not in models/diffusers."
        for known in _HUB_IDS:
            if known.partition("/")[2] == model:
                return f"{absent} Write {known} in hub_id to download it, or get it from https://huggingface.co/{known}"
        return f"{absent} Put it there, or write its owner/name on Hugging Face in hub_id to download it."

    def load(
        self, model: str, dtype: str, parallel: specs.Parallel | None = None, hub_id: str = "", quantize: str = "none"
    ) -> tuple[specs.Pipeline]:
        if hub_id.strip():
            repository = folder.hub_id(hub_id)
            if not repository:
                raise InputError(f"hub_id is {hub_id!r}. Write owner/name, or leave it empty to use model.")
            if model not in ("demo", repository.partition("/")[2]):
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
        _check_fit(lora, pipeline.model)
        return (replace(pipeline, loras=(*pipeline.loras, lora)),)


def _check_fit(lora: specs.Lora, model: str) -> None:
    """Refuses a LoRA for another model here, so that its own node turns red. The sampler checks again."""
    check_dependencies()
    from ...parallel.pipeline.families.catalog import folder_family, open_source
    from ...parallel.pipeline.files.lora import patches_for
    from ...parallel.pipeline.files.routing import route

    try:
        found = folder.find_folder(model, None)
        family = folder_family(found)
        weights = open_source(found.path / "transformer", family).weights
    except InputError:  # a model that is not there yet, or is damaged, is reported by the sampler
        return
    route(patches_for("transformer", [lora]), {name: weight.shape for name, weight in weights.items()}, family.naming)
