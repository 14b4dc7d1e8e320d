"""One request on a connection: ASGI's `receive` and `send`, and the `Line` beside them."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from http import HTTPStatus

from starlette.types import ASGIApp, Message, Scope
from uvicorn.server import ServerState

from gateway.api.http.line import LINE
from gateway.protocol.flow import Flow

log = logging.getLogger("gateway")

_HIGH_WATER = 64 * 1024  # of a body that the handler has not taken
_STATUS_LINES = {
    status.value: b"HTTP/1.1 %d %s" % (status.value, status.phrase.encode())
    for status in HTTPStatus
}


class Cycle:
    def __init__(
        self, transport: asyncio.Transport, flow: Flow, server: ServerState, keep_alive: bool
    ) -> None:
        self._transport, self._flow, self._server = transport, flow, server
        self.keep_alive = keep_alive
        self.left = self.expects_continue = False
        self.more_body = True
        self.is_receiving = False  # its handler waits for the body, and takes it in the next turn
        self.on_leaving: Callable[[], None] | None = None
        self._on_complete: Callable[[], None] | None = None
        self._arrival: asyncio.Event | None = None  # made when `receive` first has to wait
        self._body: list[bytes] = []
        self._unreceived = 0  # bytes
        self._has_news = self._started = self._complete = self._chunked = self._bodiless = False
        self._head = b""  # waits for the body's first bytes, so that both go in one packet

    async def run(self, app: ASGIApp, scope: Scope, on_complete: Callable[[], None]) -> None:
        self._on_complete = on_complete
        self._bodiless = scope["method"] == "HEAD"
        scope[LINE] = self
        try:
            await app(scope, self.receive, self.send)
        except Exception:  # the router answers every failure that it can
            log.exception("A reply could not be sent")
        finally:
            self._on_complete = None
            self._server.tasks.discard(asyncio.current_task())
            if not self._complete:
                self._transport.close()

    # Called by the connection.

    def add_body(self, body: bytes) -> None:
        if not self._complete:
            self._body.append(body)
            self._unreceived += len(body)
            if self._unreceived > _HIGH_WATER and not self.is_receiving:
                self._flow.pause_reading()
            self._has_news = True
            if self._arrival is not None:
                self._arrival.set()

    def end_body(self) -> None:
        self.more_body, self._has_news = False, True
        if self._arrival is not None:
            self._arrival.set()

    def leave(self) -> None:
        self.left = True
        if self._arrival is not None:
            self._arrival.set()
        if self.on_leaving is not None:
            self.on_leaving()

    # The line.

    def take_body(self) -> bytes:
        body = b"".join(self._body)
        self._body.clear()
        self._unreceived, self._has_news = 0, False
        self._flow.resume_reading()
        return body

    @property
    def is_clear(self) -> bool:
        return self._chunked and self._flow.writable is None and not self.left

    def send_at_once(self, data: bytes) -> None:
        if data:  # an empty chunk would end the reply
            self._transport.write(b"%x\r\n%s\r\n" % (len(data), data))

    # ASGI.

    async def receive(self) -> Message:
        if self.expects_continue and not (self._started or self._transport.is_closing()):
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.expects_continue = False
        while not (self._has_news or self.left or self._complete):
            self._flow.resume_reading()
            self._arrival = self._arrival or asyncio.Event()
            self._arrival.clear()
            self.is_receiving = self.more_body
            try:
                await self._arrival.wait()
            finally:
                self.is_receiving = False
        if self.left or self._complete:
            return {"type": "http.disconnect"}
        return {"type": "http.request", "body": self.take_body(), "more_body": self.more_body}

    async def send(self, message: Message) -> None:
        if self._flow.writable is not None:
            await self._flow.writable.wait()
        if self.left or self._complete:
            return
        if not self._started:
            self._start(message["status"], message["headers"])
            return
        body, more = b"" if self._bodiless else message["body"], message.get("more_body")
        if self._chunked:
            body = b"%x\r\n%s\r\n" % (len(body), body) if body else b""
            body = body if more else body + b"0\r\n\r\n"
        self._transport.write(self._head + body)
        self._head = b""
        if not more:
            self._finish()

    def _start(self, status: int, given: Iterable[tuple[bytes, bytes]]) -> None:
        self._started = True
        headers = [*self._server.default_headers, *given]
        named = dict(headers)
        if named.get(b"connection") == b"close":
            self.keep_alive = False
        elif not self.keep_alive:
            headers.append((b"connection", b"close"))
        if not (b"content-length" in named or self._bodiless):
            self._chunked = True
            headers.append((b"transfer-encoding", b"chunked"))
        self._head = head(status, headers)

    def _finish(self) -> None:
        self._complete = True
        self._body.clear()  # of a request that was refused without it
        if self._arrival is not None:
            self._arrival.set()
        if not self.keep_alive:
            self._transport.close()
        if self._on_complete is not None:
            self._on_complete()


def head(status: int, headers: list[tuple[bytes, bytes]]) -> bytes:
    lines = b"\r\n".join(map(b": ".join, headers))
    if not lines.count(b"\n") == lines.count(b"\r") == len(headers) - 1:
        raise ValueError("a header holds a line break")
    return b"%s\r\n%s\r\n\r\n" % (_STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status, lines)
