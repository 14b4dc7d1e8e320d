"""The items of earlier replies, which a later request may name instead of repeating."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence

from gateway.cache.stores import Store

_AT_ONCE = 8  # reads that wait together


class KeptItems:
    """One API key's items, in the cache's store. With no `ttl` they can only be read."""

    def __init__(self, store: Store, key_name: str, ttl: float | None) -> None:
        self._store = store
        self._key_name = key_name
        self._ttl = ttl

    @property
    def writable(self) -> bool:
        return self._ttl is not None

    async def read(self, ids: Sequence[str], most_bytes: int) -> list[bytes | None]:
        """The items in order. The list ends early after a miss, or once it is too large."""
        items: list[bytes | None] = []
        size = 0
        for start in range(0, len(ids), _AT_ONCE):
            keys = map(self._key, ids[start : start + _AT_ONCE])
            found = await asyncio.gather(*map(self._store.get, keys))
            items += found
            size += sum(len(item) for item in found if item)
            if None in found or size > most_bytes:
                break
        return items

    async def write(self, items: Mapping[str, bytes]) -> None:
        assert self._ttl is not None
        for id, item in items.items():
            await self._store.set(self._key(id), item, self._ttl)

    def _key(self, id: str) -> str:
        digest = hashlib.sha256(f"{self._key_name}\0{id}".encode()).hexdigest()
        return f"gateway:item:{digest}"
