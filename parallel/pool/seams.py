"""The one table of all that Lockstep replaces, wraps or subclasses in ComfyUI. Importing it imports nothing of ComfyUI.

A feature checks its seams before it is used. One that is missing, or whose first parameters are others than those
listed, turns that feature off and no other. Further parameters do no harm, for every wrapper passes them on.
"""

import inspect
import pkgutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from typing import Any

from ..common.aliases import Function
from ..common.errors import LockstepError
from ..common.swapping import wrapped

TESTED_WITH = "0.33.0"


class Feature(Enum):
    """The value says what happens without it."""

    SWITCH = "Use all GPUs does nothing"
    SAMPLER = "samplers run on one GPU"
    WINDOWS = "context windows run one after another"
    VAE = "VAEs run on one GPU"
    MEMORY = "the workers unload their models after every job"
    MEASURE = "Measure and Check do not work"
    AHEAD = "waiting jobs run one at a time"
    GGUF = "Lockstep's loader reads no GGUF files"


class Outdated(LockstepError):
    """ComfyUI has changed something that a feature needs."""

    def __init__(self, feature: Feature, what: str) -> None:
        super().__init__(
            f"Lockstep needs an update for this ComfyUI, so {feature.value}. "
            f"It was tested with ComfyUI {TESTED_WITH}, and yours differs in {what}."
        )
        self.feature = feature


_PATCHER = "comfy.model_patcher:ModelPatcher"
_WRAPPERS = "comfy.patcher_extension:WrappersMP"
_MANAGER = "comfy.model_management"
_ATTENTION = "comfy.ldm.modules.attention"


