"""Opens a connection to one backend: its name, the proxy and TLS."""

import asyncio
import ipaddress
import socket
import ssl
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from gateway.config.settings import ModelOptions
from gateway.core.errors import BackendFault, Unreachable
from gateway.resources.errands import HostName
from gateway.upstream.faults import refused, unreachable
from gateway.upstream.proxy import Proxy, Tunnel
from gateway.upstream.tls import Tls

P = TypeVar("P", bound=asyncio.Protocol)

_FRESH_SECONDS = 0.5  # in which a burst of connections shares one look-up
_DNS_PATIENCE = 0.25  # while there is an earlier answer to go on with


class Network:
    """What the connections to all of a model's replicas share. Wrong settings raise."""

    def __init__(self, options: ModelOptions) -> None:
        self.tls = Tls(options)
        self.proxy = Proxy(options.backend_proxy) if options.backend_proxy else None
        self.held = 0  # bytes of large replies that are being read


class Dialer:
    """`name` is what the certificate must be for, and `host` where the connection goes."""

    def __init__(self, network: Network, name: str, host: str, port: int, secure: bool) -> None:
        self.authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._network, self._name, self._secure = network, name, secure
        proxy = network.proxy
        host, self._port = (proxy.host, proxy.port) if proxy else (host, port)
        self._peer = "proxy" if proxy else "backend"
        self._host_name = None if _is_address(host) else HostName(host)
        self._addresses = [] if self._host_name else [host]
        self._fresh_until = 0.0

    async def dial(self, protocol: Callable[[], P], seconds: float) -> P:
        """Raises `Unreachable`, or `OutOfFiles`."""
        give_up = monotonic() + seconds
        try:
            if self._host_name and monotonic() >= self._fresh_until:
                await self._look_up(self._host_name, seconds)
            async with asyncio.timeout(give_up - monotonic()):
                *others, last = self._addresses
                for address in others:
                    try:
                        return await self._connect(protocol, address)
                    except ssl.SSLError:
                        raise
                    except OSError:
                        continue
                return await self._connect(protocol, last)
        except TimeoutError as error:
            message = f"Connecting to the {self._peer} timed out. Check that it is running."
            raise Unreachable("backend_timeout", message, repr(error)) from None
        except OSError as error:
            raise self._fault(error) from None

    async def _look_up(self, name: HostName, seconds: float) -> None:
        """While the name server is away, its last answer stands."""
        try:
            self._addresses = await name.look_up(_DNS_PATIENCE if self._addresses else seconds)
        except socket.gaierror as error:
            socket.socket().close()  # with no descriptor left, a look-up fails in this way too
            if not (self._addresses and error.errno == socket.EAI_AGAIN):
                raise
        self._fresh_until = monotonic() + _FRESH_SECONDS

    async def _connect(self, protocol: Callable[[], P], address: str) -> P:
        loop, proxy = asyncio.get_running_loop(), self._network.proxy
        if not self._secure:
            return (await loop.create_connection(protocol, address, self._port))[1]
        context, name = self._network.tls.context, self._name
        if proxy is None:
            _, connection = await loop.create_connection(
                protocol, address, self._port, ssl=context, server_hostname=name
            )
            return connection
        plain, tunnel = await loop.create_connection(Tunnel, address, self._port)
        try:
            await tunnel.open(plain, proxy, self.authority)
            connection = protocol()
            connection.connection_made(plain)  # `start_tls` leaves this call to its caller
            secured = await loop.start_tls(plain, connection, context, server_hostname=name)
        except BaseException:
            plain.abort()
            raise
        connection.connection_made(secured or plain)
        return connection

    def _fault(self, error: OSError) -> BackendFault:
        tls = self._network.tls
        if isinstance(error, socket.gaierror):
            message = f"The {self._peer}'s host name cannot be resolved. Check it, and the DNS."
            return Unreachable("backend_unavailable", message, repr(error))
        fault = tls.explain(error) or unreachable(error, self._peer)
        if type(fault) is not Unreachable or not self._secure:
            return fault
        # Before TLS 1.3, the handshake itself fails when the client is not accepted.
        if isinstance(error, ConnectionResetError) or "HANDSHAKE_FAILURE" in str(error):
            return tls.suspicion(repr(error))
        if isinstance(error, ssl.SSLError):
            advice = "If it does not speak TLS, use http:// in its URL."
            return refused(f"The TLS handshake with the backend failed. {advice}", repr(error))
        return fault


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
