"""Notices when a model's weights have been written to, or when a weight or a layer has been replaced."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from . import pages
from .contents import same_objects

_COLUMNS = 251  # a prime, so that values which have only changed places land in other columns
_SMALL = 2**16  # bytes. Such storages are summed together


def plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that have the memory. A quantised tensor has none of its own."""
    if type(tensor) is not nn.Parameter and is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(tensor, name))
    else:
        yield tensor


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def span_of(storage: UntypedStorage) -> pages.Span:
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _as_columns(flat: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes as a table of whole numbers, and the bytes that are left over."""
    even = len(flat) - len(flat) % (4 * _COLUMNS)
    return flat[:even].view(torch.int32).view(-1, _COLUMNS), flat[even:]


class _Checksum:
    """Of the storages on one device, worked out there. Making the views takes longer than summing, so they are kept."""

    def __init__(self, storages: Iterable[UntypedStorage]) -> None:
        flats = [as_bytes(storage) for storage in storages]
        self._small = [flat for flat in flats if len(flat) < _SMALL]
        self._large = [_as_columns(flat) for flat in flats if len(flat) >= _SMALL]

    def now(self) -> bytes:
        parts = [*self._large, _as_columns(torch.cat(self._small))] if self._small else self._large
        sums = torch.cat([table.sum(0, dtype=torch.int32) for table, _ in parts])
        return torch.cat([sums.view(torch.uint8), *(rest for _, rest in parts)]).cpu().numpy().tobytes()


class WeightWatch:
    def __init__(
        self, layers: Sequence[nn.Module], mapped: Sequence[UntypedStorage], others: Sequence[UntypedStorage]
    ) -> None:
        """`mapped` is the weights' copy-on-write memory, and `others` are the weights that are not mapped at all."""
        tables = [table for layer in layers for table in (layer._modules, layer._parameters, layer._buffers)]
        self._tables = [table.values() for table in tables]
        self._members = self._present_members()
        self._parts = [part for member in self._members if isinstance(member, Tensor) for part in plain_parts(member)]
        self._addresses = self._present_addresses()
        if not pages.shows_writes():
            others = [*mapped, *others]
            mapped = []
        self._mapped = [span_of(storage) for storage in mapped]
        devices = dict.fromkeys(storage.device for storage in others)
        self._sums = [_Checksum(storage for storage in others if storage.device == device) for device in devices]
        self.checksum = self._present_checksum()

    @classmethod
    def of(cls, layers: Sequence[nn.Module]) -> "WeightWatch":
        """For weights that may be anywhere."""
        weights = [weight for layer in layers for weight in (*layer._parameters.values(), *layer._buffers.values())]
        parts = [part for weight in weights if weight is not None for part in plain_parts(weight)]
        with torch._C.DisableTorchFunctionSubclass():
            storages = [part.untyped_storage() for part in parts if part.numel() and not part.is_meta]
        in_ram = [storage for storage in storages if storage.device.type == "cpu"]
        others = [storage for storage in storages if storage.device.type != "cpu"]
        mapped = []
        for storage, mapping in zip(in_ram, pages.mappings_at([x.data_ptr() for x in in_ram]), strict=True):
            if mapping is None and not pages.is_in_a_view(storage.data_ptr()):
                others.append(storage)
            elif mapping is None or mapping.writable:
                mapped.append(storage)
        dirty = pages.written([span_of(storage) for storage in mapped])
        others += [storage for storage, is_dirty in zip(mapped, dirty, strict=True) if is_dirty]
        return cls(layers, [x for x, is_dirty in zip(mapped, dirty, strict=True) if not is_dirty], others)

    def changed(self) -> bool:
        if not same_objects(self._present_members(), self._members) or self._present_addresses() != self._addresses:
            return True
        return any(pages.written(self._mapped)) or self._present_checksum() != self.checksum

    def _present_checksum(self) -> bytes:
        return b"".join(checksum.now() for checksum in self._sums)

    def _present_members(self) -> list[Any]:
        return [member for table in self._tables for member in table]

    def _present_addresses(self) -> list[tuple[int, tuple[int, ...]]]:
        with torch._C.DisableTorchFunctionSubclass():
            return [(part.data_ptr(), part.stride()) for part in self._parts]
