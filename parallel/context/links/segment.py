"""Host memory that the ranks of one machine all map, cut into a lane for each sender and receiver.

The memory has no name in any file system, so it needs no room in /dev/shm and goes when its last process does.
A lane is a header of 64-bit words and a ring of slots. Each word has one writer, who writes it after what it announces.
"""

import ctypes
import mmap
import os
import secrets
import sys

SLOTS = 16
_HEADER = 4096  # bytes
_BUDGET = 256 * 2**20
_SMALLEST_SLOT = 64 * 2**10
_LARGEST_SLOT = 4 * 2**20  # bytes
# The words of a header. Those of different writers lie in different cache lines.
PUBLISHED = 0  # how many pieces the sender has put in slots
RELEASED = 8  # how many the receiver has taken out
MEETINGS = 16  # how many meetings the sender has come to
MEETING_VALUES = 32  # two sets of values, which meetings use in turn
MEETING_SIZE = 16  # words in each set
TOTALS = 64  # for each slot, the size of the whole message
DUE = 64 + SLOTS  # for each slot, when its piece may be taken


def slot_size(ranks: int) -> int:
    share = _BUDGET // (ranks * (ranks - 1) * SLOTS)
    return max(_SMALLEST_SLOT, min(_LARGEST_SLOT, share - share % _SMALLEST_SLOT))


def _lane_size(ranks: int) -> int:
    return _HEADER + SLOTS * slot_size(ranks)


def create(ranks: int) -> str:
    """On one rank. Gives the name under which all ranks, this one too, can map the memory."""
    if sys.platform == "win32":  # the first process to ask for a name makes it
        return f"lockstep-{secrets.token_hex(16)}"
    descriptor = os.memfd_create("lockstep")
    os.ftruncate(descriptor, ranks * (ranks - 1) * _lane_size(ranks))
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def forget(name: str) -> None:
    """On the rank that has made it, once all have mapped it. The memory then ends with their mappings."""
    if sys.platform != "win32":
        os.close(int(os.path.basename(name)))


class Segment:
    def __init__(self, name: str, ranks: int) -> None:
        self.ranks = ranks
        self.slot_size = slot_size(ranks)
        size = ranks * (ranks - 1) * _lane_size(ranks)
        if sys.platform == "win32":
            self.memory = mmap.mmap(-1, size, tagname=name)
        else:
            with open(name, "r+b") as file:
                self.memory = mmap.mmap(file.fileno(), size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def lane(self, sender: int, receiver: int) -> tuple[memoryview, int]:
        """Its header, and the offset of its first slot."""
        others_before = receiver if receiver < sender else receiver - 1
        start = (sender * (self.ranks - 1) + others_before) * _lane_size(self.ranks)
        return memoryview(self.memory)[start : start + _HEADER].cast("q"), start + _HEADER
