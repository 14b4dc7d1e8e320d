"""The route table."""

import json
from functools import partial

from gateway.api import openapi, operations, tokenizing
from gateway.api.anthropic import errors as anthropic
from gateway.api.anthropic.messages import MessagesWire
from gateway.api.anthropic.request import CountBody, MessagesBody
from gateway.api.counting import count_tokens
from gateway.api.generation import generate
from gateway.api.http.exchange import Exchange
from gateway.api.http.route import Route
from gateway.api.openai.chat import ChatBody, ChatWire
from gateway.api.openai.completions import CompletionBody, CompletionsWire
from gateway.api.openai.responses.compact import CompactWire
from gateway.api.openai.responses.handlers import respond
from gateway.api.openai.responses.request import ResponsesBody
from gateway.api.openai.responses.wire import ResponsesWire
from gateway.api.playground import handlers as playground
from gateway.api.service import Service
from gateway.api.status import status
from gateway.api.tgi import generate as tgi
from gateway.api.tgi.info import info
from gateway.api.vectors.embeddings import EmbeddingsBody, embeddings
from gateway.api.vectors.rerank import RerankBody, rerank
from gateway.config.settings import Key, Settings
from gateway.resources.threads import in_thread


def routes_for(settings: Settings) -> list[Route]:
    return ROUTES + _PLAYGROUND if settings.serves_playground else ROUTES


async def _describe(service: Service, exchange: Exchange, key: Key | None) -> None:
    await exchange.respond(200, await in_thread(_description, service.settings, bool(key)))


def _description(settings: Settings, keyed: bool) -> bytes:
    # A seed's upper bound is too large for orjson.
    return json.dumps(openapi.document(routes_for(settings), keyed)).encode()


_count_input = partial(count_tokens, ResponsesWire, {"object": "response.input_tokens"})
_compact = partial(generate, CompactWire)
_message = partial(generate, MessagesWire)
_count_message = partial(count_tokens, MessagesWire, {})
_get, _post = partial(Route, "GET"), partial(Route, "POST")
_anthropic = partial(_post, error_body=anthropic.error_body)

ROUTES = [
    _post("/v1/chat/completions", "Answer a chat", partial(generate, ChatWire), ChatBody),
    _post("/v1/completions", "Continue text", partial(generate, CompletionsWire), CompletionBody),
    _post("/v1/responses", "Respond to a conversation", respond, ResponsesBody),
    _post("/v1/responses/input_tokens", "Count a response's prompt", _count_input, ResponsesBody),
    _post("/v1/responses/compact", "Sum a conversation up", _compact, ResponsesBody),
    _anthropic("/v1/messages", "Answer a chat, as Anthropic does", _message, MessagesBody),
    _anthropic("/v1/messages/count_tokens", "Count a chat's prompt", _count_message, CountBody),
    _post("/v1/embeddings", "Turn texts into vectors", embeddings, EmbeddingsBody),
    _post("/v1/rerank", "Order documents by their relevance to a query", rerank, RerankBody),
    _get("/v1/models", "List the models", operations.list_models),
    _get("/v1/models/{id}", "Show a model", operations.show_model),
    *(
        _post(path, summary, partial(generate, tgi.TgiWire), tgi.GenerateBody, tgi.error_body)
        for path, summary in (
            ("/generate", "Continue text, as TGI does"),
            ("/generate_stream", "Stream a continuation, as TGI does"),
            ("/v1", "TGI's root route, for a base URL that ends in /v1"),
            ("/", "TGI's root route"),
        )
    ),
    _get("/info", "Describe the model, as TGI does", info, error_body=tgi.error_body),
    _post("/tokenize", "Turn text into tokens", tokenizing.tokenize, tokenizing.TokenizeBody),
    _post("/detokenize", "Turn tokens into text", tokenizing.detokenize, tokenizing.DetokenizeBody),
    _get("/tokenizer_info", "Show special tokens and the template", tokenizing.tokenizer_info),
    _get("/openapi.json", "This description", _describe),
    _get("/status", "Replicas, queues, Redis and the last reload, for an admin key", status),
    _get("/healthz", "Whether the process is alive", operations.health, probe=True),
    _get("/readyz", "Whether it takes requests", operations.readiness, probe=True),
    _get("/metrics", "Prometheus metrics", operations.metrics, probe=True, reply_type="text/plain"),
]
_PLAYGROUND = [
    # A browser cannot send a key for the page itself, which holds nothing of this gateway.
    _get("/playground", "The playground", playground.page, probe=True, reply_type="text/html"),
    _post("/playground/explain", "Answer a chat and explain it", playground.explain, ChatBody),
]
