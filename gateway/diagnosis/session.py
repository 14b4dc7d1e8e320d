"""The real pipeline in this process, with no port, no Redis and no cache."""

import asyncio
import logging
from contextlib import aclosing, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from gateway.api import openai, tgi
from gateway.api.openai.chat import ChatWire
from gateway.api.openai.completions import CompletionsWire
from gateway.api.http.exchange import new_id
from gateway.api.explanation import explanation
from gateway.api.generation import count_usage
from gateway.access.keys import may_use
from gateway.api.openai.responses import ResponsesWire
from gateway.api.wire import Wire
from gateway.app import App
from gateway.config.settings import Key, Settings
from gateway.core.errors import BackendFault, GatewayError, SetupError
from gateway.core.events import Delta, fold
from gateway.core.request import Json
from gateway.diagnosis.terminal import printable
from gateway.raw.generator import Model
from gateway.pipeline.job import Origin
from gateway.telemetry import Report
from gateway.upstream.replica import MALFORMED, malformed

log = logging.getLogger("gateway")

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
WIRES: dict[str, type[Wire]] = {
    CHAT: ChatWire,
    COMPLETIONS: CompletionsWire,
    "/v1/responses": ResponsesWire,
    GENERATE: tgi.TgiWire,
    "/generate_stream": tgi.TgiWire,
}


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
        self.service = App(settings.model_copy(update={"redis": None, "tracing": False})).service
        self._watchers: dict[Model, asyncio.Task[None]] = {}

    async def ask(self, route: str, payload: Json, key: Key | None = None) -> Outcome:
        service, wire_format = self.service, WIRES[route]
        report = Report(f"req_{new_id()}", "POST", route, monotonic())
        origin = Origin(key.name if key else "")
        origin.forward = b"x-request-id: %s\r\n" % report.request_id.encode()
        trace = origin.record()
        try:
            request = wire_format.parse(route, payload, service.settings)
            default = None if wire_format.names_model else service.catalog.first_name
            model = service.catalog.find(request.model or default)
            origin.may_fall_back = bool(model.fallback and may_use(key, model.fallback))
            await self._discover_either(model, model.fallback if origin.may_fall_back else None)
            service.model(request.model or default, key)
            deltas = await service.pipeline.answer(request, origin, model, report)
            async with aclosing(deltas):
                choices = fold([delta async for delta in deltas])
        except GatewayError as error:
            body = (tgi if wire_format is tgi.TgiWire else openai).error_body(error)
            return Outcome(route, error.status, body, [], error, explanation(trace, report))
        wire = wire_format(request, report)
        for choice in choices:
            count_usage(choice, wire)
        return Outcome(route, 200, wire.whole(choices), choices, None, explanation(trace, report))

    async def _discover_either(self, model: Model, fallback: Model | None) -> None:
        problems = []
        for one in filter(None, (model, fallback)):
            try:
                await self.discover(one)
            except SetupError as problem:
                problems.append(problem)
        if not (model.profile or (fallback and fallback.profile)):
            raise problems[0]
        for passed in problems:
            log.warning("%s", passed)

    async def discover(self, model: Model) -> None:
        """Where a server would wait for its backend, this says at once what is wrong."""
        if model.profile:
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

    async def _check_replicas(self, model: Model) -> None:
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


def unusable(url: str, fault: BackendFault) -> SetupError:
    return SetupError(printable(f"{url}: {fault.message} {fault.detail}".strip()))
