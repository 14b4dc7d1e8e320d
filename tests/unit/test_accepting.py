"""A server may stop accepting at any turn of the loop, also while a connection is half made."""

import asyncio
import socket

import pytest
import uvloop

from gateway.server.accepting import accept


async def stop_after(turns, listener):
    """Gives the transports that a protocol was handed."""
    transports = []

    class Noting(asyncio.Protocol):
        def connection_made(self, transport):
            transports.append(transport)

    accepting = asyncio.create_task(accept(listener, None, Noting, lambda: 1))
    for _ in range(turns):
        await asyncio.sleep(0)
    accepting.cancel()
    await asyncio.wait([accepting])
    for _ in range(5):
        await asyncio.sleep(0)
    return transports


@pytest.mark.parametrize("turns", range(2, 10))
def test_a_connection_that_was_taken_can_still_be_answered(turns):
    async def answer(listener):
        (transport,) = await stop_after(turns, listener)
        transport.write(b"503")
        transport.close()
        await asyncio.sleep(0)

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), timeout=5) as client,
    ):
        uvloop.run(answer(listener))
        assert client.recv(3) == b"503"
