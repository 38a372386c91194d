"""What the nodes and the sidebar ask of this route.

The rest of it leans on ComfyUI's internals and is imported only when needed, so a changed ComfyUI breaks nothing else.
"""

from types import ModuleType
from typing import TYPE_CHECKING

from ...common.aliases import Patcher
from ...common.dependencies import DROP_IN, check_dependencies
from ...common.specs import Parallel
from ...pool.client.comfyui import features
from ...pool.client.config_check import checked
from ...pool.client.engine import ENGINE
from ...pool.seams import Feature
from ..messages import ImportComfyUI

if TYPE_CHECKING:
    from comfy.sd import VAE

_MODULES = {
    Feature.SWITCH: "switch",
    Feature.SAMPLER: "sampler.around_run",
    Feature.WINDOWS: "sampler.steps",
    Feature.VAE: "vae.calls",
}


def load_feature(feature: Feature) -> ModuleType | None:
    return features.load(feature, f"{__package__}.{_MODULES[feature]}")


def start_workers(parallel: Parallel) -> None:
    """Returns at once."""
    ENGINE.start_ahead(parallel, ImportComfyUI())


def parallel_model(model: Patcher, parallel: Parallel | None) -> Patcher:
    """A clone of the MODEL that samplers run on the pool. On a ComfyUI that has changed too much, the MODEL itself."""
    check_dependencies(DROP_IN)
    parallel = checked(parallel)
    around_run = load_feature(Feature.SAMPLER)
    with features.guarded(Feature.SAMPLER):
        if around_run:
            return around_run.with_wrapper(model, around_run.AroundRun(parallel))
    return model


def parallel_vae(vae: "VAE", parallel: Parallel | None) -> "VAE":
    """The same for a VAE."""
    check_dependencies(DROP_IN)
    parallel = checked(parallel)
    calls = load_feature(Feature.VAE)
    return calls.clone_for_ranks(vae, parallel) if calls else vae
