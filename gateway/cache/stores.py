"""Where answers are kept. A store never fails: what it cannot do is a miss."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # the Redis client is loaded only when it is used
    from gateway.cache.redis import RedisLink


_AT_ONCE = 64  # entries in one exchange with Redis, which has to end within `redis_timeout`


class Store(Protocol):
    async def get(self, key: str) -> bytes | None: ...

    async def set(self, key: str, value: bytes, ttl: float) -> None: ...

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]: ...

    async def set_many(self, entries: Mapping[str, bytes], ttl: float) -> None: ...


class MemoryStore:
    """Drops the least recently used entries to stay within its size."""

    _ENTRY_OVERHEAD = 450  # the key and the Python objects around the value

    def __init__(self, max_bytes: int) -> None:
        self._free = self._max_bytes = max_bytes
        self._entries: OrderedDict[str, tuple[float, bytes]] = OrderedDict()

    async def get(self, key: str) -> bytes | None:
        entry = self._entries.get(key)
        if entry is None or entry[0] <= monotonic():
            return None
        self._entries.move_to_end(key)
        return entry[1]

    async def set(self, key: str, value: bytes, ttl: float) -> None:
        # The copy sheds the encoder's spare room, which can be half as much again.
        self._put([(key, bytes(memoryview(value)))], ttl)

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        if self._entries.keys().isdisjoint(keys):
            return [None] * len(keys)
        return [await self.get(key) for key in keys]

    async def set_many(self, entries: Mapping[str, bytes], ttl: float) -> None:
        self._put(entries.items(), ttl)

    def _put(self, entries: Iterable[tuple[str, bytes]], ttl: float) -> None:
        kept, overhead, expires = self._entries, self._ENTRY_OVERHEAD, monotonic() + ttl
        for key, value in entries:
            if key in kept:
                self._free += len(kept.pop(key)[1]) + overhead
            if (size := len(value) + overhead) <= self._max_bytes:
                kept[key] = expires, value
                self._free -= size
        while self._free < 0:
            _, (_, oldest) = kept.popitem(last=False)
            self._free += len(oldest) + overhead


class RedisStore:
    def __init__(self, link: "RedisLink") -> None:
        self._link = link

    async def get(self, key: str) -> bytes | None:
        value = await self._link.run("GET", key)
        return value if isinstance(value, bytes) else None

    async def set(self, key: str, value: bytes, ttl: float) -> None:
        await self._link.run("SET", key, value, "PX", _milliseconds(ttl))

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        values: list[bytes | None] = []
        for start in range(0, len(keys), _AT_ONCE):
            some = keys[start : start + _AT_ONCE]
            values += await self._link.get_many(some) or [None] * len(some)
        return values

    async def set_many(self, entries: Mapping[str, bytes], ttl: float) -> None:
        commands = (("SET", *entry, "PX", _milliseconds(ttl)) for entry in entries.items())
        while some := list(islice(commands, _AT_ONCE)):
            await self._link.run_many(some)


def _milliseconds(seconds: float) -> int:
    return max(1, int(seconds * 1000))
