"""Asks the operating system which file some memory comes from, and whether anything has written to it since.

Models are mapped copy-on-write, so a page that has been written to is no longer the file's. The system knows which
those are, and that finds an edit to any part of a weight without reading one.
"""

import bisect
import ctypes
import mmap
import os
import secrets
import sys
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..messages import MemorySource

Span = tuple[int, int]  # of addresses, from the first up to the one after the last
_ALIGNMENT = 64  # bytes
_GAP = 2**20  # spans that are nearer than this are looked at together
_VIEWS = weakref.WeakKeyDictionary[mmap.mmap, range]()  # the addresses of those that `map_source` has made


@dataclass(frozen=True)
class Mapping:
    path: str
    origin: int  # the address that the file's first byte would have
    writable: bool


if sys.platform == "win32":
    from ctypes import wintypes

    _MEM_MAPPED = 0x40000
    _PAGE_READONLY = 0x02
    _PAGE_WRITECOPY = 0x08

    class _Region(ctypes.Structure):
        _fields_ = (
            ("start", ctypes.c_size_t),
            ("view", ctypes.c_size_t),
            ("view_protection", wintypes.DWORD),
            ("partition", wintypes.WORD),
            ("size", ctypes.c_size_t),
            ("state", wintypes.DWORD),
            ("protection", wintypes.DWORD),
            ("kind", wintypes.DWORD),
        )

    _kernel = ctypes.WinDLL("kernel32")
    _kernel.VirtualQuery.argtypes = ctypes.c_size_t, ctypes.POINTER(_Region), ctypes.c_size_t
    _kernel.K32GetMappedFileNameW.argtypes = wintypes.HANDLE, ctypes.c_size_t, wintypes.LPWSTR, wintypes.DWORD

    def _region(address: int) -> _Region:
        """The pages from that address on that are all alike."""
        region = _Region()
        if not _kernel.VirtualQuery(address, region, ctypes.sizeof(region)):
            raise ctypes.WinError()
        return region

    def _whole_file(view: int) -> Mapping | None:
        """Windows does not tell where in its file a view starts, so only a view of a whole file will do."""
        name = ctypes.create_unicode_buffer(2**15)
        region = _region(view)
        if region.kind != _MEM_MAPPED or not _kernel.K32GetMappedFileNameW(-1, view, name, len(name)):
            return None
        # Windows gives the name of a device, and Wine that of a drive.
        is_drive = name.value.startswith("\\??\\")
        try:
            path = os.path.realpath(name.value[4:] if is_drive else rf"\\?\GLOBALROOT{name.value}", strict=True)
        except OSError:  # as on some RAM disks
            return None
        if _region(view + os.path.getsize(path) - 1).view != view:
            return None
        return Mapping(path, view, region.view_protection != _PAGE_READONLY)

    def mappings_at(addresses: Sequence[int]) -> list[Mapping | None]:
        views: dict[int, Mapping | None] = {}
        found = {}
        end = 0
        for address in sorted(addresses):
            if address >= end:
                region = _region(address)
                end = region.start + region.size
                if region.view not in views:
                    views[region.view] = _whole_file(region.view)
            found[address] = views[region.view]
        return [found[address] for address in addresses]

    def _written_in(start: int, stop: int) -> list[Span]:
        spans = []
        while start < stop:
            region = _region(start)
            start = region.start + region.size
            if region.protection not in (_PAGE_READONLY, _PAGE_WRITECOPY):
                spans.append((region.start, start))
        return spans

    def _new_memory(size: int) -> tuple[str, mmap.mmap]:
        name = f"lockstep-{secrets.token_hex(16)}"
        return name, mmap.mmap(-1, size, name)

    def map_shared(name: str, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, name, mmap.ACCESS_COPY)

