"""The shared link's code for cards, on a stand-in for CUDA. Two ranks take turns in one thread, as a seed says."""

import itertools
import random
import sys
import types
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from comfyui_lockstep.parallel.context import links
from fake_streams import Card

pytestmark = pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="needs Linux or Windows")
SEEDS = range(60)
SLOTS, SLOT, PATIENCE = 2, 8, 30_000
# Each thing that the link waits for: its file, its code, and that code without the wait.
WAITS = {
    "the source is computed": (
        "copying",
        "_bytes(source, start, size), self._down, ready",
        "_bytes(source, start, size), self._down, None",
    ),
    "the target's last user has finished": ("copying", "self._up, ready)", "self._up, None)"),
    "the computation's work is started": ("copying", "event.query()", "pass"),
    "a piece has arrived": ("shared", "link.copier.compute_after(transfer.arrived)", "pass"),
    "all pieces are queued": ("shared", "link.wait_until(lambda: not transfer.open)", "pass"),
    "a piece is in its slot": (
        "lanes",
        "while self._a_copy_has_ended():\n            _, message",
        "while self._copying:\n            self._a_copy_has_ended()\n            _, message",
    ),
    "a piece has left its slot": (
        "lanes",
        "while self._a_copy_has_ended():\n            self._copying",
        "while self._copying:\n            self._a_copy_has_ended()\n            self._copying",
    ),
    "a slot is free": ("lanes", " and self._pieces - words[RELEASED] < SLOTS", ""),
    "a piece is published": (
        "lanes",
        " and self._pieces < words[PUBLISHED]",
        " and words[TOTALS + self._pieces % SLOTS] == self.waiting[0].size",
    ),
    "the source is read before it is freed": (
        "lanes",
        "(event, message, message.moved",
        "(event, Message(message.transfer, None, 0, 0), message.moved",
    ),
    "the target is written before it is freed": (
        "lanes",
        "(transfer.arrived, message, False)",
        "(transfer.arrived, None, False)",
    ),
}


@contextmanager
def link_code(file="", old="", new=""):
    """A copy of the link's modules with small lanes and no thread, and with that change."""
    with mock.patch.dict(sys.modules, copied=types.ModuleType("copied")):
        vars(sys.modules["copied"]).update(Arrival=links.Arrival, __path__=[])
        for name in ("segment", "copying", "lanes", "shared"):
            source = (Path(links.__file__).parent / f"{name}.py").read_text("utf-8")
            assert name != file or source.count(old) == 1
            module = sys.modules[f"copied.{name}"] = types.ModuleType(f"copied.{name}")
            module.__package__ = "copied"
            exec(source.replace(old, new) if name == file else source, vars(module))  # noqa: S102
            if name == "segment":
                module.SLOTS, module.slot_size = SLOTS, lambda ranks: SLOT
        module.SharedLink._in_background = lambda self: None
        yield types.SimpleNamespace(shared=module, segment=sys.modules["copied.segment"])


class Pair:
    def __init__(self, code, draw):
        self._draw = draw
        self._turns = 0
        self.cards = Card(), Card()
        name = code.segment.create(2)
        self.links = []
        for rank in (0, 1):
            with self.on(rank):
                self.links.append(code.shared.SharedLink(name, rank, 2, torch.device("cuda")))
        code.segment.forget(name)
        # Some streams, and some links' threads, are far behind the others.
        self._actors = [*(stream for card in self.cards for stream in card.streams), 0, 1]
        self._speeds = [draw.choice([1, 4, 20]) for _ in self._actors]

    @contextmanager
    def on(self, rank):
        with mock.patch.object(torch, "cuda", self.cards[rank].cuda), self.cards[rank]:
            yield

    def turn(self, *_):
        """One stream does one thing, or one link's thread moves its lanes along."""
        self._turns += 1
        assert self._turns < PATIENCE, "the link hangs"
        (actor,) = self._draw.choices(self._actors, self._speeds)
        if actor in (0, 1):
            with self.on(actor):
                self.links[actor]._advance()
        elif actor.can_go_on:
            actor.go_on()

    def start(self, rank, parts, lengths):
        """As a rank computes what it sends, and then forgets it."""
        source = self.cards[rank].computed(torch.cat(parts))
        with self.on(rank):
            return self.links[rank].carrier((0, 1), False).start(source, list(map(len, parts)), lengths)

    def read(self, rank, tensor):
        """What the rank's computation finds in the tensor, once it gets that far."""
        found = torch.zeros_like(tensor)
        self.cards[rank].copy(found, tensor)
        return found

    def finish(self):
        while any(end.busy for link in self.links for end in link._ends):
            self.turn()
        for card in self.cards:
            end = card.computing.record_event()
            while not end.query():
                self.turn()


def run(code, seed):
    """Raises AssertionError if a wrong byte arrives, or none."""
    draw = random.Random(seed)
    pair = Pair(code, draw)
    numbers = itertools.count()
    waiting, results = [], []

    def wait_for(rank, arrival, expected):
        with pair.on(rank):
            arrived = arrival()
        results.append((pair.read(rank, arrived), expected))

    with mock.patch.multiple(code.shared, _give_way=pair.turn, time=types.SimpleNamespace(perf_counter=float)):
        for _ in range(6):
            sizes = [[draw.choice([0, 3, SLOT, 3 * SLOT + 1]) for _ in range(2)] for _ in range(2)]
            parts = [[torch.tensor([next(numbers) % 200 for _ in range(n)]).byte() for n in row] for row in sizes]
            for rank in draw.sample([0, 1], 2):
                expected = [row[rank] for row in parts]
                waiting.append((rank, pair.start(rank, parts[rank], list(map(len, expected))), torch.cat(expected)))
                for _ in range(draw.choice([0, 5, 40])):
                    pair.turn()
            while waiting and draw.random() < 0.6:
                chosen = waiting.pop(draw.randrange(len(waiting)))
                if draw.random() < 0.7:  # or else it is dropped, as are the weights of a block that never runs
                    wait_for(*chosen)
                del chosen
        while waiting:
            wait_for(*waiting.pop())
        pair.finish()
    for found, expected in results:
        assert torch.equal(found, expected)
    for card in pair.cards:
        assert card.is_freed_memory_untouched, "a copy has written to memory that was freed"


def test_every_byte_arrives_whatever_the_order_of_the_cards_work():
    with link_code() as code:
        for seed in SEEDS:
            run(code, seed)


@pytest.mark.parametrize("wait", WAITS)
def test_that_fails_without_any_one_of_the_links_waits(wait):
    with link_code(*WAITS[wait]) as code, pytest.raises((AssertionError, RuntimeError)):
        for seed in SEEDS:
            run(code, seed)


def test_on_windows_the_link_asks_for_short_sleeps():
    with link_code() as code, mock.patch("ctypes.WinDLL", create=True) as library:
        code.shared.sys = types.SimpleNamespace(platform="win32")
        Pair(code, random.Random(0))
    assert library.mock_calls[:2] == [mock.call("winmm"), mock.call().timeBeginPeriod(1)]