class Seam(Enum):
    """The feature, the owner, the attribute, and its first parameters if it is a function."""

    RUN_PROMPT = Feature.SWITCH, "execution:PromptExecutor", "execute_async", "self"
    CACHE_KEY = Feature.SWITCH, "execution:IsChangedCache", "get", "self node_id"
    PREPARE_PATCHER = Feature.SWITCH, "comfy.sampler_helpers", "prepare_model_patcher", "model conds model_options"

    # ComfyUI's own kinds of wrapper, and the functions whose arguments those get
    AROUND_RUN = Feature.SAMPLER, _WRAPPERS, "OUTER_SAMPLE"
    RUN = (
        Feature.SAMPLER,
        "comfy.samplers:CFGGuider",
        "outer_sample",
        "self noise latent_image sampler sigmas denoise_mask callback",
    )
    AROUND_PREPARING = Feature.SAMPLER, _WRAPPERS, "PREPARE_SAMPLING"
    PREPARING = Feature.SAMPLER, "comfy.sampler_helpers", "_prepare_sampling", "model noise_shape conds"
    AROUND_STEP = Feature.SAMPLER, _WRAPPERS, "CALC_COND_BATCH"
    STEP = Feature.SAMPLER, "comfy.samplers", "_calc_cond_batch", "model conds x_in timestep model_options"
    AROUND_BATCH = Feature.SAMPLER, _WRAPPERS, "APPLY_MODEL"
    BATCH = Feature.SAMPLER, "comfy.model_base:BaseModel", "_apply_model", "self x t"
    AROUND_FORWARD = Feature.SAMPLER, _WRAPPERS, "DIFFUSION_MODEL"

    # To keep the model off ComfyUI's card
    ESTIMATE = Feature.SAMPLER, "comfy.sampler_helpers", "estimate_memory", "model noise_shape conds"
    WORKING_MEMORY = Feature.SAMPLER, "comfy.model_base:BaseModel", "memory_required", "self input_shape"
    LOAD = Feature.SAMPLER, _PATCHER, "partially_load", "self device_to extra_memory"
    PIN = Feature.SAMPLER, _PATCHER, "pin_weight_to_device", "self key"
    HOOKS = Feature.SAMPLER, _PATCHER, "patch_hooks", "self hooks"
    FREE_MEMORY = Feature.SAMPLER, _PATCHER, "get_free_memory", "self device"
    LOW_VRAM_LORA = Feature.SAMPLER, "comfy.model_patcher", "LowVramPatch", "key patches"

    # In the workers
    ATTENTION = Feature.SAMPLER, _ATTENTION, "wrap_attn", "func"
    ATTENTIONS = Feature.SAMPLER, _ATTENTION, "REGISTERED_ATTENTION_FUNCTIONS"
    WORKERS_FREE_MEMORY = Feature.SAMPLER, _MANAGER, "get_free_memory", "dev"
    FAULT = Feature.SAMPLER, "comfy_aimdo.model_vbar", "vbar_fault", "alloc"
    ROOM_TO_PIN = Feature.SAMPLER, _MANAGER, "ensure_pin_registerable", "size"

    WINDOWS = (
        Feature.WINDOWS,
        "comfy.context_windows:IndexListContextHandler",
        "execute",
        "self calc_cond_batch model conds x_in timestep model_options",
    )

    DECODE = Feature.VAE, "comfy.sd:VAE", "decode", "self samples_in"
    ENCODE = Feature.VAE, "comfy.sd:VAE", "encode", "self pixel_samples"
    DECODE_TILED = Feature.VAE, "comfy.sd:VAE", "decode_tiled", "self samples tile_x tile_y overlap tile_t overlap_t"
    ENCODE_TILED = Feature.VAE, "comfy.sd:VAE", "encode_tiled", "self pixel_samples"
    TILING = Feature.VAE, "comfy.utils", "tiled_scale_multidim", "samples function"
    TILES_FREE_MEMORY = Feature.VAE, _MANAGER, "get_free_memory", "dev"
    BATCH_FREE_MEMORY = Feature.VAE, _PATCHER, "get_free_memory", "self device"
    WORKERS_TOTAL_MEMORY = Feature.VAE, _MANAGER, "get_total_memory", "dev"
    LOAD_VAE = Feature.VAE, _MANAGER, "load_models_gpu", "models memory_required"

    # The pool stands among ComfyUI's loaded models as subclasses of these two
    POOL_UNLOAD = Feature.MEMORY, f"{_MANAGER}:LoadedModel", "model_unload", "self memory_to_free"
    POOL_SIZE = Feature.MEMORY, _PATCHER, "loaded_size", "self"
    POOL_WHOLE_SIZE = Feature.MEMORY, _PATCHER, "model_size", "self"
    POOL_DEVICE = Feature.MEMORY, _PATCHER, "current_loaded_device", "self"
    POOL_LOAD = Feature.MEMORY, _PATCHER, "partially_load", "self"
    POOL_FREE = Feature.MEMORY, _PATCHER, "partially_unload", "self"
    POOL_DETACH = Feature.MEMORY, _PATCHER, "detach", "self"
    BETWEEN_PROMPTS = Feature.MEMORY, "execution:PromptQueue", "get", "self"

    # ComfyUI and the workers share the cards' memory, and the limit on pinned RAM
    OWN_FREE_MEMORY = Feature.MEMORY, _MANAGER, "get_free_memory", "dev"
    PIN_LIMIT = Feature.MEMORY, _MANAGER, "MAX_PINNED_MEMORY"
    PINNED = Feature.MEMORY, _MANAGER, "TOTAL_PINNED_MEMORY"

    RUN_NODE = Feature.MEASURE, "execution", "get_output_data", "prompt_id unique_id obj input_data_all"
    SAMPLE = Feature.MEASURE, "comfy.samplers:CFGGuider", "sample", "self noise latent_image sampler sigmas"

    # Working ahead also wraps RUN_PROMPT and RUN_NODE
    SET_FLAG = Feature.AHEAD, "execution:PromptQueue", "set_flag", "self name data"
    WAITING = Feature.AHEAD, "execution:PromptQueue", "get_current_queue_volatile", "self"
    PROVIDER = Feature.AHEAD, "comfy_execution.cache_provider:CacheProvider", "on_lookup", "self context"
    CACHED = Feature.AHEAD, "comfy_execution.caching:BasicCache", "get_local", "self node_id"

    # In the helpers
    VALIDATE = Feature.AHEAD, "execution", "validate_inputs", "prompt_id prompt item validated"
    PROGRESS_HOOK = Feature.AHEAD, "comfy.utils", "set_progress_bar_global_hook", "function"
    SAVE_PATH = Feature.AHEAD, "folder_paths", "get_save_image_path", "filename_prefix output_dir"
    MODEL_PATH = Feature.AHEAD, "folder_paths", "get_full_path"

    # The GGUF loader's subclasses
    GGUF_LINEAR = Feature.GGUF, "comfy.ops:manual_cast.Linear", "forward_comfy_cast_weights", "self input"
    GGUF_LOAD = Feature.GGUF, _PATCHER, "load", "self"
    GGUF_LORA = Feature.GGUF, _PATCHER, "patch_weight_to_device", "self key"
    GGUF_HOOKS = Feature.GGUF, _PATCHER, "patch_hooks", "self hooks"
    GGUF_HOOK = Feature.GGUF, _PATCHER, "patch_hook_weight_to_device", "self hooks combined_patches key"

    def __init__(self, feature: Feature, owner: str, attribute: str, parameters: str = "") -> None:
        self.feature = feature
        self.owner = owner
        self.attribute = attribute
        self.parameters = parameters.split()

    def check(self) -> None:
        """Raises Outdated."""
        where = f"{self.owner.replace(':', '.')}.{self.attribute}"
        try:
            found = getattr(pkgutil.resolve_name(self.owner), self.attribute)
        except (ImportError, AttributeError):
            raise Outdated(self.feature, f"having no {where}") from None
        # A pack that has replaced a function names its parameters as it likes.
        is_comfyuis = str(getattr(found, "__module__", "")).partition(".")[0] in ("comfy", "execution")
        if self.parameters and is_comfyuis and not _begins_with(found, self.parameters):
            raise Outdated(self.feature, f"the parameters of {where}")

    def wrapped(self, wrapper: Function, on: Any = None) -> AbstractContextManager[None]:
        """Wraps the function, or only that of the object `on`. `wrapper` gets the original first."""
        return wrapped(pkgutil.resolve_name(self.owner) if on is None else on, self.attribute, wrapper)

    def replaced(self, function: Function, on: Any = None) -> AbstractContextManager[None]:
        return self.wrapped(lambda stock, *args, **kwargs: function(*args, **kwargs), on)


