"""The one handler behind every route that generates text."""

import asyncio
import re
from contextlib import aclosing
from functools import partial
from time import monotonic

import orjson

from gateway.api.http.body import parse_json
from gateway.api.http.exchange import Exchange
from gateway.access.keys import may_use
from gateway.api.service import Service
from gateway.api.wire import Wire
from gateway.config.settings import Key, Settings
from gateway.core.events import Delta, Deltas, fold
from gateway.core.request import Request
from gateway.raw.generator import Model
from gateway.pipeline.job import CacheMode, Origin

HEAVY_BYTES = 64 * 1024
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_PRINTABLE = re.compile(rb"[ -~]{1,512}")


async def generate(
    wire_format: type[Wire], service: Service, exchange: Exchange, key: Key | None
) -> None:
    request, heavy = await read_request(wire_format, exchange, service.settings)
    model = choose_model(wire_format, request, service, exchange, key)
    report = exchange.report
    report.model = model.name
    origin = await admit(service, exchange, key, model)
    origin.heavy = heavy
    await deliver(wire_format(request, report), origin, model, service, exchange)


async def deliver(
    wire: Wire, origin: Origin, model: Model, service: Service, exchange: Exchange
) -> None:
    request, report, exchange.wire = wire.request, wire.report, wire
    exchange.watch(heartbeats=request.stream)
    async with aclosing(await service.pipeline.answer(request, origin, model, report)) as deltas:
        await (_stream if request.stream else _respond)(deltas, wire, exchange)
    if origin.charge and report.cache in ("hit", "shared"):
        origin.charge(report.prompt_tokens + report.completion_tokens)


async def read_request(
    wire_format: type[Wire], exchange: Exchange, settings: Settings
) -> tuple[Request, bool]:
    """The request, and whether it is so large that work on it must leave the event loop."""
    body = await exchange.body()

    def parse() -> Request:
        return wire_format.parse(exchange.report.route, parse_json(body, settings), settings)

    if len(body) > HEAVY_BYTES:
        return await asyncio.to_thread(parse), True
    return parse(), False


def choose_model(
    wire_format: type[Wire], request: Request, service: Service, exchange: Exchange, key: Key | None
) -> Model:
    default = None if wire_format.names_model else service.catalog.first_name
    return service.model(exchange.model_in_path or request.model or default, key)


async def admit(service: Service, exchange: Exchange, key: Key | None, model: Model) -> Origin:
    origin = Origin(cache=_cache_mode(exchange), forward=_forwarded(exchange))
    if exchange.span is not None:
        origin.send = exchange.span.send
    if key:
        await service.limiter.admit(key, exchange.reply_headers)
        origin.caller = key.name
        origin.may_fall_back = bool(model.fallback and may_use(key, model.fallback))
        if key.tokens_per_minute:
            origin.charge = partial(service.limiter.charge, key)
    return origin


def _cache_mode(exchange: Exchange) -> CacheMode:
    if exchange.headers.get(b"x-use-cache", b"").lower() in (b"0", b"false"):
        return "bypass"
    if b"cache-control" in exchange.headers:
        directives = exchange.header_list(b"cache-control")
        if b"no-store" in directives:
            return "bypass"
        if b"no-cache" in directives:
            return "refresh"
    return "use"


def _forwarded(exchange: Exchange) -> bytes:
    """The only request headers that reach a backend."""
    lines = b"x-request-id: %s\r\n" % exchange.report.request_id.encode()
    parent = exchange.headers.get(b"traceparent")
    if parent and _TRACEPARENT.fullmatch(parent):
        lines += b"traceparent: %s\r\n" % parent
        if _PRINTABLE.fullmatch(state := exchange.headers.get(b"tracestate", b"")):
            lines += b"tracestate: %s\r\n" % state
    return lines


async def _stream(deltas: Deltas, wire: Wire, exchange: Exchange) -> None:
    report = exchange.report
    unfinished = wire.request.choices
    async for delta in deltas:
        if report.first_token is None:
            report.first_token = monotonic()
        if delta.finish:
            count_usage(delta, wire)
            unfinished -= 1
            if not unfinished:
                await exchange.send_event(wire.chunk(delta) + wire.end(), last=True)
                continue
        if events := wire.chunk(delta):
            await exchange.send_event(events)


async def _respond(deltas: Deltas, wire: Wire, exchange: Exchange) -> None:
    choices = fold([delta async for delta in deltas])
    tokens = 0
    for choice in choices:
        count_usage(choice, wire)
        tokens += len(choice.tokens) + len(choice.prefill)

    def encode() -> bytes:
        return orjson.dumps(wire.whole(choices))

    await exchange.respond(200, await asyncio.to_thread(encode) if tokens > 1024 else encode())


def count_usage(choice: Delta, wire: Wire) -> None:
    assert choice.finish
    wire.report.completion_tokens += choice.finish.completion_tokens
    wire.report.reasoning_tokens += choice.finish.reasoning_tokens
    if choice.index % wire.request.n == 0:  # a prompt counts once, however many choices it has
        wire.report.prompt_tokens += choice.finish.prompt_tokens
        if choice.finish.cached_tokens is not None:
            earlier = wire.report.cached_tokens or 0
            wire.report.cached_tokens = earlier + choice.finish.cached_tokens
