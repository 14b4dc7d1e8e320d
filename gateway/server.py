"""Runs the gateway: the listening socket, the worker processes and the signals."""

import asyncio
import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from time import monotonic, sleep
from types import FrameType

import uvicorn
import uvloop
from prometheus_client.multiprocess import mark_process_dead

from gateway.app import Gateway
from gateway.config.settings import Settings
from gateway.core.errors import SetupError
from gateway.core.garbage import collect_rarely
from gateway.protocol import Protocol
from gateway.telemetry.logs import configure_logging

log = logging.getLogger("gateway")

Listener = Callable[[], socket.socket]  # called when a process is ready for connections

_BACKLOG = 4096
# Longer than load balancers keep an idle connection, so that it is never closed under them.
_KEEP_ALIVE_SECONDS = 75
_RESTART_SECONDS = 1
_LAST_CALL_SECONDS = 0.5


def listen(settings: Settings, reuse_port: bool = False) -> socket.socket:
    address = (settings.host.strip("[]"), settings.port)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server(
            address,
            family=family,
            backlog=_BACKLOG,
            reuse_port=reuse_port,
            dualstack_ipv6=address[0] == "::",
        )
    except (OSError, ValueError) as error:
        raise SetupError(
            f"cannot listen on {settings.host}:{settings.port} ({error}); set --host or --port"
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that stops reading
        patience = max(model.total_timeout for model in settings.served_models())
        milliseconds = int(min(patience, 86400) * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def serve(settings: Settings, listener: socket.socket) -> None:
    if os.getpid() == 1:  # as in a container, where process 1 ignores signals with no handler
        signal.signal(signal.SIGTERM, lambda sig, frame: os._exit(128 + sig))
    with suppress(ValueError, OSError):  # allow more open files: each stream takes two sockets
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        most = 2**16 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    host, port = listener.getsockname()[:2]
    bound = f"[{host}]" if ":" in host else host
    url = f"http://{'127.0.0.1' if host in ('0.0.0.0', '::') else bound}:{port}"
    app = Gateway(settings, url)  # a wrong setting shows here, before any worker starts
    log.info("Listening on http://%s:%d", bound, port)
    if settings.workers == 1:
        return _run(app, lambda: listener)
    del app
    if sys.platform != "linux":
        return _supervise(settings, listener.dup, url)
    # With one shared socket, whichever worker is awake takes a whole burst of connections, and
    # keep-alive holds them there. So each worker gets its own socket, and Linux spreads them.
    settings = settings.model_copy(update={"port": port})
    with _reserve(listener):
        return _supervise(settings, partial(listen, settings, reuse_port=True), url)


def _reserve(listener: socket.socket) -> socket.socket:
    """Replace the listener with a socket that takes no connections, but keeps its port."""
    holder, address = socket.socket(listener.family), listener.getsockname()
    listener.close()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    # SO_REUSEADDR is on for the bind, since an earlier run's closed connections may linger on the
    # port. Then it is turned off, so that no other server can bind the port in the same way.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(address)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return holder


class _Server(uvicorn.Server):
    def __init__(self, app: Gateway) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self._app = app
        self._hurry = asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:  # a second Ctrl-C does not wait
            self._hurry.set()
        self.should_exit = self._app.state.draining = True

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            overdue = monotonic() - self._app.settings.upload_timeout
            for connection in list(self.server_state.connections):
                if isinstance(connection, Protocol):
                    connection.close_if_stalled(overdue)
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
        await super().shutdown(sockets)

    def _backed_up(self) -> list[asyncio.Transport]:
        transports = (connection.transport for connection in self.server_state.connections)
        return [transport for transport in transports if transport.get_write_buffer_size()]


def _run(app: Gateway, listener: Listener) -> None:
    async def main() -> None:
        # Every async generator is closed by its reader, so the loop need not keep track of them.
        sys.set_asyncgen_hooks(firstiter=None)
        async with app.running():
            # Another worker may already have said that the gateway is ready. So this one finds
            # its models before it takes connections, or it would answer them with a 503.
            if app.settings.workers > 1:
                await app.first_contact()
            await _Server(app).serve([listener()])

    collect_rarely()
    uvloop.run(main())


def _work(settings: Settings, listener: Listener, url: str | None) -> None:
    os.setpgid(0, 0)  # so that Ctrl-C reaches a worker only once, through the supervisor
    configure_logging(settings.log_format)

    def follow_supervisor() -> None:
        if supervisor := multiprocessing.parent_process():
            supervisor.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow_supervisor, daemon=True).start()
    _run(Gateway(settings, url), listener)


def _supervise(settings: Settings, listener: Listener, url: str) -> None:
    """Keep the workers running, and pass signals on to them."""
    workers: dict[int, multiprocessing.context.SpawnProcess] = {}
    stopping = False

    def start(announce_at: str | None) -> None:
        worker = multiprocessing.get_context("spawn").Process(
            target=_work, args=(settings, listener, announce_at)
        )
        worker.start()
        workers[worker.sentinel] = worker
        if stopping:
            worker.terminate()

    def stop(sig: int, frame: FrameType | None) -> None:
        nonlocal stopping
        stopping = True
        for worker in workers.values():
            with suppress(ProcessLookupError):
                os.kill(worker.pid or os.getpid(), sig)

    try:
        folder = tempfile.TemporaryDirectory(prefix="gateway-metrics-")
    except OSError:
        raise SetupError("--workers needs a writable folder: mount /tmp, or set TMPDIR") from None
    with folder as metrics:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics
        for sig in (signal.SIGTERM, signal.SIGINT):
            signal.signal(sig, stop)
        for place in range(settings.workers):
            start(None if place else url)
        while workers:
            for sentinel in wait(list(workers)):
                assert isinstance(sentinel, int)
                worker = workers.pop(sentinel)
                worker.join()
                mark_process_dead(worker.pid, metrics)  # type: ignore[no-untyped-call]
                if not stopping:
                    log.warning("A worker ended with status %s; starting another", worker.exitcode)
                    sleep(_RESTART_SECONDS)
                    start(None)
