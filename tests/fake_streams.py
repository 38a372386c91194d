"""Stands for CUDA's streams, events and allocator. Queued work runs late, and in any order that CUDA allows.

As on Windows, a stream's work does not start until something asks after one of its events. As in torch, memory that
is freed goes to its next user at once, who may write to it in the order of the computing stream.
"""

import ctypes
import weakref
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

RUBBISH = 0xEE


class Event:
    def __init__(self, stream):
        self.stream, self.has_happened = stream, False

    def query(self):
        self.stream.flush()
        return self.has_happened


class Stream:
    def __init__(self):
        self._held = []
        self._started = deque()  # of functions, and of events to wait for

    def queue(self, work):
        self._held.append(work)

    wait_event = queue

    def record_event(self):
        event = Event(self)
        self.queue(lambda: setattr(event, "has_happened", True))
        return event

    def flush(self):
        self._started += self._held
        self._held.clear()

    @property
    def can_go_on(self):
        return bool(self._started) and getattr(self._started[0], "has_happened", True)

    def go_on(self):
        if callable(work := self._started.popleft()):
            work()


class Card(TorchFunctionMode):
    """While it is entered, new tensors and copies are the card's. `cuda` stands for `torch.cuda`."""

    def __init__(self):
        super().__init__()
        self.computing = self._current = Stream()
        self.streams = [self.computing]
        self._freed = []  # none really is, so that a late copy does no harm to the tests
        self.cuda = SimpleNamespace(
            Stream=self._new_stream,
            current_stream=lambda: self._current,
            stream=self._on,
            cudart=lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0),
            check_error=int,
        )

    def _new_stream(self, device):
        self.streams.append(Stream())
        return self.streams[-1]

    @contextmanager
    def _on(self, stream):
        before, self._current = self._current, stream
        yield
        self._current = before

    def empty(self, size):
        """Bytes to which their last user's work is still to write, as their next user's will."""
        memory = np.zeros(size + 1, np.uint8)
        tensor = torch.from_numpy(memory)[:size]
        self.computing.queue(lambda: memory.fill(RUBBISH))
        weakref.finalize(tensor.untyped_storage(), self._free, memory)
        return tensor

    def _free(self, memory):
        self._freed.append(memory)
        self.computing.queue(lambda: memory.fill(RUBBISH))

    @property
    def is_freed_memory_untouched(self):
        """Once all work has run."""
        return all((memory == RUBBISH).all() for memory in self._freed)

    def computed(self, values):
        tensor = self.empty(len(values))
        self.copy(tensor, values)
        self.computing.queue(values.numel)  # which keeps them until then
        return tensor

    def copy(self, target, source):
        addresses = target.data_ptr(), source.data_ptr(), source.nbytes
        self._current.queue(lambda: ctypes.memmove(*addresses))
        return target

    def __torch_function__(self, function, types, args=(), kwargs=None):
        match function.__name__, args:
            case "new_empty", (_, size):
                return self.empty(size)
            case "copy_", (target, source):
                return self.copy(target, source)
            case "__setitem__", (target, part, source):
                return self.copy(target[part], source)
        return function(*args, **kwargs or {})
