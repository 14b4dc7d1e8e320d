"""Runs the gateway as a server: the listening socket, the worker processes and the signals."""

import logging
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from functools import partial

from gateway.config.files import Files
from gateway.local import with_local_engine
from gateway.resources.process import tune_process
from gateway.server.listening import listen, reserve
from gateway.server.reloading import Reloader
from gateway.server.source import Source, Version
from gateway.server.supervisor import supervise
from gateway.server.tls import read_identity
from gateway.server.worker import Worker, run_alone
from gateway.telemetry.logs import configure_logging

log = logging.getLogger("gateway")


def serve(source: Source) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    tune_process()
    files = Files()
    settings = source.read(files)
    configure_logging(settings.log_format)
    identity = read_identity(settings, files)
    # The port comes first: a taken one should not cost a download to find out.
    with listen(settings) as listener, with_local_engine(settings) as settings:
        _serve(Reloader(source, files, Version(settings, identity)), listener)


def _serve(reloader: Reloader, listener: socket.socket) -> None:
    settings = reloader.version.settings
    if os.getpid() == 1:  # as in a container, where process 1 ignores signals with no handler
        signal.signal(signal.SIGTERM, lambda sig, frame: os._exit(128 + sig))
    with suppress(ValueError, OSError):  # allow more open files: each stream takes two sockets
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        most = 2**16 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    host, port = listener.getsockname()[:2]
    bound = f"[{host}]" if ":" in host else host
    scheme = "https" if settings.tls_cert else "http"
    url = f"{scheme}://{'127.0.0.1' if host in ('0.0.0.0', '::') else bound}:{port}"
    worker = Worker(reloader.version, url)  # a wrong setting shows here, before any other starts
    log.info("Listening on %s://%s:%d", scheme, bound, port)
    if settings.workers == 1:
        return run_alone(worker, reloader, listener)
    del worker
    if sys.platform != "linux":
        return supervise(reloader, listener.dup, url)
    # With one shared socket, whichever worker is awake takes a whole burst of connections, and
    # keep-alive holds them there. So each worker gets its own socket, and Linux spreads them.
    settings = settings.model_copy(update={"port": port})
    with reserve(listener):
        return supervise(reloader, partial(listen, settings, reuse_port=True), url)
