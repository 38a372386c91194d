"""When freed RAM goes back to the system."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# For a CPU rank's environment. Left to itself, glibc gives activations back after each block, and fetching those pages
# again takes a sixth of a step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(512 * 2**20)}


def trim_heap() -> None:
    """glibc keeps freed pages for reuse, in a heap for each thread that has come and gone."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


@contextmanager
def paused_collector() -> Iterator[None]:
    """For work that makes many objects and no cycles, or that other ranks wait for."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
