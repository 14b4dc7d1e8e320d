"""The route table."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from gateway.api import openai, operations, tgi, tokenizing
from gateway.api.chat import ChatWire
from gateway.api.completions import CompletionsWire
from gateway.api.exchange import Exchange
from gateway.api.generation import generate
from gateway.api.responses import ResponsesWire
from gateway.api.service import Service
from gateway.config.settings import Key
from gateway.core.errors import GatewayError
from gateway.core.request import Json

Handler = Callable[[Service, Exchange, Key | None], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str  # also its label in metrics and logs
    handler: Handler
    error_body: Callable[[GatewayError], Json] = openai.error_body
    probe: bool = False  # needs no key, answers while draining, and is not logged


ROUTES = [
    Route("POST", "/v1/chat/completions", partial(generate, ChatWire)),
    Route("POST", "/v1/completions", partial(generate, CompletionsWire)),
    Route("POST", "/v1/responses", partial(generate, ResponsesWire)),
    Route("GET", "/v1/models", operations.list_models),
    Route("GET", "/v1/models/{id}", operations.show_model),
    *(
        Route("POST", path, partial(generate, tgi.TgiWire), tgi.error_body)
        for path in ("/generate", "/generate_stream", "/v1", "/")
    ),
    Route("GET", "/info", tgi.info, tgi.error_body),
    Route("POST", "/tokenize", tokenizing.tokenize),
    Route("POST", "/detokenize", tokenizing.detokenize),
    Route("GET", "/tokenizer_info", tokenizing.tokenizer_info),
    Route("GET", "/healthz", operations.health, probe=True),
    Route("GET", "/readyz", operations.readiness, probe=True),
    Route("GET", "/metrics", operations.metrics, probe=True),
]
