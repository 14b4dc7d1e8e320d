"""Keeps a request that no replica has survived yet on one replica at a time."""

import asyncio
from functools import partial
from time import monotonic

from gateway.upstream.conduct import Conduct, Record
from gateway.upstream.deaths import ALONE_SECONDS, POLL_SECONDS
from gateway.upstream.faults import timed_out
from gateway.upstream.pool import Pool
from gateway.upstream.replica import Identity, Replica


class Placing:
    """For one call. Where `Pool.pick` looks at the replicas, this looks at the request."""

    def __init__(
        self,
        pool: Pool,
        identity: Identity,
        affinity: bytes,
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
            # Other requests' failures do not hold up one that has been answered before.
            if not (record.doubts and (record.deaths or not record.trusted)):
                if home := self._home(record):
                    if not home.is_full:
                        return home
                elif record.deaths:
                    return await self._trial(record)
                elif self._may_spread(record, picked):
                    return picked
            if monotonic() >= deadline:
                raise timed_out()
            await asyncio.sleep(POLL_SECONDS)
            picked = pool.pick(self._identity, self._affinity, self._tried, conduct.key)

    def _home(self, record: Record) -> Replica | None:
        """Where the request is running, if this call has to join it there."""
        conduct, latest, home = self._conduct, record.latest, None
        if record.deaths and latest and latest.is_running:
            home = latest.replica
        elif conduct.running and (record.deaths or (self._pool.is_large and not record.trusted)):
            home = conduct.home
        if home is None or home.died_at is not None or home in self._tried:
            return None
        return home if home.identity == self._identity and home in self._pool.replicas else None

    def _may_spread(self, record: Record, picked: Replica) -> bool:
        """Identical requests that arrive together give the first a moment to show what it does."""
        first = record.first
        if record.trusted or first is None or first.replica is picked or not first.is_running:
            return True
        if not self._pool.is_large or self._conduct.running:
            return True
        return first.written > 0 or monotonic() >= first.sent + ALONE_SECONDS

    async def _trial(self, record: Record) -> Replica:
        pool = self._pool
        candidates = partial(pool.candidates, self._identity, self._tried, self._conduct.key)
        record.doubts += 1
        try:
            replica = await pool.deaths.wait_for_trial(record, candidates, self._affinity)
        finally:
            record.doubts -= 1
        record.refuse_if_barred()
        return replica
