"""The only module that opens connections to backends.

Generation goes over a small keep-alive HTTP/1.1 client on httptools, because a general client
library would cost more CPU per request than the rest of the gateway. Discovery and health checks
use httpx. Neither has cookies, redirects, proxies or a cap on connections.
"""

import asyncio
import socket
import ssl
from contextlib import suppress
from functools import cache
from time import monotonic
from typing import cast
from urllib.parse import urlsplit

import httptools
import httpx

from gateway.core.errors import BackendFault, Unreachable, backend_error
from gateway.core.garbage import detached
from gateway.core.version import __version__
from gateway.upstream.compression import Inflater, inflater_for

MAX_REPLY_BYTES = 256 * 1024 * 1024
_MAX_HEAD_BYTES = 1024 * 1024
_HIGH_WATER = 64 * 1024  # unread bytes at which the backend is made to wait
_IDLE_SECONDS = 15
_TAIL_SECONDS = 1  # for the end of a body whose last record has been read
# A host that vanishes closes nothing, and an unstreamed call would wait out its whole deadline.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()  # honours SSL_CERT_FILE and SSL_CERT_DIR


def _unreachable(cause: BaseException) -> Unreachable:
    message = "The backend cannot be reached. Check that it is running, or try again."
    return Unreachable("backend_unavailable", message, repr(cause))


def _timed_out() -> BackendFault:
    message = "The backend did not answer in time. Try again, or ask for a shorter answer."
    return BackendFault("backend_timeout", message)


def _too_large() -> BackendFault:
    return backend_error("sent a reply that is too large")


class Connection(asyncio.Protocol):
    """One socket, and the reply that is arriving on it. Deadlines are `monotonic` times."""

    def __init__(self, endpoint: "Endpoint") -> None:
        self._endpoint = endpoint
        self._idle = endpoint.idle
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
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
            raise _timed_out()
        return piece

    def _take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._unread = 0
        if self._paused and self._error is None:
            self._paused = False
            self._socket.resume_reading()
        return data

    async def read_all(self, deadline: float) -> bytes:
        parts, size = [], 0
        while part := await self.read(deadline):
            parts.append(part)
            size += len(part)
            if size > MAX_REPLY_BYTES:
                raise _too_large()
        return b"".join(parts)

    def release(self, finished: bool) -> None:
        """Keep the socket if the backend has finished. Else close it, which cancels the call."""
        self._in_use = False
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
        if self._reusable and not self._paused and self._error is None:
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
            self.fail(_timed_out())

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
        elif self._unread > _HIGH_WATER and not self._paused:
            self._paused = True
            self._socket.pause_reading()
        return self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        if self.status and not framed and exc is None and self._error is None:
            self._complete = True  # such a body ends where the connection does
        self._error = self._error or backend_error("closed the connection early", repr(exc))
        self._idle.pop(self, None)
        self._wake()
        del self._parser  # it refers back to this object

    # Called by httptools.

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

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
        self, url: str, token: str | None, connect_timeout: float, address: str | None = None
    ) -> None:
        parts = urlsplit(url)
        self._secure = parts.scheme == "https"
        self._hostname = parts.hostname or ""
        self._host = address or self._hostname
        self._port = parts.port or (443 if self._secure else 80)
        self._prefix = parts.path
        self._connect_timeout = connect_timeout
        host = f"[{self._host}]" if ":" in self._host else self._host
        self.url = f"{parts.scheme}://{host}:{self._port}{parts.path}"
        self._headers = {
            "host": parts.netloc,
            "user-agent": f"generate-gateway/{__version__}",
            "content-type": "application/json",
            "accept-encoding": "identity",
        } | ({"authorization": f"Bearer {token}"} if token else {})
        self._head = "".join(f"{k}: {v}\r\n" for k, v in self._headers.items()).encode()
        self._active: set[Connection] = set()
        self.idle: dict[Connection, None] = {}
        self.heard = False  # set whenever a call receives anything

    async def post(self, path: str, body: bytes, headers: bytes, deadline: float) -> Connection:
        """Start a call, which the caller must `release`. `headers` are whole header lines."""
        target = (self._prefix + path).encode()
        message = b"POST %s HTTP/1.1\r\n%s%scontent-length: %d\r\n\r\n%s" % (
            (target, self._head, headers, len(body), body)
        )
        reuse = bool(self.idle)
        while True:
            connection = self.idle.popitem()[0] if reuse else await self._connect(deadline)
            self._active.add(connection)
            try:
                await connection.request(message, deadline)
            except BaseException as error:
                self.release(connection, finished=False)
                # The server may have closed an idle connection just as it was taken.
                closed = isinstance(error, BackendFault) and error.code == "backend_error"
                if not (reuse and closed and not connection.received):
                    raise
                reuse = False
            else:
                return connection

    def release(self, connection: Connection, finished: bool) -> None:
        self._active.discard(connection)
        connection.release(finished)

    async def _connect(self, deadline: float) -> Connection:
        try:
            async with asyncio.timeout(min(self._connect_timeout, deadline - monotonic())):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self),
                    self._host,
                    self._port,
                    ssl=_tls() if self._secure else None,
                    server_hostname=self._hostname if self._secure else None,
                )
        except TimeoutError as error:
            message = "Connecting to the backend timed out. Check that it is running."
            raise Unreachable("backend_timeout", message, repr(error)) from None
        except OSError as error:
            raise _unreachable(error) from None
        return connection

    async def ask(self, path: str, body: bytes | None, timeout: float) -> tuple[int, bytes]:
        """One exchange on a connection of its own, for discovery and health checks."""
        verify = _tls() if self._secure else False  # loading certificates is slow
        try:
            async with (
                asyncio.timeout(timeout),
                httpx.AsyncClient(verify=verify, trust_env=False, timeout=None) as client,
                client.stream(
                    "GET" if body is None else "POST",
                    self.url + path,
                    content=body,
                    headers=self._headers,
                    extensions={"sni_hostname": self._hostname},
                ) as reply,
            ):
                return reply.status_code, await _content(reply)
        except TimeoutError:
            raise _timed_out() from None
        except httpx.ConnectError as error:
            raise _unreachable(error) from None
        except (httpx.HTTPError, OSError) as error:  # httpx lets some TLS errors through
            raise backend_error("closed the connection early", repr(error)) from None

    def fail_calls(self, fault: BackendFault) -> None:
        for connection in self._active:
            connection.fail(detached(fault))

    def close(self) -> None:
        for connection in list(self.idle):
            connection.fail(backend_error("was removed"))


async def _content(reply: httpx.Response) -> bytes:
    """httpx would inflate it without a bound, and pass an unknown encoding on as it is."""
    inflater = inflater_for(reply.headers.get("content-encoding", ""))
    content = bytearray()
    async for part in reply.aiter_raw():
        if inflater is None:
            content += part
        else:
            inflater.feed(part)
            while len(content) <= MAX_REPLY_BYTES and (piece := inflater.take()):
                content += piece
                await asyncio.sleep(0)
        if len(content) > MAX_REPLY_BYTES:
            raise _too_large()
    if inflater is not None:
        inflater.finish()
    return bytes(content)
