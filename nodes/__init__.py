"""The nodes. They declare inputs, build specs and convert results; anything slow is imported when a node first runs."""

import logging
import sys

from . import host, routes
from .config import LockstepParallelConfig
from .console import PlainSigns
from .dropin import LockstepLoadCheckpoint, LockstepLoadDiffusionModel, LockstepParallelModel, LockstepParallelVAE
from .loaders import LockstepLoadLora, LockstepLoadPipeline
from .samplers import LockstepImageSampler, LockstepVideoSampler

_NODES = {
    LockstepParallelConfig: "Lockstep Parallel Config",
    LockstepLoadPipeline: "Lockstep Load Pipeline",
    LockstepLoadLora: "Lockstep Load LoRA",
    LockstepImageSampler: "Lockstep Image Sampler",
    LockstepVideoSampler: "Lockstep Video Sampler",
    LockstepLoadDiffusionModel: "Lockstep Load Diffusion Model",
    LockstepLoadCheckpoint: "Lockstep Load Checkpoint",
    LockstepParallelModel: "Lockstep Parallel Model",
    LockstepParallelVAE: "Lockstep Parallel VAE",
}
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: name for node, name in _NODES.items()}

if host.present():
    routes.install()
    if sys.platform == "win32":
        logging.getLogger(__name__.rpartition(".")[0]).addHandler(PlainSigns())
