"""Every fault ends in a quick, clear error, and the next job gives the exact result."""

import logging
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import stock
from comfyui_lockstep import Cancelled, Watcher, WorkerError
from comfyui_lockstep.parallel.common.settings import Deadlines
from comfyui_lockstep.parallel.pool.client import startup
from comfyui_lockstep.parallel.pool.client.transports import GLOO, NCCL, NCCL_NO_P2P
from faults import needs_fork

pytestmark = needs_fork
long = pytest.mark.long
SPLIT = {"ulysses": 2, "ring": 1, "cfg_parallel": "off"}
TILED = SPLIT | {"decode": "tiled"}
DOING = {
    "start": "starting",
    "link": "checking the link",
    "encode": "encoding",
    "load": "loading",
    "sample": "sampling",
    "decode": "decoding",
}
DEADLINE = 3


def mostly_long(cases, *quick):
    return [pytest.param(case, marks=() if case in quick else long) for case in cases]


def engine_of(jobs):
    return jobs.pools.of(2)[1]


def pids(jobs):
    return [rank.pid for rank in engine_of(jobs).pool.ranks]


@pytest.fixture
def frail(frail):
    """The first fork waits for the imports, which no short deadline should count."""
    if not frail.expected.cache_info().currsize:
        frail.check("flux", 2)
        engine_of(frail).stop()
    return frail


@pytest.mark.parametrize("rank", [pytest.param(0, marks=long), 1])
@pytest.mark.parametrize("phase", mostly_long(DOING, "start", "sample"))
@pytest.mark.parametrize("fault", ["kill", pytest.param("stop", marks=long), pytest.param("raise", marks=long)])
def test_a_fault_is_reported_and_the_next_job_is_exact(frail, faults, fault, phase, rank):
    engine_of(frail).deadlines = replace(Deadlines(), **{phase: DEADLINE} if fault == "stop" else {})
    faults.arm(phase, rank, *[None] * 5 * (phase in ("load", "sample")), fault)
    with pytest.raises(WorkerError) as caught:
        frail.run("flux", 2, TILED | {"transport": "shared"})
    assert time.time() - faults.fired < (DEADLINE + 2 if fault == "stop" else 5)
    cause = {"kill": "it was killed", "stop": "it has not answered", "raise": "ValueError: a planted fault"}[fault]
    assert str(caught.value).startswith(f"Rank {rank} (cpu) failed while {DOING[phase]}: {cause}")
    engine_of(frail).deadlines = None
    frail.check("flux", 2, SPLIT)


@pytest.mark.parametrize("rank", [pytest.param(0, marks=long), 1])
def test_a_rank_that_hangs_is_named_and_not_those_that_wait_for_it(frail, faults, rank):
    engine_of(frail).deadlines = Deadlines(sample=DEADLINE)
    faults.arm("sample", rank, None, "hang")
    with pytest.raises(WorkerError, match=f"Rank {rank} .* no progress for {DEADLINE} s"):
        frail.run("flux", 2, SPLIT)


def test_a_worker_that_dies_while_idle_is_replaced(frail):
    frail.check("flux", 2, SPLIT)
    old = pids(frail)
    os.kill(old[1], signal.SIGKILL)
    while engine_of(frail).state != "stopped":
        time.sleep(0.01)
    frail.check("flux", 2, SPLIT)
    assert not any(psutil.pid_exists(pid) for pid in old)


def test_a_worker_is_out_of_reach_of_ctrl_c_but_can_give_way_to_the_others(jobs):
    jobs.run("flux", 2, SPLIT)
    worker = pids(jobs)[1]
    assert os.getpgid(worker) != os.getpgrp()
    assert os.getsid(worker) == os.getsid(0)


def test_out_of_memory_names_the_rank_the_need_and_the_setting(frail, faults, caplog):
    faults.arm("sample", 1, "oom")
    with caplog.at_level(logging.INFO), pytest.raises(WorkerError, match=r"Rank 1 .* needed \d+ bytes .* weights to"):
        frail.run("flux", 2, SPLIT)
    assert "[rank 1] Traceback" in caplog.text
    frail.check("flux", 2, SPLIT)


class CancelAtFault(Watcher):
    def __init__(self, faults):
        self.faults = faults

    def cancelled(self):
        return self.faults.fired is not None


