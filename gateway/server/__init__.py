"""Runs the gateway as a server: the listening socket, the worker processes and the signals."""

import logging
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from functools import partial

from gateway.app import Gateway
from gateway.config.settings import Settings
from gateway.server.listening import listen, reserve
from gateway.server.supervisor import supervise
from gateway.server.worker import run

__all__ = ["listen", "serve"]

log = logging.getLogger("gateway")


def serve(settings: Settings, listener: socket.socket) -> None:
    if os.getpid() == 1:  # as in a container, where process 1 ignores signals with no handler
        signal.signal(signal.SIGTERM, lambda sig, frame: os._exit(128 + sig))
    with suppress(ValueError, OSError):  # allow more open files: each stream takes two sockets
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        most = 2**16 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    host, port = listener.getsockname()[:2]
    bound = f"[{host}]" if ":" in host else host
    url = f"http://{'127.0.0.1' if host in ('0.0.0.0', '::') else bound}:{port}"
    app = Gateway(settings, url)  # a wrong setting shows here, before any worker starts
    log.info("Listening on http://%s:%d", bound, port)
    if settings.workers == 1:
        return run(app, lambda: listener)
    del app
    if sys.platform != "linux":
        return supervise(settings, listener.dup, url)
    # With one shared socket, whichever worker is awake takes a whole burst of connections, and
    # keep-alive holds them there. So each worker gets its own socket, and Linux spreads them.
    settings = settings.model_copy(update={"port": port})
    with reserve(listener):
        return supervise(settings, partial(listen, settings, reuse_port=True), url)
