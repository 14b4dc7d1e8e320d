"""The one cache of everything that is made from formats, bounded by bytes."""

import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, TypeVarTuple

from gateway.grammar.regex import Chars, Choice, Refusal, Repeat, Sequence
from gateway.grammar.work import Meter, spend_once

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

MAX_BYTES = 56 << 20
_ENTRY_BYTES = 400


class Weighed:
    """A result that knows its own size, since a library holds much of it."""

    held_bytes: int
    shared: Iterable["Weighed"] = ()  # what it keeps alive, and other results may too


@dataclass(frozen=True, slots=True)
class _Entry:
    value: Any
    refusal: str | None
    steps: int
    size: int
    shared: Iterable[Weighed]


class Memory:
    """It evicts at random. Evicting the oldest would make every look-up a miss as soon as a
    repeated request needs a little more than fits.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: dict[Hashable, _Entry] = {}
        self._keys: list[Hashable] = []
        self._random = random.Random(0)
        self._holders: dict[Weighed, int] = {}
        self._lock = threading.Lock()
        self.held_bytes = 0

    def get(self, key: Hashable) -> _Entry | None:
        return self._entries.get(key)

    def put(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            if self._entries.setdefault(key, entry) is entry:
                self._keys.append(key)
                self._count(entry, 1)
                self._shrink(self._limit)

    def grow(self, part: Weighed, more: int) -> None:
        """A shared part has become larger."""
        with self._lock:
            part.held_bytes += more
            self.held_bytes += more if part in self._holders else 0
            self._shrink(self._limit)

    def clear(self) -> None:
        with self._lock:
            self._shrink(0)

    def _shrink(self, limit: int) -> None:
        while self.held_bytes > limit:
            place = self._random.randrange(len(self._keys))
            self._keys[place], self._keys[-1] = self._keys[-1], self._keys[place]
            self._count(self._entries.pop(self._keys.pop()), -1)

    def _count(self, entry: _Entry, sign: int) -> None:
        self.held_bytes += sign * entry.size
        for part in entry.shared:
            before = self._holders.pop(part, 0)
            if after := before + sign:
                self._holders[part] = after
            if not before or not after:
                self.held_bytes += sign * part.held_bytes


MEMORY = Memory(MAX_BYTES)


def remembered(function: Callable[[*Arguments], T]) -> Callable[[*Arguments], T]:
    """Keeps results and refusals. The function must bound its own work.

    Its steps count for the caller whether or not they were taken now, so a verdict is the same
    with a warm cache as with a cold one.
    """

    def make(*arguments: *Arguments) -> _Entry:
        value, refusal = None, None
        with Meter() as meter:
            try:
                value = function(*arguments)
            except Refusal as error:
                refusal = str(error)
        size = _ENTRY_BYTES + weight((arguments, value, refusal))
        return _Entry(value, refusal, meter.spent, size, getattr(value, "shared", ()))

    def recall(*arguments: *Arguments) -> T:
        key = function, arguments
        if (entry := MEMORY.get(key)) is None:
            MEMORY.put(key, entry := make(*arguments))
        spend_once(key, entry.steps)
        if entry.refusal is not None:
            raise Refusal(entry.refusal)
        return entry.value  # type: ignore[no-any-return]

    return wraps(function)(recall)


def weight(value: Any) -> int:
    """The bytes of JSON, of a regex tree, or of tuples of those."""
    total, pending, seen = 0, [value], set()
    while pending:
        if id(one := pending.pop()) in seen:
            continue
        seen.add(id(one))
        total += sys.getsizeof(one)
        if isinstance(one, dict):
            pending += (*one, *one.values())
        elif isinstance(one, list | tuple | frozenset):
            pending += one
        elif isinstance(one, Sequence | Choice):
            pending.append(one.parts)
        elif isinstance(one, Repeat):
            pending.append(one.part)
        elif isinstance(one, Chars):
            total += 50 + 120 * len(one.ranges)
        elif isinstance(one, Weighed):
            total += one.held_bytes
    return total
