"""Brings a pool up: checks that its machines agree, finds a transport that works, and measures the ranks."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..common.errors import InputError, WorkerError
from ..common.messages import About, Connect, Introduce, OpenStore
from ..common.settings import Deadlines
from ..common.watcher import Watcher
from ..common.work import Link
from .cost import Hardware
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
    ranks: list[About]
    transport: Transport
    hardware: Hardware


def transports(ranks: Sequence[About]) -> list[Transport]:
    """In the order in which to try them. NCCL needs each rank on a GPU of its own."""
    cards = {rank.card for rank in ranks}
    if len(cards) == len(ranks) > 1 and all(rank.nccl for rank in ranks):
        return [NCCL, NCCL_NO_P2P, GLOO]
    return [GLOO]


def start_pool(devices: Sequence[str], command: Sequence[str], deadlines: Deadlines, watcher: Watcher) -> Pool:
    attempt = 0
    while True:
        supervisor = Supervisor(devices, command, deadlines, watcher)
        choices: list[Transport] = []
        try:
            ranks = supervisor.call(Introduce(), watcher)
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


def _check_agreement(ranks: list[About], supervisor: Supervisor) -> None:
    for rank, peer in zip(ranks, supervisor.peers, strict=True):
        for package, version in ranks[0].versions.items():
            if rank.versions.get(package) != version:
                found = rank.versions.get(package)
                raise InputError(f"{peer.host} has {package} {found}, and this machine {version}. Install the same.")


def _connect(supervisor: Supervisor, ranks: list[About], transport: Transport, watcher: Watcher) -> Hardware:
    hosts = tuple(peer.host for peer in supervisor.peers)
    (store,) = supervisor.call(OpenStore(len(hosts)), watcher, [0])
    measured = supervisor.call(Connect(store, hosts, transport.backend, transport.environment), watcher)
    flops = _even_out(ranks, [speeds.flops for speeds in measured])
    near, far = _slowest([speeds.near for speeds in measured]), _slowest([speeds.far for speeds in measured])
    return Hardware(flops, hosts, near, far)


def _even_out(ranks: list[About], flops: list[float]) -> tuple[float, ...]:
    """Like cards get like shards, whatever the noise in one measurement, so that a seed's result does not vary."""
    cards = [rank.card for rank in ranks]
    kinds = [(rank.name, cards.count(rank.card)) for rank in ranks]
    by_kind = defaultdict(list)
    for kind, speed in zip(kinds, flops, strict=True):
        by_kind[kind].append(speed)
    speeds = [statistics.median(by_kind[kind]) for kind in kinds]
    fastest = max(speeds)
    return tuple(fastest if speed >= _SAME_SPEED * fastest else speed for speed in speeds)


def _slowest(links: list[Link]) -> Link:
    return Link(min(link.bandwidth for link in links), max(link.latency for link in links))
