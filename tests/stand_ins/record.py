"""An output node that writes the tensors it is given, unrounded, for a test to compare."""

from pathlib import Path

import folder_paths
import torch
from comfy.nested_tensor import NestedTensor


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, NestedTensor):
        return list(value.unbind())
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "noise_mask"]  # a sampler only passes that on
    return [tensor for item in value for tensor in _tensors(item)] if isinstance(value, list) else []


class Record:
    RETURN_TYPES = ()
    FUNCTION = "write"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",), "file": ("STRING",)}}

    def write(self, value, file):
        folder = Path(folder_paths.get_output_directory())
        folder.mkdir(exist_ok=True)
        torch.save(_tensors(value), folder / file)
        return ()
