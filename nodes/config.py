"""The node that says which devices work on a job, and how."""

from typing import Any
from weakref import WeakValueDictionary

from ..parallel.common import specs
from ..parallel.common.layout import degrees
from ..parallel.pool.client.config_check import checked
from ..parallel.pool.client.devices import resolve_devices
from .inputs import CATEGORY, Inputs, choice, number, value

SIDEBAR = "the sidebar"  # stands for a node's id
# The configs that nodes and the sidebar have given and that are still in use, by the giver's id and their own
_GIVEN: WeakValueDictionary[tuple[str, int], specs.Parallel] = WeakValueDictionary()


def note_giver(node: str, parallel: specs.Parallel) -> None:
    _GIVEN[node, id(parallel)] = parallel


def node_that_gave(parallel: specs.Parallel | None) -> str:
    """The id of the node that output this very object, not merely an equal one, or "" if none did."""
    return next((node for (node, _), given in list(_GIVEN.items()) if given is parallel), "")


class LockstepParallelConfig:
    CATEGORY = CATEGORY
    DESCRIPTION = "Which GPUs work together on one image or video, and how. The defaults suit most machines."
    RETURN_TYPES = ("LOCKSTEP_PARALLEL",)
    RETURN_NAMES = ("parallel",)
    FUNCTION = "configure"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        ranks = specs.MAX_RANKS
        return {
            "required": {
                "devices": value("auto", "auto is every GPU that can help. Or one entry a rank: 0,1 or cpu,cpu."),
                "ulysses": number(0, 0, ranks, "Ranks that split each attention by heads. 0 is automatic."),
                "ring": number(0, 0, ranks, "Ranks that pass keys round a ring. 0 is automatic."),
                "cfg_parallel": choice(specs.CFG_PARALLEL, "Run the positive and negative prompts on different ranks."),
            },
            "optional": {
                "weights": choice(
                    specs.WEIGHTS,
                    "replicate: all on each GPU. shard: a part on each. offload: in RAM. auto: fastest that fits.",
                ),
                "attention": choice(specs.ATTENTION, "The attention kernel. sage is lossy.", advanced=True),
                "compile": value(False, "Compile the blocks. The first job of each size is slow.", advanced=True),
                "step_cache": number(
                    0.0,
                    0,
                    1,
                    "Lossy. Skips most of a step when the first block changed less than this. 0 is off; try 0.08.",
                    step=0.01,
                    advanced=True,
                ),
                "decode": choice(
                    specs.DECODE,
                    "tiled shares the VAE's tiles among the GPUs, and whole keeps it on one. auto chooses.",
                    advanced=True,
                ),
                "memory_gb": number(
                    0.0, 0, 4096, "Plan with at most this much memory for a rank. 0 is all that is free.", advanced=True
                ),
                "transport": choice(
                    specs.TRANSPORTS,
                    "The link between ranks. auto takes the fastest that works.",
                    advanced=True,
                ),
                "wire": choice(
                    specs.WIRES, "8-bit is lossy: attention's exchanges take half the bytes or fewer.", advanced=True
                ),
            },
            "hidden": {"node": "UNIQUE_ID"},
        }

    def configure(self, node: str = "", **settings: Any) -> tuple[specs.Parallel]:
        parallel = specs.Parallel(**settings)
        suits_unguided = any(degrees(parallel, len(resolve_devices(parallel)), 1))  # the job is not known yet
        checked(parallel, 1 if suits_unguided else specs.MAX_BRANCHES)
        note_giver(str(node), parallel)
        return (parallel,)
