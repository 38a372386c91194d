"""The choice of a helper's job, played through on queues whose times are known."""

import math
import random
import statistics

import pytest
from comfyui_lockstep.parallel.ahead.client.choice import HORIZON, Estimate, choose


def play(seconds, split=1.0, slowness=(1.0,), guess=None):
    """The queue's time, and for each job its helper's number from 1, 0 for ComfyUI's card, or S for all.

    `split` and `slowness` are factors on a job's seconds. With a `guess`, the choice takes every job to be that long.
    """
    known = [guess or one for one in seconds]
    estimates = [Estimate(one, split * one, tuple(one * factor for factor in slowness)) for one in known]
    free = [0.0] * len(slowness)
    ready = {}
    ran = ["0"] * len(seconds)

    def offer(helper, now, turn, own, splitting):
        waiting = [job for job in range(turn + 1, len(seconds)) if job not in ready][:HORIZON]
        clocks = [max(0, clock - now) for clock in free]
        jobs = [estimates[job] for job in waiting]
        place = choose(helper, jobs, own, clocks, max(own, *clocks) if any(clocks) else splitting)
        if place is not None:
            free[helper] = ready[waiting[place]] = now + seconds[waiting[place]] * slowness[helper]
            ran[waiting[place]] = str(helper + 1)
        return place is not None

    now = 0.0
    for turn, own in enumerate(seconds):
        expected = max(0, ready[turn] - now) if turn in ready else known[turn]
        for helper in range(len(free)):
            if free[helper] <= now:
                offer(helper, now, turn, expected, expected * (1 if turn in ready else split))
        if turn not in ready and max(free) <= now and split < 1:
            ran[turn] = "S"
            own *= split
        end = max(now, ready[turn]) if turn in ready else now + own
        for helper in range(len(free)):
            while now < free[helper] < end:
                left = max(expected - (free[helper] - now), 0.01)
                if not offer(helper, free[helper], turn, left, left):
                    break
        now = end
    return now, "".join(ran)


@pytest.mark.parametrize("split", [0.6, 1.0])
@pytest.mark.parametrize("cards", [2, 3, 4])
def test_equal_jobs_keep_every_card_busy(split, cards):
    seconds, ran = play([1.0] * 24, split, (1.0,) * (cards - 1))
    assert seconds == 24 / cards
    assert "S" not in ran


@pytest.mark.parametrize("jobs", [1, 3, 5, 13])
def test_the_last_job_of_an_odd_queue_is_split(jobs):
    seconds, ran = play([1.0] * jobs, split=0.6)
    assert seconds == pytest.approx(jobs // 2 + 0.6)
    assert ran.index("S") == jobs - 1


def test_jobs_that_gain_more_from_a_split_stay_split():
    assert play([1.0] * 6, split=0.4)[1] == "SSSSSS"


def test_a_slow_card_takes_only_what_it_ends_in_time():
    seconds, ran = play([1.0] * 12, slowness=(3.0,))
    assert (seconds, ran.count("1")) == (9, 3)
    assert play([1.0] * 3, slowness=(4.0,))[1] == "000"


@pytest.mark.parametrize(("guess", "least"), [(None, 0.95), (4.0, 0.88)], ids=["known", "unknown"])
def test_jobs_of_unequal_length_leave_little_idle_time(guess, least):
    queues = [random.Random(seed).sample([2, 8, 3, 6, 2, 4] * 2, 12) for seed in range(40)]
    assert statistics.mean(sum(queue) / 2 / play(queue, guess=guess)[0] for queue in queues) > least


def test_a_job_that_cannot_go_or_that_leaves_all_to_comfyui_is_not_taken():
    assert choose(0, [Estimate(1, 1, (math.inf,))] * 4, 1, [0], 1) is None
    assert choose(0, [Estimate(1, 1, (0.1,), rest=1)] * 4, 1, [0], 1) is None


def test_a_load_that_the_queue_would_not_repay_is_not_begun():
    jobs = [Estimate(1, 0.6, (1,))] * 5
    assert choose(0, jobs, 1, [0], 0.6) is not None
    assert choose(0, jobs, 1, [3], 0.6) is None
