"""A model's weights as they were when a run began. Those in RAM are not copied, for their source keeps the values."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from comfy.utils import get_attr
from torch import Tensor, nn

from ...changes import pages
from ...changes.contents import bytes_in
from ...changes.weights import as_bytes, plain_parts, span_of
from .model_parts import ModelParts


@contextmanager
def _as_plain_tensors() -> Iterator[None]:
    with torch.inference_mode(), torch._C.DisableTorchFunctionSubclass():
        yield


class WeightBackup:
    @_as_plain_tensors()
    def __init__(self, model: nn.Module, parts: ModelParts) -> None:
        self._model = model
        tables: list[dict] = [
            table for layer in parts.layers for table in (layer._modules, layer._parameters, layer._buffers)
        ]
        self._tables = [(table, table.copy()) for table in tables]
        self._paths = dict(model.named_modules(remove_duplicate=False))
        self._copies = {storage._cdata: as_bytes(storage).clone() for storage in parts.storages.on_cards}
        self._map = cache(pages.map_source)
        # By a tensor's id: itself, another on the same memory, and where that memory comes from
        self._tensors = {id(tensor): (tensor, tensor.detach(), place) for tensor, place in parts.storages.tensors()}

    def has_changed(self, key: str) -> bool:
        """Whether the weight of that key has other values now, or another layer."""
        path = key.rpartition(".")[0]
        try:
            is_same_layer = self._model.get_submodule(path) is self._paths.get(path)
            parts = list(plain_parts(get_attr(self._model, key)))
        except AttributeError:
            return path in self._paths
        return not is_same_layer or any(id(part) not in self._tensors or self._differs(part) for part in parts)

    @_as_plain_tensors()
    def restore(self) -> None:
        for table, members in self._tables:
            table.clear()
            table.update(members)
        for tensor, twin, place in self._tensors.values():
            tensor.data = twin
            may_be_written = place is None or (
                place.source.is_writable and pages.written([span_of(twin.untyped_storage())])[0]
            )
            if may_be_written and self._differs(tensor):
                tensor.copy_(self._original(tensor))

    @_as_plain_tensors()
    def _differs(self, tensor: Tensor) -> bool:
        return not torch.equal(bytes_in(tensor), bytes_in(self._original(tensor)).to(tensor.device))

    def _original(self, tensor: Tensor) -> Tensor:
        _, twin, place = self._tensors[id(tensor)]
        if place is None:
            flat = self._copies[twin.untyped_storage()._cdata]
        else:
            flat = torch.frombuffer(self._map(place.source), dtype=torch.uint8, offset=place.offset, count=place.size)
        return flat.view(twin.dtype).as_strided(twin.shape, twin.stride(), twin.storage_offset())
