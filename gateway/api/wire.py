"""A wire format: how one route family reads a request and writes its answer."""

from abc import ABC, abstractmethod
from typing import ClassVar

from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from gateway.core.events import Delta
from gateway.core.request import Json, Request
from gateway.telemetry import Report


class Wire(ABC):
    names_model: ClassVar[bool] = True  # whether its clients have a field for the model

    def __init__(self, request: Request, report: Report) -> None:
        self.request = request
        self.report = report  # has the model's name, and the usage so far

    @staticmethod
    @abstractmethod
    def parse(route: str, payload: Json, settings: Settings) -> Request: ...

    @abstractmethod
    def whole(self, choices: list[Delta]) -> object:
        """The unstreamed reply."""

    @abstractmethod
    def chunk(self, delta: Delta) -> bytes:
        """The events for one delta."""

    @abstractmethod
    def end(self) -> bytes:
        """What closes a stream that went well."""

    def broken(self, error: GatewayError) -> bytes | None:
        """What closes one that did not; by default, the route's error body as an event."""
        return None
