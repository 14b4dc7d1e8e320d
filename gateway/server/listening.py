"""The listening socket."""

import socket
from collections.abc import Callable

from gateway.config.settings import Settings
from gateway.core.errors import SetupError

Listener = Callable[[], socket.socket]  # called when a process is ready for connections

BACKLOG = 4096


def listen(settings: Settings, reuse_port: bool = False) -> socket.socket:
    address = (settings.host.strip("[]"), settings.port)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server(
            address,
            family=family,
            backlog=BACKLOG,
            reuse_port=reuse_port,
            dualstack_ipv6=address[0] == "::",
        )
    except (OSError, ValueError) as error:
        raise SetupError(
            f"cannot listen on {settings.host}:{settings.port} ({error}); set --host or --port"
        ) from None
    set_patience(listener, settings)
    return listener


def set_patience(listener: socket.socket, settings: Settings) -> None:
    """Linux then drops a client that stops reading."""
    if hasattr(socket, "TCP_USER_TIMEOUT") and listener.fileno() >= 0:
        patience = max(model.total_timeout for model in settings.served_models())
        milliseconds = int(min(patience, 86400) * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def reserve(listener: socket.socket) -> socket.socket:
    """Replace the listener with a socket that takes no connections, but keeps its port."""
    holder, address = socket.socket(listener.family), listener.getsockname()
    listener.close()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    # SO_REUSEADDR is on for the bind, since an earlier run's closed connections may linger on the
    # port. Then it is turned off, so that no other server can bind the port in the same way.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(address)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return holder
