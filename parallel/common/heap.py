"""Returns freed RAM to the system."""

import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps freed pages for reuse, in a heap for each thread that has come and gone."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
