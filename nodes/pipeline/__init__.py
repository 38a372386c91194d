"""The pipeline route's nodes."""

from .loaders import LockstepLoadLora, LockstepLoadPipeline
from .samplers import LockstepImageSampler, LockstepVideoSampler

NODES = {
    LockstepLoadPipeline: "Lockstep Load Pipeline",
    LockstepLoadLora: "Lockstep Load LoRA",
    LockstepImageSampler: "Lockstep Image Sampler",
    LockstepVideoSampler: "Lockstep Video Sampler",
}
