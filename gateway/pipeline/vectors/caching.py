"""One request's entries in the cache."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial

from gateway.cache.stores import Store
from gateway.cache.vectors import vector_keys
from gateway.core import floats
from gateway.core.vectors import Result, Vectorizer
from gateway.pipeline.vectors.job import VectorJob
from gateway.resources.threads import in_thread, take_turn

_AT_ONCE = 256  # entries in one read
_INLINE_CHARACTERS = 256 * 1024

_retractions: set[asyncio.Task[None]] = set()  # the event loop does not keep its tasks alive


class Entries:
    def __init__(self, job: VectorJob, vectorizer: Vectorizer, store: Store) -> None:
        self._job = job
        self._vectorizer = vectorizer
        self._store = store
        self._keys: list[str] = []
        self.are_off = job.caller.cache == "bypass" or job.model.options.cache == "off"

    async def make_keys(self) -> list[str]:
        """One for each input. They also tell repeated inputs, so even a bypass needs them."""
        job = self._job
        model = f"{self._vectorizer.fingerprint}/{job.model.options.cache_version or ''}"
        make = partial(vector_keys, job.request, model, job.caller.name)
        size = sum(map(len, job.request.inputs)) + len(job.request.query or "")
        is_long = size > _INLINE_CHARACTERS
        if not is_long and len(job.request.inputs) > _AT_ONCE:
            await take_turn()
        self._keys = await in_thread(make) if is_long else make()
        return self._keys

    async def read(self) -> dict[str, Result]:
        found: dict[str, Result] = {}
        if self.are_off or self._job.caller.cache == "refresh":
            return found
        for start in range(0, len(self._keys), _AT_ONCE):
            keys = self._keys[start : start + _AT_ONCE]
            results = await self._store.get_results(keys)
            if not any(results):
                continue
            if start:
                await take_turn()
            for key, result in zip(keys, results, strict=True):
                if result and self._is_sound(result.value):
                    self._job.holding.add(len(result.value))
                    found[key] = result
        return found

    def _is_sound(self, value: bytes) -> bool:
        """Others can write to Redis too. A damaged entry is a miss."""
        request, sample = self._job.request, self._vectorizer.sample
        if request.task == "rerank":
            return floats.is_score(value)
        if sample and not request.dimensions and len(value) != len(sample):
            return False
        return not (len(value) % floats.FLOAT_BYTES or floats.flaw(value))

    async def write(self, results: Mapping[str, Result]) -> None:
        """Those of one call, which are of one length."""
        job, first = self._job, next(iter(results.values()))
        if self.are_off or len(first.value) > job.settings.cache_entry_bytes:
            return
        if job.caller.calls.vouch(partial(_retract, self._store, list(results))):
            await self._store.set_results(results, job.model.options.cache_ttl)


def _retract(store: Store, keys: Sequence[str]) -> None:
    """The replica has turned out to serve other weights than the keys say."""
    misses = dict.fromkeys(keys, Result(b"", 0))
    task = asyncio.create_task(store.set_results(misses, 0.001))
    _retractions.add(task)
    task.add_done_callback(_retractions.discard)
