"""A key's limit on new grammars, for an engine that serves nobody while it compiles one."""

import math
from time import monotonic

from gateway.core.errors import GatewayError

_REMEMBERED = 32  # as many as TGI keeps compiled
_LEAST_SECONDS = 0.1  # a new one also pushes another out of those
_MIDWAY_MINUTES = 3  # an answer that is under way may run up so many minutes' worth


class Compiles:
    """Its seconds drain at the limit's rate. A grammar may be sent while any are left."""

    def __init__(self) -> None:
        self.per_minute = 1
        self._seconds = self._at = 0.0
        self._known: dict[bytes, None] = {}  # the latest is last

    def charge(self, grammar: bytes, seconds: float, midway: bool = False) -> None:
        if grammar in self._known:
            del self._known[grammar]
        else:
            self._spend(max(seconds, _LEAST_SECONDS), _MIDWAY_MINUTES if midway else 1)
        self._known[grammar] = None
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]

    def _spend(self, seconds: float, most_minutes: int) -> None:
        now, rate = monotonic(), self.per_minute / 60
        self._seconds, self._at = max(0, self._seconds - rate * (now - self._at)), now
        if self._seconds >= most_minutes * self.per_minute:
            wait = math.floor((self._seconds - self.per_minute) / rate) + 1
            raise GatewayError(
                "rate_limit_exceeded",
                f"This key's new formats may take the backend {self.per_minute} seconds per minute "
                "to compile. Reuse a format, raise the key's compile_seconds_per_minute, or try "
                f"again in {wait} seconds.",
                retry_after=wait,
            )
        self._seconds += seconds
