"""What the gateway's own server offers a request, beside ASGI.

Through ASGI alone, hearing that a client has left takes a task, and so does every write. Under
another server there is no line, and requests only cost more.
"""

from collections.abc import Callable
from typing import Protocol

LINE = "gateway.line"  # its key in the scope


class Line(Protocol):
    more_body: bool  # some of the request is still to arrive
    left: bool
    on_leaving: Callable[[], None] | None

    def take_body(self) -> bytes:
        """What has arrived, in place of `receive`."""

    @property
    def is_clear(self) -> bool:
        """Whether a stream has begun, and its client keeps up."""

    def send_at_once(self, data: bytes) -> None:
        """More of the stream, while the line is clear."""
