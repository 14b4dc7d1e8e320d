"""A process that serves requests: uvicorn around a `Gateway`."""

import asyncio
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
from functools import partial
from time import monotonic
from types import FrameType
from typing import cast

import uvicorn
import uvloop

from gateway.app import Gateway
from gateway.config.settings import Settings
from gateway.core.garbage import collect_rarely
from gateway.protocol import Protocol
from gateway.resources.crowd import Crowd
from gateway.server.listening import BACKLOG, Listener
from gateway.telemetry.logs import configure_logging

# Longer than load balancers keep an idle connection, so that it is never closed under them.
_KEEP_ALIVE_SECONDS = 75
_LAST_CALL_SECONDS = 0.5


class _Server(uvicorn.Server):
    def __init__(self, app: Gateway) -> None:
        crowd = Crowd(open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=cast(type[Protocol], partial(Protocol, crowd)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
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


def run(app: Gateway, listener: Listener) -> None:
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


def work(settings: Settings, listener: Listener, url: str | None) -> None:
    os.setpgid(0, 0)  # so that Ctrl-C reaches a worker only once, through the supervisor
    configure_logging(settings.log_format)

    def follow_supervisor() -> None:
        if supervisor := multiprocessing.parent_process():
            supervisor.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow_supervisor, daemon=True).start()
    run(Gateway(settings, url), listener)
