"""Workers that were started ahead come back after a loss, and a worker that is only frozen is not given up."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from comfy_server import until
from comfyui_lockstep import Engine, Parallel, Report, Watcher, WorkerError
from comfyui_lockstep.parallel.common.settings import Deadlines
from comfyui_lockstep.parallel.pool.messages import Status
from faults import needs_fork

pytestmark = needs_fork
long = pytest.mark.long
TWO = Parallel("cpu,cpu")
SPLIT = {"ulysses": 2, "ring": 1, "cfg_parallel": "off"}


@pytest.fixture
def engine(faults):
    with Engine() as engine:
        yield engine


def start_ahead(engine):
    engine.start_ahead(TWO, Status())
    engine.wait_for_start(Watcher())


def kill_a_worker(engine):
    pool = engine.pool
    os.kill(pool.ranks[1].pid, signal.SIGKILL)
    until(lambda: engine.pool is not pool, 5)


def test_a_pool_that_was_started_ahead_is_started_again_but_not_for_ever(engine):
    start_ahead(engine)
    for _ in range(3):
        kill_a_worker(engine)
        until(lambda: engine.state == "idle", 30)
        assert str(engine.loss.error).startswith("Rank 1 (cpu) failed while idle: it was killed")
    kill_a_worker(engine)
    assert engine.state == "stopped"


@long
@pytest.mark.parametrize("how", ["by a job", "ahead, and then given up"])
def test_any_other_pool_stays_stopped(engine, how):
    if how == "by a job":
        with engine.job(report := Report()):
            engine.pool_for(TWO, Watcher(), report)
    else:
        start_ahead(engine)
        engine.give_up_starting()
    kill_a_worker(engine)
    assert "it was killed" in str(engine.loss.error)
    assert engine.state == "stopped"


@long
@pytest.mark.parametrize("place", ["start", "link"])
def test_a_start_in_the_background_is_tried_again_after_a_kill(engine, faults, place):
    faults.arm(place, 1, "kill")
    start_ahead(engine)
    assert faults.fired
    assert (engine.state, engine.error, engine.pool.transport.name) == ("idle", "", "shared memory")


@long
def test_a_start_that_is_always_killed_is_given_up(engine, faults):
    faults.arm("start", 1, *["kill"] * 5)
    with pytest.raises(WorkerError, match="it was killed"):
        start_ahead(engine)
    assert (faults.folder / "start 1").read_text() == '["kill"]'
    with pytest.raises(WorkerError, match="a short while ago"):
        engine.pool_unless_failing(TWO, Watcher(), Report())


@long
def test_after_a_kill_during_a_jobs_start_the_next_job_gets_workers(engine, faults):
    faults.arm("start", 1, "kill")
    with pytest.raises(WorkerError, match="it was killed"):
        engine.pool_unless_failing(TWO, Watcher(), Report())
    assert len(engine.pool_unless_failing(TWO, Watcher(), Report()).ranks) == 2


@long
def test_a_worker_that_is_frozen_while_it_waits_is_not_taken_for_a_deadlock(frail, faults):
    """Rank 1 first waits past the limit for rank 0. Then it is frozen, and rank 0 waits past the limit for it."""
    engine = frail.pools.of(2)[1]
    engine.deadlines = Deadlines(deadlock=1.5)
    frail.check("flux", 2, SPLIT)
    first, second = (rank.pid for rank in engine.pool.ranks)
    faults.arm("sample", 0, "stop")
    with ThreadPoolExecutor(1) as threads:
        job = threads.submit(frail.check, "flux", 2, SPLIT)
        until(lambda: faults.fired, 30)
        time.sleep(2.5)
        os.kill(second, signal.SIGSTOP)
        os.kill(first, signal.SIGCONT)
        time.sleep(3)
        if not job.done():
            os.kill(second, signal.SIGCONT)
        job.result()
    assert [rank.pid for rank in engine.pool.ranks] == [first, second]
