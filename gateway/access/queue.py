"""The bound on how many requests a model runs at once."""

import asyncio

from prometheus_client import Gauge

from gateway.config.settings import ModelOptions
from gateway.core.errors import BackendFault


class RequestQueue:
    """Runs up to `max_in_flight` requests. More wait in order, within limits, or get a 429."""

    def __init__(self, max_in_flight: int) -> None:
        self._size = max_in_flight
        self._places = asyncio.Semaphore(max_in_flight)
        self._surplus = 0  # places that a lower limit has yet to take away
        self._waiting = 0

    def resize(self, max_in_flight: int) -> None:
        """Requests that are running or waiting keep their places."""
        self._surplus += self._size - max_in_flight
        self._size = max_in_flight
        while self._surplus < 0:
            self._surplus += 1
            self._places.release()

    async def enter(self, options: ModelOptions, queued: Gauge) -> None:
        while not self._places.locked():
            await self._places.acquire()
            if not self._surplus:
                return
            self._surplus -= 1
        if self._waiting >= options.max_queue:
            raise _full()
        self._waiting += 1
        queued.inc()
        try:
            async with asyncio.timeout(options.queue_timeout):
                await self._places.acquire()
        except TimeoutError:
            raise _full() from None
        finally:
            self._waiting -= 1
            queued.dec()

    def leave(self) -> None:
        if self._surplus:
            self._surplus -= 1
        else:
            self._places.release()


def _full() -> BackendFault:
    """A fault of the model and not of the caller, so a fallback may answer instead."""
    message = "The model has too many requests in flight. Try again shortly."
    return BackendFault("overloaded", message, retry_after=1)
