"""One HTTP request and its reply, over plain ASGI."""

import asyncio
import math
import random
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from time import monotonic
from typing import TYPE_CHECKING
from urllib.parse import quote

import orjson
from starlette.types import Receive, Scope, Send

from gateway.access.limits import Tab
from gateway.api.http.line import LINE, Line
from gateway.api.wire import Wire
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from gateway.core.trace import Trace
from gateway.resources.memory import Holding, Memory
from gateway.resources.threads import take_turn
from gateway.resources.turnstile import WHOLE_TURN
from gateway.telemetry.report import Report

if TYPE_CHECKING:
    from gateway.tracing import RequestSpan

LARGE_BODY_BYTES = 64 * 1024  # work on a larger one may have to leave the event loop

# Most replies are sent within this time, so they need no task to watch their client.
_WATCH_AFTER = 0.025
_PIECE_BYTES = 64 * 1024  # of a large reply, which is sent only as fast as it is read
_SENT_PER_READ = 64  # bytes that are sent in the time that it takes to read one as JSON
_REQUEST_BYTES = 16 * 1024  # what any request holds, whatever its body
_READ_AHEAD_BYTES = 384 * 1024  # the most of a body that the server takes in unasked
_MOST_IGNORED = 16
_SAFE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ClientLeft(Exception):
    pass


