"""The real handler and pipeline in this process, with no port, no Redis and no cache."""

import asyncio
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson
from starlette.types import Message

from gateway.access.keys import may_use
from gateway.api.anthropic.messages import MessagesWire
from gateway.api.explanation import explanation
from gateway.api.generation import answer, read
from gateway.api.http.exchange import Exchange
from gateway.api.openai import common as openai
from gateway.api.openai.chat import ChatWire
from gateway.api.openai.completions import CompletionsWire
from gateway.api.openai.responses.wire import ResponsesWire
from gateway.api.routes import ROUTES
from gateway.api.tgi import generate as tgi
from gateway.api.wire import Wire
from gateway.app import Gateway
from gateway.config.settings import Key, Settings
from gateway.core.errors import BackendFault, GatewayError, SetupError
from gateway.core.events import Delta, fold
from gateway.core.request import Json
from gateway.core.trace import Trace
from gateway.diagnosis.terminal import printable
from gateway.pipeline.job import ServedModel
from gateway.upstream.pooled import PooledGenerator
from gateway.upstream.reading import MALFORMED, malformed

log = logging.getLogger("gateway")

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
MESSAGES = "/v1/messages"
WIRES: dict[str, type[Wire]] = {
    CHAT: ChatWire,
    COMPLETIONS: CompletionsWire,
    "/v1/responses": ResponsesWire,
    MESSAGES: MessagesWire,
    GENERATE: tgi.TgiWire,
    "/generate_stream": tgi.TgiWire,
}
_ERROR_BODIES = {route.path: route.error_body or openai.error_body for route in ROUTES}


@dataclass(frozen=True, slots=True)
class Outcome:
    route: str
    status: int
    reply: Any  # the route's body; that of a stream is folded up
    choices: list[Delta]
    error: GatewayError | None
    explanation: Json


class Session:
    def __init__(self, settings: Settings) -> None:
        gateway = Gateway(settings.model_copy(update={"redis": None, "tracing": False}))
        self.service = gateway.service
        self._watchers: dict[PooledGenerator, asyncio.Task[None]] = {}

    async def ask(self, route: str, payload: Json, key: Key | None = None) -> Outcome:
        service, wire_format = self.service, WIRES[route]
        exchange = _exchange(route, payload, service.settings)
        trace = exchange.trace = Trace()
        try:
            wire = await read(wire_format, exchange, service.settings)
            await self._discover_for(wire, key)
            await answer(wire, service, exchange, key)
        except GatewayError as error:
            body = _ERROR_BODIES[route](error)
            told = explanation(trace, exchange.report)
            return Outcome(route, error.status, body, [], error, told)
        finally:
            exchange.close()
        choices, told = fold(trace.answer), explanation(trace, exchange.report)
        unused_wire = wire_format(payload, service.settings, exchange.report)
        reply = json.loads(orjson.dumps(unused_wire.whole(choices)))  # parts may be encoded already
        return Outcome(route, 200, reply, choices, None, told)

    async def _discover_for(self, wire: Wire, key: Key | None) -> None:
        """The request's model and its fallback. It is enough that one of them answers."""
        catalog = self.service.catalog
        name = wire.request.model or (None if wire.names_model else catalog.first_name)
        model = catalog.find(name, request=wire.request)
        models = [model]
        if model.fallback and may_use(key, catalog.names_reaching(model.fallback)):
            models.append(model.fallback)
        problems = []
        for one in models:
            try:
                await self.discover(pooled_generator(one))
            except SetupError as problem:
                problems.append(problem)
        if len(problems) == len(models):
            raise problems[0]
        for passed in problems:
            log.warning("%s", passed)

    async def discover(self, model: PooledGenerator) -> None:
        """Where a server would wait for its backend, this says at once what is wrong."""
        if model.found:
            return
        await self._check_replicas(model)
        leader, replicas = model.pool.leader(), model.pool.replicas
        if leader is None:
            problems = [f"{replica.endpoint.url}: {replica.problem}" for replica in replicas]
            unresolved = f"{', '.join(model.options.backends)}: The name has no address."
            raise SetupError(printable(" ".join(problems) or unresolved))
        try:
            await model.discover(leader)
        except (BackendFault, *MALFORMED) as error:
            fault = error if isinstance(error, BackendFault) else malformed(error)
            raise unusable(leader.endpoint.url, fault) from None

    async def _check_replicas(self, model: PooledGenerator) -> None:
        pool, checked, level = model.pool, asyncio.Event(), log.level
        log.setLevel(logging.ERROR)  # it would say that it is waiting for the backend
        self._watchers[model] = asyncio.create_task(pool.watch(checked.set))
        with suppress(TimeoutError):  # a DNS name that has no address gives no replica to check
            await asyncio.wait_for(checked.wait(), model.options.health_timeout)
        while not all(replica.checked for replica in pool.replicas):
            checked.clear()
            await checked.wait()
        log.setLevel(level)

    async def aclose(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        await asyncio.gather(*self._watchers.values(), return_exceptions=True)
        for generator in self._watchers:
            generator.close()


def pooled_generator(model: ServedModel) -> PooledGenerator:
    assert isinstance(model.generator, PooledGenerator)
    return model.generator


def _exchange(route: str, payload: Json, settings: Settings) -> Exchange:
    """With a client that sends this body, never leaves, and keeps nothing of the reply."""
    unread: asyncio.Queue[Message] = asyncio.Queue()
    unread.put_nowait({"type": "http.request", "body": orjson.dumps(payload)})

    async def discard(message: Message) -> None:
        pass

    return Exchange({"method": "POST", "headers": []}, unread.get, discard, settings, route)


def unusable(url: str, fault: BackendFault) -> SetupError:
    return SetupError(printable(f"{url}: {fault.message} {fault.detail}".strip()))
