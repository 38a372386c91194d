"""The two ranks of one_card.py. As a node pack, this has the pool start it as their script, and shows one card twice.

While the file that ONE_CARD_FLAG names is there, rank 1 repeats its earlier replies and rank 0 exchanges with itself.
"""

import os
import sys
import types
from dataclasses import replace
from functools import cache
from pathlib import Path

NODE_CLASS_MAPPINGS = {}
FLAG = Path(os.environ["ONE_CARD_FLAG"])
SCRIPT = Path(__file__).resolve()


def _in_comfyui():
    from server import PromptServer

    def ours(ending):
        return next(module for name, module in sys.modules.items() if name.endswith(f"pool.client.{ending}"))

    async def before_the_pool_starts(app):
        ours("engine").ENGINE.command = sys.executable, str(SCRIPT)
        cards = ours("devices").numbered_cards()
        if len(cards) == 1:
            ours("devices").numbered_cards = lambda: cards * 2

    PromptServer.instance.app.on_startup.insert(0, before_the_pool_starts)


def _exchange_with_itself(service_class):
    from comfyui_lockstep.parallel.context.links import lanes, segment, shared

    carrier = shared._SharedCarrier
    start, largest, answer = carrier.start, carrier.largest, service_class.answer
    now = types.SimpleNamespace(is_alone=False)

    @cache
    def loop(link):
        """A link of the same kind, whose receiver reads its own sender's lane."""
        own = shared.SharedLink(segment.create(2), 0, 2, link._device, link.senders[1].rate)
        own.receivers[1] = own._ends[1] = lanes.Receiver(own._segment, 0, 1, own.copier)
        return own.carrier((0, 1), False)

    def start_alone(self, source, send, receive):
        if not now.is_alone:
            return start(self, source, send, receive)
        if send[1] != receive[1]:  # the shards are uneven
            source, send = source.new_zeros(sum(receive)), receive
        return start(loop(self.link), source, send, receive)

    def answer_alone(self, call):
        now.is_alone = FLAG.exists()
        return answer(self, call)

    carrier.start, service_class.answer = start_alone, answer_alone
    carrier.largest = lambda self, values, patience: list(values) if now.is_alone else largest(self, values, patience)


def _answer_at_once(service_class):
    from comfyui_lockstep.parallel.dropin.lending import Lender

    answer, replies = service_class.answer, {}
    lend, lent = Lender.lend, []

    def at_once(self, call):
        kind = type(call).__name__
        case = kind, getattr(call, "method", ""), len(getattr(call, "branches", ()))
        if FLAG.exists() and kind in ("PlaceModel", "Forward", "RunBands", "RunTiles"):
            if self.rank.device.type == "cuda":
                self.rank.free(self.rank.nbytes)
            return replies[case]
        reply = replies[case] = answer(self, call)
        if self.rank.device.type == "cuda" and kind == "Introduce":
            return replace(reply, card="a card of its own")
        if self.rank.device.type == "cuda" and kind == "Status" and FLAG.exists():
            return replace(reply, free=reply.total, ours=0)
        return reply

    def lend_for_good(self, *args):
        """A reply that is repeated names this memory."""
        pixels = lend(self, *args)
        lent.append(self._memory)
        return pixels

    service_class.answer, Lender.lend = at_once, lend_for_good


def _as_a_worker():
    package = sys.modules["comfyui_lockstep"] = types.ModuleType("comfyui_lockstep")
    package.__path__ = [str(SCRIPT.parents[1])]
    sys.path.remove(str(SCRIPT.parent))
    from comfyui_lockstep.parallel.pool.worker import main

    serve = main._serve

    def serve_oddly(*args):
        """Only now may torch be imported, for dynamic VRAM starts before it."""
        from comfyui_lockstep.parallel.pool.worker.service import Service

        (_exchange_with_itself if os.environ["RANK"] == "0" else _answer_at_once)(Service)
        serve(*args)

    main._serve = serve_oddly
    main.main()


if __name__ == "__main__":
    _as_a_worker()
else:
    _in_comfyui()
