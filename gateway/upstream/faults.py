"""The failures of a connection that are not all treated alike."""

import errno
import ssl

from gateway.core.errors import BackendFault, Unreachable, backend_error


class Dropped(BackendFault):
    """The connection ended before the reply did, as it does when a server crashes."""

    stale = False  # nothing came on a connection that had been idle, so it may only have expired


class Refused(Unreachable):
    """A certificate or the proxy is in the way. The message says how, and waiting will not help."""


class OutOfFiles(BackendFault):
    """The gateway's own trouble, which says nothing of the replica."""


def dropped(cause: BaseException | None) -> BackendFault:
    if type(cause) is ssl.SSLError:  # its subclasses are ways to close
        return backend_error("broke the TLS protocol", repr(cause))
    fault = backend_error("closed the connection early", repr(cause))
    return Dropped(fault.code, fault.message, fault.detail)


def refused(message: str, detail: str = "") -> Refused:
    return Refused("backend_unavailable", message, detail)


def unreachable(cause: OSError, what: str = "backend") -> BackendFault:
    if cause.errno in (errno.EMFILE, errno.ENFILE):
        message = (
            "The gateway has run out of file descriptors. Try again, or raise its limit on open "
            "files (ulimit -n)."
        )
        return OutOfFiles("backend_unavailable", message, repr(cause), retry_after=1)
    message = f"The {what} cannot be reached. Check that it is running, or try again."
    return Unreachable("backend_unavailable", message, repr(cause))


def timed_out() -> BackendFault:
    message = "The backend did not answer in time. Try again, or ask for a shorter answer."
    return BackendFault("backend_timeout", message)


def too_large() -> BackendFault:
    return backend_error("sent a reply that is too large")
