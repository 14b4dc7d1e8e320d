"""An HTTP proxy in front of the backends. It forwards plain calls, and tunnels those with TLS."""

import asyncio
import re
from base64 import b64encode
from urllib.parse import unquote_to_bytes, urlsplit

from gateway.core.errors import BackendFault, SetupError, Unreachable
from gateway.upstream.faults import refused

_MAX_HEAD_BYTES = 64 * 1024
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")


class Proxy:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self.host, self.port = parts.hostname or "", parts.port or 80
            usable = parts.scheme == "http" and self.host and parts.path in ("", "/")
        except ValueError:
            usable = False
        if not usable:  # the URL is not quoted, since it may hold a password
            raise SetupError(
                "backend_proxy: write http://[user:password@]host:port, and percent-encode the "
                "password. SOCKS, and TLS to the proxy itself, are not supported"
            )
        self.header = ""  # a whole header line
        if parts.username is not None:
            login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self.header = f"proxy-authorization: Basic {b64encode(login).decode()}\r\n"


def proxy_refusal(status: int) -> BackendFault:
    detail = f"HTTP {status} from the proxy"
    if status == 407:
        return refused("The proxy wants a login, or another one. Put it in backend_proxy.", detail)
    if status >= 500:
        message = "The proxy cannot reach the backend. Check that it is running, or try again."
        return Unreachable("backend_unavailable", message, detail)
    return refused("The proxy refuses to connect to the backend. Check backend_proxy.", detail)


class Tunnel(asyncio.Protocol):
    """The start of a connection to the proxy, up to its reply to CONNECT."""

    def __init__(self) -> None:
        self._head = b""
        self._answered = asyncio.Event()

    async def open(self, socket: asyncio.Transport, proxy: Proxy, target: str) -> None:
        socket.write(f"CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n{proxy.header}\r\n".encode())
        await self._answered.wait()
        status = _STATUS.match(self._head)
        if status is None:
            raise refused("What backend_proxy names does not answer like an HTTP proxy.")
        if not status[1].startswith(b"2"):
            raise proxy_refusal(int(status[1]))

    def data_received(self, data: bytes) -> None:
        self._head = (self._head + data)[:_MAX_HEAD_BYTES]
        if b"\r\n\r\n" in self._head or len(self._head) == _MAX_HEAD_BYTES:
            self._answered.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._answered.set()
