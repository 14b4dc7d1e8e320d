"""A number of places, shared fairly between keys.

A free place goes to the highest priority, and among equals to the key that has used the fewest
tokens. This is the virtual token counter of "Fairness in Serving Large Language Models" (2024).
"""

import asyncio
import math
from collections import OrderedDict
from time import monotonic

from msgspec import Struct

_RECENT_SECONDS = 60
_KEPT_FOR_OTHERS = 8  # one place in so many
_SMOOTHING = 0.2


class Share:
    """One key's standing."""

    __slots__ = ("called_at", "held", "priority", "used", "usual_cost", "waited_at", "waiting")

    def __init__(self) -> None:
        self.priority = self.held = 0
        self.used = self.usual_cost = self.called_at = 0.0
        self.waited_at = -math.inf
        self.waiting: OrderedDict[asyncio.Future[Place], None] = OrderedDict()


class Place(Struct):
    share: Share
    advance: float  # tokens that were charged for it before its cost was known


class FairQueue:
    def __init__(self, size: int) -> None:
        self.size = size
        self.held = self.waiting = 0
        self._shares: dict[str, Share] = {}
        self._contenders: dict[Share, None] = {}  # the shares that wait
        self._latest = self._before_latest = Share()  # the last two keys that called
        self._latest_usual_cost = 1.0  # for a key that has none of its own yet

    def arrive(self, key_name: str, priority: int) -> Share:
        share, now = self._shares.get(key_name), monotonic()
        if share is None:
            share = self._shares[key_name] = Share()
        if now - share.called_at > _RECENT_SECONDS and not (share.held or share.waiting):
            share.used = 0
        share.priority, share.called_at = priority, now
        if share is not self._latest:
            self._before_latest, self._latest = self._latest, share
        return share

    def is_shared(self, key_name: str) -> bool:
        """Whether another key has called in the last minute."""
        return self._has_rival(self._shares.get(key_name))

    def take(self, share: Share) -> Place | None:
        """A place, if the key can have one at once."""
        if self._contenders:
            self.hand_out()
        return self._give(share) if self.held < self.size and self._may_grow(share) else None

    async def wait(self, share: Share) -> Place:
        if not share.waiting:
            self._level(share)
            self._contenders[share] = None
        turn: asyncio.Future[Place] = asyncio.get_running_loop().create_future()
        share.waiting[turn] = None
        self.waiting += 1
        try:
            return await turn
        except asyncio.CancelledError:
            if turn in share.waiting:
                self._forget(share, turn)
            elif not (turn.cancelled() or turn.exception()):  # its place came just too late
                self.leave(turn.result(), 0)
            raise
        finally:
            del turn  # it may hold an error, whose traceback holds this frame

    def leave(self, place: Place, tokens: int, finished: bool = True) -> None:
        """An unfinished answer costs at least as much as usual: its backend may not have told."""
        share = place.share
        share.held -= 1
        self.held -= 1
        if finished and tokens:
            usual = share.usual_cost or tokens
            self._latest_usual_cost = share.usual_cost = usual + _SMOOTHING * (tokens - usual)
        if finished or tokens > place.advance:
            share.used += tokens - place.advance
        if self._contenders:
            self.hand_out()

    def resize(self, size: int) -> None:
        """Those who hold a place keep it."""
        self.size = size
        self.hand_out()

    def hand_out(self) -> None:
        while self.held < self.size:
            share = min(filter(self._may_grow, self._contenders), key=_rank, default=None)
            if share is None:
                return
            turn = next(iter(share.waiting))
            self._forget(share, turn)
            if not turn.cancelled():
                turn.set_result(self._give(share))

    def displace_for(self, share: Share, error: Exception) -> bool:
        """Fails the newest waiter of the key with the weakest claim, if that is another key."""

        def weakness(one: Share) -> tuple[int, int]:
            return -one.priority, len(one.waiting) + (one is share)

        weakest = max(self._contenders, key=weakness, default=share)
        if weakness(weakest) <= weakness(share):
            return False
        turn = next(reversed(weakest.waiting))
        self._forget(weakest, turn)
        if not turn.cancelled():
            turn.set_exception(error)
        return True

    def _give(self, share: Share) -> Place:
        # Without an advance, one key would get all the places that come free at the same time.
        advance = share.usual_cost or self._latest_usual_cost
        share.used += advance
        share.held += 1
        self.held += 1
        return Place(share, advance)

    def _may_grow(self, share: Share) -> bool:
        is_within_share = share.held < self.size - self.size // _KEPT_FOR_OTHERS
        return is_within_share or not self._has_rival(share)

    def _has_rival(self, share: Share | None) -> bool:
        other = self._before_latest if share is self._latest else self._latest
        return bool(other.called_at) and monotonic() - other.called_at <= _RECENT_SECONDS

    def _level(self, share: Share) -> None:
        """What a key used, or left unused, while it did not wait counts for a few answers at most.

        Otherwise a key that had been idle, or alone, would starve the others or be starved.
        """
        if rivals := [one for one in self._contenders if one.priority == share.priority]:
            first = min(rivals, key=_rank)
            answer = first.usual_cost or self._latest_usual_cost
            # Its callers may only be between two requests, or waiting at another gateway.
            competes = share.held or monotonic() - share.waited_at < _RECENT_SECONDS
            credit = answer * (1 + 2 * self.size if competes else 1)
            share.used = min(max(share.used, first.used - credit), first.used + answer)

    def _forget(self, share: Share, turn: "asyncio.Future[Place]") -> None:
        del share.waiting[turn]
        self.waiting -= 1
        if not share.waiting:
            del self._contenders[share]
            share.waited_at = monotonic()


def _rank(share: Share) -> tuple[int, float, int]:
    return -share.priority, share.used, share.held
