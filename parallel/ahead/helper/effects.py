"""Watches what a node does beside computing, for few nodes declare it.

What it reads is noted, so that ComfyUI can tell whether an earlier job has changed it since. If it is about to write a
file or to use the network, it is stopped: that must happen once, and in the job's turn. Python's audit events tell of
both. Libraries in C send none, so the paths that a node is given, or asks ComfyUI for, count too.
"""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import folder_paths
from comfy.model_management import InterruptProcessingException

from ...common.aliases import Function, Keywords
from ...pool.seams import Seam
from ..messages import Stamps
from ..values import stamp
from .closed import is_socket_pair

_EVENTS = {"open", "os.listdir", "os.scandir", "os.remove", "os.rename", "socket.connect", "socket.getaddrinfo"}
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_LONGEST_PATH = 1024


def _is_disposable(path: Path) -> bool:
    """Whether it is a temporary file or a cache's, such as compilers write."""
    if any(path.is_relative_to(folder_paths.get_directory_by_type(kind)) for kind in ("input", "output")):
        return False
    if path.is_relative_to(folder_paths.get_user_directory()):
        return False
    is_hidden = any(part.startswith(".") or part == "__pycache__" for part in path.parts)
    return is_hidden or path.is_relative_to(tempfile.gettempdir()) or path.name == Path(os.devnull).name


class Effects:
    def __init__(self) -> None:
        self.has_stopped = False  # the last node
        self._read: Stamps | None = None  # None while no node runs
        self._written: set[str] = set()
        self._seams = ExitStack()
        self._seams.enter_context(Seam.SAVE_PATH.wrapped(self._save_path))
        self._seams.enter_context(Seam.MODEL_PATH.wrapped(self._model_path))
        sys.addaudithook(self._hear)

    @contextmanager
    def of_node(self, inputs: Keywords, read: Stamps) -> Iterator[None]:
        """Adds to `read`. Each of the `inputs` is a list of values."""
        self._read = read
        try:
            for values in inputs.values():
                for value in values:
                    if isinstance(value, str) and 0 < len(value.strip()) < _LONGEST_PATH:
                        self._note_name(value.strip())
            yield
        finally:
            self._read = None
            for path in self._written:
                read.pop(path, None)
            self._written.clear()

    def stop_node(self) -> NoReturn:
        """By the one exception that nodes do not catch, and that ComfyUI does."""
        self.has_stopped = True
        raise InterruptProcessingException

    def _note(self, path: str) -> None:
        read = self._read
        if read is not None and path not in read and not path.startswith(_SYSTEM):
            read[path] = stamp(path)

    def _note_name(self, text: str) -> None:
        """Any text may be the name of a file, also of one that is not there yet."""
        name, folder = folder_paths.annotated_filepath(text)
        usual = [os.getcwd(), folder_paths.get_input_directory(), folder_paths.get_output_directory()]
        for parent in [folder] if folder else usual:
            self._note(os.path.join(parent, name))

    def _hear(self, event: str, arguments: tuple) -> None:
        if event not in _EVENTS or self._read is None:
            return
        caller = sys._getframe(1)
        if caller.f_code.co_filename.startswith("<frozen importlib") or is_socket_pair(caller):
            return
        is_nodes = threading.current_thread() is threading.main_thread()
        if event.startswith("socket."):
            if is_nodes:
                self.stop_node()
            return
        given = arguments[event == "os.rename"]
        if not isinstance(given, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(given))
        if event in ("os.listdir", "os.scandir") or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            self._note(path)
        elif _is_disposable(Path(path)) or path.startswith(_SYSTEM) or _is_in_open_folder(event, arguments):
            self._written.add(path)
        elif is_nodes:
            self.stop_node()

    def _save_path(self, stock: Function, filename_prefix: str, output_dir: str, *args: Any, **kwargs: Any) -> Any:
        if self._read is not None and not Path(output_dir).is_relative_to(folder_paths.get_temp_directory()):
            self.stop_node()
        return stock(filename_prefix, output_dir, *args, **kwargs)

    def _model_path(self, stock: Function, *args: Any, **kwargs: Any) -> Any:
        if path := stock(*args, **kwargs):
            self._note(path)
        return path


def _is_in_open_folder(event: str, arguments: tuple) -> bool:
    """A temporary folder is emptied by names that are relative to a descriptor, which says nothing of their place."""
    return event == "os.remove" and arguments[1] not in (None, -1)
