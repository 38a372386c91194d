import mmap

import numpy as np


class ModelMMAP:
    """A file that is mapped for reading only, as the real one is."""

    def __init__(self, path):
        with open(path, "rb") as file:
            self._bytes = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def get(self):
        return self._bytes.ctypes.data

    def get_file_handle(self):
        """With none, ComfyUI copies from the mapped pages."""

    def bounce(self):
        pass
