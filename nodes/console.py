"""Keeps Lockstep's log lines readable on Windows, whose console may take UTF-8 for another code page."""

import logging

_PLAIN = str.maketrans({"×": "x", "“": '"', "”": '"', "µ": "u", "…": "...", "²": "^2"})


class PlainSigns(logging.Handler):
    """Replaces signs with ASCII in each record, before ComfyUI's handlers write it."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg = record.getMessage().translate(_PLAIN)
        record.args = ()
