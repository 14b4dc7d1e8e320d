"""The handler of POST /v1/responses, which picks the wire format that the request asks for."""

from gateway.api.counting import measure_prompt
from gateway.api.generation import answer
from gateway.api.http.exchange import Exchange
from gateway.api.http.reading import read_json
from gateway.api.openai.responses import codex
from gateway.api.openai.responses.compact import TriggeredWire, ends_in_trigger
from gateway.api.openai.responses.wire import OpenResponsesWire, ResponsesWire
from gateway.api.service import Service
from gateway.catalog import Entry
from gateway.config.settings import Key
from gateway.core.request import Json
from gateway.raw.generator import RawGenerator
from gateway.resources.threads import in_thread

_SUMMARY_ROOM = 4096  # tokens
_MOST_CUTS = 3  # what a cut saves in tokens is only an estimate


async def respond(service: Service, exchange: Exchange, key: Key | None) -> None:
    usual = OpenResponsesWire if b"openresponses-version" in exchange.headers else ResponsesWire

    def read(payload: Json) -> ResponsesWire:
        wire_format = TriggeredWire if ends_in_trigger(payload) else usual
        return wire_format(payload, service.settings, exchange.report)

    wire = await read_json(exchange, service.settings, read)
    if isinstance(wire, TriggeredWire):
        await _make_room(wire, service, exchange, key)
    elif codex.OWN_HEADER in exchange.headers:
        wire.full_at = codex.compaction_limit(_entry(wire, service, exchange, key))
    await answer(wire, service, exchange, key)


def _entry(wire: ResponsesWire, service: Service, exchange: Exchange, key: Key | None) -> Entry:
    return service.entry(exchange.model_in_path or wire.request.model, key)


async def _make_room(
    wire: TriggeredWire, service: Service, exchange: Exchange, key: Key | None
) -> None:
    """Codex asks for a summary once it has overflowed, and a refusal would end its thread."""
    model = service.catalog.resolve(_entry(wire, service, exchange, key), wire.request)
    if not (isinstance(model.generator, RawGenerator) and model.generator.is_ready):
        return
    profile = model.generator.ready()
    if profile.context is None:
        return
    most = profile.context - min(profile.context // 4, _SUMMARY_ROOM)
    most = min(most, profile.max_input or most)
    for _ in range(_MOST_CUTS):
        characters, tokens = await measure_prompt(wire.request, model, exchange, key)
        if tokens is None or tokens <= most:
            break
        await in_thread(wire.shorten, (tokens - most + 64) * characters // tokens)
    if wire.longest_result:
        adjusted = b"tool_output_characters=%d" % wire.longest_result
        exchange.reply_headers.append((b"x-gateway-adjusted", adjusted))
