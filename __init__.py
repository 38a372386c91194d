"""Lockstep: several GPUs work on one image or video. Importing this needs neither ComfyUI nor torch."""

from typing import Any

from .nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
from .parallel.common.errors import Cancelled, InputError, LockstepError, WorkerError
from .parallel.common.report import Report, Result
from .parallel.common.specs import Lora, Parallel, Pipeline
from .parallel.common.watcher import Watcher
from .parallel.pool.client.engine import Engine

WEB_DIRECTORY = "./js"

__all__ = [
    "NODE_CLASS_MAPPINGS",
    "NODE_DISPLAY_NAME_MAPPINGS",
    "WEB_DIRECTORY",
    "Cancelled",
    "Engine",
    "InputError",
    "LockstepError",
    "Lora",
    "Parallel",
    "Pipeline",
    "Report",
    "Result",
    "Watcher",
    "WorkerError",
    "generate",
]


def generate(pipeline: Pipeline, prompt: Any = "", **settings: Any) -> Result:
    """Samples an image or a video on the pipeline's devices. docs/guide/api.md lists the settings."""
    from .parallel.common.dependencies import check_dependencies

    check_dependencies()
    from .parallel.pipeline.client.generate import generate

    return generate(pipeline, prompt, **settings)
