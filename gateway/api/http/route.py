"""One line of the route table."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from gateway.api.http.body import Body
from gateway.api.http.exchange import Exchange
from gateway.api.service import Service
from gateway.config.settings import Key
from gateway.core.errors import GatewayError
from gateway.core.request import Json

Handler = Callable[[Service, Exchange, Key | None], Awaitable[None]]
ErrorBody = Callable[[GatewayError], Json]


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str  # also its label in metrics and logs
    summary: str
    handler: Handler
    body: type[Body] | None = None  # what its handler validates; this is for /openapi.json
    error_body: ErrorBody | None = None  # where its clients do not read OpenAI's
    probe: bool = False  # needs no key, answers while draining, and is not logged
    reply_type: str = "application/json"
