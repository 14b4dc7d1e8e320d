"""The model list, probes and metrics. None of them calls a backend or Redis."""

import time

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.access.keys import may_use
from gateway.api.http.exchange import Exchange
from gateway.api.openai.responses import codex
from gateway.api.service import Service, context_of
from gateway.catalog import Entry
from gateway.config.settings import Key
from gateway.core.errors import GatewayError, not_ready
from gateway.core.request import Json
from gateway.resources.threads import in_thread

_STARTED = int(time.time())
_STARTED_AT = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED))


def _listing(name: str, entry: Entry, exchange: Exchange) -> Json:
    context = context_of(entry)
    listing = {"id": name, "object": "model", "created": _STARTED, "owned_by": "gateway"}
    listing["max_model_len"] = context
    if b"anthropic-version" in exchange.headers:
        listing |= {"type": "model", "display_name": name, "lifecycle": "active"}
        listing |= {"created_at": _STARTED_AT, "max_input_tokens": context}
    return listing


async def list_models(service: Service, exchange: Exchange, key: Key | None) -> None:
    entries = [one for one in service.catalog.entries if one.name and may_use(key, one.names)]
    data = [_listing(name, entry, exchange) for entry in entries for name in entry.names]
    page: Json = {"object": "list", "data": data}
    if b"anthropic-version" in exchange.headers:
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        page |= {"has_more": False, "first_id": first, "last_id": last}
    if b"client_version=" in exchange.query:  # which only Codex sends
        page["models"] = codex.catalog(entries)
    await exchange.respond_json(page)


async def show_model(service: Service, exchange: Exchange, key: Key | None) -> None:
    name = exchange.model_in_path or ""
    service.model(name, key)  # which refuses a model that the key may not use
    entry = service.catalog.entry(name)
    known = name if name in entry.options.aliases else entry.name
    if not known:
        raise not_ready()
    await exchange.respond_json(_listing(known, entry, exchange))


async def health(service: Service, exchange: Exchange, key: Key | None) -> None:
    await exchange.respond_json({"status": "ok"})


async def readiness(service: Service, exchange: Exchange, key: Key | None) -> None:
    if service.state.draining:
        raise GatewayError("backend_unavailable", "The gateway is shutting down.")
    ready = [model.generator.is_ready for model in service.catalog.models]
    if not any(ready):
        raise GatewayError("backend_unavailable", "No backend has answered yet.")
    # Or a new pod would replace one that serves a model which this one still refuses.
    if service.state.starting and not all(ready):
        raise GatewayError("backend_unavailable", "Some models are still being loaded.")
    await exchange.respond_json({"status": "ready"})


async def metrics(service: Service, exchange: Exchange, key: Key | None) -> None:
    service.state.metrics.tally.apply()
    page = await in_thread(service.state.metrics.scrape)
    await exchange.respond(200, page, CONTENT_TYPE_PLAIN_0_0_4.encode())
