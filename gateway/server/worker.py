"""A process that serves requests: uvicorn around a `Gateway`."""

import asyncio
import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Coroutine
from functools import partial
from time import monotonic
from types import FrameType

import uvicorn
import uvloop

from gateway.api.status import own_status
from gateway.app import Gateway
from gateway.core.errors import SetupError
from gateway.core.garbage import collect_rarely
from gateway.core.request import Json
from gateway.protocol import Protocol
from gateway.resources.cancelling import cancel_for_good
from gateway.resources.crowd import Crowd
from gateway.resources.process import tune_process
from gateway.server.accepting import accept
from gateway.server.channel import Channel
from gateway.server.listening import BACKLOG, Listener, set_patience
from gateway.server.reloading import Reloader
from gateway.server.source import Version
from gateway.server.tls import Certificate
from gateway.telemetry.logs import configure_logging
from gateway.telemetry.outlet import STDERR

log = logging.getLogger("gateway")

_LAST_CALL_SECONDS = 0.5
_EXIT_SECONDS = 20  # after the last request, for all that is left to end
_SUPERVISOR_SECONDS = 3
_HTTPS_FILES = 4096  # half of them may be idle connections, which cost far more with TLS


class _Server(uvicorn.Server):
    def __init__(self, app: Gateway, certificate: Certificate | None) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._crowd = Crowd(open_files=min(files, _HTTPS_FILES) if certificate else files)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self._app = app
        self._certificate = certificate
        self._accepting: asyncio.Task[None] | None = None
        self._hurry = asyncio.Event()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        await super().startup([])
        protocol = partial(Protocol, self._app, self.server_state, self._crowd)
        accepting = accept(
            sockets[0], self._certificate, protocol, lambda: self._app.settings.upload_timeout
        )
        self._accepting = asyncio.create_task(accepting)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:  # a second Ctrl-C does not wait
            self._hurry.set()
        self.should_exit = self._app.state.draining = True

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            for connection in list(self.server_state.connections):
                if isinstance(connection, Protocol):
                    connection.close_if_stalled(self._app.settings.upload_timeout)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        settings = self._app.settings
        grace_ends = monotonic() + settings.drain_delay + settings.drain_timeout
        await self._app.drain(self._hurry)
        # The end of a reply, or its error event, may still wait for a slow reader.
        last_call = monotonic() + _LAST_CALL_SECONDS
        while self._backed_up() and (
            monotonic() < last_call or (monotonic() < grace_ends and not self._hurry.is_set())
        ):
            await asyncio.sleep(0.02)
        for transport in self._backed_up():
            transport.abort()
        watchdog = threading.Timer(_EXIT_SECONDS, _leave_now)
        watchdog.daemon = True
        watchdog.start()
        if self._accepting:
            cancel_for_good(self._accepting)
            await asyncio.wait([self._accepting])
        await super().shutdown(sockets)

    def _backed_up(self) -> list[asyncio.Transport]:
        transports = (connection.transport for connection in self.server_state.connections)
        return [transport for transport in transports if transport.get_write_buffer_size()]


def _leave_now() -> None:
    """Every request has ended by now, so nothing is lost."""
    log.warning("Some background work did not end in %d s; exiting without it", _EXIT_SECONDS)
    STDERR.flush()
    os._exit(0)


class Worker:
    """One process's gateway, and what a reload may do to it."""

    def __init__(self, version: Version, url: str | None) -> None:
        self.app = Gateway(version.settings, url)
        self._certificate = Certificate(version.tls_identity) if version.tls_identity else None
        self._socket: socket.socket | None = None
        self._hurry = asyncio.Event()

    async def serve(self, listener: Listener, beside: Coroutine[None, None, None]) -> None:
        """Until a signal ends it. `beside` is what brings the reloads."""
        # Every async generator is closed by its reader, so the loop need not keep track of them.
        sys.set_asyncgen_hooks(firstiter=None)
        app = self.app
        async with app.running(), asyncio.TaskGroup() as tasks:
            reloads = tasks.create_task(beside)
            # Another worker may already have said that the gateway is ready. So this one finds
            # its models before it takes connections, or it would answer them with a 503.
            if app.settings.workers > 1:
                await app.first_contact()
            self._socket = listener()
            set_patience(self._socket, app.settings)
            await _Server(app, self._certificate).serve([self._socket])
            cancel_for_good(reloads)

    async def attempt(self, version: Version, force: bool = False) -> None:
        try:
            await self.app.apply(version.settings, self._hurry, force)
        except SetupError:
            raise
        except Exception as error:  # no file may end the gateway. The text might quote a secret
            raise SetupError(f"loading the models failed with {type(error).__name__}") from None

    async def hurry(self) -> None:
        self._hurry.set()
        self._hurry = asyncio.Event()

    async def settle(self, version: Version, outcome: Json | None, counts: bool = True) -> None:
        try:
            await self.attempt(version, force=True)
        except SetupError as error:  # another worker could load what this one cannot
            log.error("A worker cannot follow the settings, and makes way for another: %s", error)
            return signal.raise_signal(signal.SIGTERM)
        if self._certificate and version.tls_identity:
            self._certificate.renew(version.tls_identity)
        if self._socket:
            set_patience(self._socket, version.settings)
        if outcome and counts:
            self.app.state.metrics.reloads[outcome["result"]].inc()
        return self.note(outcome)

    def note(self, outcome: Json | None) -> None:
        if outcome:
            self.app.state.last_reload = outcome
            self.app.state.metrics.last_reload_successful.set(outcome["result"] == "applied")

    async def status(self) -> Json:
        return own_status(self.app.service)


def run_alone(worker: Worker, reloader: Reloader, listener: socket.socket) -> None:
    collect_rarely()
    uvloop.run(worker.serve(lambda: listener, reloader.run(worker)))


def work(supervisor: socket.socket, listener: Listener, url: str | None) -> None:
    """Runs as one of several. The settings come from the supervisor, never from the files."""
    tune_process()
    os.setpgid(0, 0)  # so that Ctrl-C reaches a worker only once, through the supervisor
    threading.Thread(target=_follow_supervisor, daemon=True).start()
    collect_rarely()
    try:
        uvloop.run(_work(supervisor, listener, url))
    except SetupError as error:
        log.error("A worker cannot start: %s", error)
        sys.exit(1)


async def _work(supervisor: socket.socket, listener: Listener, url: str | None) -> None:
    channel = await Channel.over(supervisor)
    version, outcome = await channel.receive()
    configure_logging(version.settings.log_format)
    worker = Worker(version, url)
    worker.note(outcome)
    del version

    async def ask_workers() -> list[Json]:
        call = channel.call("statuses")
        await asyncio.wait([call], timeout=_SUPERVISOR_SECONDS)
        call.cancel()
        return [] if call.cancelled() else call.result()

    worker.app.state.ask_workers = ask_workers
    handlers = {name: getattr(worker, name) for name in ("attempt", "hurry", "settle", "status")}
    await worker.serve(listener, channel.serve(handlers))


def _follow_supervisor() -> None:
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        os.kill(os.getpid(), signal.SIGTERM)
