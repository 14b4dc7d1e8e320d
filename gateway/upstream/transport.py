"""HTTP to a backend, for calls and health checks alike.

It is a small keep-alive HTTP/1.1 client on httptools, because a general client library would cost
more CPU per request than the rest of the gateway. It has no cookies, redirects or cap on
connections, and it never sends a request twice: only its caller can tell if that is safe.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import cast
from urllib.parse import urlsplit

import httptools

from gateway.config.settings import ModelOptions
from gateway.core.errors import BackendFault, backend_error
from gateway.core.garbage import detached, drop_frames
from gateway.core.version import __version__
from gateway.upstream.compression import Inflater, inflater_for
from gateway.upstream.dialing import Dialer, Network
from gateway.upstream.faults import Dropped, dropped, timed_out, too_large
from gateway.upstream.proxy import proxy_refusal

MAX_REPLY_BYTES = 192 * 1024 * 1024  # for all the large replies of one model together
_SMALL_REPLY_BYTES = 256 * 1024
_DESCRIPTION_BYTES = 64 * 1024 * 1024  # Ollama's lists the whole vocabulary
_MAX_HEAD_BYTES = 1024 * 1024
_MAX_HEADERS = 256
_HIGH_WATER = 64 * 1024  # unread bytes at which the backend is made to wait
_SHORT_REPLY_BYTES = 512 * 1024  # pausing one of this length costs more than it saves
_IDLE_SECONDS = 15
_TAIL_SECONDS = 1  # for the end of a body whose last record has been read
# A host that vanishes closes nothing, and an unstreamed call would wait out its whole deadline.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Connection(asyncio.Protocol):
    """One socket, and the reply that is arriving on it. Deadlines are `monotonic` times."""

    def __init__(self, endpoint: "Endpoint", for_calls: bool = True) -> None:
        self._for_calls = for_calls
        self._held = 0
        self._endpoint = endpoint
        self._idle = endpoint.idle
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._taker: Callable[[bytes], float | None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = self._deadline = 0.0
        self._error: BackendFault | None = None
        self._in_use = self._paused = False
        self._reset()

    def _reset(self) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.received = 0
        self._chunks: list[bytes] = []
        self._unread = 0
        self._inflater: Inflater | None = None
        self._complete = self._reusable = False

    async def request(self, message: bytes, deadline: float) -> None:
        """Send a request, and wait for the head of the reply."""
        self._reset()
        self._in_use = True
        if self._error is None:  # the server may have hung up already
            self._socket.write(message)
        while not self.status:
            await self._wait(deadline)
        if encoding := self.headers.get(b"content-encoding"):
            self._inflater = inflater_for(encoding.decode("latin-1"))

    async def read(self, deadline: float) -> bytes:
        """More of the body; empty at its end."""
        if self._inflater is not None:
            return await self._inflate(self._inflater, deadline)
        while not (self._chunks or self._complete):
            await self._wait(deadline)
        return self._take()

    async def pass_on(self, take: Callable[[bytes], float | None], deadline: float) -> None:
        """Gives the body to `take` as it arrives, for as long as that returns a later deadline.

        No task is woken meanwhile. It returns at once if there is something to `read`.
        """
        if not (self._chunks or self._complete or self._inflater):
            self._taker = take
            try:
                await self._wait(deadline)
            finally:
                self._taker = None

    async def _inflate(self, inflater: Inflater, deadline: float) -> bytes:
        await asyncio.sleep(0)  # one read from the socket may hold a thousand pieces
        while not (piece := inflater.take()):
            if self._chunks:
                inflater.feed(self._take())
            elif self._complete:
                inflater.finish()
                break
            else:
                await self._wait(deadline)
        if inflater.backlog and monotonic() >= deadline:
            raise timed_out()
        return piece

    def _take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._unread = 0
        if self._paused and self._error is None:
            self._paused = False
            self._socket.resume_reading()
        return data

    async def read_all(self, deadline: float, most: int = MAX_REPLY_BYTES) -> bytes:
        if self._complete and self._inflater is None and self._unread <= _SMALL_REPLY_BYTES:
            return self._take()  # it came with its head, as most do
        parts, size = [], 0
        while part := await self.read(deadline):
            parts.append(part)
            size += len(part)
            if size > _SMALL_REPLY_BYTES:
                self.hold(size, most)
                if monotonic() >= deadline and not self._complete:
                    raise timed_out()
        return b"".join(parts)

    def hold(self, size: int, most: int) -> None:
        """Its reader now keeps so many bytes of the reply. Raises if that is too many."""
        size = size if size > _SMALL_REPLY_BYTES else 0
        network = self._endpoint.network
        network.held += size - self._held
        self._held = size
        if size > min(most, MAX_REPLY_BYTES):
            raise too_large()
        if size and self._for_calls and network.held > MAX_REPLY_BYTES:
            message = "The gateway is reading too many large replies at once. Try again."
            raise BackendFault("overloaded", message, retry_after=1)

    def release(self, finished: bool) -> None:
        """Keep the socket if the backend has finished. Else close it, which cancels the call."""
        self._in_use = False
        if self._held:
            self.hold(0, 0)
        if self._complete:
            self._park()
        elif finished and not self._paused and self._error is None:
            self._expire_at(monotonic() + _TAIL_SECONDS)
        else:
            self._socket.abort()

    def fail(self, error: BackendFault) -> None:
        """End the exchange. Its reader gets what has arrived, and then the error."""
        self._error = self._error or error
        self._idle.pop(self, None)
        self._socket.abort()
        self._wake()

    def _park(self) -> None:
        wanted = self._for_calls and not self._endpoint.closed
        if wanted and self._reusable and not self._paused and self._error is None:
            self._chunks.clear()
            self._idle[self] = None
            self._expire_at(monotonic() + _IDLE_SECONDS)
        else:
            self._socket.abort()

    def _wait(self, deadline: float) -> asyncio.Future[None]:
        if self._error is not None:
            raise detached(self._error)
        self._expire_at(deadline)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        self._taker = None
        if self._waiter is not None:
            if not self._waiter.done():
                self._waiter.set_result(None)
            self._waiter = None

    def _expire_at(self, deadline: float) -> None:
        # A deadline moves with every token, so the timer only follows it when it fires.
        self._deadline = deadline
        if self._timer is None or deadline < self._timer_due:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_due = deadline
            self._timer = self._loop.call_later(deadline - monotonic(), self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self._in_use and self._waiter is None:
            return  # the reader is the slow one
        if monotonic() < self._deadline:
            self._expire_at(self._deadline)
        else:
            self.fail(timed_out())

    # Called by asyncio.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        with suppress(OSError, AttributeError):  # not every system has these
            raw = transport.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        if self._for_calls:
            self._endpoint.heard = True
        if self._complete or (not self.status and self.received - len(data) > _MAX_HEAD_BYTES):
            return self.fail(backend_error("broke the HTTP protocol"))
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            return self.fail(backend_error("broke the HTTP protocol", repr(error)))
        if self._complete:
            if not self._in_use:
                self._park()
        elif self._taker is not None and len(self._chunks) == 1:
            self._unread = 0
            try:
                if deadline := self._taker(self._chunks.pop()):
                    self._deadline = deadline
                    return None
            except BackendFault as fault:
                return self.fail(detached(fault))
        elif self._unread > _HIGH_WATER and not (self._paused or self._is_short()):
            self._paused = True
            self._socket.pause_reading()
        return self._wake()

    def _is_short(self) -> bool:
        """So far, and it is no stream, whose reader may be slow."""
        return self.received <= _SHORT_REPLY_BYTES and b"content-length" in self.headers

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        if self.status and not framed and exc is None and self._error is None:
            self._complete = True  # such a body ends where the connection does
        if self._error is None:
            refusal = None if self.received else self._endpoint.network.tls.explain(exc)
            self._error = refusal or dropped(exc)
        drop_frames(exc)
        self._idle.pop(self, None)
        self._wake()
        del self._parser  # it refers back to this object

    # Called by httptools.

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value
        if len(self.headers) > _MAX_HEADERS:  # trailers come here too, and may have no end
            raise ValueError("too many headers")

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self.status = status if status >= 200 else 0

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)
        self._unread += len(body)

    def on_message_complete(self) -> None:
        if self.status:
            self._complete = True
            self._reusable = self._parser.should_keep_alive()


class Endpoint:
    """One backend server. `address` pins the IP address that its name resolved to."""

    def __init__(
        self,
        url: str,
        token: str | None,
        connect_timeout: float,
        address: str | None = None,
        network: Network | None = None,
    ) -> None:
        parts = urlsplit(url)
        self.network = network = network or Network(ModelOptions())
        self._secure = parts.scheme == "https"
        name, port = parts.hostname or "", parts.port or (443 if self._secure else 80)
        self._dialer = Dialer(network, name, address or name, port, self._secure)
        self._connect_timeout = connect_timeout
        self.url = f"{parts.scheme}://{self._dialer.authority}{parts.path}"
        headers = {
            "host": parts.netloc,
            "user-agent": f"generate-gateway/{__version__}",
            "content-type": "application/json",
            "accept-encoding": "identity",
        } | ({"authorization": f"Bearer {token}"} if token else {})
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._forwarder = None if self._secure else network.proxy
        self._prefix = self.url if self._forwarder else parts.path
        self._head = (head + (self._forwarder.header if self._forwarder else "")).encode()
        self._active: set[Connection] = set()
        self.idle: dict[Connection, None] = {}
        self.heard = False  # set whenever a call receives anything
        self.closed = False

    async def post(self, path: str, body: bytes, headers: bytes, deadline: float) -> Connection:
        """Start a call, which the caller must `release`. `headers` are whole header lines."""
        reused = bool(self.idle)
        connection = self.idle.popitem()[0] if reused else await self._connect(deadline)
        self._active.add(connection)
        try:
            await connection.request(self._message(path, body, headers), deadline)
            if self._forwarder and connection.status == 407:
                raise proxy_refusal(407)
        except BaseException as error:
            self.release(connection, finished=False)
            if isinstance(error, Dropped):
                error.stale = reused and not connection.received
            raise
        return connection

    def release(self, connection: Connection, finished: bool) -> None:
        self._active.discard(connection)
        connection.release(finished)

    async def ask(self, path: str, body: bytes | None, timeout: float) -> tuple[int, bytes]:
        """One exchange on a connection of its own, for discovery and health checks."""
        deadline = monotonic() + timeout
        connection = await self._dialer.dial(lambda: Connection(self, for_calls=False), timeout)
        try:
            await connection.request(self._message(path, body, b"connection: close\r\n"), deadline)
            status, reply = (
                connection.status,
                await connection.read_all(deadline, _DESCRIPTION_BYTES),
            )
        except Dropped as fault:
            if self._secure and not connection.received:
                raise self.network.tls.suspicion(fault.detail) from None
            raise
        finally:
            connection.release(finished=False)
        if self._forwarder and status == 407:
            raise proxy_refusal(status)
        if self._secure and status in (400, 495, 496) and b"SSL certificate" in reply:  # nginx
            raise self.network.tls.rejection(f"HTTP {status}")
        return status, reply

    def _message(self, path: str, body: bytes | None, headers: bytes) -> bytes:
        target = (self._prefix + path).encode()
        if body is None:
            return b"GET %s HTTP/1.1\r\n%s%s\r\n" % (target, self._head, headers)
        return b"POST %s HTTP/1.1\r\n%s%scontent-length: %d\r\n\r\n%s" % (
            (target, self._head, headers, len(body), body)
        )

    async def _connect(self, deadline: float) -> Connection:
        seconds = min(self._connect_timeout, deadline - monotonic())
        return await self._dialer.dial(lambda: Connection(self), seconds)

    def fail_calls(self, fault: BackendFault) -> None:
        for connection in self._active:
            connection.fail(detached(fault))

    def drop_idle(self) -> None:
        for connection in list(self.idle):
            connection.fail(backend_error("was removed"))

    def close(self) -> None:
        """Each connection that is in use closes when its call ends."""
        self.closed = True
        self.drop_idle()
