"""Lets threads see that the event loop is behind. Python shares its lock with no priorities."""

import asyncio
from time import monotonic, sleep

_BEAT_SECONDS = 0.004
_LATE_SECONDS = 0.008
_LONGEST_PAUSE = 0.05  # so that threads get on even if the loop is never on time


class Pulse:
    """It beats only while some thread is at work."""

    def __init__(self) -> None:
        self._watchers = 0
        self._latest = 0.0
        self._is_beating = False

    def watch(self) -> None:
        self._watchers += 1
        if not self._is_beating:
            self._beat()

    def unwatch(self) -> None:
        self._watchers -= 1

    def _beat(self) -> None:
        self._latest, self._is_beating = monotonic(), self._watchers > 0
        if self._is_beating:
            asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._beat)

    def give_way(self) -> None:
        """For a thread: pauses until the loop has finished a turn that is taking long."""
        late = self._latest
        give_up = monotonic() + _LONGEST_PAUSE
        while self._latest == late and late + _LATE_SECONDS < monotonic() < give_up:
            sleep(_BEAT_SECONDS / 2)
