"""How work in a thread learns that nobody waits for it. A thread cannot be cancelled."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class _ThisThread(threading.local):
    abandoned: threading.Event | None = None  # None on the event loop
    pace: Callable[[], None] | None = None


_this_thread = _ThisThread()


class Abandoned(BaseException):
    """It is no `Exception`, so that the work's own handlers let it through."""


def checkpoint() -> None:
    """Long work calls this every few milliseconds. It may pause, to let other work run."""
    if (abandoned := _this_thread.abandoned) and (pace := _this_thread.pace):
        if abandoned.is_set():
            raise Abandoned
        pace()


def run_until(
    abandoned: threading.Event, work: Callable[[], T], pace: Callable[[], None] = lambda: None
) -> T:
    _this_thread.abandoned, _this_thread.pace = abandoned, pace
    try:
        checkpoint()
        return work()
    finally:
        _this_thread.abandoned = _this_thread.pace = None
