"""Accepts connections.

The event loop's own way takes one in each turn, so a probe would wait for seconds behind a burst.
It also puts no bound on unfinished TLS handshakes.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import NoReturn

from gateway.core.garbage import drop_frames
from gateway.server.tls import Certificate

_PER_TURN, _HANDSHAKES_PER_TURN = 128, 16
_MOST_UNFINISHED = 512  # a handshake holds about 60 KiB, and no key answers for it
_PAUSE_SECONDS = 0.1


async def accept(
    listener: socket.socket,
    certificate: Certificate | None,
    protocol: Callable[[], asyncio.Protocol],
    handshake_seconds: Callable[[], float],
) -> NoReturn:
    """Past the bound, the handshake that has taken longest is dropped. A new one always fits."""
    loop, failed = asyncio.get_running_loop(), asyncio.Event()
    unfinished: dict[asyncio.Task[None], None] = {}

    async def connect(client: socket.socket) -> None:
        context = certificate.context if certificate else None
        seconds = handshake_seconds() if certificate else None
        try:
            await loop.connect_accepted_socket(
                protocol, client, ssl=context, ssl_handshake_timeout=seconds
            )
        except (OSError, asyncio.CancelledError) as error:  # the transport has closed the socket
            drop_frames(error)

    def take_arrivals() -> None:
        try:
            for _ in range(_HANDSHAKES_PER_TURN if certificate else _PER_TURN):
                start(listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):  # nobody else is waiting
            pass
        except OSError:  # as when no file descriptor is left
            loop.remove_reader(listener)
            failed.set()

    def start(client: socket.socket) -> None:
        if certificate and len(unfinished) >= _MOST_UNFINISHED:
            oldest = next(iter(unfinished))
            del unfinished[oldest]
            oldest.cancel()
        task = asyncio.create_task(connect(client))
        unfinished[task] = None
        task.add_done_callback(lambda done: unfinished.pop(done, None))

    listener.setblocking(False)
    try:
        while True:
            loop.add_reader(listener, take_arrivals)
            await failed.wait()
            failed.clear()
            await asyncio.sleep(_PAUSE_SECONDS)
    finally:
        loop.remove_reader(listener)
        # A plain one is ready in two turns. Cancelled, it would close unknown to its protocol.
        if certificate:
            for task in unfinished:
                task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
