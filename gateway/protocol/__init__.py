"""HTTP/1.1 for `gateway serve`. uvicorn runs the server, and this is its protocol class.

uvicorn's own class bounds neither headers nor pipelining, and has no way to write without a task.
"""

from gateway.protocol.connection import Protocol

__all__ = ["Protocol"]