# Two-stage LTX-2 binds once for the job, once for stage 2 and once to take that off again.
@pytest.mark.parametrize(
    "moment",
    mostly_long(
        [("encode", 0), ("load", 9), ("sample", 3), ("bind", 1), ("sample", 26), ("decode", 0)], ("sample", 26)
    ),
    ids=str,
)
def test_a_cancel_returns_at_once_and_keeps_the_pool(frail, faults, moment):
    place, passes = moment
    frail.run("flux", 2, SPLIT)
    before = pids(frail)
    faults.arm(place, 1, *[None] * passes, "pause")
    with pytest.raises(Cancelled):
        frail.run("ltx2-two-stage", 2, TILED, watcher=CancelAtFault(faults))
    assert time.time() - faults.fired < 1
    frail.check("ltx2", 2, SPLIT)  # without stage 2's LoRA
    assert pids(frail) == before


def test_a_cancel_stops_the_ranks_within_a_step(frail, faults):
    frail.run("flux", 2, SPLIT)
    faults.arm("sample", 0, "pause")
    with pytest.raises(Cancelled):
        frail.run("flux", 2, SPLIT, steps=1000, watcher=CancelAtFault(faults))
    supervisor = engine_of(frail).pool.supervisor
    assert supervisor.alive()
    time.sleep(0.6)
    assert max(peer.ticks for peer in supervisor.peers) < 60


def test_ranks_that_ignore_a_cancel_are_killed_after_the_grace_period(frail, faults):
    engine_of(frail).deadlines = Deadlines(grace=1)
    frail.run("flux", 2, SPLIT)
    before = pids(frail)
    faults.arm("sample", 1, "hang")
    with pytest.raises(Cancelled):
        frail.run("flux", 2, SPLIT, watcher=CancelAtFault(faults))
    frail.check("flux", 2, SPLIT)
    assert not any(psutil.pid_exists(pid) for pid in before)


@long
def test_an_error_in_stage_two_leaves_no_lora_behind(frail, faults):
    faults.arm("sample", 0, *[None] * 26, "raise")
    with pytest.raises(WorkerError):
        frail.run("ltx2-two-stage", 2, SPLIT)
    assert [stage.name for stage in engine_of(frail).report.stages] == ["stage 1"]
    frail.check("ltx2", 2, SPLIT)


@long
def test_start_up_falls_back_after_a_hang_and_a_wrong_value(frail, faults, monkeypatch):
    on_gloo = [replace(transport, backend="gloo") for transport in (NCCL, NCCL_NO_P2P, GLOO)]
    monkeypatch.setattr(startup, "transports", lambda *_: on_gloo)
    engine_of(frail).deadlines = Deadlines(link=DEADLINE)
    faults.arm("exchange", 1, "hang", "wrong")
    hang, wrong = frail.check("flux", 2, SPLIT).report.notes
    assert "no progress" in hang
    assert "Trying NCCL without peer-to-peer. Exchanges go through host memory" in hang
    assert "values changed" in wrong
    assert "Trying gloo. Exchanges go through the CPU" in wrong
    assert engine_of(frail).pool.transport.name == "gloo"


@pytest.mark.parametrize("case", mostly_long(["flux", "qwen", "z_image-turbo", "chronoedit", "ltx2"], "flux"))
def test_the_exactness_check_fails_when_one_attention_is_rank_local(frail, faults, case):
    for rank in (0, 1):
        faults.arm("attention", rank, "local")
    assert stock.differences(frail.run(case, 2, SPLIT), frail.expected(case, ()))["latents"] > 3e-3


_PARENT = """
from comfyui_lockstep import *
class Say(Watcher):
    def progress(self, phase, done, total):
        print(phase, flush=True)
parallel = Parallel("cpu,cpu", ulysses=2, weights="offload")
generate(Pipeline("demo", quantize="fp8", parallel=parallel), "a red circle", steps=1000, watcher=Say())
"""


@long
@pytest.mark.parametrize("moment", ["importing", "load"])
def test_workers_and_their_files_go_when_the_parent_is_killed(tmp_path, moment):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", _PARENT], stdout=subprocess.PIPE, env=environment, text=True
    ) as parent:
        if moment == "load":
            assert parent.stdout.readline() == "load\n"
        while len(workers := psutil.Process(parent.pid).children()) < 2:
            time.sleep(0.01)
        time.sleep(moment == "importing")
        parent.kill()
    deadline = time.time() + 5
    while any(_running(worker) for worker in workers) and time.time() < deadline:
        time.sleep(0.05)
    assert not any(_running(worker) for worker in workers)
    assert not [path for path in tmp_path.iterdir() if "lockstep" in path.name]


def _running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
