"""Brings a pool up: checks that its machines agree, finds a transport that works, and measures the ranks."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..common.errors import InputError, WorkerError
from ..common.settings import Deadlines
from ..common.watcher import Watcher
from .cost import Hardware, Link
from .supervisor import Supervisor

log = logging.getLogger(__name__)
_SAME_SPEED = 0.85  # ranks this close to the fastest get equal shards


@dataclass(frozen=True)
class Transport:
    name: str
    backend: str
    environment: dict[str, str]
    cost: str = ""


NCCL = Transport("NCCL", "nccl", {})
NCCL_NO_P2P = Transport(
    "NCCL without peer-to-peer",
    "nccl",
    {"NCCL_P2P_DISABLE": "1"},
    "Exchanges go through host memory, which can halve the link's speed.",
)
GLOO = Transport("gloo", "gloo", {}, "Exchanges go through the CPU, which is several times slower than NCCL.")


@dataclass(frozen=True)
class Pool:
    supervisor: Supervisor
    ranks: list[dict[str, Any]]  # what each worker said of itself
    transport: Transport
    hardware: Hardware


def transports(ranks: Sequence[dict[str, Any]]) -> list[Transport]:
    """In the order in which to try them. NCCL needs each rank on a GPU of its own."""
    cards = {rank["card"] for rank in ranks}
    if len(cards) == len(ranks) > 1 and all(rank["nccl"] for rank in ranks):
        return [NCCL, NCCL_NO_P2P, GLOO]
    return [GLOO]


def start_pool(devices: Sequence[str], command: Sequence[str], deadlines: Deadlines, watcher: Watcher) -> Pool:
    attempt = 0
    while True:
        supervisor = Supervisor(devices, command, deadlines, watcher)
        choices: list[Transport] = []
        try:
            ranks = supervisor.call("introduce", "start", watcher)
            _check_agreement(ranks, supervisor)
            choices = transports(ranks)
            return Pool(supervisor, ranks, choices[attempt], _connect(supervisor, ranks, choices[attempt], watcher))
        except BaseException as error:
            supervisor.close()
            attempt += 1
            if not isinstance(error, WorkerError) or attempt >= len(choices):
                raise
            failed, following = choices[attempt - 1 : attempt + 1]
            log.warning("%s does not work here. %s Trying %s. %s", failed.name, error, following.name, following.cost)


def _check_agreement(ranks: list[dict[str, Any]], supervisor: Supervisor) -> None:
    for rank, peer in zip(ranks, supervisor.peers, strict=True):
        for package, version in ranks[0]["versions"].items():
            if rank["versions"].get(package) != version:
                found = rank["versions"].get(package)
                raise InputError(f"{peer.host} has {package} {found}, and this machine {version}. Install the same.")


def _connect(supervisor: Supervisor, ranks: list[dict[str, Any]], transport: Transport, watcher: Watcher) -> Hardware:
    hosts = tuple(peer.host for peer in supervisor.peers)
    (store,) = supervisor.call("open_store", "link", watcher, [0], size=len(hosts))
    settings = {"backend": transport.backend, "environment": transport.environment}
    measured = supervisor.call("connect", "link", watcher, store=store, hosts=hosts, **settings)
    # Like cards get like shards, whatever the noise in one measurement, so that a seed's result does not vary.
    kinds = [(rank["name"], sum(other["card"] == rank["card"] for other in ranks)) for rank in ranks]
    speeds = [
        statistics.median(m["flops"] for m, k in zip(measured, kinds, strict=True) if k == kind) for kind in kinds
    ]
    flops = tuple(max(speeds) if speed >= _SAME_SPEED * max(speeds) else speed for speed in speeds)

    def link(name: str) -> Link:
        return Link(min(m[name][0] for m in measured), max(m[name][1] for m in measured))

    return Hardware(flops, hosts, link("near"), link("far"))
