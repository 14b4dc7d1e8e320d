"""Tests wait for conditions, never for a length of time."""

import time

# Generous, because only a failing test ever waits this long.
DEADLINE = 30


def eventually(condition, what="the condition", deadline=DEADLINE):
    """Polls until `condition()` is true, and returns its value."""
    give_up = time.monotonic() + deadline
    while not (value := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value
