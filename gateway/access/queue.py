"""Bounds on the work that a model's backends are given."""

import asyncio

from gateway import telemetry
from gateway.config.settings import ModelOptions
from gateway.core.errors import GatewayError


class Admission:
    """So many requests in flight, then a bounded wait in order of arrival, then 429."""

    def __init__(self, options: ModelOptions) -> None:
        self.queued = 0
        self._options = options
        self._slots = asyncio.Semaphore(options.max_in_flight)

    async def enter(self, model: str) -> None:
        if not self._slots.locked():
            await self._slots.acquire()
            return
        if self.queued < self._options.max_queue:
            self.queued += 1
            gauge = telemetry.queued.labels(model)
            gauge.inc()
            try:
                async with asyncio.timeout(self._options.queue_timeout):
                    await self._slots.acquire()
                return
            except TimeoutError:
                pass
            finally:
                self.queued -= 1
                gauge.dec()
        message = "The model has too many requests in flight. Try again shortly."
        raise GatewayError("overloaded", message, retry_after=1)

    def leave(self) -> None:
        self._slots.release()


class RetryBudget:
    """Lets retries add a fifth to the load on struggling backends, after a first burst."""

    BURST = 20.0
    PER_CALL = 0.2

    def __init__(self) -> None:
        self._balance = self.BURST

    def earn(self) -> None:
        self._balance = min(self.BURST, self._balance + self.PER_CALL)

    def spend(self) -> bool:
        if self._balance < 1:
            return False
        self._balance -= 1
        return True
