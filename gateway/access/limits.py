"""Each key's limits: on requests and tokens per minute, and on requests at once."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from gateway.access.abandoning import Abandoning
from gateway.access.compiles import Compiles, Latest
from gateway.access.queue import RequestQueue, key_is_full
from gateway.access.use import Use
from gateway.config.settings import Key, Settings

if TYPE_CHECKING:
    from gateway.cache.redis import RedisLink

# Answers that are under way when the tokens run out may go this far past the limit.
_GRACE_SHARE, _LEAST_GRACE = 0.25, 512
_CUT = "The answer was cut off there. Ask for fewer or shorter answers at once. "


class Tab:
    """One request's tokens, charged as they are generated, and corrected at its end."""

    def __init__(self, use: Use) -> None:
        self._use = use
        self._charged = 0
        self._started = False
        self.advice = _CUT  # for a request that is stopped midway

    @property
    def per_minute(self) -> int:
        return self._use.tokens_per_minute

    def start_call(self, prompt_tokens: int) -> None:
        """A request may start while any tokens are left, however long its prompt."""
        self._use.drain()
        if self._started:
            self._cut_if_overdrawn()
        elif self._use.is_out_of_tokens:  # others have used them up since it came
            raise self._use.refusal()
        self._started = True
        self.spend(prompt_tokens, may_cut=False)

    def spend(self, tokens: int, may_cut: bool) -> None:
        self._charged += tokens
        self._use.add_tokens(tokens)
        if may_cut:
            self._cut_if_overdrawn()

    def deposit(self, tokens: int) -> None:
        """For tokens that cannot be seen yet. What is not taken back stays charged."""
        if tokens:
            self._use.add_tokens(tokens)

    def _cut_if_overdrawn(self) -> None:
        use = self._use
        if use.overdrawn > max(_LEAST_GRACE, _GRACE_SHARE * use.tokens_per_minute):
            raise use.refusal(self.advice)

    def settle(self, tokens: int) -> None:
        self._use.add_tokens(tokens - self._charged, at_once=True)
        self._charged = tokens


class Limiter:
    """Its counts belong to a key's name, and outlive a change of that key's limits."""

    def __init__(self, redis: "RedisLink | None") -> None:
        self._redis = redis
        self._use: dict[str, Use] = {}
        self._queues: dict[str, RequestQueue] = {}
        self._compiles: dict[str, Compiles] = {}
        self._compiled: dict[str, Latest] = {}
        self.abandoning = Abandoning()

    async def count_request(self, key: Key, headers: list[tuple[bytes, bytes]]) -> Tab | None:
        """Counts one request or raises a 429, and adds OpenAI's headers either way.

        A key with a limit on tokens gets a tab for them.
        """
        if not (key.requests_per_minute or key.tokens_per_minute):
            return None
        if key.name not in self._use:
            self._use[key.name] = Use(key.name, self._redis)
        use = self._use[key.name]
        use.per_minute = key.requests_per_minute or 0
        use.tokens_per_minute = key.tokens_per_minute or 0
        allowed = await use.count_request()
        headers += _headers(use)
        if not allowed:
            raise use.refusal()
        return Tab(use) if key.tokens_per_minute else None

    def compiles(self, key_name: str, per_minute: int) -> Compiles:
        if key_name not in self._compiles:
            self._compiles[key_name] = Compiles(self._compiled)
        self._compiles[key_name].per_minute = per_minute
        return self._compiles[key_name]

    @asynccontextmanager
    async def in_flight(self, key_name: str, most: int, settings: Settings) -> AsyncIterator[None]:
        if key_name not in self._queues:
            self._queues[key_name] = RequestQueue(most)
        queue = self._queues[key_name]
        queue.size = most
        share = queue.arrive(key_name, 0)
        place = queue.take(share) or await queue.wait_briefly(
            share, settings, partial(key_is_full, most)
        )
        try:
            yield
        finally:
            queue.leave(place, 0)


def _headers(use: Use) -> list[tuple[bytes, bytes]]:
    headers = []
    for unit, limit, used in use.meters():
        values = {
            "limit": limit,
            "remaining": max(0, math.floor(limit - used)),
            "reset": f"{round(60 * used / limit, 3):g}s",
        }
        headers += [
            (f"x-ratelimit-{name}-{unit}".encode(), str(value).encode())
            for name, value in values.items()
        ]
    return headers
