"""The process that keeps several workers running, and passes signals and settings on to them."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Collection
from contextlib import suppress
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any

from prometheus_client.multiprocess import mark_process_dead

from gateway.core.errors import SetupError
from gateway.core.request import Json
from gateway.resources.cancelling import cancel_for_good
from gateway.server.channel import Channel
from gateway.server.listening import Listener
from gateway.server.reloading import Reloader
from gateway.server.source import Version
from gateway.server.worker import work

log = logging.getLogger("gateway")

_FIRST_PAUSE, _LONGEST_PAUSE = 1, 30  # seconds before a worker is replaced
_STEADY_SECONDS = 30  # a worker that lived so long did not die of starting
_VERDICT_SECONDS = 300  # new settings may name a tokenizer that has to be downloaded
_STRAGGLER_SECONDS = 5
_STATUS_SECONDS = 2


def supervise(reloader: Reloader, listener: Listener, url: str) -> None:
    try:
        folder = tempfile.TemporaryDirectory(prefix="gateway-metrics-")
    except OSError:
        raise SetupError("--workers needs a writable folder: mount /tmp, or set TMPDIR") from None
    with folder as metrics:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics
        asyncio.run(_Supervisor(reloader.version, listener).run(reloader, url))


class _Supervisor:
    def __init__(self, version: Version, listener: Listener) -> None:
        self._version = version
        self._outcome: Json | None = None  # of the last reload
        self._listener = listener
        self._workers: dict[BaseProcess, Channel] = {}
        self._stopping = asyncio.Event()
        self._hurried = asyncio.Event()

    async def run(self, reloader: Reloader, url: str) -> None:
        for sig in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(sig, self._stop, sig)
        async with asyncio.TaskGroup() as tasks:
            for place in range(self._version.settings.workers):
                tasks.create_task(self._keep_one(None if place else url))
            reloading = tasks.create_task(reloader.run(self))
            await self._stopping.wait()
            cancel_for_good(reloading)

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
        ours, theirs = socket.socketpair()
        with theirs:
            channel = await Channel.over(ours)
            worker = multiprocessing.get_context("spawn").Process(
                target=work, args=(theirs, self._listener, announce_at)
            )
            _start_deaf_to_sighup(worker)
        self._workers[worker] = channel
        if self._stopping.is_set():
            worker.terminate()
        channel.send((self._version, self._outcome))
        await asyncio.gather(channel.serve({"statuses": self._statuses}), _end_of(worker))
        del self._workers[worker]
        mark_process_dead(worker.pid)  # type: ignore[no-untyped-call]
        return worker.exitcode

    async def attempt(self, version: Version) -> None:
        calls = self._call_all("attempt", version)
        waiting, give_up = set(calls), monotonic() + _VERDICT_SECONDS
        while waiting and not _results(calls):  # a worker that ends gives no verdict
            if monotonic() >= give_up:
                raise SetupError(f"no worker had loaded them after {_VERDICT_SECONDS} seconds")
            _, waiting = await asyncio.wait(waiting, timeout=1, return_when=asyncio.FIRST_COMPLETED)
        for verdict in await _within(_STRAGGLER_SECONDS, calls, self._hurried):
            if isinstance(verdict, SetupError):
                raise verdict

    async def hurry(self) -> None:
        self._hurried.set()
        self._call_all("hurry")

    async def settle(self, version: Version, outcome: Json | None) -> None:
        """This also brings round a worker that judged otherwise, or that started meanwhile."""
        self._version, self._outcome = version, outcome or self._outcome
        calls = [
            channel.call("settle", version, outcome, place == 0)  # the workers' counts are summed
            for place, channel in enumerate(self._workers.values())
        ]
        await _within(_STRAGGLER_SECONDS, calls, self._hurried)
        self._hurried.clear()

    async def _statuses(self) -> list[Json]:
        return await _within(_STATUS_SECONDS, self._call_all("status"))

    def _call_all(self, name: str, *arguments: object) -> list["asyncio.Future[Any]"]:
        for worker, channel in self._workers.items():
            if channel.is_backed_up:
                worker.kill()
        return [channel.call(name, *arguments) for channel in self._workers.values()]


def _results(calls: Collection["asyncio.Future[Any]"]) -> list[Any]:
    return [call.result() for call in calls if call.done() and not call.cancelled()]


async def _within(
    seconds: float, calls: Collection["asyncio.Future[Any]"], hurry: asyncio.Event | None = None
) -> list[Any]:
    """The results that come in time. A worker that is late is left to catch up by itself."""
    give_up = monotonic() + seconds
    while waiting := [call for call in calls if not call.done()]:
        await asyncio.wait(waiting, timeout=0.1)
        if monotonic() >= give_up or (hurry and hurry.is_set()):
            break
    for call in calls:
        call.cancel()
    return _results(calls)


def _start_deaf_to_sighup(worker: BaseProcess) -> None:
    """`pkill -HUP` reaches the workers too. They inherit the mask, so it holds from their start."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        worker.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


async def _end_of(process: BaseProcess) -> None:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(process.sentinel, ended.set)
    await ended.wait()
    loop.remove_reader(process.sentinel)
    process.join()
