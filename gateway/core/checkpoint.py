"""Lets long work be stopped. Neither a thread nor a call on the event loop can be cancelled."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from gateway.core.garbage import drop_frames

T = TypeVar("T")


class _ThisThread(threading.local):
    check: Callable[[], None] | None = None


_this_thread = _ThisThread()


class Abandoned(BaseException):
    """It is no `Exception`, so that the work's own handlers let it through."""


def checkpoint() -> None:
    """Long work calls this every few milliseconds. It may pause, to let other work run."""
    if check := _this_thread.check:
        check()


def run_until(
    abandoned: threading.Event, work: Callable[[], T], pace: Callable[[], None] = lambda: None
) -> T:
    """For a thread."""

    def check() -> None:
        if abandoned.is_set():
            raise Abandoned
        pace()

    check()
    return _run(work, check)


def run_briefly(seconds: float, work: Callable[[], T]) -> T | None:
    """For the event loop. None if the time ran out, so the work must be safe to start again."""
    deadline = monotonic() + seconds

    def check() -> None:
        if monotonic() > deadline:
            raise Abandoned

    try:
        return _run(work, check)
    except Abandoned as stopped:
        drop_frames(stopped)
        return None


def _run(work: Callable[[], T], check: Callable[[], None]) -> T:
    _this_thread.check = check
    try:
        return work()
    finally:
        _this_thread.check = None
