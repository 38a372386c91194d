"""Tells ComfyUI that a helper is still at work, and passes its cancels on to the nodes.

Many nodes report no progress. So using the processor counts as progress too, but not for ever.
"""

import sys
import threading
import time

from ...pool.worker.connection import Connection

_SECONDS = 0.05
_BUSY = 0.05  # of a core. An idle helper's own threads use far less
_LONGEST = 900  # seconds for which a node may compute without a word


class Pulse:
    def __init__(self, connection: Connection) -> None:
        self.is_working = False  # on a job, which a cancel interrupts
        self._connection = connection
        self._progressed = time.monotonic()
        threading.Thread(target=self._watch, daemon=True).start()

    def progressed(self) -> None:
        self._progressed = time.monotonic()
        self._connection.tick()

    def _watch(self) -> None:
        while True:
            used = time.process_time()
            for _ in range(round(1 / _SECONDS)):
                time.sleep(_SECONDS)
                if self.is_working and self._connection.cancelled():
                    sys.modules["nodes"].interrupt_processing()
            if time.process_time() - used > _BUSY and time.monotonic() - self._progressed < _LONGEST:
                self._connection.tick()
