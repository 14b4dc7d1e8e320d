"""How work in a thread learns that nobody waits for it. A thread cannot be cancelled."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_this_thread = threading.local()


class Abandoned(BaseException):
    """It is no `Exception`, so that the work's own handlers let it through."""


def checkpoint() -> None:
    """Long work calls this every few milliseconds."""
    abandoned = getattr(_this_thread, "abandoned", None)
    if abandoned is not None and abandoned.is_set():
        raise Abandoned


def run_until(abandoned: threading.Event, work: Callable[[], T]) -> T:
    _this_thread.abandoned = abandoned
    checkpoint()
    return work()
