"""Has the thread of ComfyUI's queue do a piece of work while no prompt runs, as it does for Unload Models."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ....common.aliases import Function
from ...seams import Outdated, Seam
from .features import sparing_the_queue
from .graph import prompt_server

_WAKE_SECONDS = 0.1


class BetweenPrompts:
    def __init__(self, doing: str, work: Callable[[], None]) -> None:
        self._doing = doing
        self._work = work
        self._is_due = False
        self._waking: asyncio.Task | None = None

    def ask(self) -> None:
        """Returns at once. Call it in the server's event loop."""
        self._is_due = True
        if self._waking is None or self._waking.done():
            self._waking = asyncio.create_task(self._wake_the_queue())

    async def _wake_the_queue(self) -> None:
        """The work is done as the thread asks for a prompt. If it is waiting for one, a flag makes it ask anew."""
        queue = prompt_server().prompt_queue
        with suppress(Outdated):
            Seam.BETWEEN_PROMPTS.check()
            with Seam.BETWEEN_PROMPTS.wrapped(self._before_the_next_prompt, on=queue):
                while self._is_due:
                    queue.set_flag("lockstep", True)
                    await asyncio.sleep(_WAKE_SECONDS)

    def _before_the_next_prompt(self, stock: Function, *args: Any, **kwargs: Any) -> Any:
        if self._is_due:
            self._is_due = False
            with sparing_the_queue(self._doing):
                self._work()
        return stock(*args, **kwargs)
