"""The control channel: an authenticated socket that carries JSON and safetensors bytes. It unpickles nothing.

A message is two length-prefixed frames. The first is JSON, in which whatever JSON has no form for is an object with a
"$" key that names its kind. The second holds the tensors. Only declared messages are ever built.
torch is imported only when a tensor is met, so that a worker can join, and notice its parent's death, before that.
"""

import base64
import contextlib
import dataclasses
import hmac
import json
import secrets
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import TYPE_CHECKING, Any

from ..common.errors import InputError, TooLarge
from .messages import DECLARED, Call, Envelope, Notice

if TYPE_CHECKING:
    from torch import Tensor

MAX_MESSAGE = 16 * 2**30
_PLAIN = frozenset([bool, int, float, str])
_HANDSHAKE_SECONDS = 10
_SIGNATURE_BYTES = 32

Frames = tuple[bytes, bytes]
Json = bool | int | float | str | list["Json"] | dict[str, "Json"] | None


class ProtocolError(ConnectionError):
    """The peer sent something that is not a message."""


def encode(envelope: Envelope) -> Frames:
    """Raises InputError for a value that cannot be sent, and for a message that is too large."""
    tensors: dict[int, Tensor] = {}  # by identity, so that a tensor met twice travels once
    text = json.dumps(_to_json(envelope, tensors)).encode()
    size = len(text) + sum(tensor.nbytes for tensor in tensors.values())
    if size > MAX_MESSAGE - 2**26:
        raise TooLarge(f"A message to or from the workers has {size / 2**30:.1f} GB, and the limit is 16 GB.")
    return text, _save(tensors) if tensors else b""


def _to_json(value: Any, tensors: dict[int, "Tensor"]) -> Json:
    def each(items: Iterable) -> list[Json]:
        return [item if type(item) in _PLAIN else _to_json(item, tensors) for item in items]

    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple):
        return {"$": "tuple", "items": each(value)}
    if isinstance(value, dict):
        return {"$": "dict", "keys": each(value), "values": each(value.values())}
    if isinstance(value, bytes):
        return {"$": "bytes", "base64": base64.b64encode(value).decode()}
    name = type(value).__name__
    if dataclasses.is_dataclass(value) and DECLARED.get(name) is type(value):
        fields = {field.name: _to_json(getattr(value, field.name), tensors) for field in dataclasses.fields(value)}
        return {"$": name, **fields}
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        tensors[id(value)] = value
        return {"$": "tensor", "key": str(id(value))}
    raise InputError(f"A {name} cannot be sent to the workers.")


def _save(tensors: dict[int, "Tensor"]) -> bytes:
    from safetensors.torch import save

    return save(savable({str(key): tensor for key, tensor in tensors.items()}))


def savable(tensors: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    """As safetensors takes them."""
    plain = {}
    storages = set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().contiguous().cpu()
        storage = tensor.untyped_storage().data_ptr()
        plain[key] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
    return plain


def decode(frames: Frames) -> Envelope:
    """Raises ProtocolError for anything that `encode` could not have given."""
    text, saved = frames
    try:
        tensors = {}
        if saved:
            from safetensors.torch import load

            tensors = load(saved)
        envelope = json.loads(text, object_hook=lambda entry: _from_json(entry, tensors))
        if not isinstance(envelope, Envelope) or not isinstance(envelope.body, Call | Notice):
            raise TypeError("it is neither a call nor a notice")
    except Exception as error:
        raise ProtocolError(f"a message could not be read: {error!r}") from None
    return envelope


def _from_json(entry: dict, tensors: dict[str, "Tensor"]) -> Any:
    """One JSON object, whose own values have been read already."""
    match entry.pop("$"):
        case "tuple":
            return tuple(entry["items"])
        case "dict":
            return dict(zip(entry["keys"], entry["values"], strict=True))
        case "bytes":
            return base64.b64decode(entry["base64"], validate=True)
        case "tensor":
            return tensors[entry["key"]]
        case name:
            return DECLARED[name](**entry)


class _Signer:
    """Signs one direction of one connection. Each signature covers the last, so no message can be moved or repeated."""

    def __init__(self, secret: str, start: bytes) -> None:
        self._key = secret.encode()
        self._last = start

    def sign(self, frames: Frames) -> bytes:
        code = hmac.new(self._key, self._last + len(frames[0]).to_bytes(8, "little"), "sha256")
        for frame in frames:
            code.update(frame)
        self._last = code.digest()
        return self._last


class Channel:
    """One thread may receive while any number send."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()
        self._ours: _Signer | None = None
        self._theirs: _Signer | None = None
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def authenticate(self, secret: str, serving: bool) -> None:
        """Each end proves that it knows the secret, which is never sent. Raises AuthenticationError or OSError."""
        self.socket.settimeout(_HANDSHAKE_SECONDS)
        steps: list[Callable] = [deliver_challenge, answer_challenge]
        try:
            for step in steps if serving else reversed(steps):
                step(self, secret.encode())
        except (AssertionError, ValueError) as error:
            raise AuthenticationError(str(error)) from None
        self.socket.settimeout(None)

    def sign_messages(self, secret: str, serving: bool) -> None:
        """From here on each message proves the secret. A worker on another machine unpickles no others."""
        ours = secrets.token_bytes(_SIGNATURE_BYTES)
        self.socket.sendall(ours)
        theirs = self._read(_SIGNATURE_BYTES)
        self._ours = _Signer(secret, bytes([serving]) + ours + theirs)
        self._theirs = _Signer(secret, bytes([not serving]) + theirs + ours)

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
            if self._ours:
                self.socket.sendall(self._ours.sign(frames))

    def receive(self) -> Frames:
        frames = self.recv_bytes(), self.recv_bytes()
        if self._theirs and not hmac.compare_digest(self._read(_SIGNATURE_BYTES), self._theirs.sign(frames)):
            raise ProtocolError("a message was not signed with the secret")
        return frames

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is blocked on it
        self._reader.close()
        self.socket.close()
