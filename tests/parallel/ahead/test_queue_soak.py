"""A seeded run of many jobs while helpers are killed and frozen, and the user cancels, deletes and reorders.

Stock ComfyUI then runs the jobs that have succeeded, in the history's order. LOCKSTEP_SOAK_JOBS sets their number.
"""

import os
import random
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import queues
from comfy_server import until
from PIL import Image
from queues import card_of, helpers, job, node, notes, queue, tag_of

pytestmark = [pytest.mark.host, pytest.mark.long]
JOBS = int(os.environ.get("LOCKSTEP_SOAK_JOBS", "100"))
SEED = int(os.environ.get("LOCKSTEP_SOAK_SEED", "1"))
CHORES = [*[()] * 8, ("WritesNote",), ("ReadsNote",), ("NeverCached",), ("WritesUnasked",), ("Shows",), ("FailsAhead",)]
BACKLOG = 80  # jobs, which outlast a helper's start


class Mischief:
    def __init__(self, server, chance):
        self.server = server
        self.chance = chance
        self.done = Counter()
        self.deleted = set()
        self.cancelled = set()
        self.processes = set()

    def at_random(self, step):
        """Each blow waits for a helper that is at work."""
        self.processes.update(psutil.Process(self.server.pid).children(recursive=True))
        working = [line["job"] for line in queues.shown(self.server)["cards"][1:] if line["job"]]
        pending = self.server.call("/queue")
        luck = self.chance.random()
        if working and sum(self.done[blow] for blow in ("kill", "suspend")) < step // 35:
            self.strike(min(("kill", "suspend"), key=self.done.__getitem__))
        elif luck < 0.05 and pending["queue_pending"]:
            self.delete(self.chance.choice(working * 2 + [pending["queue_pending"][0][1]]))
        elif luck < 0.1 and pending["queue_running"]:
            self.cancel(pending["queue_running"][0][1])

    def strike(self, blow):
        with suppress(psutil.Error):
            getattr(self.chance.choice(helpers(self.server)), blow)()
            self.done[blow] += 1

    def delete(self, prompt_id):
        self.deleted.add(prompt_id)
        self.server.call("/queue", {"delete": [prompt_id]})
        self.done["delete"] += 1

    def cancel(self, prompt_id):
        self.cancelled.add(prompt_id)
        self.server.call(f"/api/jobs/{prompt_id}/cancel", {})
        self.done["cancel"] += 1


def new_job(chance):
    graph = job(*chance.choice(CHORES), milliseconds=chance.choice([200, 400, 400, 1200]))
    if chance.random() < 0.1:
        graph["blank"] = node("LoadImage", image="note.png [output]")
    return graph


def pixels(server, prompt_id):
    return [Image.open(file).tobytes() for file in server.outcome(prompt_id)[2]]


def test_no_job_is_lost_no_output_node_runs_twice_and_no_process_is_left(tmp_path_factory):
    chance = random.Random(SEED)
    graphs = {}
    with queues.serve_queue(
        queues.install(tmp_path_factory.mktemp("soak"), "cpu,cpu,cpu"), LOCKSTEP_DEADLINE_SCALE="0.2"
    ) as ours:
        ours.wait_for_start()
        queues.start_helpers(ours)
        mischief = Mischief(ours, chance)
        while (left := ours.call("/prompt")["exec_info"]["queue_remaining"]) or len(graphs) < JOBS:
            for _ in range(min(BACKLOG - left, JOBS - len(graphs))):
                graph = new_job(chance)
                is_urgent = chance.random() < 0.08
                graphs[queue(ours, graph, front=is_urgent)] = graph
                mischief.done["front"] += is_urgent
            mischief.at_random(len(graphs) - left)
            time.sleep(0.2)
        history = [prompt_id for prompt_id in ours.call("/history") if prompt_id in graphs]
        events = {prompt_id: ours.outcome(prompt_id)[0] for prompt_id in history}
        done = [prompt_id for prompt_id in history if events[prompt_id] == "execution_success"]
        found = {prompt_id: pixels(ours, prompt_id) for prompt_id in done}
        cards = Counter(card_of(ours, prompt_id) for prompt_id in done)
        ours.call("/lockstep/stop", {})
        assert helpers(ours) == []
        queues.start_helpers(ours)
        mischief.processes.update(psutil.Process(ours.pid).children(recursive=True))
    until(lambda: all(map(queues.is_gone, mischief.processes)), 20)

    assert graphs.keys() - set(history) <= mischief.deleted
    assert {events[prompt_id] for prompt_id in history} <= {"execution_success", "execution_interrupted"}
    assert set(history).difference(done) <= mischief.cancelled
    outputs = Counter(note for note in notes(ours) if note[0] in ("Tally", "WritesNote", "NeverCached"))
    assert set(outputs.values()) == {1}
    assert not any(is_helper for *_, is_helper in outputs)
    assert all(("Tally", tag_of(graphs[prompt_id]), False) in outputs for prompt_id in done)
    unasked = (ours.base / "output/unasked.txt").read_text().splitlines()
    assert unasked == [tag_of(graphs[prompt_id]) for prompt_id in history if tag_of(graphs[prompt_id]) in unasked]

    with queues.serve_queue(queues.install(tmp_path_factory.mktemp("stock"))) as stock:
        wrote = [prompt_id for prompt_id in history if ("WritesNote", tag_of(graphs[prompt_id]), False) in outputs]
        again = {}
        for prompt_id in history:
            if prompt_id in found or prompt_id in wrote:
                graphs[prompt_id]["labour"]["inputs"]["milliseconds"] = 0
                again[prompt_id] = queue(stock, graphs[prompt_id])
        assert [prompt_id for prompt_id in done if pixels(stock, again[prompt_id]) != found[prompt_id]] == []

    print(f"{len(graphs)} jobs, {len(done)} done, by card {dict(cards)}, after {dict(mischief.done)}")
    assert min(mischief.done[what] for what in ("kill", "suspend", "delete", "cancel", "front")) > 0
    assert min(cards["CPU 1"], cards["CPU 2"]) > JOBS / 10
