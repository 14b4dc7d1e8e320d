"""One client's connection: uvicorn's HTTP protocol, with bounds and with fewer writes."""

import asyncio
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_MAX_HEAD_BYTES = 128 * 1024


class Protocol(HttpToolsProtocol):
    """Notes when a request began to arrive. uvicorn puts no bound on its time or its headers."""

    arriving_since: float | None = None
    _head_bytes = 0  # since the last byte of a body, so that trailers count too

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.arriving_since = monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.cycle:
            self.cycle.transport = self.transport  # a joiner and its request refer to each other
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self.arriving_since = self.arriving_since or monotonic()
        if self._head_bytes > _MAX_HEAD_BYTES:
            return self.send_400_response("The request's headers are too large.")
        self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        while data:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as stopped:
                data = self._head_without_upgrade() + data[stopped.args[0] :]
            except httptools.HttpParserError:
                return self.send_400_response("This is not a valid HTTP request.")
        return None

    def _head_without_upgrade(self) -> bytes:
        """Java and `curl --http2` offer h2c. The parser would skip the body, so it starts again."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        return b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(lines))

    def on_message_begin(self) -> None:  # it may come in one read with the last one's end
        self.arriving_since = self.arriving_since or monotonic()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self.parser.get_method() == b"CONNECT":
            raise ValueError("a tunnel")  # the parser makes this a 400
        if self.parser.should_upgrade():
            return
        self._head_bytes = 0
        self.arriving_since = monotonic() + 1  # the handler's own timeout gives a better reply
        super().on_headers_complete()
        if self.scope["method"] == "POST":  # its reply always has a body
            self.cycle.transport = cast(asyncio.Transport, _HeadJoiner(self.cycle))

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self.arriving_since, self._head_bytes = None, 0
            super().on_message_complete()

    def close_if_stalled(self, overdue: float) -> None:
        if self.cycle and not (self.cycle.more_body or self.cycle.response_complete):
            return  # stray bytes after a request must not cut its reply
        if self.arriving_since is not None and self.arriving_since < overdue:
            self.transport.close()


class _HeadJoiner:
    """Stands in for the socket at first, to send a reply's head and first bytes in one packet."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle, self._socket = cycle, cycle.transport
        self._head = b""

    def write(self, data: bytes) -> None:
        if self._cycle.response_started and not self._head:  # "100 Continue" is not held
            self._head = data
        else:
            self._cycle.transport = self._socket
            self._socket.write(self._head + data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)
