"""Brings a pool up: checks that its machines agree, finds the fastest transport that works, and measures the ranks."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from ...common.errors import InputError, WorkerError, WorkerKilled
from ...common.settings import Deadlines
from ...common.watcher import Watcher
from ...common.work import LinkSpeed
from ..messages import About, Connect, DeviceMemory, Introduce, OpenRendezvous
from .planner.cost import Hardware
from .supervisor import Supervisor
from .transports import SHARED, FailedTransports, Transport, transports

log = logging.getLogger(__name__)
_SAME_SPEED = 0.85  # ranks this close to the fastest get equal shards


@dataclass(frozen=True)
class Pool:
    supervisor: Supervisor
    ranks: list[About]
    transport: Transport
    hardware: Hardware
    asked_for: str  # the config's transport
    fresh_code: dict[tuple[str, str, str], str] = field(default_factory=dict)  # the replies to `DescribeCode` so far
    unfit_dtypes: list[list[str]] = field(default_factory=list)  # the replies to `UnfitDtypes`, once it was sent
    speeds: dict[Hashable, tuple[float, ...]] = field(default_factory=dict)  # of unlike cards, by model and size

    @property
    def has_unlike_cards(self) -> bool:
        return len({rank.name for rank in self.ranks}) > 1


def start_pool(
    devices: Sequence[str],
    wanted: str,
    command: Sequence[str],
    deadlines: Deadlines,
    watcher: Watcher,
    earlier: FailedTransports,
) -> Pool:
    """A transport that fails may leave the workers stuck, so the next is tried with new ones."""
    failed: list[Transport] = []
    while True:
        supervisor = Supervisor(devices, command, deadlines, watcher)
        choices: list[Transport] = []
        trying = None
        try:
            ranks = _introduce(supervisor, watcher)
            check_agreement(ranks, supervisor, ("torch", "lockstep"))
            one_machine = not any(peer.host for peer in supervisor.peers)
            choices = [choice for choice in transports(ranks, one_machine, wanted, earlier) if choice not in failed]
            # Even with peer-to-peer, shared memory may be faster than NCCL. Both can be timed in the same workers.
            rivals = [SHARED, choices[0]] if SHARED in choices[1:] else choices[:1]
            pools = []
            for trying in rivals:
                pools.append(Pool(supervisor, ranks, trying, _connect(supervisor, ranks, trying, watcher), wanted))
            fastest = max(pools, key=lambda pool: pool.hardware.far.bandwidth)
            if fastest is not pools[-1]:
                trying = fastest.transport
                _connect(supervisor, ranks, trying, watcher)
            return fastest
        except BaseException as error:
            supervisor.close()
            may_be_the_transport = isinstance(error, WorkerError) and not isinstance(error, WorkerKilled)
            if not may_be_the_transport or trying is None or len(choices) == 1:
                raise
            failed.append(trying)
            earlier.note(trying, ranks)
            following = next(choice for choice in choices if choice != trying)
            log.warning("%s does not work here. %s Trying %s. %s", trying.name, error, following.name, following.cost)


def _introduce(supervisor: Supervisor, watcher: Watcher) -> list[About]:
    """A worker that sees only its own card calls it cuda:0, so those of this machine get the names that it uses."""
    pairs = zip(supervisor.call(Introduce(), watcher), supervisor.devices, strict=True)
    return [about if device == "remote" else replace(about, device=device) for about, device in pairs]


def check_agreement(ranks: list[About], supervisor: Supervisor, packages: Sequence[str]) -> None:
    for rank, peer in zip(ranks, supervisor.peers, strict=True):
        for package in packages:
            found = rank.versions.get(package)
            version = ranks[0].versions[package]
            if found != version:
                raise InputError(f"{peer.host} has {package} {found}, and this machine {version}. Install the same.")


def _connect(supervisor: Supervisor, ranks: list[About], transport: Transport, watcher: Watcher) -> Hardware:
    hosts = tuple(peer.host for peer in supervisor.peers)
    (rendezvous,) = supervisor.call(OpenRendezvous(transport.backend, len(hosts)), watcher, [0])
    measured = supervisor.call(Connect(rendezvous, hosts, transport.backend, transport.environment), watcher)
    flops = even_out(ranks, [speeds.flops for speeds in measured])
    near = _slowest([speeds.near for speeds in measured])
    far = _slowest([speeds.far for speeds in measured])
    name = f"{', '.join(rank.name for rank in ranks)} on {transport.name}"
    return Hardware(flops, hosts, near, far, min(speeds.upload for speeds in measured), name)


def even_out(ranks: list[About], flops: list[float]) -> tuple[float, ...]:
    """Like cards get like shards, whatever the noise in one measurement, so that a seed's result does not vary."""
    cards = [rank.card for rank in ranks]
    kinds = [(rank.name, cards.count(rank.card)) for rank in ranks]
    by_kind = defaultdict(list)
    for kind, speed in zip(kinds, flops, strict=True):
        by_kind[kind].append(speed)
    speeds = [statistics.median(by_kind[kind]) for kind in kinds]
    fastest = max(speeds)
    return tuple(fastest if speed >= _SAME_SPEED * fastest else speed for speed in speeds)


def _slowest(links: list[LinkSpeed]) -> LinkSpeed:
    return LinkSpeed(min(link.bandwidth for link in links), max(link.latency for link in links))


def describe_pool(pool: Pool, memories: Sequence[DeviceMemory]) -> list[str]:
    lines = [", ".join(f"{name} {version}" for name, version in pool.ranks[0].versions.items())]
    for number, (rank, memory) in enumerate(zip(pool.ranks, memories, strict=True)):
        speed = pool.hardware.flops[number] / 1e12
        size = memory.total / 2**30
        lines.append(f"Rank {number}: {rank.device}, {rank.name}, {size:.0f} GB, {speed:.2f} TFLOP/s")
    link = pool.hardware.far
    measured = f", {link.bandwidth / 1e9:.2f} GB/s, {link.latency * 1e6:.0f} µs" if len(pool.ranks) > 1 else ""
    return [*lines, f"Link: {pool.transport.name}{measured}"]
