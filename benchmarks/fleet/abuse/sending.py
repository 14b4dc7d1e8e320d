"""Ways to send a request badly. Each does one round, and gives the replies that it saw."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import perf_counter

from benchmarks.client import Client, Reply
from benchmarks.fleet.abuse.bodies import Body

ABUSER, LIMITED = "sk-abuser", "sk-limited"

Round = Callable[[int], Awaitable[list[Reply]]]  # it is given the gateway's port

_LINGER_SECONDS = 2


@dataclass(frozen=True)
class Abuse:
    play: Round
    statuses: frozenset[int]  # those that it may get when it is sent alone


def abuse(play: Round, *statuses: int) -> Abuse:
    return Abuse(play, frozenset(statuses))


def at_once(path: str, body: Body, count: int = 1, key: str = ABUSER) -> Round:
    async def play(port: int) -> list[Reply]:
        bodies = [body() for _ in range(count)]
        with Client(port, key) as client:
            return await asyncio.gather(*(client.send(path, one) for one in bodies))

    return play


def abandoned(path: str, body: Body, count: int, key: str = ABUSER) -> Round:
    async def play(port: int) -> list[Reply]:
        with suppress(TimeoutError):
            return await asyncio.wait_for(at_once(path, body, count, key)(port), 0.5)
        return []

    return play


def message(path: str, body: bytes, unsent: int = 0) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nauthorization: Bearer {ABUSER}\r\n"
    return f"{head}content-length: {len(body) + unsent}\r\n\r\n".encode() + body


def unread(data: Body, count: int = 1, linger: float = _LINGER_SECONDS, far: bool = True) -> Round:
    """Each connection sends what it can, reads no more than a status, and stays for a while."""

    async def play(port: int) -> list[Reply]:
        loop, sent, replies = asyncio.get_running_loop(), data(), []

        async def read_status(connection: socket.socket) -> None:
            started = perf_counter()
            if status := (await loop.sock_recv(connection, 12))[9:]:
                replies.append(Reply(started, perf_counter() - started, int(status)))

        async def stay(connection: socket.socket) -> None:
            await loop.sock_connect(connection, ("127.0.0.1", port))
            with suppress(ConnectionError, TimeoutError):
                async with asyncio.timeout(linger):
                    await asyncio.gather(_send(connection, sent), read_status(connection))
                    await asyncio.Future()

        with ExitStack() as stack:
            await asyncio.gather(*(stay(stack.enter_context(_socket(far))) for _ in range(count)))
        return replies

    return play


async def _send(connection: socket.socket, data: bytes) -> None:
    """In pieces, or one connection would keep the others' statuses from being read."""
    view = memoryview(data)
    for start in range(0, len(data), 2**18):
        await asyncio.get_running_loop().sock_sendall(connection, view[start : start + 2**18])
        await asyncio.sleep(0)


def _socket(far: bool) -> socket.socket:
    """A far one has the small buffers of a real network. Loopback's would swallow megabytes."""
    connection = socket.socket()
    connection.setblocking(False)
    if far:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 * 1024)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
    return connection