else:
    _PRESENT = 0b100
    _SWAPPED = 0b010  # the top bits of a page's entry, if it is not the file's

    def mappings_at(addresses: Sequence[int]) -> list[Mapping | None]:
        """None for memory that is no file's, and for a file that has been deleted or replaced."""
        with open("/proc/self/maps", errors="surrogateescape") as table:
            lines = table.read().splitlines()
        starts = [int(line.partition("-")[0], 16) for line in lines]
        places = [bisect.bisect(starts, address) - 1 for address in addresses]
        found = {}
        for place in set(places):
            _, access, offset, _, _, *path = lines[place].split(maxsplit=5)
            if path and os.path.isfile(path[0]):
                found[place] = Mapping(path[0], starts[place] - int(offset, 16), "w" in access)
        return [found.get(place) for place in places]

    def _written_in(start: int, stop: int) -> list[Span]:
        first = start // mmap.PAGESIZE
        last = (stop - 1) // mmap.PAGESIZE
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            entries = os.pread(table.fileno(), 8 * (last - first + 1), 8 * first)
        flags = np.frombuffer(entries, np.uint8)[7::8] >> 5
        own = (flags == _PRESENT) | (flags == _SWAPPED)
        edges = (np.flatnonzero(np.diff(own, prepend=False, append=False)) + first) * mmap.PAGESIZE
        return [(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]

    class _NamedMemory(mmap.mmap):
        """Its name holds for as long as it lives."""

        descriptor: int

        def __del__(self) -> None:
            os.close(self.descriptor)

    def _new_memory(size: int) -> tuple[str, mmap.mmap]:
        """It is not in /dev/shm, which containers keep small."""
        descriptor = os.memfd_create("lockstep weights")
        os.ftruncate(descriptor, size)
        memory = _NamedMemory(descriptor, size)
        memory.descriptor = descriptor
        return f"/proc/{os.getpid()}/fd/{descriptor}", memory

    def map_shared(name: str, size: int) -> mmap.mmap:
        return map_file(name)


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class SharedMemory:
    """What is written to `bytes` shows in every process that maps it by its name. It ends with its last user."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.name, self.bytes = _new_memory(size)
        key = secrets.token_hex(8)  # a name may be used again, and a key never is
        self.source = MemorySource(key, self.name, size, is_file=False, is_writable=True)

    def write(self, offset: int, data: memoryview) -> None:
        """Linux is faster if it need not map each page, and then does not count it twice in this process."""
        if sys.platform == "win32":
            self.bytes[offset : offset + len(data)] = data
            return
        while data:
            done = os.pwrite(self.bytes.descriptor, data, offset)  # type: ignore[attr-defined]
            offset += done
            data = data[done:]


def map_file(path: str, is_writable: bool = True) -> mmap.mmap:
    """Windows counts all of a copy-on-write view against RAM and the page file. Elsewhere it costs nothing."""
    access = mmap.ACCESS_COPY if is_writable or sys.platform != "win32" else mmap.ACCESS_READ
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=access)


def map_source(source: MemorySource) -> mmap.mmap:
    """A new view, which has none of the writes to any other."""
    view = map_file(source.name, source.is_writable) if source.is_file else map_shared(source.name, source.size)
    if len(view) != source.size:
        raise OSError(f"{source.name} has been replaced")
    start = np.frombuffer(view, np.uint8).ctypes.data
    _VIEWS[view] = range(start, start + len(view))
    return view


def is_in_a_view(address: int) -> bool:
    """One of `map_source`, which is copy-on-write also where it is no file's."""
    return any(address in addresses for addresses in _VIEWS.values())


@cache
def shows_writes() -> bool:
    """Whether this system tells which pages have been written to. Wine does not."""
    memory = SharedMemory(mmap.PAGESIZE)
    page = np.frombuffer(map_shared(memory.name, memory.size), np.uint8)
    page[0] = 1
    return bool(_written_in(page.ctypes.data, page.ctypes.data + len(page)))


def written(spans: Sequence[Span]) -> list[bool]:
    """For each span of a copy-on-write mapping, whether any of its pages may have been written to."""
    if not shows_writes():
        return [True] * len(spans)
    dirty = [span for start, stop in _joined(spans) for span in _written_in(start, stop)]
    stops = [stop for _, stop in dirty]
    places = [bisect.bisect(stops, start) for start, _ in spans]
    return [place < len(dirty) and dirty[place][0] < stop for place, (_, stop) in zip(places, spans, strict=True)]


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start - joined[-1][1] < _GAP:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined
