"""Keeps Lockstep's log lines readable on Windows, whose console may take UTF-8 for another code page."""

import logging

_PLAIN = str.maketrans({"×": "x", "“": '"', "”": '"', "µ": "u", "…": "...", "²": "^2"})


class PlainSigns(logging.Handler):
    """It writes nothing. On the pack's own logger, it gets each record before ComfyUI's handlers do."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg = record.getMessage().translate(_PLAIN)
        record.args = ()
