"""What is wrong with Lockstep's set-up, as against one job. The sidebar shows each until it has been mended."""

import logging
from collections.abc import Hashable

from ....common.package import PACKAGE

log = logging.getLogger(PACKAGE.rpartition(".")[0])  # a warning from further down would count as the running job's
_NOTICES: dict[Hashable, str] = {}


def post(topic: Hashable, text: str) -> None:
    if _NOTICES.get(topic) != text:
        _NOTICES[topic] = text
        log.warning("%s", text)


def withdraw(topic: Hashable) -> None:
    _NOTICES.pop(topic, None)


def has(topic: Hashable) -> bool:
    return topic in _NOTICES


def texts() -> list[str]:
    return list(_NOTICES.values())
