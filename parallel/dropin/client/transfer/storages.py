"""Says where the workers can find the memory of a pickle's tensors, so that all processes of a machine share one copy.

A tensor in a mapped file is found there. One in RAM is moved into shared memory once, and uses that from then on. One
on a card is copied whenever the workers need it.
"""

import mmap
import os
import weakref
from collections.abc import Iterable, Sequence

import comfy.model_management as management
import torch
from torch import Tensor, UntypedStorage

from ...changes import pages
from ...changes.weights import as_bytes, plain_parts, span_of
from ...messages import MemorySource, StoragePlace

_PLACE = "lockstep_place"  # on a storage in shared memory: its `StoragePlace`


def _file(mapping: pages.Mapping) -> MemorySource:
    path = mapping.path
    status = os.stat(path)
    return MemorySource(f"{path} {status.st_ino} {status.st_mtime_ns}", path, status.st_size, True, mapping.writable)


def _part(memory: mmap.mmap, offset: int, size: int) -> Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=size)


class Storages:
    """Of one pickle, by their numbers."""

    def __init__(self, passing: Iterable[Tensor] = ()) -> None:
        """`passing` tensors are made anew for each run. They count as on a card, wherever they are."""
        self._passing = {part.untyped_storage()._cdata for tensor in passing for part in plain_parts(tensor)}
        self._numbers: dict[int, int] = {}
        self._storages: list[UntypedStorage] = []
        self._users: list[list[Tensor]] = []
        self._stretches: list[StoragePlace | None] = []  # None for one on a card
        self._copies: pages.SharedMemory | None = None  # of those
        self.writable: list[UntypedStorage] = []  # those in RAM that could be edited

    def number_of(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        number = self._numbers.setdefault(storage._cdata, len(self._storages))
        if number == len(self._storages):
            self._storages.append(storage)
            self._users.append([])
        self._users[number].append(tensor)
        return number

    @property
    def on_cards(self) -> list[UntypedStorage]:
        return list(filter(self._is_on_a_card, self._storages))

    def _is_on_a_card(self, storage: UntypedStorage) -> bool:
        return storage.device.type != "cpu" or storage._cdata in self._passing

    def tensors(self) -> list[tuple[Tensor, StoragePlace | None]]:
        """Each with the place of its storage, unless that is on a card."""
        return [(tensor, place) for users, place in zip(self._users, self._stretches, strict=True) for tensor in users]

    @property
    def addresses(self) -> set[int]:
        return {storage.data_ptr() for storage in self._storages}

    def settle(self) -> str:
        """Comes after packing. The text differs if any of the memory in RAM may hold other values."""
        in_ram = [number for number, storage in enumerate(self._storages) if not self._is_on_a_card(storage)]
        self._stretches = [None] * len(self._storages)
        writable = self._locate(in_ram)
        for number, is_written in zip(writable, pages.written(self._spans(writable)), strict=True):
            if is_written:
                self._stretches[number] = None
        homeless = [number for number in in_ram if self._stretches[number] is None]
        if homeless:
            self._move(homeless)
        self.writable = [self._storages[number] for number in sorted({*writable, *homeless})]
        return " ".join(f"{stretch.source.key} {stretch.offset}" for stretch in self._stretches if stretch)

    def stretches(self) -> list[StoragePlace]:
        """They hold for as long as this lives."""
        size = sum(pages.aligned(storage.nbytes()) for storage in self.on_cards)
        self._copies = pages.SharedMemory(size) if size else None
        stretches = []
        offset = 0
        for storage, stretch in zip(self._storages, self._stretches, strict=True):
            if self._copies and stretch is None:
                stretch = _copied(storage, self._copies, offset)
                offset += pages.aligned(stretch.size)
            assert stretch
            stretches.append(stretch)
        return stretches

    def bytes_of(self, number: int) -> Tensor:
        return as_bytes(self._storages[number])

    def _spans(self, numbers: Sequence[int]) -> list[pages.Span]:
        return [span_of(self._storages[number]) for number in numbers]

    def _locate(self, numbers: Sequence[int]) -> list[int]:
        """Finds those that are in shared memory or in a file, and gives the ones of them that can be written to."""
        writable = []
        unknown = []
        for number in numbers:
            storage = self._storages[number]
            if _PLACE in vars(storage):
                self._stretches[number] = vars(storage)[_PLACE]
                writable.append(number)
            else:
                unknown.append(number)
        addresses = [self._storages[number].data_ptr() for number in unknown]
        mappings = pages.mappings_at(addresses) if unknown else []
        files = {mapping: _file(mapping) for mapping in set(mappings) if mapping}
        for number, address, mapping in zip(unknown, addresses, mappings, strict=True):
            if mapping:
                size = self._storages[number].nbytes()
                self._stretches[number] = StoragePlace(files[mapping], address - mapping.origin, size)
                if mapping.writable:
                    writable.append(number)
        return writable

    def _move(self, numbers: Sequence[int]) -> None:
        """One at a time, so that the RAM never holds a model twice."""
        memory = pages.SharedMemory(sum(pages.aligned(self._storages[number].nbytes()) for number in numbers))
        own_view = pages.map_shared(memory.name, memory.size)
        offset = 0
        weakref.finalize(own_view, memory.bytes.close)
        for number in numbers:
            del self._numbers[self._storages[number]._cdata]
            stretch = self._stretches[number] = _copied(self._storages[number], memory, offset)
            storage = self._storages[number] = _part(own_view, offset, stretch.size).untyped_storage()
            vars(storage)[_PLACE] = stretch
            self._numbers[storage._cdata] = number
            with torch.inference_mode(), torch._C.DisableTorchFunctionSubclass():
                for tensor in self._users[number]:
                    if tensor.data_ptr() in management.PINNED_MEMORY:  # CUDA must hear before it is freed
                        management.unpin_memory(tensor)
                    tensor.set_(storage, tensor.storage_offset(), tensor.size(), tensor.stride())
            offset += pages.aligned(stretch.size)


def _copied(storage: UntypedStorage, memory: pages.SharedMemory, offset: int) -> StoragePlace:
    memory.write(offset, as_bytes(storage).cpu().numpy().data)
    return StoragePlace(memory.source, offset, storage.nbytes())
