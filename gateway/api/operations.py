"""The model list, probes and metrics. None of them calls a backend or Redis."""

import asyncio
import time

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.access.keys import may_use
from gateway.api.http.exchange import Exchange
from gateway.api.service import Service
from gateway.config.settings import Key
from gateway.core.errors import GatewayError, not_ready
from gateway.core.request import Json
from gateway.pipeline.job import ServedModel
from gateway.raw.generator import RawGenerator

_STARTED = int(time.time())


def _listing(name: str, model: ServedModel) -> Json:
    listing = {"id": name, "object": "model", "created": _STARTED, "owned_by": "gateway"}
    return listing | {"max_model_len": _context(model)}


def _context(model: ServedModel) -> int | None:
    generator = model.generator
    if isinstance(generator, RawGenerator) and generator.profile:
        return generator.profile.context
    return model.options.context_length


async def list_models(service: Service, exchange: Exchange, key: Key | None) -> None:
    models = [model for model in service.catalog.models if model.name and may_use(key, model.names)]
    data = [_listing(name, model) for model in models for name in model.names]
    await exchange.respond_json({"object": "list", "data": data})


async def show_model(service: Service, exchange: Exchange, key: Key | None) -> None:
    name = exchange.model_in_path or ""
    model = service.model(name, key)
    known = name if name in model.options.aliases else model.name
    if not known:
        raise not_ready()
    await exchange.respond_json(_listing(known, model))


async def health(service: Service, exchange: Exchange, key: Key | None) -> None:
    await exchange.respond_json({"status": "ok"})


async def readiness(service: Service, exchange: Exchange, key: Key | None) -> None:
    if service.state.draining:
        raise GatewayError("backend_unavailable", "The gateway is shutting down.")
    if not any(model.generator.is_ready for model in service.catalog.models):
        raise GatewayError("backend_unavailable", "No backend has answered yet.")
    await exchange.respond_json({"status": "ready"})


async def metrics(service: Service, exchange: Exchange, key: Key | None) -> None:
    page = await asyncio.to_thread(service.state.metrics.scrape)
    await exchange.respond(200, page, CONTENT_TYPE_PLAIN_0_0_4.encode())
