"""A model's addresses on the card. The first RESIDENT_SHARE of them can get memory, and the rest never do."""

import ctypes
import itertools
import os

import torch

_SPOILT = 0xFF  # NaN in every floating type
_signatures = itertools.count(1)


class ModelVBAR:
    def __init__(self, size, device):
        self.base_addr = 0
        self.offset = 0
        self.memory = {}  # by address
        self.signatures = {}
        self._handle = ctypes.pointer(ctypes.c_int())  # like the real one, it cannot be pickled

    def alloc(self, size):
        address = self.offset
        self.offset += size
        return self, address, size

    def fault(self, address, size):
        """A signature that stays the same for as long as the memory does, or None if there is no room."""
        if address not in self.memory:
            if address + size > float(os.environ.get("RESIDENT_SHARE", 1)) * self.offset:
                return None
            self.memory[address] = torch.full([size], _SPOILT, dtype=torch.uint8)
            self.signatures[address] = next(_signatures)
        return self.signatures[address]

    def prioritize(self):
        pass

    def loaded_size(self):
        return sum(map(len, self.memory.values()))

    def free_memory(self, size):
        freed = 0
        for address in sorted(self.memory, reverse=True):
            if freed < size:
                memory = self.memory.pop(address)
                memory.numpy().fill(_SPOILT)
                freed += len(memory)
        return freed


def vbar_fault(allocation):
    vbar, address, size = allocation
    return vbar.fault(address, size)


def vbar_signature_compare(one, other):
    return one is not None and one == other


def vbar_unpin(allocation):
    pass


def vbars_reset_watermark_limits():
    pass


def vbars_analyze(device=None):
    return 0
