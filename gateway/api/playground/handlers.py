"""/playground: a static page, and a chat route for it whose replies explain themselves."""

import orjson
from msgspec.structs import replace

from gateway.api.explanation import explanation
from gateway.api.generation import answer, read
from gateway.api.http.exchange import Exchange
from gateway.api.openai.chat import ChatWire
from gateway.api.openai.common import error_body
from gateway.api.playground.document import document
from gateway.api.service import Service
from gateway.config.settings import Key, Settings
from gateway.core.errors import GatewayError, invalid
from gateway.core.events import Delta
from gateway.core.request import Json, Request
from gateway.core.trace import Trace


async def page(service: Service, exchange: Exchange, key: Key | None) -> None:
    html, policy = document()
    exchange.reply_headers += [
        (b"content-security-policy", policy),
        (b"x-content-type-options", b"nosniff"),
        (b"cache-control", b"no-cache"),
    ]
    await exchange.respond(200, html, b"text/html; charset=utf-8")


class _ExplainedWire(ChatWire):
    def read(self, payload: Json, settings: Settings) -> Request:
        self.trace = Trace()
        request = super().read(payload, settings)
        if request.n > 1:  # every token of every choice would be held until the end
            raise invalid("n", "n: this route explains one choice. Use gateway explain for more.")
        return replace(request, route="/v1/chat/completions")  # whose cache key is the one to show

    def explained(self) -> Json:
        return {"explanation": explanation(self.trace, self.report)}

    def whole(self, choices: list[Delta]) -> Json:
        return super().whole(choices) | self.explained()

    def end(self) -> bytes:
        return b"data: %s\n\n%s" % (orjson.dumps(self.explained()), super().end())


async def explain(service: Service, exchange: Exchange, key: Key | None) -> None:
    wire = await read(_ExplainedWire, exchange, service.settings)
    exchange.trace = wire.trace
    try:
        await answer(wire, service, exchange, key)
    except GatewayError as error:
        exchange.report.note_error(error)
        await exchange.fail(error, error_body(error) | wire.explained())
