"""Threads that stand for ranks, so that tests of the split tensor are quick."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from comfyui_lockstep.parallel.common.layout import Layout
from comfyui_lockstep.parallel.context.exchange import Group, Team, Traffic
from comfyui_lockstep.parallel.context.split.attention import scaled_dot_product_attention
from comfyui_lockstep.parallel.context.split.tensor import Scope


def on_ranks(shares, function):
    """What the function gives on each rank, from that rank's scope."""
    count = len(shares)
    barrier, posted = threading.Barrier(count, timeout=20), [None] * count

    class Threads(Group):
        def exchange(self, flat, send, receive):
            posted[self.index] = flat.reshape(-1).split(list(send))
            barrier.wait()
            arrived = torch.cat([parts[self.index] for parts in posted])
            assert [len(parts[self.index]) for parts in posted] == list(receive)
            barrier.wait()
            return lambda: arrived

        def largest(self, values, patience=None):
            return self.gather(torch.tensor([values], dtype=torch.int64)).amax(0).tolist()

    def run(rank):
        group, alone = Threads(count, rank, Traffic()), Group(1, 0, Traffic())
        team = Team(Layout(tuple(range(count)), ulysses=count), list(shares), group, group, alone, alone, group)
        try:
            with torch.inference_mode():
                return function(Scope(team, scaled_dot_product_attention))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as threads:
        futures = [threads.submit(run, rank) for rank in range(count)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    return [future.result() for future in futures]
