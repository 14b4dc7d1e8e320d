"""The one handler behind every route that generates text."""

import re
from time import monotonic
from typing import TypeVar
from urllib.parse import quote

import orjson

from gateway.access.keys import may_use
from gateway.api.http.exchange import LARGE_BODY_BYTES, Exchange
from gateway.api.http.reading import read_json
from gateway.api.service import Service
from gateway.api.wire import Wire
from gateway.cache.items import KeptItems
from gateway.config.settings import Key, Settings
from gateway.core import large_json
from gateway.core.caller import CacheMode, Caller, CompileLimit
from gateway.core.errors import GatewayError
from gateway.core.events import Delta, Deltas
from gateway.core.request import Request
from gateway.core.usage import Usage
from gateway.pipeline.collecting import collect
from gateway.pipeline.job import Job, ServedModel
from gateway.pipeline.split import Split
from gateway.resources.threads import in_thread
from gateway.telemetry.report import Report

W = TypeVar("W", bound=Wire)

# A reply or an event with more than this is encoded in a thread.
_INLINE_LOGPROBS, _INLINE_CHARACTERS = 256, 256 * 1024
_SMALL_BODY_BYTES = 4 * 1024  # work on a smaller one is quicker to do again than to look up
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_PRINTABLE = re.compile(rb"[ -~]{1,512}")


async def generate(
    wire_format: type[Wire], service: Service, exchange: Exchange, key: Key | None
) -> None:
    await answer(await read(wire_format, exchange, service.settings), service, exchange, key)


async def read(wire_format: type[W], exchange: Exchange, settings: Settings, growth: int = 0) -> W:
    return await read_json(
        exchange, settings, lambda payload: wire_format(payload, settings, exchange.report), growth
    )


async def answer(wire: Wire, service: Service, exchange: Exchange, key: Key | None) -> None:
    request, report = wire.request, exchange.report
    model = _model(wire, service, exchange, key)
    report.model, report.user = model.name, request.user
    if wire.keeps_items:
        items = kept_items(service, exchange, key, model)
        recalled = await wire.recall(items, service.settings)
        exchange.holding.add(2 * recalled)
        exchange.holding.reserve(recalled)  # for its prompt
        exchange.body_bytes += recalled
        exchange.is_heavy |= recalled > LARGE_BODY_BYTES
        request = wire.request
    exchange.wire = wire
    exchange.watch(heartbeats=request.stream)
    may_fall_back = model.fallback and may_use(key, service.catalog.names_reaching(model.fallback))
    caller, limiter = _caller(request, exchange, key, bool(may_fall_back)), service.state.limiter
    if not request.stream and limiter.abandoning.watches(caller.name):
        caller.metered = True
    if request.tools or exchange.body_bytes > _SMALL_BODY_BYTES:
        caller.memo = service.state.memos.of(caller.name, request.sampling.get("cache_salt"))
    if key and (request.format or request.tools):
        caller.compiles = _compiles(service, key, model)
    job = Job(request, caller, model, service.settings, report, exchange.holding, exchange.tab)
    job.keeps_answer = not request.stream or wire.keeps_items or exchange.trace is not None
    if request.stream and exchange.has_line and exchange.trace is None:
        job.shortcut = exchange.send_at_once
    try:
        deltas = service.state.pipeline(job)
        try:
            await (_stream if request.stream else _respond)(deltas, wire, exchange)
        finally:
            await deltas.aclose()
        limiter.abandoning.note_answer(report)
    except GatewayError as error:
        report.read_meter()
        # A failure that wrote nothing costs nothing, unless the key had used up its tokens.
        if not report.usage.completion_tokens and error.code != "rate_limit_exceeded":
            report.usage = Usage()
        raise
    finally:
        report.read_meter()
        if exchange.tab is not None:
            exchange.tab.settle(report.usage.total_tokens)
        if exchange.interruption is not None and not request.stream:
            limiter.abandoning.note_leaving(report)  # a tab has a deposit for what it cannot see


def _model(wire: Wire, service: Service, exchange: Exchange, key: Key | None) -> ServedModel:
    default = None if wire.names_model else service.catalog.first_name
    entry = service.entry(exchange.model_in_path or wire.request.model or default, key)
    model = service.catalog.resolve(entry, wire.request)
    if isinstance(entry, Split):  # TGI's replies have no field for the model
        exchange.reply_headers.append((b"x-gateway-side", quote(model.name).encode()))
    return model


def kept_items(
    service: Service, exchange: Exchange, key: Key | None, model: ServedModel
) -> KeptItems:
    off = model.options.cache == "off" or exchange.trace or cache_mode(exchange) == "bypass"
    ttl = None if off else model.options.cache_ttl
    return KeptItems(service.state.store, key.name if key else "", ttl)


def _caller(request: Request, exchange: Exchange, key: Key | None, may_fall_back: bool) -> Caller:
    return Caller(
        name=key.name if key else "",
        priority=key.priority if key else 0,
        metered=exchange.tab is not None,
        cache="bypass" if exchange.trace else cache_mode(exchange),
        forwarded_headers=forwarded_headers(exchange),
        large_body=exchange.is_heavy or request.is_long,
        may_fall_back=may_fall_back,
        span=exchange.span,
        trace=exchange.trace,
        calls=exchange.report.calls,
        budget=exchange.holding,
    )


def _compiles(service: Service, key: Key, model: ServedModel) -> CompileLimit | None:
    """A key that has the model to itself can stall nobody else."""
    if key.compile_seconds_per_minute is None or not model.queue.is_shared(key.name):
        return None
    return service.state.limiter.compiles(key.name, key.compile_seconds_per_minute)


def cache_mode(exchange: Exchange) -> CacheMode:
    if exchange.headers.get(b"x-use-cache", b"").lower() in (b"0", b"false"):
        return "bypass"
    if b"cache-control" in exchange.headers:
        directives = exchange.header_list(b"cache-control")
        if b"no-store" in directives:
            return "bypass"
        if b"no-cache" in directives:
            return "refresh"
    return "use"


def forwarded_headers(exchange: Exchange) -> bytes:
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
        if (delta.finish or delta.tokens or delta.prefill) and _is_large([delta]):
            events = await in_thread(wire.chunk, delta)
        else:
            events = wire.chunk(delta)
        if not unfinished:
            events += wire.end()
            if wire.keeps_items:
                await wire.keep()
            await exchange.send_event(events, last=True)
        elif events:
            await exchange.send_event(events)


async def _respond(deltas: Deltas, wire: Wire, exchange: Exchange) -> None:
    choices = await collect(deltas)
    if exchange.trace is not None:
        exchange.trace.answer = choices
    _settle(exchange.report, choices, last=True)

    if _is_large(choices):
        body = await in_thread(lambda: large_json.dumps(wire.whole(choices)))
    else:
        body = orjson.dumps(wire.whole(choices))
    if wire.keeps_items:
        await wire.keep()
    await exchange.respond(200, body)


def _is_large(deltas: list[Delta]) -> bool:
    characters = logprobs = 0
    for delta in deltas:
        characters += delta.characters + len(delta.echo)
        logprobs += delta.logprobs
    return logprobs > _INLINE_LOGPROBS or characters > _INLINE_CHARACTERS


def _settle(report: Report, finished: list[Delta], last: bool) -> None:
    for choice in finished:
        assert report.meter and choice.finish
        report.meter.settle(choice.index, choice.finish)
    if last:
        report.read_meter()
