"""One client's connection: parses its requests, bounds its input, and starts each in turn."""

import asyncio
import math
from collections import deque
from time import monotonic
from typing import Any, cast
from urllib.parse import unquote

import httptools
from starlette.types import ASGIApp, Scope
from uvicorn.server import ServerState

from gateway.protocol.cycle import Cycle, head
from gateway.protocol.flow import Flow
from gateway.resources.crowd import Crowd

# Longer than load balancers keep an idle connection, so that it is never closed under them.
_KEEP_ALIVE_SECONDS = 75
_MAX_HEAD_BYTES = 128 * 1024
_MAX_HEADERS = 256
# The parser cannot be stopped inside what it is given, which might be thousands of requests.
_SLICE_BYTES = 4 * 1024
_TURN_SECONDS = 0.0005
_MOST_UNPARSED = 64 * 1024
_HEADER_BYTES, _PIPELINED_BYTES = 150, 4096  # the objects of a header, and of a waiting request


class Protocol(asyncio.Protocol):
    """Bounds a request's headers, their time, and what is pipelined."""

    def __init__(self, app: ASGIApp, server: ServerState, crowd: Crowd) -> None:
        self._app, self._server, self._crowd = app, server, crowd
        self._loop = asyncio.get_running_loop()
        self._parser = self._new_parser()
        self._arriving_since: float | None = monotonic()
        self._idle_since = self._arriving_since
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0  # since the last byte of a body, so that trailers are limited too
        self._last_head_bytes = 0  # a request's headers are kept until the next one comes
        self._body_bytes: int | None = None  # so far; None outside a body
        self._unparsed = b""
        self._waits_to_read = self._offers_upgrade = False
        self._running: Cycle | None = None
        self._pipeline: deque[tuple[Cycle, Scope]] = deque()  # the requests behind that one

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # it is answered first
        return parser

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._flow = Flow(self.transport)
        self._server.connections.add(cast(Any, self))
        self._crowd.idle(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(cast(Any, self))
        self._crowd.forget(self)
        self._unparsed = b""
        self._pipeline.clear()
        running, self._running = self._running, None
        if running is not None:
            running.leave()
        self._flow.resume_writing()
        del self._parser  # it refers back to this object

    def pause_writing(self) -> None:
        self._flow.pause_writing()

    def resume_writing(self) -> None:
        self._flow.resume_writing()

    def shutdown(self) -> None:
        """uvicorn calls this when the server stops."""
        if self._running is None:
            self.transport.close()
        else:
            self._running.keep_alive = False

    def evict(self) -> None:
        self._unparsed = b""  # now, since hundreds more may arrive before it has closed
        if self._running is None:
            self._headers.clear()
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._arriving_since = self._arriving_since or monotonic()
        if self._unparsed or self._pipeline:
            self._keep_unparsed(self._unparsed + data)
        elif len(data) > _SLICE_BYTES and not self._may_sprint(len(data)):
            self._parse_some(data)
        else:
            self._parse(data)
            if self._pipeline or self._head_bytes:
                self._tell_crowd()

    def _may_sprint(self, size: int) -> bool:
        """At one read in every other turn, a large body would take seconds on a busy gateway."""
        is_wanted = self._running is not None and self._running.is_receiving
        return is_wanted and size < self._body_left() and self._crowd.may_sprint(self, size)

    def _parse_some(self, data: bytes) -> None:
        is_much = len(data) > _SLICE_BYTES
        enough_at = monotonic() + _TURN_SECONDS
        while True:
            size = (
                _SLICE_BYTES if len(data) <= _SLICE_BYTES else max(_SLICE_BYTES, self._body_left())
            )
            self._parse(data[:size])
            data = data[size:]
            if self.transport.is_closing():
                return
            if self._pipeline or not data:
                break
            if self._body_bytes is not None and monotonic() > enough_at:  # a head is short
                break
        if is_much and not self._pipeline and (data or self._arriving_since):
            self._wait_to_read()
        self._keep_unparsed(data)

    def _wait_to_read(self) -> None:
        if not self._waits_to_read:
            self._waits_to_read = True
            self._crowd.wait_to_read(self, self._bytes_to_come())

    def _bytes_to_come(self) -> float:
        """Where nothing says, it is guessed from what has come. A refused body can wait."""
        if self._body_bytes is None:
            return _MAX_HEAD_BYTES + self._head_bytes
        if self._running is None:
            return math.inf
        return self._body_left() or _MAX_HEAD_BYTES + self._body_bytes

    def read_on(self) -> None:
        self._waits_to_read = False
        if self.transport.is_closing():
            return
        if self._unparsed and not self._pipeline:
            self._parse_some(self._unparsed)
        else:
            self._keep_unparsed(self._unparsed)

    def _body_left(self) -> int:
        """Of a body with a declared length, which can hold no surprise and is taken whole."""
        if self._body_bytes is None:
            return 0
        return max(0, int(dict(self._headers).get(b"content-length", 0)) - self._body_bytes)

    def _keep_unparsed(self, data: bytes) -> None:
        self._unparsed = data
        self._flow.hold_input(self._waits_to_read or len(data) > _MOST_UNPARSED)
        self._tell_crowd()

    def _tell_crowd(self) -> None:
        running = self._running
        if running is not None and running.more_body:  # it answers for its own head and body
            return self._crowd.holds(self, self._head_bytes, 0)
        received = self._head_bytes + len(self._unparsed) + _PIPELINED_BYTES * len(self._pipeline)
        unsent = 0
        if running is None or self._pipeline:
            received += self._last_head_bytes + _HEADER_BYTES * len(self._headers)
            unsent = self.transport.get_write_buffer_size()
        return self._crowd.holds(self, received, unsent)

    def _parse(self, data: bytes) -> None:
        self._head_bytes += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as stopped:
                data = self._head_without_upgrade() + data[stopped.args[0] :]
            except httptools.HttpParserError:
                return self._refuse(b"This is not a valid HTTP request.")
        if self._head_bytes > _MAX_HEAD_BYTES or len(self._headers) > _MAX_HEADERS:
            return self._refuse(b"The request's headers are too large.")
        return None

    def _head_without_upgrade(self) -> bytes:
        """The request's head without its Upgrade header, for a new parser to read again.

        Java and `curl --http2` offer an upgrade to HTTP/2, at which the parser would skip the body.
        """
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        self._parser = self._new_parser()
        lines = [b"%s: %s\r\n" % header for header in self._headers if header[0] != b"upgrade"]
        return b"%s %s HTTP/%s\r\n%s\r\n" % (method, self._url, version, b"".join(lines))

    def _refuse(self, message: bytes) -> None:
        headers = [
            *self._server.default_headers,
            (b"content-type", b"text/plain; charset=utf-8"),
            (b"content-length", b"%d" % len(message)),
            (b"connection", b"close"),
        ]
        self.transport.write(head(400, headers) + message)
        self.transport.close()

    # Called by httptools.

    def on_message_begin(self) -> None:
        # A request may begin in the same read in which the previous one ended.
        self._arriving_since = self._arriving_since or monotonic()
        self._url, self._headers = b"", []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        method, version = parser.get_method(), parser.get_http_version()
        if method == b"CONNECT":
            raise ValueError("a tunnel")  # the parser makes this a 400
        self._offers_upgrade = parser.should_upgrade()
        if self._offers_upgrade:
            return
        # Its last slice may have held some of the body too.
        self._last_head_bytes = max(0, self._head_bytes - _SLICE_BYTES)
        self._head_bytes = self._body_bytes = 0
        self._arriving_since = monotonic()
        url = httptools.parse_url(self._url)
        path = url.path.decode("ascii")
        scope = {
            "type": "http",
            "method": method.decode("ascii"),
            "path": unquote(path) if "%" in path else path,
            "query_string": url.query or b"",
            "headers": self._headers,
        }
        keep_alive = version != "1.0" and parser.should_keep_alive()
        cycle = self._arriving = Cycle(self.transport, self._flow, self._server, keep_alive)
        cycle.expects_continue = dict(self._headers).get(b"expect", b"").lower() == b"100-continue"
        if self._running is None:
            self._start(cycle, scope)
        else:
            self._flow.pause_reading()
            self._pipeline.append((cycle, scope))

    def on_body(self, body: bytes) -> None:
        self._head_bytes, self._body_bytes = 0, (self._body_bytes or 0) + len(body)
        self._arriving.add_body(body)

    def on_message_complete(self) -> None:
        if not self._offers_upgrade:
            self._arriving_since, self._head_bytes, self._body_bytes = None, 0, None
            self._arriving.end_body()

    def _start(self, cycle: Cycle, scope: Scope) -> None:
        self._running = cycle
        self._crowd.busy(self)
        self._server.tasks.add(self._loop.create_task(cycle.run(self._app, scope, self._replied)))

    def _replied(self) -> None:
        self._running, self._idle_since = None, monotonic()
        if self._arriving_since is not None:  # what is still to come may not have been read so far
            self._arriving_since = self._idle_since
        if not self.transport.is_closing():
            self._flow.resume_reading()
            if self._pipeline:
                self._start(*self._pipeline.popleft())
        if self._running is None:
            self._crowd.idle(self)
        if self._unparsed and not self._pipeline:
            self._wait_to_read()
        self._tell_crowd()

    def close_if_stalled(self, upload_timeout: float) -> None:
        if self._flow.has_hung_up_unseen():
            self.transport.abort()
        elif self._running is None:  # else its handler times its body
            if self._arriving_since is None:
                due = self._idle_since + _KEEP_ALIVE_SECONDS
            else:
                due = self._arriving_since + upload_timeout
            if monotonic() > due:
                self.transport.close()
