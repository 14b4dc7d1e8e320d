"""One client's connection: uvicorn's HTTP protocol, with limits on headers and fewer writes."""

import asyncio
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_MAX_HEAD_BYTES = 128 * 1024


class Protocol(HttpToolsProtocol):
    """Limits the size of a request's headers and how long they may take. uvicorn does neither."""

    arriving_since: float | None = None
    _head_bytes = 0  # counted since the last byte of a body, so that trailers are limited too

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.arriving_since = monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.cycle:
            # A `_HeadJoiner` and its request refer to each other. This breaks that cycle.
            self.cycle.transport = self.transport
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
        """The request's head without its Upgrade header, for a new parser to read again.

        Java and `curl --http2` offer an upgrade to HTTP/2, at which the parser would skip the body.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        return b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(lines))

    def on_message_begin(self) -> None:
        # A request may begin in the same read in which the previous one ended.
        self.arriving_since = self.arriving_since or monotonic()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self.parser.get_method() == b"CONNECT":
            raise ValueError("a tunnel")  # the parser makes this a 400
        if self.parser.should_upgrade():
            return
        self._head_bytes = 0
        # The extra second lets the handler's timeout on the body come first, with a proper 408.
        self.arriving_since = monotonic() + 1
        super().on_headers_complete()
        if self.scope["method"] == "POST":  # a body always follows, so the head can wait for it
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
    """Holds a reply's head until the first bytes of its body come, to send both in one packet.

    It stands in for the socket until then, and puts the real one back.
    """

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
