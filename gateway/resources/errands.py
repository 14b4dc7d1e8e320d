"""Blocking calls to the outside that may never return, such as a name look-up or a download."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from time import monotonic
from typing import Generic, TypeVar

T = TypeVar("T")


class Errand(Generic[T]):
    """Runs in a thread of its own, so that it fills no pool and does not delay the exit."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.started = monotonic()
        self._outcome: Future[T] = Future()
        self._ended: asyncio.Event | None = None
        threading.Thread(target=self._run, args=(work,), name="gateway-errand", daemon=True).start()

    @property
    def done(self) -> bool:
        return self._outcome.done()

    def result(self) -> T:
        """Raises what the work raised, or `TimeoutError` if it is still running."""
        return self._outcome.result(0)

    def block(self, seconds: float) -> None:
        wait([self._outcome], seconds)

    async def wait(self, seconds: float | None) -> None:
        if self._ended is None:
            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake(outcome: Future[T]) -> None:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ended.set)

            self._ended = ended
            self._outcome.add_done_callback(wake)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ended.wait()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._outcome.set_result(work())
        except Exception as error:  # raised again by `result`
            self._outcome.set_exception(error)


class HostName:
    """A name's addresses. However many ask, and however long DNS hangs, it takes one thread."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._errand: Errand[list[str] | OSError] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    async def look_up(self, seconds: float) -> list[str]:
        """Raises `OSError`. A look-up that outlasts its callers gives its answer to the next."""
        loop = asyncio.get_running_loop()
        if self._errand is None or loop is not self._loop:
            self._errand, self._loop = Errand(self._addresses), loop
        errand = self._errand
        await errand.wait(seconds - (monotonic() - errand.started))
        if not errand.done:
            raise socket.gaierror(socket.EAI_AGAIN, "the name server does not answer")
        if self._errand is errand:
            self._errand = None
        if isinstance(found := errand.result(), OSError):
            raise type(found)(*found.args)  # each caller's own, since an error keeps its frames
        return found

    def _addresses(self) -> list[str] | OSError:
        try:
            found = socket.getaddrinfo(self.name, None, type=socket.SOCK_STREAM)
        except UnicodeError as error:
            return socket.gaierror(socket.EAI_NONAME, str(error))
        except OSError as error:
            return error.with_traceback(None)
        return list(dict.fromkeys(str(one[4][0]) for one in found))