VAE_METHODS = (Seam.DECODE, Seam.ENCODE, Seam.DECODE_TILED, Seam.ENCODE_TILED)  # which take a call to the workers

# What some versions or models have and others lack. Each is used only where it is there.
PIN_BUDGET = "ensure_pin_budget"  # of the memory manager, wrapped in the workers
# The flags that keep ComfyUI from recording a forward's allocations, which differ from one forward to the next here.
NO_RECORDING = ("disable_comfy_compiler", "disable_cuda_graphs")
# MiniMax-H3's VAE tiles by these methods. Each runs the other for a tile, and scales its sides by a power of its ratio.
OWN_TILING = {"tiled_decode": ("_decode_pixels", 1), "tiled_encode": ("_encode_moments", -1)}
# A VAE's layers keep one of that module's attention functions under that name. The workers wrap it, and the sliced one.
VAE_ATTENTION = "comfy.ldm.modules.diffusionmodules.model", "optimized_attention", "slice_attention"
# comfy-kitchen's products, which models may call past their linear layers. The workers wrap them.
PRODUCTS = (
    *("int8_linear", "int8_linear_modulated", "int8_linear_rms_modulated", "w4a8_int8_linear", "convrot_w4a4_linear"),
    *("fp16_linear", "rms_gated_residual"),
)
PER_TOKEN = ("x", "activation", "residual", "gate", "modulation_scale")  # among the parameters of those


def _begins_with(function: Function, names: list[str]) -> bool:
    return list(inspect.signature(function).parameters)[: len(names)] == names


@contextmanager
def leaning_on(feature: Feature) -> Iterator[None]:
    """Checks a feature's seams, then runs the block. Raises Outdated if either finds ComfyUI changed."""
    for seam in Seam:
        if seam.feature is feature:
            seam.check()
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise Outdated(feature, f"something that it needs ({error})") from error
