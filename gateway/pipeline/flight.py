"""One generation that several identical requests read at once."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from copy import copy

from gateway.core.errors import GatewayError
from gateway.core.events import Delta, Deltas, fold

_FOLD_EVERY = 32  # deltas; folded, an answer takes a fraction of the memory
_TOKEN_BYTES = 150


class Reader:
    __slots__ = ("position", "waiter")

    def __init__(self) -> None:
        self.position = 0
        self.waiter: asyncio.Future[None] | None = None


class Flight:
    """Runs at its fastest reader's pace, and is cancelled when its last reader leaves.

    Once it holds `max_bytes`, it takes no new reader, is not stored, and keeps only what its
    slowest reader has yet to read.
    """

    def __init__(self, streamed: bool, max_bytes: int) -> None:
        self.streamed = streamed
        self.open = True
        self._room = max_bytes
        self._log: list[Delta] = []
        self._fold_at = _FOLD_EVERY
        self._readers: list[Reader] = []
        self._ended = False
        self._error: Exception | None = None
        self._demand: asyncio.Future[None] | None = None

    def start(
        self, source: Deltas, store: Callable[[list[Delta]], Awaitable[None]]
    ) -> asyncio.Task[None]:
        self._task = asyncio.create_task(self._pump(source, store))
        return self._task

    async def read(self) -> Deltas:
        """The whole answer, from its start."""
        reader = Reader()
        self._readers.append(reader)
        try:
            while True:
                if reader.position < len(self._log):
                    reader.position += 1
                    yield self._log[reader.position - 1]
                elif isinstance(self._error, GatewayError):
                    raise copy(self._error)  # each raise would add to a shared traceback
                elif self._error:
                    raise self._error
                elif self._ended:
                    return
                else:
                    reader.waiter = asyncio.get_running_loop().create_future()
                    _wake(self._demand)
                    await reader.waiter
        finally:
            self._readers.remove(reader)
            _wake(self._demand)
            if not (self._readers or self._ended):
                self.open = False
                self._task.cancel()

    async def _pump(self, source: Deltas, store: Callable[[list[Delta]], Awaitable[None]]) -> None:
        try:
            async with aclosing(source):
                async for delta in source:
                    if len(self._log) >= self._fold_at or self._room < 0:
                        await self._make_room()
                    self._log.append(delta)
                    self._room -= len(delta.text) + len(delta.echo)
                    for token in (*delta.tokens, *delta.prefill):
                        self._room -= _TOKEN_BYTES * (1 + len(token.top))
                    self._wake_readers()
        except Exception as error:  # raised again by each reader
            self._error = error
        self._ended = True
        self._wake_readers()
        if self._error is None and self._room >= 0:
            choices = fold(self._log)
            if all(choice.finish and choice.finish.cacheable for choice in choices):
                await store(choices)
        self.open = False

    def _wake_readers(self) -> None:
        for reader in self._readers:
            if reader.waiter is not None:
                _wake(reader.waiter)
                reader.waiter = None

    async def _make_room(self) -> None:
        """Wait for the readers to catch up, then fold or drop what all of them have read."""
        self.open = self.open and self._room >= 0
        enough = any if self.open else all
        while not enough(reader.position == len(self._log) for reader in self._readers):
            self._demand = asyncio.get_running_loop().create_future()
            await self._demand
        self._demand = None
        read = min((reader.position for reader in self._readers), default=0)
        kept = fold(self._log[:read]) if self.open else []
        self._log[:read] = kept
        for reader in self._readers:
            reader.position -= read - len(kept)
        self._fold_at = len(self._log) + _FOLD_EVERY


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
