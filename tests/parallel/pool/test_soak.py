"""Seeded mixed jobs of the pipeline route on one engine. LOCKSTEP_SOAK_JOBS sets how many."""

import ctypes
import gc
import os
import random
import threading
import time
from collections import Counter

import psutil
import pytest
import stock
from cases import BASE, LAYOUTS
from comfyui_lockstep import Cancelled, InputError, Watcher, WorkerError
from comfyui_lockstep.parallel.common.errors import WorkerKilled
from faults import needs_fork

JOBS = int(os.environ.get("LOCKSTEP_SOAK_JOBS", "30"))
BAD = ({"width": 100}, {"steps": 0}, {"cfg": float("nan")}, {"denoise": 0.5}, {"fps": 1e9}, {"colour": "red"})
MB = 2**20


class CancelAfter(Watcher):
    def __init__(self, polls):
        self.polls = polls

    def cancelled(self):
        self.polls -= 1
        return self.polls < 0


def own_use():
    time.sleep(0.5)  # for the threads of the last pool to end
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps the pages that those threads freed
    me = psutil.Process()
    return me.num_fds(), threading.active_count(), len(me.children(recursive=True)), me.memory_info().rss


@needs_fork
@pytest.mark.long
def test_soak(frail, faults, make_lora):
    chance, seen, engine = random.Random(2026), Counter(), frail.pools.of(3)[1]
    layouts = [{}, {"weights": "shard"}, {"weights": "offload"}, LAYOUTS["3-ring"][1], LAYOUTS["3-ulysses"][1]]
    jobs = []
    for number in range(JOBS):
        case = chance.choice(list(BASE))
        plain = case.startswith("ltx2-two") or chance.random() < 0.6
        loras = () if plain else (make_lora(BASE[case][0], chance.choice([0.5, -1.0])),)
        kind = chance.choices(["plain", "cancel", "bad", "kill"], [6, 2, 1, 1])[0]
        link = {"transport": ("shared", "gloo")[number * 6 // JOBS % 2]}
        jobs.append((case, chance.choice(layouts) | link, loras, kind, frail.expected(case, loras)))
    frail.check("flux", 3)
    engine.stop()
    before, workers = own_use(), []

    for case, parallel, loras, kind, expected in jobs:
        more = (
            chance.choice(BAD)
            if kind == "bad"
            else {"watcher": CancelAfter(chance.randrange(40))}
            if kind == "cancel"
            else {}
        )
        if kind == "kill":
            parallel = parallel | {"cfg_parallel": "off"}  # so that every rank comes to a sharded attention
            if engine.pool:
                engine.pool.supervisor.alive()  # or a cancelled job that is still winding down would meet the fault
            faults.arm(chance.choice(["encode", "sample"]), chance.randrange(3), "kill")
        try:
            stock.assert_matches(frail.run(case, 3, parallel, loras=loras, **more), expected)
            assert kind in ("plain", "cancel")
            seen["exact"] += 1
            processes = [psutil.Process(rank.pid) for rank in engine.pool.ranks]
            workers += [(process.num_fds(), process.memory_full_info().uss) for process in processes]
        except (Cancelled, InputError, WorkerError) as error:
            assert type(error) is {"cancel": Cancelled, "bad": InputError, "kill": WorkerKilled}.get(kind), error
            seen[kind] += 1

    engine.stop()
    after = own_use()
    print(
        seen, before, after, "most in a worker:", max(fds for fds, _ in workers), max(uss for _, uss in workers) // MB
    )
    assert seen.keys() == {"exact", "cancel", "bad", "kill"}
    assert all(now <= then for now, then in zip(after[:3], before[:3], strict=True))
    assert after[3] < before[3] + 50 * MB
    assert max(fds for fds, _ in workers) < 80
    assert max(uss for _, uss in workers) < min(uss for _, uss in workers) + 300 * MB
