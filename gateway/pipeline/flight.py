"""One generation that several identical requests read at once."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from itertools import pairwise

from gateway.core.errors import GatewayError
from gateway.core.events import Delta, Deltas, Shortcut, compact, fold
from gateway.core.garbage import detached
from gateway.core.messages import Text
from gateway.core.usage import UsageMeter
from gateway.resources.memory import Holding

_FOLD_EVERY = 32  # deltas; folded, an answer takes a fraction of the memory
_TOKEN_BYTES = 150
_LEFT_BEHIND = (
    "This stream fell too far behind an identical request whose answer it shared. "
    "Read it faster, or send x-use-cache: 0."
)


class Reader:
    __slots__ = ("dropped", "position", "shortcut", "waiter")

    def __init__(self, shortcut: Shortcut | None) -> None:
        self.shortcut = shortcut
        self.position = 0
        self.dropped = False
        self.waiter: asyncio.Future[None] | None = None


class Flight:
    """Runs at its fastest reader's pace, and is cancelled when its last reader leaves.

    Once it holds `max_bytes`, it takes no new reader, is not stored, and keeps only what its
    readers have yet to read. One that falls that far behind is dropped, so as not to hold the rest.
    """

    def __init__(self, streamed: bool, max_bytes: int, meter: UsageMeter, holding: Holding) -> None:
        """`holding` is its first request's. It lasts while the flight runs or has any reader."""
        self._holding = holding
        self.streamed = streamed
        self.meter = meter
        self.open = True
        self._room = self._max_bytes = max_bytes
        self._log: list[Delta] = []
        self._passed: list[str] = []  # text that took the shortcut, and is not yet in the log
        self._fold_at = _FOLD_EVERY
        self._readers: list[Reader] = []
        self._ended = False
        self._error: Exception | None = None
        self._task: asyncio.Task[None] | None = None
        self._demand: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

    def start(
        self, source: Deltas, store: Callable[[list[Delta]], Awaitable[None]]
    ) -> asyncio.Task[None]:
        """The caller must call `land` when the task is done."""
        self._task = self._loop.create_task(self._pump(source, store))
        self._holding.share()
        return self._task

    def land(self) -> None:
        self._holding.release()

    def pass_on(self, text: str) -> bool:
        """The source's shortcut. It is open while there is one reader, who waits for more."""
        if len(self._readers) != 1 or self._room < 0:
            return False
        reader = self._readers[0]
        if reader.waiter is None or reader.shortcut is None or not reader.shortcut(text):
            return False
        self._passed.append(text)
        self._room -= len(text)
        return True

    def _log_passed(self) -> None:
        """Before anything else is logged, or another reader comes."""
        if self._passed:
            self._log.append(Delta(0, [Text("".join(self._passed))]))
            self._passed.clear()
            for reader in self._readers:
                reader.position += 1

    async def read(self, shortcut: Shortcut | None = None) -> Deltas:
        """The whole answer, from its start, but for what `shortcut` takes."""
        self._log_passed()
        reader = Reader(shortcut)
        self._readers.append(reader)
        self._holding.share()
        try:
            while True:
                if reader.dropped:
                    raise GatewayError("overloaded", _LEFT_BEHIND, retry_after=1)
                if reader.position < len(self._log):
                    reader.position += 1
                    yield self._log[reader.position - 1]
                elif not self._ended:
                    reader.waiter = self._loop.create_future()
                    if self._demand:
                        _wake(self._demand)
                    await reader.waiter
                elif isinstance(self._error, GatewayError):
                    raise detached(self._error)
                elif self._error:
                    raise self._error
                else:
                    return
        finally:
            self._holding.release()
            if not reader.dropped:
                self._readers.remove(reader)
            _wake(self._demand)
            if self._task and not (self._readers or self._ended):
                self.open = False
                self._task.cancel()
                self._task = None  # a cancelled task keeps its frames, which keep this

    async def _pump(self, source: Deltas, store: Callable[[list[Delta]], Awaitable[None]]) -> None:
        try:
            async with aclosing(source):
                async for delta in source:
                    self._log_passed()
                    if len(self._log) >= self._fold_at or self._room < 0:
                        await self._make_room()
                    self._log.append(delta)
                    self._room -= _size(delta)
                    self._wake_readers()
        except GatewayError as error:  # raised again by each reader
            self._error = detached(error)
        except Exception as bug:  # its frames are logged
            self._error = bug
        self._ended = True
        self._wake_readers()
        if self._error is None and self.open and self._room >= 0:
            choices = fold(self._log)
            if all(choice.finish and choice.finish.cacheable for choice in choices):
                await store(choices)
        self.open = False

    def _wake_readers(self) -> None:
        for reader in self._readers:
            if (waiter := reader.waiter) is not None:
                reader.waiter = None
                if not waiter.done():
                    waiter.set_result(None)

    async def _make_room(self) -> None:
        """Wait for the fastest reader, then shrink the log."""
        self.open = self.open and self._room >= 0
        while not any(reader.position == len(self._log) for reader in self._readers):
            self._demand = self._loop.create_future()
            await self._demand
        self._demand = None
        self._fold()
        while not self.open:
            self._room = self._max_bytes - sum(map(_size, self._log))
            if self._room >= 0:
                break
            slowest = min(self._readers, key=lambda reader: reader.position)
            slowest.dropped = True
            self._readers.remove(slowest)
            self._fold()
        self._fold_at = 2 * len(self._log) + _FOLD_EVERY

    def _fold(self) -> None:
        """Fold what lies between readers. What all have read is kept only for those yet to come."""
        places = {reader.position for reader in self._readers} | ({0} if self.open else set())
        log: list[Delta] = []
        moved = {min(places): 0}
        for start, end in pairwise(sorted(places)):
            log += compact(self._log[start:end])
            moved[end] = len(log)
        self._log = log
        for reader in self._readers:
            reader.position = moved[reader.position]


def _size(delta: Delta) -> int:
    size = len(delta.echo)
    for part in delta.parts:
        size += len(part.text)
    if delta.tokens or delta.prefill:
        size += sum(_TOKEN_BYTES * (1 + len(one.top)) for one in (*delta.tokens, *delta.prefill))
    return size


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
