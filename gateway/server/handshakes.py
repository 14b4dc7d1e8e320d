"""Accepts HTTPS connections. The event loop's own way puts no bound on unfinished handshakes."""

import asyncio
import socket
from collections.abc import Callable
from typing import NoReturn

from gateway.core.garbage import drop_frames
from gateway.server.tls import Certificate

_MOST_AT_ONCE = 512  # each holds about 60 KiB, and no key answers for it
_PAUSE_SECONDS = 0.1


async def accept_https(
    listener: socket.socket,
    certificate: Certificate,
    protocol: Callable[[], asyncio.Protocol],
    seconds: Callable[[], float],
) -> NoReturn:
    """Past the bound, the handshake that has taken longest is dropped. A new one always fits."""
    loop = asyncio.get_running_loop()
    unfinished: dict[asyncio.Task[None], None] = {}

    async def shake_hands(client: socket.socket) -> None:
        try:
            await loop.connect_accepted_socket(
                protocol, client, ssl=certificate.context, ssl_handshake_timeout=seconds()
            )
        except (OSError, asyncio.CancelledError) as error:  # the transport has closed the socket
            drop_frames(error)

    listener.setblocking(False)
    try:
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # as when no file descriptor is left
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            if len(unfinished) >= _MOST_AT_ONCE:
                oldest = next(iter(unfinished))
                del unfinished[oldest]
                oldest.cancel()
            task = asyncio.create_task(shake_hands(client))
            unfinished[task] = None
            task.add_done_callback(lambda done: unfinished.pop(done, None))
    finally:
        for task in unfinished:
            task.cancel()
