"""Keeps node packs in a helper from opening a port or a browser. It is no sandbox: it sees only what Python does."""

import sys
import webbrowser
from types import FrameType


def is_socket_pair(caller: FrameType) -> bool:
    """Windows has no pairs of sockets, so for each event loop Python connects two over loopback."""
    return caller.f_code.co_name.endswith("socketpair")


def _refuse_ports(event: str, arguments: tuple) -> None:
    if event == "socket.bind" and isinstance(arguments[1], tuple) and not is_socket_pair(sys._getframe(1)):
        raise PermissionError("Lockstep's helpers open no port")


def stay_closed() -> None:
    sys.addaudithook(_refuse_ports)
    webbrowser.open = lambda *_, **__: False
