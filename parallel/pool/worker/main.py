"""A worker process: joins the pool, then answers the supervisor's calls one at a time.

The service, and with it torch, is imported only after joining, so a worker hears of its parent's death meanwhile.
"""

import gc
import importlib
import logging
import os
import re
import socket
import sys
import time
import traceback
from multiprocessing import AuthenticationError
from typing import NoReturn

from ...common.errors import Cancelled, InputError, LinkError
from ...common.package import PACKAGE, ROUTES
from ...common.settings import read_cluster
from ..messages import Aborted, Done, Envelope, Failed, Joining, Refused, Welcome
from ..protocol import Channel, ProtocolError, decode, encode
from .comfyui_start import before_torch
from .connection import Connection


def _serve(connection: Connection, rank: int) -> NoReturn:
    os.environ["DIFFUSERS_ATTN_BACKEND"] = "native"  # our own attention takes its call over, and picks the kernel
    # Through `kernels`, transformers and bitsandbytes would fetch code from the Hub unasked, and run it.
    os.environ["USE_HUB_KERNELS"] = "0"
    sys.modules["kernels"] = None  # type: ignore[assignment]
    gc.disable()  # until torch is imported, which it slows by a fifth
    connection.start()
    if rank == 0:
        logger = logging.getLogger(PACKAGE)
        output = logging.StreamHandler()  # for the log, as on the other ranks. Warnings go to the user
        output.addFilter(lambda record: record.levelno < logging.WARNING)
        logger.addHandler(output)
        logger.addHandler(connection)
        logger.propagate = False
    service = None
    while True:
        call = connection.next_call()
        try:
            if service is None:
                from .service import Service

                service = Service(connection, rank)
            connection.send(Done(service.answer(call)))
        except Cancelled:
            connection.send(Aborted())
        except InputError as error:
            connection.send(Refused(str(error)))
        except Exception as error:
            traceback.print_exc()
            connection.send(Failed(_describe(error), echo=isinstance(error, LinkError)))
        del call  # or its tensors would stay while the worker idles


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", text):
        wanted = re.search(r"allocate (\d[\d.]* \w+)", text)
        return (
            f"it ran out of memory when it needed {wanted[1] if wanted else 'some'} more. Set weights to shard or "
            "offload, lower memory_gb, or set decode to tiled; or use a smaller size or a quantised model"
        )
    return f"{type(error).__name__}: {text[:1000]}"


def _connect(address: tuple[str, int], secret: str, remote: bool) -> tuple[Channel, Welcome]:
    joining = Envelope(0, Joining(remote=remote, rank=int(os.environ.get("RANK", "0"))))
    while True:
        try:
            channel = Channel(socket.create_connection(address, timeout=10))
            channel.authenticate(secret, serving=False)
            if remote or os.environ.get("LOCKSTEP_SIGNED"):
                channel.sign_messages(secret, serving=False)
            channel.send(encode(joining))
            welcome = decode(channel.receive()).body
            if not isinstance(welcome, Welcome):
                raise ProtocolError(f"the pool began with a {type(welcome).__name__}")
            return channel, welcome
        except AuthenticationError:
            sys.exit(f"The pool at {address[0]}:{address[1]} has another LOCKSTEP_SECRET.")
        except OSError:
            if not remote:
                sys.exit("The supervisor has gone.")
            time.sleep(1)


def main() -> NoReturn:
    """A worker that the pool starts has LOCKSTEP_DEVICE. The others join from afar, on their LOCAL_RANK's GPU."""
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger(PACKAGE).setLevel(logging.INFO)
    remote = "LOCKSTEP_DEVICE" not in os.environ
    cluster = read_cluster(os.environ)
    if remote:
        print(f"Waiting for a pool at {cluster.host}:{cluster.port}.", flush=True)
    elif sys.platform != "win32":
        # Ctrl-C is the supervisor's to handle. A session of its own would do that too, but Linux shares a core equally
        # between sessions, so a rank that waits could not give way to one that works.
        os.setpgrp()
    for route in ROUTES:  # so that their calls can be read
        importlib.import_module(f"{PACKAGE}.{route}.messages")
    channel, welcome = _connect((cluster.host, cluster.port), cluster.secret, remote)
    if welcome.comfyui:
        before_torch(welcome.comfyui, remote)
    _serve(Connection(channel, remote, welcome.scratch), welcome.rank)
