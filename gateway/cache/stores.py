"""Where answers are kept. A store never fails: what it cannot do is a miss."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from gateway.cache.vectors import dump_result, load_result
from gateway.core.vectors import Result

if TYPE_CHECKING:  # the Redis client is loaded only when it is used
    from gateway.cache.redis import RedisLink


_AT_ONCE = 64  # entries in one exchange with Redis, which has to end within `redis_timeout`


class Store(Protocol):
    async def get(self, key: str) -> bytes | None: ...

    async def set(self, key: str, value: bytes, ttl: float) -> None: ...

    async def get_results(self, keys: Sequence[str]) -> list[Result | None]: ...

    async def set_results(self, results: Mapping[str, Result], ttl: float) -> None: ...


class _Entry(Struct, gc=False):
    value: bytes | Result
    size: int
    expires: float


class MemoryStore:
    """Drops the least recently used entries to stay within its size."""

    _ENTRY_OVERHEAD = 450  # the key and the Python objects around the value

    def __init__(self, max_bytes: int) -> None:
        self._free = self._max_bytes = max_bytes
        self._entries: OrderedDict[str, _Entry] = OrderedDict()

    async def get(self, key: str) -> bytes | None:
        return value if isinstance(value := self._use(key), bytes) else None

    async def set(self, key: str, value: bytes, ttl: float) -> None:
        # The copy sheds the encoder's spare room, which can be half as much again.
        copy = bytes(memoryview(value))
        self._put([(key, _Entry(copy, len(copy) + self._ENTRY_OVERHEAD, monotonic() + ttl))])

    async def get_results(self, keys: Sequence[str]) -> list[Result | None]:
        if self._entries.keys().isdisjoint(keys):
            return [None] * len(keys)
        return [value if isinstance(value, Result) else None for value in map(self._use, keys)]

    async def set_results(self, results: Mapping[str, Result], ttl: float) -> None:
        overhead, expires = self._ENTRY_OVERHEAD, monotonic() + ttl
        entries = [_Entry(one, len(one.value) + overhead, expires) for one in results.values()]
        self._put(zip(results, entries, strict=True))

    def _use(self, key: str) -> bytes | Result | None:
        entry = self._entries.get(key)
        if entry is None or entry.expires <= monotonic():
            return None
        self._entries.move_to_end(key)
        return entry.value

    def _put(self, entries: Iterable[tuple[str, _Entry]]) -> None:
        kept, free = self._entries, self._free
        for key, entry in entries:
            if key in kept:
                free += kept.pop(key).size
            if entry.size <= self._max_bytes:
                kept[key] = entry
                free -= entry.size
        while free < 0:
            free += kept.popitem(last=False)[1].size
        self._free = free


class RedisStore:
    def __init__(self, link: "RedisLink") -> None:
        self._link = link

    async def get(self, key: str) -> bytes | None:
        value = await self._link.run("GET", key)
        return value if isinstance(value, bytes) else None

    async def set(self, key: str, value: bytes, ttl: float) -> None:
        await self._link.run("SET", key, value, "PX", _milliseconds(ttl))

    async def get_results(self, keys: Sequence[str]) -> list[Result | None]:
        values: list[bytes | None] = []
        for start in range(0, len(keys), _AT_ONCE):
            some = keys[start : start + _AT_ONCE]
            values += await self._link.get_many(some) or [None] * len(some)
        return list(map(load_result, values))

    async def set_results(self, results: Mapping[str, Result], ttl: float) -> None:
        lifetime = "PX", _milliseconds(ttl)
        commands = (("SET", key, dump_result(one), *lifetime) for key, one in results.items())
        while some := list(islice(commands, _AT_ONCE)):
            await self._link.run_many(some)


def _milliseconds(seconds: float) -> int:
    return max(1, int(seconds * 1000))
