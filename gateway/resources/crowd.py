"""Bounds what clients' connections hold and cost together, where no key answers for them."""

import asyncio
from collections import OrderedDict
from heapq import heappop, heappush
from itertools import count
from typing import Protocol

_MOST_BYTES = 32 * 1024 * 1024
_MOST_IDLE = 8192
_READERS_PER_TURN = 2
_SPRINT_BYTES = 2 * 1024 * 1024  # copying them takes about a millisecond
_USUAL_BYTES = 4 * 1024  # a connection may hold this much uncounted


class Member(Protocol):
    def evict(self) -> None: ...

    def read_on(self) -> None: ...


class Crowd:
    """Past a bound, the one that has held on for longest is closed. A new one always fits."""

    def __init__(self, open_files: int) -> None:
        self._most_idle = min(_MOST_IDLE, open_files // 2)  # requests need files for their backends
        self._idle: OrderedDict[Member, None] = OrderedDict()
        self._received, self._unsent = _Pile(), _Pile()
        self._readers: list[tuple[float, int, Member]] = []  # a heap
        self._arrivals = count()
        self._sprinter: Member | None = None
        self._sprint_left = 0

    def wait_to_read(self, member: Member, bytes_to_come: float) -> None:
        """Connections with much input take turns, so that they cannot fill the event loop.

        The one that is nearest its end goes first, so large uploads do not delay small ones.
        """
        if not self._readers:
            asyncio.get_running_loop().call_soon(self._let_some_read)
        heappush(self._readers, (bytes_to_come, next(self._arrivals), member))

    def may_sprint(self, member: Member, size: int) -> bool:
        """The first of a turn's readers need not wait again after so many bytes of a plain body."""
        if member is not self._sprinter:
            return False
        self._sprint_left -= size
        return self._sprint_left > 0

    def _let_some_read(self) -> None:
        readers = [heappop(self._readers) for _ in self._readers[:_READERS_PER_TURN]]
        self._sprinter, self._sprint_left = readers[0][-1], _SPRINT_BYTES
        if self._readers:
            asyncio.get_running_loop().call_soon(self._let_some_read)
        for _, _, member in readers:
            member.read_on()

    def idle(self, member: Member) -> None:
        self._idle[member] = None
        if len(self._idle) > self._most_idle:
            self._evict(next(iter(self._idle)))

    def busy(self, member: Member) -> None:
        self._idle.pop(member, None)

    def holds(self, member: Member, received: int, unsent: int) -> None:
        """They are bounded apart, so that a flood of input cannot cut off the end of a reply."""
        if received > _USUAL_BYTES or self._received.total:
            self._put(self._received, member, received)
        if unsent > _USUAL_BYTES or self._unsent.total:
            self._put(self._unsent, member, unsent)

    def _put(self, pile: "_Pile", member: Member, size: int) -> None:
        pile.put(member, size)
        while pile.total > _MOST_BYTES:
            self._evict(next(iter(pile.sizes)))

    def forget(self, member: Member) -> None:
        self.busy(member)
        self.holds(member, 0, 0)
        if member is self._sprinter:
            self._sprinter = None

    def _evict(self, member: Member) -> None:
        self.forget(member)
        member.evict()


class _Pile:
    def __init__(self) -> None:
        self.sizes: OrderedDict[Member, int] = OrderedDict()  # the oldest first
        self.total = 0

    def put(self, member: Member, size: int) -> None:
        if size <= _USUAL_BYTES:
            self.total -= self.sizes.pop(member, 0)
        else:
            self.total += size - self.sizes.get(member, 0)
            self.sizes[member] = size
