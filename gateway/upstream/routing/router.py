"""Weighs what a replica's cache would save against its load. docs/routing.md has the reasons."""

import heapq
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from time import monotonic

from gateway.upstream.conduct import Visit
from gateway.upstream.replica import Replica
from gateway.upstream.routing.affinity import Affinity
from gateway.upstream.routing.ledger import Booking, Ledger

# Costs are in prompt tokens that wait to be read.
_ANSWER_COST = 200  # a running answer
_MISS_COST = 3.0  # a token read again also delays the calls after it, and evicts another
_WAKE_COST = 0.3  # only for a prompt that no replica has, which can go anywhere
_HEARSAY = 0.9  # the worth of a prefix that should be on a replica, against one that was sent there
# One without a whole block is not remembered. Its home may run one answer more than the others.
_SHORT_PROMPT = 2 * _ANSWER_COST / _MISS_COST
_HOT_CALLS = 3  # so many at once, at least, make a prefix hot
_HEADROOM = 4  # a hot prefix may have this many times its share of the replicas
_LEARNING_RATE = 0.02

_MOST_BLOCKS = 2**17  # remembered, over all replicas
_BLOCKS_EACH = range(256, 2**14)


class Router:
    """Of one pool."""

    def __init__(self) -> None:
        self._ledgers: dict[Replica, Ledger] = {}
        self._running: Counter[int] = Counter()  # calls, for each block of their prompts
        self._calls = 0
        self._turn = 0
        self._recurrence = 1.0  # the share of new conversations whose stem has been seen before

    def choose(
        self, replicas: Sequence[Replica], affinity: Affinity, now: float | None = None
    ) -> Replica:
        if len(replicas) == 1:
            return replicas[0]
        ledgers, now = (
            [self._ledger(replica) for replica in replicas],
            monotonic() if now is None else now,
        )
        depths = [ledger.depth(affinity.blocks) for ledger in ledgers]
        savings = self._savings(ledgers, depths, affinity)
        costs = [
            ledger.backlog(now) + _ANSWER_COST * replica.load - _MISS_COST * saving
            for replica, ledger, saving in zip(replicas, ledgers, savings, strict=True)
        ]
        if affinity.blocks and not (any(depths) or affinity.history):
            costs = [
                cost + int(_WAKE_COST * ledger.wake(now))  # so a faded one breaks no tie
                for cost, ledger in zip(costs, ledgers, strict=True)
            ]
        least, key = min(costs), affinity.conversation
        best = [place for place, cost in enumerate(costs) if cost == least]
        if key is None:
            return replicas[min(best, key=lambda place: ledgers[place].turn)]
        return replicas[max(best, key=lambda place: ledgers[place].rank(key))]

    def begin(self, visit: Visit, affinity: Affinity) -> Booking:
        """`end` must follow."""
        ledger, blocks = self._ledger(visit.replica), affinity.blocks
        if affinity.stem and not affinity.history:
            stem = blocks[affinity.stem - 1 : affinity.stem]
            seen = any(one.depth(stem) for one in self._ledgers.values())
            self._recurrence += _LEARNING_RATE * (seen - self._recurrence)
        self._calls += 1
        self._running.update(blocks)
        self._turn = ledger.turn = self._turn + 1
        expected = ledger.cached(affinity, ledger.depth(blocks)) if ledger.has_cache else 0
        room = _MOST_BLOCKS // max(1, len(self._ledgers))
        room = min(max(room, _BLOCKS_EACH.start), _BLOCKS_EACH.stop)
        return ledger.open(visit, affinity, expected, room)

    def end(self, booking: Booking) -> None:
        self._calls -= 1
        running = self._running
        for block in booking.affinity.blocks:
            if count := running.pop(block) - 1:
                running[block] = count
        if (ledger := self._ledgers.get(booking.visit.replica)) is not None:
            ledger.close(booking)

    def note_death(self, replica: Replica) -> None:
        self._ledger(replica).clear()

    def forget(self, replica: Replica) -> None:
        self._ledgers.pop(replica, None)

    def _ledger(self, replica: Replica) -> Ledger:
        ledger = self._ledgers.get(replica)
        if ledger is None:
            ledger = Ledger(replica.endpoint.url)
            if not replica.endpoint.closed:  # else it has left the pool, and was forgotten
                self._ledgers[replica] = ledger
        return ledger

    def _savings(self, ledgers: list[Ledger], depths: list[int], affinity: Affinity) -> list[float]:
        """The tokens that each replica is expected to hold, or is meant to hold from now on."""
        blocks, stem = affinity.blocks, affinity.stem
        savings = [one.cached(affinity, depth) for one, depth in zip(ledgers, depths, strict=True)]

        def credit(key: int, copies: int, tokens: float) -> None:
            for home in _homes(ledgers, key, copies):
                savings[home] = max(savings[home], _HEARSAY * tokens)

        if affinity.conversation is not None and not blocks:
            credit(affinity.conversation, 1, _SHORT_PROMPT)
        if stem:
            chance = 1 if max(depths) >= stem else self._recurrence
            credit(blocks[stem - 1], 1, chance * affinity.tokens_to(stem))
        if hot := self._hot_depth(blocks, len(ledgers)):
            share = self._running[blocks[hot - 1]] / self._calls
            copies = math.ceil(_HEADROOM * share * len(ledgers))
            credit(blocks[min(hot, stem or hot) - 1], copies, affinity.tokens_to(hot))
        if affinity.conversation is not None and affinity.history > max(stem, *depths):
            # The previous turn went through another gateway, which had the same reasons.
            [home] = _homes(ledgers, affinity.conversation, 1)
            shared = affinity.tokens_to(stem)
            own = affinity.tokens_to(affinity.history) - shared
            savings[home] = max(savings[home], min(savings[home], shared) + own)
        return [saving * one.has_cache for one, saving in zip(ledgers, savings, strict=True)]

    def _hot_depth(self, blocks: Sequence[int], replicas: int) -> int:
        """Of the longest prefix whose running calls are more than one replica's share."""
        enough, running = max(_HOT_CALLS, self._calls / replicas), self._running
        return bisect_left(blocks, True, key=lambda block: running.get(block, 0) < enough)


def _homes(ledgers: list[Ledger], key: int, count: int) -> Sequence[int]:
    if count >= len(ledgers):
        return range(len(ledgers))
    ranks = [ledger.rank(key) for ledger in ledgers]
    return heapq.nlargest(count, range(len(ranks)), key=ranks.__getitem__)
