"""What both routes do between reading a body and writing its reply."""

from urllib.parse import quote

from msgspec import Struct

from gateway.access.keys import may_use
from gateway.api.fields import end_user, unknown_fields
from gateway.api.generation import cache_mode, forwarded_headers
from gateway.api.http.body import Body
from gateway.api.http.exchange import LARGE_BODY_BYTES, Exchange
from gateway.api.service import Service
from gateway.config.settings import Key, Settings
from gateway.core.caller import Caller
from gateway.core.errors import invalid, unsupported
from gateway.core.request import Json
from gateway.core.usage import Usage
from gateway.core.vectors import Batch, Result, tokens_of
from gateway.pipeline.job import ServedModel
from gateway.pipeline.split import Split
from gateway.pipeline.vectors.answering import answer
from gateway.pipeline.vectors.job import VectorJob
from gateway.pipeline.vectors.standing_in import side_for

# Engines' own fields, without which the results would be others than the caller means.
_INSTRUCTIONS = ("instruction", "instruct", "prompt_name")


class Asked(Struct):
    batch: Batch
    model: str | None
    user: str | None
    ignored: tuple[str, ...]


def asked(batch: Batch, body: Body, payload: Json, settings: Settings) -> Asked:
    """Checks what both routes' bodies share."""
    field, most = batch.field, settings.max_choices
    if not 0 < len(batch.inputs) <= most:
        raise invalid(field, f"{field}: give 1 to {most} of them, not {len(batch.inputs)}.")
    for name in _INSTRUCTIONS:
        if payload.get(name):
            raise unsupported(name, f"{name} is not supported. Write the instruction in the text.")
    return Asked(batch, payload.get("model"), end_user(payload), unknown_fields(body))


async def results_for(
    request: Asked, service: Service, exchange: Exchange, key: Key | None
) -> list[Result]:
    report, state = exchange.report, service.state
    model = _model(request, service, exchange, key)
    report.user, report.ignored = request.user, request.ignored
    exchange.watch(heartbeats=False)
    if exchange.tab is not None:
        exchange.tab.advice = "Send fewer inputs at once. "
    fallback = model.fallback
    caller = Caller(
        name=key.name if key else "",
        priority=key.priority if key else 0,
        cache=cache_mode(exchange),
        forwarded_headers=forwarded_headers(exchange),
        large_body=exchange.body_bytes > LARGE_BODY_BYTES,
        may_fall_back=bool(fallback and may_use(key, service.catalog.names_reaching(fallback))),
        span=exchange.span,
        calls=report.calls,
    )
    job = VectorJob(
        request.batch, caller, model, service.settings, report, exchange.holding, exchange.tab
    )
    try:
        results = await answer(job, state.store, state.metrics)
        # Until now it held what the backends have read, which is what a failure costs.
        report.usage = Usage(tokens_of(results))
    finally:
        if exchange.tab is not None:
            exchange.tab.settle(report.usage.total_tokens)
    return results


def _model(request: Asked, service: Service, exchange: Exchange, key: Key | None) -> ServedModel:
    entry = service.entry(exchange.model_in_path or request.model, key)
    if not isinstance(entry, Split):
        return service.catalog.resolve(entry, None)
    side = side_for(entry, request.batch)
    exchange.reply_headers.append((b"x-gateway-side", quote(side.name).encode()))
    return service.catalog.with_fallback(side, entry, None)


def usage_of(exchange: Exchange) -> Json:
    tokens = exchange.report.usage.prompt_tokens
    return {"prompt_tokens": tokens, "total_tokens": tokens}
