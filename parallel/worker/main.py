"""A worker process: joins the pool, then answers the supervisor's calls one at a time.

The service, and with it torch, is imported only after joining, so a worker hears of its parent's death meanwhile.
"""

import gc
import logging
import os
import re
import socket
import sys
import time
import traceback
from multiprocessing import AuthenticationError
from typing import Any, NoReturn

from ..common.errors import Cancelled, InputError, LinkError
from ..common.protocol import Channel, decode, encode
from ..common.settings import read_cluster
from .connection import Connection


def _serve(connection: Connection, rank: int) -> NoReturn:
    os.environ["DIFFUSERS_ATTN_BACKEND"] = "native"  # our own attention takes its call over, and picks the kernel
    # Through `kernels`, transformers and bitsandbytes would fetch code from the Hub unasked, and run it.
    os.environ["USE_HUB_KERNELS"] = "0"
    sys.modules["kernels"] = None  # type: ignore[assignment]
    gc.disable()  # until the libraries are imported, which it slows by a fifth
    connection.start()
    if rank == 0:
        logger = logging.getLogger(__name__.rsplit(".", 2)[0])
        logger.addHandler(connection)
        logger.propagate = False
    service = None
    while True:
        message = connection.next_call()
        try:
            if service is None:
                from .service import Service

                service = Service(connection, rank)
            connection.send("result", value=service.run(message["method"], message["arguments"]))
        except Cancelled:
            connection.send("cancelled")
        except InputError as error:
            connection.send("refused", text=str(error))
        except Exception as error:
            traceback.print_exc()
            connection.send("failed", text=_describe(error), echo=isinstance(error, LinkError))
        del message


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", text):
        wanted = re.search(r"allocate (\d[\d.]* \w+)", text)
        return (
            f"it ran out of memory when it needed {wanted[1] if wanted else 'some'} more. On Lockstep Parallel Config, "
            "set weights to shard or offload, lower memory_gb, or set decode to tiled; or use a smaller size or a "
            "quantised model"
        )
    return f"{type(error).__name__}: {text[:1000]}"


def _connect(address: tuple[str, int], secret: str, patient: bool) -> tuple[Channel, dict[str, Any]]:
    joining = {"type": "join", "remote": patient, "rank": int(os.environ.get("RANK", "0"))}
    while True:
        try:
            channel = Channel(socket.create_connection(address, timeout=10))
            channel.authenticate(secret, serving=False)
            channel.send(encode(joining))
            return channel, decode(channel.receive())
        except AuthenticationError:
            sys.exit(f"The pool at {address[0]}:{address[1]} has another LOCKSTEP_SECRET.")
        except OSError:
            if not patient:
                sys.exit("The supervisor has gone.")
            time.sleep(1)


def main() -> NoReturn:
    """A worker that the pool starts has LOCKSTEP_DEVICE. Any other joins from afar, on the GPU of its LOCAL_RANK."""
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger(__name__.rsplit(".", 2)[0]).setLevel(logging.INFO)
    remote, cluster = "LOCKSTEP_DEVICE" not in os.environ, read_cluster(os.environ)
    if remote:
        print(f"Waiting for a pool at {cluster.host}:{cluster.port}.", flush=True)
    channel, welcome = _connect((cluster.host, cluster.port), cluster.secret, remote)
    _serve(Connection(channel, remote, welcome["scratch"]), welcome["rank"])
