"""One client's connection: uvicorn's HTTP protocol, with bounds on its input and fewer writes."""

import asyncio
import math
import select
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gateway.resources.crowd import Crowd

_MAX_HEAD_BYTES = 128 * 1024
_MAX_HEADERS = 256
# The parser cannot be stopped inside what it is given, which might be thousands of requests.
_SLICE_BYTES = 4 * 1024
_TURN_SECONDS = 0.0005
_MOST_UNPARSED = 64 * 1024
_HEADER_BYTES, _PIPELINED_BYTES = 150, 4096  # the objects of a header, and of a waiting request


class Protocol(HttpToolsProtocol):
    """Bounds a request's headers, their time, and what is pipelined. uvicorn bounds none."""

    flow: "_Flow"
    arriving_since: float | None = None
    _head_bytes = 0  # counted since the last byte of a body, so that trailers are limited too
    _last_head_bytes = 0  # a request's headers are kept until the next one comes
    _body_bytes: int | None = None  # so far; None outside a body
    _unparsed = b""
    _waits_to_read = False
    _running: RequestResponseCycle | None = None  # `cycle` is the last that was read

    def __init__(self, crowd: Crowd, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._crowd = crowd

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        self.arriving_since = monotonic()
        self._crowd.idle(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._crowd.forget(self)
        self._unparsed = b""
        if self._running is not None:
            self.cycle = self._running  # the one that must hear of it
            # A `_HeadJoiner` and its request refer to each other. This breaks that cycle.
            self.cycle.transport = self.transport
        self.pipeline.clear()
        self._running = None
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        if self.cycle is not None:
            self.cycle.on_response = lambda: None

    def evict(self) -> None:
        self._unparsed = b""  # now, since hundreds more may arrive before it has closed
        if self._running is None and self.headers:
            self.headers.clear()
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self.arriving_since = self.arriving_since or monotonic()
        self._unset_keepalive_if_required()
        if self._unparsed or self.pipeline:
            self._keep_unparsed(self._unparsed + data)
        elif len(data) > _SLICE_BYTES:
            self._parse_some(data)
        else:
            self._parse(data)
            if self.pipeline or self._head_bytes:
                self._tell_crowd()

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
            if self.pipeline or not data:
                break
            if self._body_bytes is not None and monotonic() > enough_at:  # a head is short
                break
        if is_much and not self.pipeline and (data or self.arriving_since):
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
        if self._unparsed and not self.pipeline:
            self._unset_keepalive_if_required()
            self._parse_some(self._unparsed)
        else:
            self._keep_unparsed(self._unparsed)

    def _body_left(self) -> int:
        """Of a body with a declared length, which can hold no surprise and is taken whole."""
        if self._body_bytes is None:
            return 0
        return max(0, int(dict(self.headers).get(b"content-length", 0)) - self._body_bytes)

    def _keep_unparsed(self, data: bytes) -> None:
        self._unparsed = data
        self.flow.hold_input(self._waits_to_read or len(data) > _MOST_UNPARSED)
        self._tell_crowd()

    def _tell_crowd(self) -> None:
        running = self._running
        if running is not None and running.more_body:
            return self._crowd.holds(
                self, self._head_bytes, 0
            )  # a request answers for its own head and body
        received = self._head_bytes + len(self._unparsed) + _PIPELINED_BYTES * len(self.pipeline)
        unsent = 0
        if running is None or self.pipeline:
            received += self._last_head_bytes + _HEADER_BYTES * len(self.headers or ())
            unsent = self.transport.get_write_buffer_size()
        return self._crowd.holds(self, received, unsent)

    def _parse(self, data: bytes) -> None:
        self._head_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as stopped:
                data = self._head_without_upgrade() + data[stopped.args[0] :]
            except httptools.HttpParserError:
                return self.send_400_response("This is not a valid HTTP request.")
        if self._head_bytes > _MAX_HEAD_BYTES or len(self.headers or ()) > _MAX_HEADERS:
            return self.send_400_response("The request's headers are too large.")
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
        # Its last slice may have held some of the body too.
        self._last_head_bytes = max(0, self._head_bytes - _SLICE_BYTES)
        self._head_bytes = self._body_bytes = 0
        self.arriving_since = monotonic()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes, self._body_bytes = 0, (self._body_bytes or 0) + len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self.arriving_since, self._head_bytes, self._body_bytes = None, 0, None
            super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        self._crowd.busy(self)
        if cycle.scope["method"] == "POST":  # a body always follows, so the head can wait for it
            cycle.transport = cast(asyncio.Transport, _HeadJoiner(cycle))
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        if self._running is not None:
            self._running.body.clear()  # of a request that was refused without it
        self._running = None
        if self.arriving_since is not None:
            self.arriving_since = monotonic()  # what is still to come may not have been read so far
        super().on_response_complete()
        if self._running is None:
            self._crowd.idle(self)
        if self._unparsed and not self.pipeline:
            self._wait_to_read()
        self._tell_crowd()

    def close_if_stalled(self, overdue: float) -> None:
        if self.flow.read_paused and _has_hung_up(self.transport):
            return self.transport.abort()
        if self._running is not None:
            return None  # its handler times its body, and stray bytes must not cut its reply
        if self.arriving_since is not None and self.arriving_since < overdue:
            self.transport.close()
        return None


def _has_hung_up(transport: asyncio.Transport) -> bool:
    """The event loop notices only while it reads."""
    socket = transport.get_extra_info("socket")
    if socket is None or socket.fileno() < 0:
        return False
    poll = select.poll()
    poll.register(socket.fileno(), getattr(select, "POLLRDHUP", select.POLLHUP))
    return bool(poll.poll(0))


class _Flow(FlowControl):
    """uvicorn reads on whenever a handler asks for input, however much is already waiting."""

    _held = _unwanted = False  # by the protocol, and by uvicorn

    def hold_input(self, held: bool) -> None:
        if held != self._held:
            self._held = held
            self._follow()

    def pause_reading(self) -> None:
        self._unwanted = True
        self._follow()

    def resume_reading(self) -> None:
        if self._unwanted:
            self._unwanted = False
            self._follow()

    def _follow(self) -> None:
        if self._held or self._unwanted:
            super().pause_reading()
        else:
            super().resume_reading()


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
