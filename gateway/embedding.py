"""The gateway inside someone else's ASGI server or application."""

import asyncio
import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from starlette.types import Receive, Scope, Send

from gateway.app import Gateway
from gateway.config.sources import settings_from
from gateway.local import with_local_engine


class EmbeddedGateway:
    """Starts with the server's lifespan, or else with its first request.

    A mounted application is never sent a lifespan. A test client may also give each request an
    event loop of its own, so the gateway starts again whenever its last loop has ended.
    """

    def __init__(self, config: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        with ExitStack() as stack:
            settings = stack.enter_context(with_local_engine(settings_from(config, os.environ)))
            self.gateway = Gateway(settings)
            weakref.finalize(self, stack.pop_all().close)
        self._runner: asyncio.Task[None] | None = None
        self._started = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._start()
            await self.gateway(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            raise ValueError(f"the gateway does not serve {scope['type']!r}")

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        await self._start()
        await send({"type": "lifespan.startup.complete"})
        try:
            await receive()
        finally:
            await self._stop()
        await send({"type": "lifespan.shutdown.complete"})

    async def _start(self) -> None:
        runner = self._runner
        if runner is None or runner.done() or runner.get_loop().is_closed():
            self._started = asyncio.Event()
            self._runner = asyncio.create_task(_run(self.gateway, self._started))
        await self._started.wait()

    async def _stop(self) -> None:
        if self._runner is not None:
            self._runner.cancel()
            await asyncio.wait([self._runner])


async def _run(gateway: Gateway, started: asyncio.Event) -> None:
    try:
        async with gateway.running():
            await gateway.first_contact()
            started.set()
            await asyncio.Future()  # until cancelled
    finally:
        started.set()  # requests must not wait for a start that failed
