"""Builds a transformer on the meta device and brings its weights in, block by block, to where they will live.

replicate: on the device. shard: 1/N on each device, gathered one block ahead. offload: in the file's pages,
which the ranks share, and copied in by diffusers' group offloading. Weights outside the blocks are always on the
device. Loading needs no collective, so one rank may fail or be cancelled without the others.
"""

import ctypes
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ...common.checkpoint import Checkpoint
from ...common.specs import Model
from ...context.shards import Shards
from ..files.blame import blame, misfit
from ..files.fields import Fields
from ..files.formats import StoredWeight, quantize
from ..files.source import TORCH_DTYPES, Source
from .packed import PackedLinear
from .pretrained import check_types

if TYPE_CHECKING:
    from diffusers import ModelMixin


class Blocks(nn.Module):
    """The root that group offloading sees: the repeated blocks alone. Calling it runs a whole forward."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.anchor = nn.Identity()  # diffusers prefetches, and waits for its copies, only if the root has a group

    def forward(self, run: Callable[[], list[Tensor]]) -> list[Tensor]:
        return run()


def build_empty(class_name: str, source: Source) -> "ModelMixin":
    """The diffusers model without weights, once its parameters are known to be the file's."""
    import accelerate
    import diffusers

    kind = getattr(diffusers, class_name)
    config = source.checkpoint.folder / "config.json"
    check_types(kind, Fields(config, source.config))
    with blame(config), accelerate.init_empty_weights():
        module = kind.from_config(source.config).eval().requires_grad_(False)
    wanted = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    ignored = module._keys_to_ignore_on_load_unexpected or ()
    found = {name: w.shape for name, w in source.weights.items() if not any(part in name for part in ignored)}
    faults = [f"{name} is missing" for name in wanted if name not in found]
    faults += [f"{name} is left over" for name in found if name not in wanted]
    faults += [
        f"{name} is {list(found[name])} in place of {list(shape)}"
        for name, shape in wanted.items()
        if found.get(name, shape) != shape
    ]
    if faults:
        raise misfit(
            f"{source.checkpoint.name} is incomplete, or holds other weights than {config} describes, such as those "
            "of another model or of a variant that Lockstep does not run",
            f"{'; '.join(faults[:3])} ({len(faults)} differences from {class_name})",
        )
    return module


def write_quantized(source: Source, model: Model, device: torch.device, folder: Path, tick: Callable) -> None:
    """Quantises the blocks into files, so that offloading ranks can share one quantised copy."""
    for block, names in _by_block(source, source.weights).items():
        tensors = {
            f"{name}/{part}": tensor.cpu()
            for name in names
            if source.form(name, model) == "quantized"
            for part, tensor in _quantized(source.weights[name], model, device).tensors.items()
        }
        save_file(tensors, folder / f"{block}_.safetensors")
        source.checkpoint.release()
        tick()


def load_weights(
    module: nn.Module, source: Source, model: Model, shards: Shards, shared: Path | None, tick: Callable[[], None]
) -> Blocks:
    """Fills `module`, and `shards` too if the model is sharded.

    `shared` holds the files of `write_quantized`, and `tick` hears of each block.
    """
    device = shards.device
    names = _by_block(source, dict(module.named_parameters()))
    if model.placement == "shard" and device.type == "cpu" and sys.platform == "linux":
        _return_freed_blocks()
    quantized = Checkpoint(sorted(shared.iterdir())).tensors if shared else {}
    for name, buffer in module.named_buffers():
        _assign(module, name, buffer.to(device))
    blocks = block_names(module, source)
    for block in ["", *blocks]:
        for name in names[block]:
            _install(module, name, source, model, device, quantized)
        if not block or model.placement == "replicate":
            for name, parameter in module.get_submodule(block).named_parameters(prefix=block):
                if source.block_of(name) == block:
                    _assign(module, name, nn.Parameter(parameter.to(device), requires_grad=False))
        elif model.placement == "shard":
            _shard(module.get_submodule(block), shards)
        source.checkpoint.release()
        tick()
    root = Blocks(map(module.get_submodule, blocks))
    if model.placement == "offload":
        _offload(root, device)
    return root


def block_names(module: nn.Module, source: Source) -> list[str]:
    """In the order in which the blocks run."""
    names: list[str] = []
    for listing in source.blocks:
        names += (f"{listing}.{number}" for number, _ in module.get_submodule(listing).named_children())
    return names


def _by_block(source: Source, names: Iterable[str]) -> dict[str, list[str]]:
    blocks = defaultdict(list)
    for name in names:
        blocks[source.block_of(name)].append(name)
    return blocks


def _assign(module: nn.Module, name: str, value: Tensor | nn.Module) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(module.get_submodule(owner), leaf, value)


def _quantized(stored: StoredWeight, model: Model, device: torch.device) -> StoredWeight:
    return quantize(stored.tensors["data"].to(device), model.quantize)


def _install(
    module: "ModelMixin", name: str, source: Source, model: Model, device: torch.device, quantized: dict[str, Tensor]
) -> None:
    stored = source.weights[name]
    form = source.form(name, model)
    dtype = TORCH_DTYPES[model.dtype]
    if set(name.split(".")) & set(module._keep_in_fp32_modules or ()):
        form = "dense"
        dtype = torch.float32
    if form == "dense":
        return _assign(module, name, nn.Parameter(stored.dequantize(dtype), requires_grad=False))
    if form == "quantized" and quantized:
        parts = {part: quantized[f"{name}/{part}"] for part in ("data", "scale")}
        stored = replace(stored, kind="nf4" if model.quantize == "nf4" else "plain", tensors=parts)
    elif form == "quantized":
        stored = _quantized(stored, model, device)
    layer = name.removesuffix(".weight")
    _assign(module, layer, PackedLinear(stored, module.get_submodule(layer).bias, dtype))


def _shard(block: nn.Module, shards: Shards) -> None:
    """Hands the block's weights to `shards`. They are then empty, except while the block runs."""
    weights = []
    for layer in block.modules():
        weights += [(layer, name, weight) for name, weight in layer.named_parameters(recurse=False)]
    shards.add_block(weights)
    for layer, name, weight in weights:
        setattr(layer, name, nn.Parameter(weight.new_empty(0, device=shards.device), requires_grad=False))


def _return_freed_blocks() -> None:
    """Left to itself, glibc keeps freed tensors of up to 32 MB, and the gathered ones come to more than the model."""
    trim_threshold = -1
    mmap_threshold = -3
    library = ctypes.CDLL(None)
    if hasattr(library, "mallopt"):  # musl has none
        library.mallopt(mmap_threshold, 4 * 2**20)
        library.mallopt(trim_threshold, 64 * 2**20)


def _offload(root: Blocks, device: torch.device) -> None:
    from diffusers.hooks import apply_group_offloading

    # Only with a stream does diffusers put the mapped tensors back, in place of a private copy from the device.
    stream = device.type == "cuda"
    apply_group_offloading(
        root, device, num_blocks_per_group=1, use_stream=stream, record_stream=stream, low_cpu_mem_usage=True
    )
