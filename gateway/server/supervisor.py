"""The process that keeps several workers running, and passes signals on to them."""

import asyncio
import logging
import multiprocessing
import os
import signal
import tempfile
from contextlib import suppress
from multiprocessing.process import BaseProcess
from time import monotonic

from prometheus_client.multiprocess import mark_process_dead

from gateway.config.settings import Settings
from gateway.core.errors import SetupError
from gateway.server.listening import Listener
from gateway.server.worker import work

log = logging.getLogger("gateway")

_FIRST_PAUSE, _LONGEST_PAUSE = 1, 30  # seconds before a worker is replaced
_STEADY_SECONDS = 30  # a worker that lived so long did not die of starting


def supervise(settings: Settings, listener: Listener, url: str) -> None:
    try:
        folder = tempfile.TemporaryDirectory(prefix="gateway-metrics-")
    except OSError:
        raise SetupError("--workers needs a writable folder: mount /tmp, or set TMPDIR") from None
    with folder as metrics:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics
        asyncio.run(_Supervisor(settings, listener).run(url))


class _Supervisor:
    def __init__(self, settings: Settings, listener: Listener) -> None:
        self._settings = settings
        self._listener = listener
        self._workers: set[BaseProcess] = set()
        self._stopping = asyncio.Event()

    async def run(self, url: str) -> None:
        for sig in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(sig, self._stop, sig)
        places = range(self._settings.workers)
        await asyncio.gather(*(self._keep_one(None if place else url) for place in places))

    def _stop(self, sig: int) -> None:
        self._stopping.set()
        for worker in self._workers:
            with suppress(ProcessLookupError):
                os.kill(worker.pid or os.getpid(), sig)

    async def _keep_one(self, announce_at: str | None) -> None:
        """Replaces a worker whenever it ends, and waits longer each time that it ends early."""
        pause = 0
        while not self._stopping.is_set():
            started = monotonic()
            try:
                ending = f"ended with status {await self._run_one(announce_at)}"
            except OSError as error:
                ending = f"could not be started ({error.strerror})"
            if self._stopping.is_set():
                return
            steady = monotonic() - started >= _STEADY_SECONDS
            pause = _FIRST_PAUSE if steady or not pause else min(2 * pause, _LONGEST_PAUSE)
            log.warning("A worker %s; starting another in %d s", ending, pause)
            announce_at = None
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)

    async def _run_one(self, announce_at: str | None) -> int | None:
        worker = multiprocessing.get_context("spawn").Process(
            target=work, args=(self._settings, self._listener, announce_at)
        )
        worker.start()
        self._workers.add(worker)
        await _end_of(worker)
        self._workers.remove(worker)
        mark_process_dead(worker.pid)  # type: ignore[no-untyped-call]
        return worker.exitcode


async def _end_of(process: BaseProcess) -> None:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(process.sentinel, ended.set)
    await ended.wait()
    loop.remove_reader(process.sentinel)
    process.join()
