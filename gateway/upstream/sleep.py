"""A backend that scales to zero. Checks would keep it awake, so they stop while it is unused."""

import asyncio
from time import monotonic
from urllib.parse import urlsplit

from gateway.config.settings import ModelOptions
from gateway.core.errors import BackendFault

_INFERENCE_ENDPOINTS = ".endpoints.huggingface.cloud"
_IDLE_INTERVALS = 10
_STARTING = ("HTTP 502", "HTTP 503")  # what a proxy says while it has nothing behind it


def scales_to_zero(url: str, options: ModelOptions) -> bool:
    if options.scale_to_zero is not None:
        return options.scale_to_zero
    return (urlsplit(url).hostname or "").endswith(_INFERENCE_ENDPOINTS)


class Sleep:
    """Stands between one replica's checks and its calls."""

    def __init__(self, options: ModelOptions) -> None:
        # Hugging Face's proxy holds a call that finds nothing running, instead of refusing it.
        self.header = b"x-scale-up-timeout: %d\r\n" % max(1, options.wake_timeout)
        self._options = options
        self._used_at = monotonic()
        self._waiting = 0
        self._resting = False
        self._fault: BackendFault | None = None
        self._called = asyncio.Event()
        self._checked = asyncio.Event()

    def note_check(self, fault: BackendFault | None) -> None:
        self._resting, self._fault = False, fault
        self._checked.set()
        self._checked.clear()

    async def rest(self, busy: bool) -> None:
        """Returns when a check is wanted: at once if it is in use, or else at its next call."""
        if busy or self._waiting:
            self._used_at = monotonic()
        elif monotonic() - self._used_at > _IDLE_INTERVALS * self._options.health_interval:
            self._resting = True
            self._called.clear()
            await self._called.wait()

    async def wake(self, deadline: float) -> None:
        """Returns once a recent check has found it running. The checks are what starts it."""
        self._used_at = monotonic()
        self._called.set()
        if not (self._resting or self._starting):
            return
        self._waiting += 1
        try:
            async with asyncio.timeout(min(self._options.wake_timeout, deadline - monotonic())):
                while self._resting or self._starting:
                    await self._checked.wait()
        except TimeoutError:
            message = "The backend did not wake in time. Try again, or raise wake_timeout."
            raise BackendFault("backend_timeout", message) from None
        finally:
            self._waiting -= 1

    @property
    def _starting(self) -> bool:
        """Any other fault, such as a wrong token, does not pass by waiting."""
        fault = self._fault
        return fault is not None and (fault.code == "backend_timeout" or fault.detail in _STARTING)
