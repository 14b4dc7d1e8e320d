"""How much of its limits a key has used: in this process, and through Redis in all of them.

Use drains at the limit's rate, so a full minute's worth may come in one burst.
"""

import asyncio
import math
from time import monotonic
from typing import TYPE_CHECKING

from gateway.core.errors import GatewayError

if TYPE_CHECKING:
    from gateway.cache.redis import RedisLink

_SHARE_SECONDS = 0.1  # how often other gateways hear of the tokens of running answers

# `Use.count_request` again, on Redis's clock. A limit of 0 is none.
_SCRIPT = """
local per_minute, tokens_per_minute = tonumber(ARGV[1]), tonumber(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local stored = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'at')
local minutes = math.max(0, now - (tonumber(stored[3]) or now)) / 60
local requests = math.max(0, (tonumber(stored[1]) or 0) - minutes * per_minute)
local tokens = math.max(0, (tonumber(stored[2]) or 0) - minutes * tokens_per_minute)
if tokens_per_minute > 0 then tokens = math.max(0, tokens + ARGV[4]) end
local allowed = (per_minute == 0 or requests + 1 <= per_minute)
    and (tokens_per_minute == 0 or tokens + 1 <= tokens_per_minute)
if allowed and per_minute > 0 then requests = requests + ARGV[3] end
redis.call('HSET', KEYS[1], 'requests', requests, 'tokens', tokens, 'at', now)
redis.call('EXPIRE', KEYS[1], math.ceil(60 * (1 + tokens / math.max(1, tokens_per_minute))))
return {allowed and 1 or 0, tostring(requests), tostring(tokens)}
"""


class Use:
    def __init__(self, key_name: str, redis: "RedisLink | None") -> None:
        self.per_minute = self.tokens_per_minute = 0
        self.requests = self.tokens = 0.0
        self.overdrawn = 0.0  # tokens that this process has spent since none were left
        self._at = self._shared_at = 0.0
        self._added = self._shared = 0  # all tokens ever, and those that Redis has been told of
        self._name, self._redis = key_name, redis
        self._sharing: set[asyncio.Task[bool | None]] = set()

    def meters(self) -> list[tuple[str, int, float]]:
        both = (
            ("requests", self.per_minute, self.requests),
            ("tokens", self.tokens_per_minute, self.tokens),
        )
        return [meter for meter in both if meter[1]]

    async def count_request(self) -> bool:
        """Unless it is over a limit."""
        allowed = await self._share(1)
        if allowed is None:
            self.drain()
            allowed = all(used + 1 <= limit for _, limit, used in self.meters())
            self.requests += allowed and bool(self.per_minute)
        return allowed

    def add_tokens(self, tokens: int, at_once: bool = False) -> None:
        """A negative number is a refund."""
        self.drain()
        self.overdrawn = max(0, self.overdrawn + tokens) if self.is_out_of_tokens else 0
        self.tokens = max(0, self.tokens + tokens)
        if self._redis is None:
            return
        self._added += tokens
        unshared = self._added - self._shared
        due = self._at > self._shared_at + _SHARE_SECONDS or unshared > self.tokens_per_minute / 20
        if unshared and (at_once or (due and not self._sharing)):
            task = asyncio.create_task(self._share(0))
            self._sharing.add(task)
            task.add_done_callback(self._sharing.discard)

    @property
    def is_out_of_tokens(self) -> bool:
        return 0 < self.tokens_per_minute < self.tokens + 1

    def drain(self) -> None:
        now = monotonic()
        minutes, self._at = (now - self._at) / 60, now
        self.requests = max(0, self.requests - minutes * self.per_minute)
        self.tokens = max(0, self.tokens - minutes * self.tokens_per_minute)
        self.overdrawn = max(0, self.overdrawn - minutes * self.tokens_per_minute)

    def refusal(self, advice: str = "") -> GatewayError:
        wait, unit, limit = max(
            (60 * (used + 1 - limit) / limit, unit, limit) for unit, limit, used in self.meters()
        )
        wait = max(1, math.ceil(wait))
        message = (
            f"This key may use {limit} {unit} per minute. {advice}Try again in {wait} seconds."
        )
        return GatewayError("rate_limit_exceeded", message, retry_after=wait)

    async def _share(self, requests: int) -> bool | None:
        """Redis's verdict, if it gives one. Its counts are kept for when it is away."""
        if self._redis is None:
            return None
        added = self._added
        arguments = (self.per_minute, self.tokens_per_minute, requests, added - self._shared)
        self._shared, self._shared_at = added, monotonic()
        reply = await self._redis.run("EVAL", _SCRIPT, 1, f"gateway:use:{self._name}", *arguments)
        if reply is None:
            return None
        self.requests, self._at = float(reply[1]), monotonic()
        self.tokens = max(0, float(reply[2]) + self._added - added)
        return bool(reply[0])
