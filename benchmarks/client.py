"""A keep-alive HTTP client that leaves the CPU to what it measures, and never resends."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Self, cast

import httptools

# Called with each piece of a reply's body, as it arrives.
Watcher = Callable[[bytes], object]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# LiteLLM will not start without a key. The others ignore it.
KEY = "sk-benchmark-on-loopback-only-5f0c1b7e9a"


class Failure(Exception):
    """A wrong answer, or a run that cannot go on."""


@dataclass(slots=True)
class Reply:
    started: float
    seconds: float = 0
    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    complete: bool = False  # False if the connection ended first


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[Reply] | None = None

    def send(self, message: bytes, watch: Watcher | None) -> asyncio.Future[Reply]:
        self._done = asyncio.get_running_loop().create_future()
        self._reply, self._watch = Reply(perf_counter()), watch
        if self.socket.is_closing():
            self._finish()
        else:
            self.socket.write(message)
        return self._done

    def _finish(self) -> None:
        if self._done and not self._done.done():
            self._reply.seconds = perf_counter() - self._reply.started
            self._done.set_result(self._reply)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._reply.headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        self._reply.body += body
        if self._watch:
            self._watch(body)

    def on_message_complete(self) -> None:
        self._reply.status, self._reply.complete = self._parser.get_status_code(), True
        if not self._parser.should_keep_alive() or self.socket.get_write_buffer_size():
            self.socket.abort()
        self._finish()


class Client:
    def __init__(self, port: int, key: str = KEY) -> None:
        self._port, self._key = port, key
        self._idle: list[_Connection] = []

    async def send(
        self, path: str, body: bytes | None = None, watch: Watcher | None = None, unsent: int = 0
    ) -> Reply:
        """A GET, or a POST that announces `unsent` bytes too many. Cancelling it hangs up."""
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\n"
            f"host: 127.0.0.1:{self._port}\r\nauthorization: Bearer {self._key}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body or b'') + unsent}\r\n\r\n"
        )
        connection = await self._take()
        try:
            reply = await connection.send(head.encode() + (body or b""), watch)
        except asyncio.CancelledError:
            connection.socket.abort()
            raise
        self._idle.append(connection)
        return reply

    async def _take(self) -> _Connection:
        while self._idle:
            if not (connection := self._idle.pop()).socket.is_closing():
                return connection
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(_Connection, "127.0.0.1", self._port))[1]

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop().socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close_idle()


async def fetch(
    port: int, path: str, body: bytes | None = None, watch: Watcher | None = None
) -> Reply:
    """One exchange on a connection of its own."""
    with Client(port) as client:
        return await client.send(path, body, watch)
