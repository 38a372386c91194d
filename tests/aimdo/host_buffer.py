import mmap


class HostBuffer:
    """RAM for pinned copies of weights. It grows in place, up to a limit."""

    def __init__(self, size, prewarm=0, limit=0):
        self.size = size
        self.memory = mmap.mmap(-1, max(1, size, limit))

    def extend(self, size, register=True):
        if self.size + size > len(self.memory):
            raise RuntimeError("the buffer is full")
        self.size += size

    def truncate(self, size, do_unregister=True):
        self.size = size
