"""A helper's process. It connects to ComfyUI as a worker does, and ends as soon as that connection closes."""

import os
import socket
import sys
import traceback
from typing import NoReturn

from ...common.errors import Cancelled, InputError
from ...common.settings import read_cluster
from ...pool.messages import Aborted, Done, Envelope, Failed, Joining, Refused, Welcome
from ...pool.protocol import Channel, decode, encode
from ...pool.worker.connection import Connection
from ..messages import FreeCard, StartComfyUI, WorkAhead
from .comfyui_start import start_comfyui
from .pulse import Pulse


def _join() -> tuple[Channel, Welcome]:
    cluster = read_cluster(os.environ)
    channel = Channel(socket.create_connection((cluster.host, cluster.port), timeout=10))
    channel.authenticate(cluster.secret, serving=False)
    channel.send(encode(Envelope(0, Joining(remote=False, rank=0))))
    welcome = decode(channel.receive()).body
    assert isinstance(welcome, Welcome)
    return channel, welcome


def _be_silent() -> None:
    """Or an error in a graph would stand twice in ComfyUI's log."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(nowhere, stream.fileno())


def _serve(connection: Connection, welcome: Welcome) -> NoReturn:
    pulse = Pulse(connection)
    start = connection.next_call()
    assert isinstance(start, StartComfyUI) and welcome.comfyui
    start_comfyui(start, welcome.comfyui, connection.scratch)

    from .runner import Runner

    runner = Runner(start, connection, pulse)
    connection.send(Done(None))
    while True:
        call = connection.next_call()
        try:
            if isinstance(call, FreeCard):
                runner.free(call.with_cache)
            connection.send(Done(runner.work(call) if isinstance(call, WorkAhead) else None))
        except Cancelled:
            connection.send(Aborted())
        except InputError as error:
            connection.send(Refused(str(error)))
        del call
        runner.tidy()


def main() -> NoReturn:
    if sys.platform != "win32":
        os.setpgrp()  # Ctrl-C is for ComfyUI
    channel, welcome = _join()
    if not (welcome.comfyui and welcome.comfyui.log_level == "DEBUG"):
        _be_silent()
    connection = Connection(channel, False, welcome.scratch)
    connection.start()
    try:
        _serve(connection, welcome)
    except BaseException as error:  # ComfyUI and packs also call sys.exit
        traceback.print_exc()
        connection.send(Failed(f"{type(error).__name__}: {str(error)[:1000]}", echo=False))
        connection.leave()
