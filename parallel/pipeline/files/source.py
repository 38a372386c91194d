"""A transformer's weights on disk under diffusers' names, and the form in which a worker will hold each.

The loader and the memory estimate both go by `Source.form`, so they cannot disagree. No diffusers is imported.
"""

import math
import re
from dataclasses import dataclass

import torch

from ...common.aliases import Config
from ...common.checkpoint import Checkpoint
from ...common.specs import Model
from .formats import StoredWeight, quantized_bytes

TORCH_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True, eq=False)
class Source:
    checkpoint: Checkpoint
    config: Config
    weights: dict[str, StoredWeight]
    blocks: tuple[str, ...]  # the lists of repeated blocks, in the order in which they run

    def block_of(self, name: str) -> str:
        """The block that holds a weight, or "" if none does."""
        block = re.match(r"(\w+)\.\d+(?=\.)", name)
        return block[0] if block and block[1] in self.blocks else ""

    def form(self, name: str, model: Model) -> str:
        """`dense` in the model's dtype, `packed` as the file has it, or `quantized` while loading."""
        stored = self.weights[name]
        dtype = TORCH_DTYPES[model.dtype]
        if len(stored.shape) != 2 or not name.endswith(".weight"):
            return "dense"
        if not stored.wide:
            return "packed"
        if not self.block_of(name):
            return "dense"
        if model.quantize != "none":
            return "quantized"
        # A cast makes a private copy: never one that is larger, and none where all ranks share the file's pages.
        found = stored.tensors["data"].dtype
        keep = found != dtype and (found.itemsize < dtype.itemsize or model.placement == "offload")
        return "packed" if keep else "dense"

    def nbytes(self, name: str, model: Model) -> int:
        stored = self.weights[name]
        form = self.form(name, model)
        if form == "dense":
            return math.prod(stored.shape) * TORCH_DTYPES[model.dtype].itemsize
        return stored.nbytes if form == "packed" else quantized_bytes(stored.shape, model.quantize)
