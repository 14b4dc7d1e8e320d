"""Keeps a request that no replica has survived yet on one replica at a time."""

import asyncio
from functools import partial
from time import monotonic

from gateway.upstream.conduct import Conduct, Record
from gateway.upstream.deaths import ALONE_SECONDS, SURVIVED_TOKENS
from gateway.upstream.faults import timed_out
from gateway.upstream.pool import Pool
from gateway.upstream.replica import Identity, Replica
from gateway.upstream.routing.affinity import Affinity

_POLL_SECONDS = 0.025


class Confinement:
    """For one call. Where `Pool.pick` looks at the replicas, this looks at the request."""

    def __init__(
        self,
        pool: Pool,
        identity: Identity,
        affinity: Affinity,
        tried: list[Replica],
        conduct: Conduct,
    ) -> None:
        self._pool, self._identity, self._affinity = pool, identity, affinity
        self._tried, self._conduct = tried, conduct

    async def replica(self, picked: Replica, deadline: float) -> Replica:
        """Raises if the request is barred."""
        pool, conduct = self._pool, self._conduct
        while True:
            record = pool.deaths.recall(conduct)
            record.refuse_if_barred()
            if not self._awaits_news(record):
                if home := self._home(record):
                    if not home.is_full:
                        return home
                elif record.deaths:
                    return await self._trial(record)
                elif self._may_spread(record, picked):
                    return picked
            if monotonic() >= deadline:
                raise timed_out()
            await asyncio.sleep(_POLL_SECONDS)
            picked = pool.pick(self._identity, self._affinity, self._tried, conduct.key)

    def _awaits_news(self, record: Record) -> bool:
        """Whether another of its calls may be just about to show that it kills replicas."""
        if record.trusted and not record.deaths:
            return False
        recently = monotonic() - ALONE_SECONDS
        dying = any((visit.replica.died_at or 0) > recently for visit in record.running)
        return dying or record.doubts > 0

    def _home(self, record: Record) -> Replica | None:
        """Where the request is running, if this call has to join it there."""
        conduct, home = self._conduct, None
        if record.deaths and record.running:
            home = next(reversed(record.running)).replica
        elif conduct.running and self._pool.is_large and not record.trusted:
            home = conduct.home
        if home is None or home.died_at is not None or home in self._tried:
            return None
        return home if home.identity == self._identity and home in self._pool.replicas else None

    def _may_spread(self, record: Record, picked: Replica) -> bool:
        """Identical requests that arrive together give the first a moment to show what it does."""
        if record.trusted or self._conduct.running or not (record.running and self._pool.is_large):
            return True
        first = next(iter(record.running))
        survives = first.written >= SURVIVED_TOKENS or monotonic() >= first.sent + ALONE_SECONDS
        return survives or first.replica is picked

    async def _trial(self, record: Record) -> Replica:
        pool = self._pool
        candidates = partial(pool.candidates, self._identity, self._tried, self._conduct.key)
        choose = partial(pool.router.choose, affinity=self._affinity)
        record.doubts += 1
        try:
            replica = await pool.deaths.wait_for_trial(record, candidates, choose)
        finally:
            record.doubts -= 1
        record.refuse_if_barred()
        return replica
