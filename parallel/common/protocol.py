"""The control channel: an authenticated socket that carries JSON and safetensors bytes, and never a pickle.

A message is two length-prefixed frames. The first is JSON, in which tensors and specs are objects with a "$" key.
torch is imported only when a tensor is met, so that a worker can join, and notice its parent's death, before that.
"""

import contextlib
import dataclasses
import json
import socket
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import Any

from .errors import InputError
from .layout import Layout
from .specs import Lora, Model, Parallel, Request

MAX_MESSAGE = 16 * 2**30
_HANDSHAKE_SECONDS = 10
_SPECS = {kind.__name__: kind for kind in (Layout, Lora, Model, Parallel, Request)}

Frames = tuple[bytes, bytes]


class ProtocolError(ConnectionError):
    """The peer sent something that is not a message."""


def encode(message: dict[str, Any]) -> Frames:
    tensors: dict[int, tuple[str, Any]] = {}

    def special(value: Any) -> dict[str, Any]:
        if type(value).__name__ in _SPECS:
            return {"$": type(value).__name__} | {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        if not hasattr(value, "untyped_storage"):
            raise InputError(f"A {type(value).__name__} cannot be sent to the workers.")
        return {"$": "tensor", "key": tensors.setdefault(id(value), (str(len(tensors)), value))[0]}

    text = json.dumps(message, default=special).encode()
    if not tensors:
        return text, b""
    if (size := sum(tensor.nbytes for _, tensor in tensors.values())) > MAX_MESSAGE - 2**26:
        raise InputError(f"A message to or from the workers has {size / 2**30:.1f} GB, and the limit is 16 GB.")
    from safetensors.torch import save

    plain, storages = {}, set()
    for key, tensor in tensors.values():
        tensor = tensor.detach().contiguous().cpu()
        storage = tensor.untyped_storage().data_ptr()
        plain[key] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
    return text, save(plain)


def decode(frames: Frames) -> dict[str, Any]:
    def special(value: dict[str, Any]) -> Any:
        if "$" not in value:
            return value
        kind = value.pop("$")
        return tensors[value["key"]] if kind == "tensor" else _SPECS[kind](**value)

    try:
        tensors = {}
        if frames[1]:
            from safetensors.torch import load

            tensors = load(frames[1])
        message = json.loads(frames[0], object_hook=special)
        if not isinstance(message["type"], str):
            raise TypeError("its type is not a string")
    except Exception as error:
        raise ProtocolError(f"a message could not be read: {error!r}") from None
    return message


class Channel:
    """One thread may receive while any number send."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._reader, self._sending = connection, connection.makefile("rb"), threading.Lock()
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def authenticate(self, secret: str, serving: bool) -> None:
        """Each end proves that it knows the secret, which is never sent. Raises AuthenticationError or OSError."""
        self.socket.settimeout(_HANDSHAKE_SECONDS)
        steps: Any = (deliver_challenge, answer_challenge) if serving else (answer_challenge, deliver_challenge)
        try:
            for step in steps:
                step(self, secret.encode())
        except (AssertionError, ValueError) as error:
            raise AuthenticationError(str(error)) from None
        self.socket.settimeout(None)

    def send_bytes(self, data: bytes) -> None:
        self.socket.sendall(len(data).to_bytes(8, "little"))
        self.socket.sendall(data)

    def recv_bytes(self, limit: int = MAX_MESSAGE) -> bytes:
        size = int.from_bytes(self._read(8), "little")
        if size > limit:
            raise ProtocolError(f"a frame of {size} bytes is past the limit of {limit}")
        return self._read(size)

    def _read(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except ValueError:  # closed by another thread
            data = b""
        if len(data) < size:
            raise ConnectionError("the control channel closed")
        return data

    def send(self, frames: Frames) -> None:
        with self._sending:
            for frame in frames:
                self.send_bytes(frame)

    def receive(self) -> Frames:
        return self.recv_bytes(), self.recv_bytes()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is blocked on it
        self._reader.close()
        self.socket.close()
