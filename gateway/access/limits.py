"""Requests and tokens per minute for each key: shared through Redis, or else per process.

Use drains at the limit's rate, so a full minute's worth may come in one burst. Tokens are charged
when a request ends, and a new one is allowed while any are left.
"""

import asyncio
import math
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from gateway.config.settings import Key
from gateway.core.errors import GatewayError

if TYPE_CHECKING:
    from gateway.cache.redis import RedisLink

# `_Use.add` again, on Redis's clock. A limit of 0 is none.
_SCRIPT = """
local per_minute, tokens_per_minute = tonumber(ARGV[1]), tonumber(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local stored = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'at')
local minutes = math.max(0, now - (tonumber(stored[3]) or now)) / 60
local requests = math.max(0, (tonumber(stored[1]) or 0) - minutes * per_minute)
local tokens = math.max(0, (tonumber(stored[2]) or 0) - minutes * tokens_per_minute)
local allowed = (per_minute == 0 or requests + 1 <= per_minute)
    and (tokens_per_minute == 0 or tokens + 1 <= tokens_per_minute)
if allowed and per_minute > 0 then requests = requests + ARGV[3] end
if tokens_per_minute > 0 then tokens = tokens + ARGV[4] end
redis.call('HSET', KEYS[1], 'requests', requests, 'tokens', tokens, 'at', now)
redis.call('EXPIRE', KEYS[1], math.ceil(60 * (1 + tokens / math.max(1, tokens_per_minute))))
return {allowed and 1 or 0, tostring(requests), tostring(tokens)}
"""


@dataclass(slots=True)
class _Use:
    per_minute: int = 0
    tokens_per_minute: int = 0
    requests: float = 0
    tokens: float = 0
    at: float = 0

    def add(self, requests: int, tokens: int) -> bool:
        now = monotonic()
        minutes, self.at = (now - self.at) / 60, now
        self.requests = max(0, self.requests - minutes * self.per_minute)
        self.tokens = max(0, self.tokens - minutes * self.tokens_per_minute)
        allowed = all(used + 1 <= limit for _, limit, used in self.meters())
        self.requests += requests if allowed and self.per_minute else 0
        self.tokens += tokens if self.tokens_per_minute else 0
        return allowed

    def meters(self) -> list[tuple[str, int, float]]:
        both = (
            ("requests", self.per_minute, self.requests),
            ("tokens", self.tokens_per_minute, self.tokens),
        )
        return [meter for meter in both if meter[1]]


class Limiter:
    def __init__(self, redis: "RedisLink | None") -> None:
        self._redis = redis
        self._use: dict[str, _Use] = {}
        self._charges: set[asyncio.Task[bool | None]] = set()

    async def count_request(self, key: Key, headers: list[tuple[bytes, bytes]]) -> None:
        """Count one request or raise a 429, and add OpenAI's headers either way."""
        if not (key.requests_per_minute or key.tokens_per_minute):
            return
        use = self._use.setdefault(key.name, _Use())
        # The count outlives a change of the key's limits.
        use.per_minute = key.requests_per_minute or 0
        use.tokens_per_minute = key.tokens_per_minute or 0
        allowed = await self._share(key, 1, 0)
        if allowed is None:
            allowed = use.add(1, 0)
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
        if not allowed:
            wait, unit, limit = max(
                (60 * (used + 1 - limit) / limit, unit, limit) for unit, limit, used in use.meters()
            )
            wait = max(1, math.ceil(wait))
            message = f"This key may use {limit} {unit} per minute. Try again in {wait} seconds."
            raise GatewayError("rate_limit_exceeded", message, retry_after=wait)

    def charge(self, key: Key, tokens: int) -> None:
        if not (key.tokens_per_minute and tokens):
            return
        self._use[key.name].add(0, tokens)
        if self._redis:
            task = asyncio.create_task(self._share(key, 0, tokens))
            self._charges.add(task)
            task.add_done_callback(self._charges.discard)

    async def _share(self, key: Key, requests: int, tokens: int) -> bool | None:
        """Redis's verdict, if it gives one. Its counts are kept for when it is away."""
        if self._redis is None:
            return None
        use = self._use[key.name]
        arguments = (use.per_minute, use.tokens_per_minute, requests, tokens)
        reply = await self._redis.run("EVAL", _SCRIPT, 1, f"gateway:use:{key.name}", *arguments)
        if reply is None:
            return None
        use.requests, use.tokens, use.at = float(reply[1]), float(reply[2]), monotonic()
        return bool(reply[0])
