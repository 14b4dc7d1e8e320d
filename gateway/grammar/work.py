"""Work on a format, counted in steps, so that no verdict depends on a clock or on the load.

A step is about a microsecond of Python. Counting one is also where abandoned work stops.
"""

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import ParamSpec, TypeVar, cast

from gateway.core.checkpoint import checkpoint

P = ParamSpec("P")
T = TypeVar("T")

_BETWEEN_CHECKPOINTS = 2000
_BRIEF = 5000  # steps; Python lets any thread run for about so long


class Exhausted(Exception):
    """The work would take more steps than it was allowed."""


class Meter:
    """While it is entered, it counts this thread's steps. Those of an inner meter are its own."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self.spent = 0
        self.paid: set[Hashable] = set()  # the remembered results that it has counted
        self.next_look = 0.0

    def __enter__(self) -> "Meter":
        self._outer, _thread.meter = _thread.meter, self
        return self

    def __exit__(self, *_: object) -> None:
        _thread.meter = self._outer


class _Thread(threading.local):
    meter: Meter | None = None


_thread = _Thread()
_native_turn = threading.Lock()


def spend(steps: int) -> None:
    if meter := _thread.meter:
        meter.spent += steps
        if meter.spent > meter.next_look:
            if meter.spent > meter.limit:
                raise Exhausted
            meter.next_look = min(meter.limit, meter.spent + _BETWEEN_CHECKPOINTS)
            checkpoint()


def spend_once(key: Hashable, steps: int) -> None:
    if (meter := _thread.meter) and key not in meter.paid:
        meter.paid.add(key)
        spend(steps)


def constant(function: Callable[P, T]) -> Callable[P, T]:
    """For a function with few results. They are kept, and free even the first time."""

    @cache
    def free(*arguments: P.args, **named: P.kwargs) -> T:
        with Meter():
            return function(*arguments, **named)

    return cast(Callable[P, T], free)


@contextmanager
def native(steps: int) -> Iterator[None]:
    """Surrounds a call into a library that keeps the interpreter's lock until it returns.

    The event loop needs that lock several times for one token. So long calls take turns, and each
    leaves a pause as long as itself.
    """
    checkpoint()
    if steps < _BRIEF:
        yield
        return
    with _native_turn:
        checkpoint()
        start = time.thread_time()
        try:
            yield
        finally:
            time.sleep(time.thread_time() - start)
