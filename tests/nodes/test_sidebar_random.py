"""Random sequences of buttons, settings, jobs, cancels and reloads. After each, the page must tell the truth.

The truth is read from the system's processes, and from ComfyUI's queue and history. It never comes from Lockstep.
"""

import json
import random
import time

import pytest
from comfy_home import FRONT_END, needs_comfy
from comfy_server import until
from plain_graphs import plain, with_node_before_the_sampler
from visitor import blank, demo, in_steps

pytestmark = [pytest.mark.host, needs_comfy, pytest.mark.long]
MOVES = 40
BUTTONS = ("Measure", "Check", "Start", "Unload", "Stop")
TITLES = {"execution_success": "Last job", "execution_interrupted": "Last job, cancelled"}
RIGHT, WRONG = {"ulysses": ("0", "2"), "memory_gb": ("0", "9.5")}, {"ulysses": ("3", "two"), "memory_gb": ("-1", "")}
READ_PAGE = """sidebar => {
    const find = (selector) => sidebar.querySelector(selector.replaceAll(".", ".lockstep-"));
    const text = (selector) => find(selector)?.textContent ?? "";
    const field = (name) => [find(`.${name} input`).value, Boolean(text(`.${name} .refusal`))];
    return {
        state: text(".state"), title: text(".job h3"), headline: text(".headline"), error: text(".job .error"),
        workers: sidebar.querySelectorAll(".lockstep-rank").length, busy: text(".busy > div"),
        message: text(".message"), verdict: text(".verdict"),
        switch: sidebar.querySelector("[role=switch]").checked,
        fields: { ulysses: field("ulysses"), memory_gb: field("memory_gb") },
    };
}"""


class User:
    def __init__(self, visit, seed):
        self.visit = visit
        self.server = visit.server
        self.chance = random.Random(seed)
        self.jobs = []  # the ids of those that it has queued
        self.typed = {"ulysses": "0", "memory_gb": "0"}
        self.is_on = True
        self.has_verdict = False
        self.moves = []

    def move(self):
        moves = {self.queue: 6, self.press: 6, self.type: 3, self.let_go: 3, self.interrupt: 2}
        moves |= {self.flip: 1, self.cancel: 1, self.visit.reload: 1}
        (move,) = self.chance.choices(list(moves), list(moves.values()))
        self.moves.append((move.__name__, move()))

    def queue(self):
        kind = self.chance.choice(["plain", "held", "held", "pipeline", "falls back", "fails", "no sampler"])
        prompt = plain()
        if kind == "held":
            self.visit.hold()
            prompt = in_steps()
        elif kind == "pipeline":
            prompt = demo(steps=3, unread=time.time())
        elif kind == "falls back":
            with_node_before_the_sampler(prompt, "LockedPatch")
        elif kind == "fails":
            prompt["save"]["inputs"]["filename_prefix"] = "../outside"
        elif kind == "no sampler":
            prompt = blank(len(self.jobs))
        self.jobs.append(self.server.queue(prompt))
        return kind

    def press(self):
        label = self.chance.choice(BUTTONS)
        if self.visit.sidebar.get_by_role("button", name=label, exact=True).is_enabled():
            with self.visit.page.expect_request(f"**/lockstep/{label.lower()}*"):
                self.visit.press(label)
        return label

    def cancel(self):
        self.server.call("/lockstep/cancel", {})

    def type(self):
        name = self.chance.choice(list(self.typed))
        self.typed[name] = self.chance.choice(RIGHT[name] + WRONG[name])
        self.visit.type(name, self.typed[name])
        return name, self.typed[name]

    def flip(self):
        self.is_on = not self.is_on
        self.visit.sidebar.get_by_role("switch").click()

    def let_go(self):
        self.visit.open_gate()

    def interrupt(self):
        self.server.call("/interrupt", {})

    def falsehoods(self):
        """None until nothing moves any more: the queue is empty, or the gate holds it."""
        before = self.truth()
        page = self.visit.sidebar.evaluate(READ_PAGE)
        running, waiting, history, workers, is_held = before
        if before != self.truth() or ((running or waiting) and not is_held):
            return None
        jobs = [job for job in history if job in self.jobs]
        tasks = [job for job in running + waiting if job not in self.jobs]
        saved = json.loads((self.server.base / "user/lockstep.json").read_bytes())
        # Measure joins the queue only once the jobs before it have ended.
        measures = {0, 1} if "Measure: waiting" in page["busy"] else {page["busy"].count("Measure:")}
        claims = {
            "workers": page["workers"] == len(workers),
            "queued buttons": len(tasks) - page["busy"].count("Check:") in measures,
            "no button is at work beside an empty queue": bool(running) or not page["busy"],
            "the history has only the user's jobs": len(jobs) == len(history),
            "a verdict stays": bool(page["verdict"]) or not self.has_verdict,
            "switch": page["switch"] == saved["enabled"] == self.is_on,
        }
        for name, text in self.typed.items():
            claims[name] = page["fields"][name] == [text, text in WRONG[name]]
            claims[f"saved {name}"] = text in WRONG[name] or saved[name] == float(text)
        if not running:
            claims["state"] = page["state"] == ("idle" if workers else "stopped")
        elif running[0] in self.jobs:
            claims["a running job"] = page["title"] == "This job"
            claims["its buttons wait"] = page["busy"].count(":") == page["busy"].count(": waiting its turn")
            claims["state"] = page["state"] != "stopped" or not workers
        else:
            claims["state"] = page["state"] == "working"
        if jobs and not (running and running[0] in self.jobs):
            messages = history[jobs[-1]]
            event, details = messages[-1]
            seconds = details["timestamp"] / 1000 - messages[0][1]["timestamp"] / 1000
            title, _, time_shown = page["title"].partition(": ")
            claims["outcome"] = title == TITLES.get(event, "Last job, failed")
            claims["time"] = abs(float(time_shown.removesuffix(" s") or "inf") - seconds) < 0.051
            claims["error"] = page["error"] == details.get("exception_message", "").strip()
            claims["headline"] = page["headline"].startswith("Ran ") == (event == "execution_success")
        self.has_verdict |= bool(page["verdict"])
        return [(claim, page) for claim, holds in claims.items() if not holds]

    def truth(self):
        queue = self.server.call("/queue")
        running, waiting = ([item[1] for item in queue[name]] for name in ("queue_running", "queue_pending"))
        history = {job: entry["status"]["messages"] for job, entry in self.server.call("/history").items()}
        return running, waiting, history, self.server.workers(), self.server.call("/gate")

    def check(self):
        """The page may trail the truth by a moment, and Start's workers take a while to come."""
        found = [None]

        def is_true():
            found[0] = self.falsehoods()
            return found[0] == []

        try:
            until(is_true, 120)
        except AssertionError:
            pytest.fail(f"{found[0]} after {self.moves}")


def test_the_page_agrees_with_the_processes_the_queue_and_the_history(visit, request):
    """Each front end and theme has a seed of its own."""
    user = User(visit, f"{request.node.callspec.id} {bool(FRONT_END)}")
    visit.server.call("/history", {"clear": True})
    visit.switch_on()
    try:
        for _ in range(MOVES):
            user.move()
            user.check()
        user.let_go()
        user.check()
    finally:
        visit.server.call("/queue", {"clear": True})
        user.cancel()
        user.let_go()
        until(lambda: not any(user.truth()[:2]))
    print(user.moves)
    assert {"queue", "press", "type"} <= {name for name, _ in user.moves}
