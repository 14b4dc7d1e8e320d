"""A wire format: how one family of routes reads a request and writes its answer."""

from abc import ABC, abstractmethod
from typing import ClassVar

import orjson

from gateway.cache.items import KeptItems
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from gateway.core.events import Delta
from gateway.core.messages import Text
from gateway.core.request import Json, Request
from gateway.telemetry.report import Report


def named_event(kind: str, **fields: object) -> bytes:
    """A server-sent event whose name is also its data's `type`."""
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields}))


class Wire(ABC):
    """One is made for each request. It keeps whatever of the body its reply depends on."""

    names_model: ClassVar[bool] = True  # whether its clients have a field for the model
    heartbeat: ClassVar[bytes] = b": keep-alive\n\n"  # what a silent stream sends
    keeps_items: ClassVar[bool] = False  # whether `recall` and `keep` are called

    def __init__(self, payload: Json, settings: Settings, report: Report) -> None:
        self.report = report  # has the model's name, and in the end the usage
        self.request = self.read(payload, settings)

    @abstractmethod
    def read(self, payload: Json, settings: Settings) -> Request:
        """Validates the body. It may be run in a thread."""

    @abstractmethod
    def whole(self, choices: list[Delta]) -> object:
        """The unstreamed reply."""

    @abstractmethod
    def chunk(self, delta: Delta) -> bytes:
        """The events for one delta."""

    def more_text(self, text: str) -> bytes:
        """The same, for the only choice once its text has begun."""
        return self.chunk(Delta(0, [Text(text)]))

    @abstractmethod
    def end(self) -> bytes:
        """What closes a stream that went well."""

    def broken(self, error: GatewayError) -> bytes | None:
        """What closes one that did not; by default, the route's error body as an event."""
        return None

    async def recall(self, items: KeptItems, settings: Settings) -> int:
        """Completes the request with the earlier items that it names. Gives their size in bytes."""
        return 0

    async def keep(self) -> None:
        """Called when the reply is written, and before the client has its end."""
        return
