"""The one handler behind every route that generates text."""

import re
from time import monotonic
from typing import TypeVar

import orjson

from gateway.access.keys import may_use
from gateway.api.http.body import parse_json
from gateway.api.http.exchange import Exchange
from gateway.api.service import Service
from gateway.api.wire import Wire
from gateway.cache.items import KeptItems
from gateway.config.settings import Key, Settings
from gateway.core.caller import CacheMode, Caller
from gateway.core.errors import GatewayError
from gateway.core.events import Delta, Deltas, fold
from gateway.core.request import Request
from gateway.core.usage import Usage
from gateway.pipeline.job import Job, ServedModel
from gateway.resources.threads import in_thread
from gateway.telemetry.report import Report

W = TypeVar("W", bound=Wire)

LARGE_BODY_BYTES = 64 * 1024
_INLINE_TOKENS = 1024  # a reply with more logprobs is encoded in a thread
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_PRINTABLE = re.compile(rb"[ -~]{1,512}")


async def generate(
    wire_format: type[Wire], service: Service, exchange: Exchange, key: Key | None
) -> None:
    await answer(await read(wire_format, exchange, service.settings), service, exchange, key)


async def read(wire_format: type[W], exchange: Exchange, settings: Settings) -> W:
    body = await exchange.body()

    def parse() -> W:
        return wire_format(parse_json(body, settings), settings, exchange.report)

    return await in_thread(parse) if len(body) > LARGE_BODY_BYTES else parse()


async def answer(wire: Wire, service: Service, exchange: Exchange, key: Key | None) -> None:
    request, report, limiter = wire.request, exchange.report, service.state.limiter
    default = None if wire.names_model else service.catalog.first_name
    model = service.model(exchange.model_in_path or request.model or default, key)
    report.model, report.user = model.name, request.user
    if key:
        await limiter.count_request(key, exchange.reply_headers)
    if wire.keeps_items:
        items = kept_items(service, exchange, key, model)
        exchange.body_bytes += await wire.recall(items, service.settings)
        request = wire.request
    exchange.wire = wire
    exchange.watch(heartbeats=request.stream)
    job = Job(request, _caller(request, exchange, key, model), model, service.settings, report)
    try:
        deltas = service.state.pipeline(job)
        try:
            await (_stream if request.stream else _respond)(deltas, wire, exchange)
        finally:
            await deltas.aclose()
    except GatewayError:
        report.read_meter()
        if not report.usage.completion_tokens:  # a failure that wrote nothing costs nothing
            report.usage = Usage()
        raise
    finally:
        report.read_meter()
        if key:
            limiter.charge(key, report.usage.total_tokens)


def kept_items(
    service: Service, exchange: Exchange, key: Key | None, model: ServedModel
) -> KeptItems:
    off = model.options.cache == "off" or exchange.trace or _cache_mode(exchange) == "bypass"
    ttl = None if off else model.options.cache_ttl
    return KeptItems(service.state.store, key.name if key else "", ttl)


def _caller(request: Request, exchange: Exchange, key: Key | None, model: ServedModel) -> Caller:
    return Caller(
        name=key.name if key else "",
        priority=key.priority if key else 0,
        cache="bypass" if exchange.trace else _cache_mode(exchange),
        forwarded_headers=_forwarded(exchange),
        large_body=exchange.body_bytes > LARGE_BODY_BYTES or request.is_long,
        may_fall_back=bool(model.fallback and may_use(key, model.fallback.names)),
        span=exchange.span,
        trace=exchange.trace,
    )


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
    report, trace = exchange.report, exchange.trace
    unfinished = wire.request.choices
    async for delta in deltas:
        if report.first_token is None:
            report.first_token = monotonic()
        if trace is not None:
            trace.answer.append(delta)
        if delta.finish:
            unfinished -= 1
            _settle(report, [delta], last=not unfinished)
        if not unfinished:
            events = wire.chunk(delta) + wire.end()
            if wire.keeps_items:
                await wire.keep()
            await exchange.send_event(events, last=True)
        elif events := wire.chunk(delta):
            await exchange.send_event(events)


async def _respond(deltas: Deltas, wire: Wire, exchange: Exchange) -> None:
    choices = fold([delta async for delta in deltas])
    if exchange.trace is not None:
        exchange.trace.answer = choices
    _settle(exchange.report, choices, last=True)

    def encode() -> bytes:
        return orjson.dumps(wire.whole(choices))

    scored = wire.request.logprobs is not None
    large = scored and sum(len(one.tokens) + len(one.prefill) for one in choices) > _INLINE_TOKENS
    body = await in_thread(encode) if large else encode()
    if wire.keeps_items:
        await wire.keep()
    await exchange.respond(200, body)


def _settle(report: Report, finished: list[Delta], last: bool) -> None:
    for choice in finished:
        assert report.meter and choice.finish
        report.meter.settle(choice.index, choice.finish)
    if last:
        report.read_meter()
