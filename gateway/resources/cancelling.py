"""Ends a task that runs until it is cancelled."""

import asyncio
from typing import Any

_AGAIN_SECONDS = 0.5


def cancel_for_good(task: "asyncio.Task[Any]") -> None:
    """Python 3.11's `wait_for` loses a cancellation that comes just as its wait ends."""
    if task.cancel():
        task.get_loop().call_later(_AGAIN_SECONDS, cancel_for_good, task)