class Exchange:
    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        settings: Settings,
        route: str,
        memory: Memory | None = None,
    ) -> None:
        self.holding = Holding(memory or Memory(), settings.max_memory_bytes)
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.reply_headers: list[tuple[bytes, bytes]] = []
        given = self.headers.get(b"x-request-id")
        request_id = given.decode() if given and _SAFE_ID.fullmatch(given) else f"req_{new_id()}"
        self.report = Report(request_id, scope["method"], route, monotonic())
        self.model_in_path: str | None = None
        self.body_bytes = 0
        self.is_heavy = False  # its body is too much work for the event loop
        self.tab: Tab | None = None  # for a key with a limit on tokens
        self.wire: Wire | None = None
        self.span: RequestSpan | None = None
        self.trace: Trace | None = None  # set when the request is to be explained
        self.interruption: Exception | None = None
        self.streaming = False  # the status is sent, so an error can only be an event
        self._scope, self._receive, self._send = scope, receive, send
        self._line: Line | None = scope.get(LINE)
        self._settings = settings
        self._task = asyncio.current_task()
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._last_sent = self.report.started
        self._ending = self._mid_event = False

    def header_list(self, name: bytes) -> list[bytes]:
        """The lower-case items of a header that may be repeated or comma-separated."""
        values = (value for one, value in self._scope["headers"] if one == name)
        return [item.strip() for item in b",".join(values).lower().split(b",")]

    @property
    def query(self) -> bytes:
        return bytes(self._scope.get("query_string", b""))

    def interrupt(self, reason: Exception) -> None:
        """Make the handler raise `reason`, wherever it is waiting."""
        if self.interruption is None and not self._ending and self._task is not None:
            self.interruption = reason
            self._task.cancel()

    def bytes_before_reading(self) -> int:
        """What it holds while it waits, with its body not yet received."""
        declared = int(self.headers.get(b"content-length", _READ_AHEAD_BYTES))
        return _REQUEST_BYTES + _header_bytes(self._scope) + min(declared, _READ_AHEAD_BYTES)

    async def body(self) -> bytes:
        limit = self._settings.max_body_bytes
        size = int(self.headers.get(b"content-length", 0))
        if LARGE_BODY_BYTES < size <= limit:
            self.holding.expect(size)
        before_body = _REQUEST_BYTES + _header_bytes(self._scope)
        if self._line is None or self._line.more_body or not 0 < size <= limit:
            self.holding.add(before_body)
            return await self._receive_body(size, limit)
        self.holding.add(before_body + size)
        self.body_bytes = size
        return self._line.take_body()

    async def _receive_body(self, size: int, limit: int) -> bytes:
        """`size` is what it declares, or 0."""
        loop = asyncio.get_running_loop()
        timer = loop.call_later(self._settings.upload_timeout, self._upload_stalled)
        parts: list[bytes] = []
        received = unparsed = 0
        try:
            while max(size, received) <= limit:
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    raise ClientLeft
                parts.append(message.get("body", b""))
                received += len(parts[-1])
                self.holding.add(len(parts[-1]))
                if not (size or unparsed) and received > _REQUEST_BYTES:  # it comes in chunks
                    self.holding.add(unparsed := _READ_AHEAD_BYTES)
                if not message.get("more_body") and received <= limit:
                    self.holding.remove(unparsed)
                    return b"".join(parts)
        finally:
            timer.cancel()
            parts.clear()  # an error's traceback would keep them
            self.body_bytes = received
        raise GatewayError(
            "request_too_large", f"The request body is over the limit of {limit} bytes."
        )

    def _upload_stalled(self) -> None:
        self.reply_headers.append((b"connection", b"close"))
        seconds = self._settings.upload_timeout
        message = f"The request body did not arrive within {seconds:g} seconds."
        self.interrupt(GatewayError("request_timeout", message))

    def watch(self, heartbeats: bool) -> None:
        """From now on, a client that leaves interrupts the handler."""
        if self._watcher is not None:
            self._watcher.cancel()
        delay = _WATCH_AFTER
        if line := self._line:
            if line.left:
                raise ClientLeft
            line.on_leaving = self._left
            if not heartbeats:
                return
            delay = self._last_sent + self._settings.heartbeat - monotonic()
        self._watcher = asyncio.get_running_loop().call_later(delay, self._begin_watch, heartbeats)

    def _left(self) -> None:
        self.interrupt(ClientLeft())

    def _begin_watch(self, heartbeats: bool) -> None:
        self._watcher = asyncio.create_task(self._watch(heartbeats))

    async def _watch(self, heartbeats: bool) -> None:
        silence = self._settings.heartbeat
        while True:
            wait = self._last_sent + silence - monotonic() if heartbeats else None
            if heartbeats and self._mid_event:  # a comment would land inside the event
                wait = silence
            if wait is not None and wait <= 0:
                await self.send_event((self.wire or Wire).heartbeat)
                continue
            try:
                async with asyncio.timeout(wait):
                    while (await self._receive())["type"] != "http.disconnect":
                        pass
                return self._left()
            except TimeoutError:
                pass

    def close(self) -> None:
        self._ending = True
        if self._line is not None:
            self._line.on_leaving = None
        if self._watcher is not None:
            self._watcher.cancel()
            self._watcher = None

    async def respond(self, status: int, body: bytes, kind: bytes = b"application/json") -> None:
        if len(body) > _PIECE_BYTES:
            self.holding.add(len(body))
            return await self.respond_in_pieces(status, _pieces(body), len(body), kind)
        self.close()
        await self._start(status, [(b"content-type", kind), (b"content-length", b"%d" % len(body))])
        return await self._send({"type": "http.response.body", "body": body})

    async def respond_in_pieces(
        self, status: int, pieces: Iterable[bytes], size: int, kind: bytes = b"application/json"
    ) -> None:
        """The caller counts their memory."""
        self.close()
        await self._start(status, [(b"content-type", kind), (b"content-length", b"%d" % size)])
        await self._send_in_pieces(pieces, last=True)

    async def respond_while_writing(self, status: int, pieces: Iterable[bytes]) -> None:
        """For JSON of unknown length, each piece of which takes a whole turn to make."""
        self.close()
        await self._start(status, [(b"content-type", b"application/json")])
        await self._send_in_pieces(pieces, last=True, weight=WHOLE_TURN)

    async def respond_json(self, value: object, status: int = 200) -> None:
        await self.respond(status, orjson.dumps(value))

    async def send_event(self, data: bytes, last: bool = False) -> None:
        if len(data) > _PIECE_BYTES:
            return await self._send_large_event(data, last)
        if last:
            self.close()
        if not self.streaming:
            self.streaming = True
            await self._start(200, _STREAM_HEADERS)
        self._last_sent = monotonic()
        return await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    @property
    def has_line(self) -> bool:
        return self._line is not None

    def send_at_once(self, text: str) -> bool:
        """The top of a stream's `Shortcut`."""
        line, wire = self._line, self.wire
        if line is None or wire is None or self._ending or not line.is_clear:
            return False
        line.send_at_once(wire.more_text(text))
        self._last_sent = monotonic()
        return True

    async def _send_large_event(self, data: bytes, last: bool) -> None:
        self.holding.add(len(data))
        self._mid_event = True
        await self.send_event(b"")
        await asyncio.sleep(0)  # a heartbeat that was held up with it goes first
        if last:
            self.close()
        await self._send_in_pieces(_pieces(data), last)
        self._mid_event, self._last_sent = False, monotonic()
        self.holding.remove(len(data))

    async def _send_in_pieces(self, pieces: Iterable[bytes], last: bool, weight: int = 0) -> None:
        """The server would take all of it at once, and hold it outside the memory budget."""
        waiting = iter(pieces)
        piece = next(waiting)
        for following in waiting:
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            if self._line is not None and self._line.left:
                return
            await take_turn(weight or len(piece) // _SENT_PER_READ)
            piece = following
        await self._send({"type": "http.response.body", "body": piece, "more_body": not last})

    async def fail(self, error: GatewayError, body: object) -> None:
        if self.streaming:
            event = (self.wire and self.wire.broken(error)) or b"data: %s\n\n" % orjson.dumps(body)
            self.close()
            return await self._send_in_pieces(_pieces(b"\n\n" * self._mid_event + event), last=True)
        if error.status == 401:
            self.reply_headers.append((b"www-authenticate", b"Bearer"))
        if error.retry_after is not None:
            self.reply_headers.append((b"retry-after", b"%d" % math.ceil(error.retry_after)))
        return await self.respond_json(body, error.status)

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        report = self.report
        report.status = status
        headers = [*headers, (b"x-request-id", report.request_id.encode()), *self.reply_headers]
        if report.cache:
            headers.append(
                (b"x-cache", b"hit" if report.cache == "shared" else report.cache.encode())
            )
        if report.fell_back:  # TGI's replies have no field for the model
            headers.append((b"x-gateway-fallback", quote(report.model).encode()))
        if ignored := report.ignored + report.calls.ignored:
            # Unknown field names are the caller's text.
            names = [quote(name[:64], safe="") for name in ignored[:_MOST_IGNORED]]
            headers.append((b"x-gateway-ignored", ", ".join(names).encode()))
        if adjusted := report.adjusted + report.calls.adjusted:
            headers.append((b"x-gateway-adjusted", ", ".join(adjusted).encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})


def _pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))


def _header_bytes(scope: Scope) -> int:
    return sum(map(len, chain.from_iterable(scope["headers"])))


def new_id() -> str:
    return random.getrandbits(96).to_bytes(12).hex()
