"""Work whose cost cannot be told in advance, and is mostly less than that of going to a thread."""

import math
from collections.abc import Callable
from time import thread_time
from typing import TypeVar

from gateway.core.checkpoint import run_briefly

T = TypeVar("T")

_SECONDS = 0.004  # that it may hold the event loop


class InlineTries:
    """For one kind of work. A try that runs out is wasted, so it learns which sizes to try."""

    def __init__(self) -> None:
        self._largest = math.inf

    def attempt(self, size: int, work: Callable[[], T]) -> T | None:
        """None if the work has to be started again in a thread, through `measured`."""
        return run_briefly(_SECONDS, work) if size <= self._largest else None

    def measured(self, size: int, work: Callable[[], T]) -> T:
        began = thread_time()
        result = work()
        spent = thread_time() - began
        self._largest = size * _SECONDS / spent if spent else math.inf
        return result
