"""Work that is too heavy for the event loop: it runs in threads, which the keys share fairly."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TypeVar, TypeVarTuple

from gateway.core.checkpoint import Abandoned, run_until
from gateway.core.garbage import drop_frames
from gateway.resources.turnstile import Turnstile

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Python runs one thread at a time, so each busy thread delays the event loop a little more.
_THREADS_PER_KEY = 2
_THREADS = 16


class Lane:
    """One key's share of the threads. Its other work waits here, and delays no other key."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self.turnstile = Turnstile()  # for its work that stays on the event loop
        self._threads = threads
        self._turns = asyncio.Semaphore(_THREADS_PER_KEY)

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        await self._turns.acquire()
        abandoned = threading.Event()
        result = asyncio.get_running_loop().run_in_executor(
            self._threads, copy_context().run, run_until, abandoned, partial(work, *arguments)
        )
        result.add_done_callback(self._end_turn)  # the turn lasts as long as the thread is busy
        try:
            return await asyncio.shield(result)
        finally:
            abandoned.set()
            del result  # it may hold an error, whose traceback holds this frame

    def _end_turn(self, result: "asyncio.Future[T]") -> None:
        self._turns.release()
        if isinstance(error := result.exception(), Abandoned):
            drop_frames(error)


class Workshop:
    """One gateway's threads for requests. Its other work has asyncio's own."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "gateway-work")
        self._lanes: dict[str | None, Lane] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def lane(self, key_name: str | None) -> Lane:
        """None is for probes."""
        if self._loop is not (loop := asyncio.get_running_loop()):  # as under a test client
            self._loop, self._lanes = loop, {}
        if key_name not in self._lanes:
            self._lanes[key_name] = Lane(self._threads)
        return self._lanes[key_name]


current_lane: ContextVar[Lane | None] = ContextVar("lane", default=None)


async def in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Runs a request's work in its key's lane. Once cancelled, it ends at its next `checkpoint`."""
    if lane := current_lane.get():
        return await lane.run(work, *arguments)
    return await asyncio.to_thread(work, *arguments)
