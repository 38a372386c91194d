"""The link through shared memory."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from comfyui_lockstep.parallel.common.errors import LinkError
from comfyui_lockstep.parallel.context.exchange import Groups
from comfyui_lockstep.parallel.context.links import segment
from comfyui_lockstep.parallel.context.links.shared import SharedLink

pytestmark = pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="needs Linux or Windows")


@pytest.mark.parametrize(
    ("ranks", "device", "count"),
    [
        (3, "cpu", 3000),
        pytest.param(3, "cpu", 100_000, marks=pytest.mark.long),
        pytest.param(2, "cuda:0", 3000, marks=pytest.mark.gpu),
    ],
)
def test_no_byte_is_stale_or_torn(ranks, device, count):
    name, script = segment.create(ranks), Path(__file__).with_name("link_rank.py")
    commands = [[sys.executable, script, name, str(rank), str(ranks), device, str(count)] for rank in range(ranks)]
    processes = [subprocess.Popen(command) for command in commands]
    try:
        while (codes := [process.poll() for process in processes]) != [0] * ranks:
            assert not any(codes), "a rank has failed, and the others would wait for it"
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda:0", marks=pytest.mark.gpu)]
)
def test_values_hold_under_load_and_the_rate_and_overlap_are_reported(device, capsys):
    """An overlap of 1 means that the shorter of exchange and products was wholly hidden."""
    name, script = segment.create(2), Path(__file__).with_name("link_speed.py")

    def run(rank):
        return json.loads(subprocess.check_output([sys.executable, script, name, str(rank), device], timeout=180))

    with ThreadPoolExecutor(2) as threads:
        found, _ = threads.map(run, (0, 1))
    with capsys.disabled():
        print(f"\nThe shared link on {device}: {found['GB/s']:.1f} GB/s each way, overlap {found['overlap']:.2f}")
    assert found["GB/s"] > 0


@pytest.fixture
def pair():
    name = segment.create(2)
    return [Groups(rank, 2, SharedLink(name, rank, 2, torch.device("cpu"))).everyone() for rank in (0, 1)]


def test_a_message_larger_than_its_lane_moves_while_the_sender_does_other_things(pair):
    size = segment.SLOTS * segment.slot_size(2) // 4 + 5
    values = torch.arange(size, dtype=torch.int32)
    pair[0].exchange(values, [0, size], [0, 0])
    with ThreadPoolExecutor(1) as thread:
        arrived = thread.submit(pair[1].exchange(values[:0], [0, 0], [size, 0])).result(60)
    assert torch.equal(arrived, values)


def test_ranks_that_disagree_on_a_size_fail(pair):
    pair[0].exchange(torch.zeros(3), [0, 3], [0, 0])
    with pytest.raises(LinkError, match="12 bytes where 16"):
        pair[1].exchange(torch.zeros(0), [0, 0], [4, 0])()


def test_a_rank_that_is_slow_to_read_a_meeting_does_not_get_the_next_ones_values(pair, monkeypatch):
    quick, slow = pair
    monkeypatch.setattr(slow.carrier.link, "wait_until", lambda *_: time.sleep(0.3))
    with ThreadPoolExecutor(1) as thread:
        meetings = thread.submit(lambda: [quick.largest([5]), quick.largest([9])])
        assert [slow.largest([1]), slow.largest([2])] == meetings.result() == [[5], [9]]


def test_a_meeting_with_patience_gives_up(pair):
    with pytest.raises(LinkError, match="did not come"):
        pair[0].largest([1], timedelta(seconds=0.05))
