"""What this process has sent to one replica: what is probably cached there, and what waits."""

import hashlib
import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice

from msgspec import Struct

from gateway.upstream.conduct import Visit
from gateway.upstream.routing.affinity import Affinity

_PRIME = 2**61 - 1
_MOST_MISSES = 16  # in a row; the engine is then taken to have no prefix cache
_STALE = 0.25  # the chance of a prefix that is older than those that were found evicted
_TOKENS_PER_SECOND = 5000  # a guess at prefill, for a call whose first token is not seen
_WAKE_SECONDS = 0.5  # in which it fades to about a third


class Booking(Struct, eq=False):
    """One running call."""

    visit: Visit
    affinity: Affinity
    remembered: float  # tokens of its prompt that had been sent there before
    age: float  # of those, as `Ledger` counts it


class Ledger:
    """A cache evicts as it fills, not as time passes. So age is in new tokens sent since."""

    def __init__(self, url: str) -> None:
        self._seed = int.from_bytes(hashlib.sha256(url.encode()).digest()) % _PRIME
        self._blocks: dict[int, float] = {}  # the clock at each one's last use, the oldest first
        self._clock = 0.0
        self._horizon = math.inf  # the age at which the engine evicts
        self._misses = 0
        self._unread: dict[Booking, float] = {}  # with the uncached tokens of each
        self._wake, self._wake_at = 0.0, -math.inf
        self.turn = 0  # the router's count of calls, when it last sent one here

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def has_cache(self) -> bool:
        return self._misses < _MOST_MISSES

    def rank(self, key: int) -> int:
        """Rendezvous hashing: a key's home is the replica that ranks highest for it."""
        return (key + 1) * self._seed % _PRIME

    def depth(self, blocks: Sequence[int]) -> int:
        """How many of the blocks were sent here."""
        known = self._blocks
        if not blocks or blocks[0] not in known:
            return 0
        return bisect_left(blocks, True, 1, key=lambda block: block not in known)

    def cached(self, affinity: Affinity, depth: int) -> float:
        """The tokens that it can be expected to hold, of a prompt that was sent to that depth."""
        if not depth:
            return 0
        known, blocks, oldest = self._blocks, affinity.blocks, self._clock - self._horizon
        sent = affinity.tokens_to(depth)
        if known[blocks[depth - 1]] >= oldest:
            return sent
        fresh = bisect_left(blocks, True, 0, depth, key=lambda one: known.get(one, -1) < oldest)
        return _STALE * sent + (1 - _STALE) * affinity.tokens_to(fresh)

    def backlog(self, now: float) -> float:
        """Uncached prompt tokens that it has yet to read."""
        total = 0.0
        for booking, tokens in list(self._unread.items()):
            if not booking.affinity.streams:
                tokens -= (now - booking.visit.sent) * _TOKENS_PER_SECOND
            if booking.visit.written or tokens <= 0:
                del self._unread[booking]
            else:
                total += tokens
        return total

    def wake(self, now: float) -> float:
        """Uncached tokens that were sent lately. Other gateways' calls may have queued behind."""
        return self._wake * math.exp(min(0, self._wake_at - now) / _WAKE_SECONDS)

    def open(self, visit: Visit, affinity: Affinity, expected: float, room: int) -> Booking:
        """`expected` tokens are cached. At most `room` blocks are remembered."""
        known, blocks = self._blocks, affinity.blocks
        depth = self.depth(blocks)
        age = self._clock - known[blocks[depth - 1]] if depth else 0
        booking = Booking(visit, affinity, affinity.tokens_to(depth), age)
        self._unread[booking] = affinity.tokens - expected
        self._clock += affinity.tokens - expected
        self._wake, self._wake_at = self.wake(visit.sent) + affinity.tokens - expected, visit.sent
        for block in reversed(blocks):  # so a prefix is forgotten from its end
            known.pop(block, None)
            known[block] = self._clock
        if len(known) > room:
            self._blocks = dict(islice(known.items(), len(known) - room * 3 // 4, None))
        return booking

    def close(self, booking: Booking) -> None:
        self._unread.pop(booking, None)
        cached = booking.visit.cached_tokens
        if cached is None:
            return
        if cached:
            self._misses = 0
        if not booking.remembered:
            return
        if cached >= booking.remembered / 2:
            self._horizon = max(self._horizon, booking.age)
            return
        self._misses += not cached
        if booking.age < self._horizon:
            self._horizon = min(2 * booking.age, (self._horizon + booking.age) / 2)

    def clear(self) -> None:
        """The engine has died, and comes back with an empty cache."""
        self._blocks, self._horizon, self._misses = {}, math.inf, 0
