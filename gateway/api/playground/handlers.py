"""/playground: a static page, and a chat route for it whose replies explain themselves."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

import orjson
from msgspec.structs import replace

from gateway.api.openai.chat import ChatWire
from gateway.api.http.exchange import Exchange
from gateway.api.explanation import explanation
from gateway.api.generation import admit, choose_model, deliver, read_request
from gateway.api.openai.common import error_body
from gateway.api.service import Service
from gateway.config.settings import Key
from gateway.core.errors import BackendFault, GatewayError, invalid
from gateway.core.events import Delta
from gateway.core.request import Json, Request
from gateway.core.trace import Trace
from gateway.telemetry import Report


@cache
def _page() -> tuple[bytes, bytes]:
    """The page, and a policy under which only its own style and script can run."""
    html = files("gateway.api").joinpath("playground.html").read_text(encoding="utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "base-uri 'none'"]
    policy += ["form-action 'none'", "frame-ancestors 'none'", "require-trusted-types-for 'script'"]
    for tag, source in re.findall(r"<(style|script)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return html.encode(), "; ".join(policy).encode()


async def page(service: Service, exchange: Exchange, key: Key | None) -> None:
    html, policy = _page()
    exchange.reply_headers += [
        (b"content-security-policy", policy),
        (b"x-content-type-options", b"nosniff"),
        (b"cache-control", b"no-cache"),
    ]
    await exchange.respond(200, html, b"text/html; charset=utf-8")


class _ExplainedWire(ChatWire):
    def __init__(self, request: Request, report: Report, trace: Trace) -> None:
        super().__init__(request, report)
        self._trace = trace

    def explained(self) -> Json:
        return {"explanation": explanation(self._trace, self.report)}

    def whole(self, choices: list[Delta]) -> Json:
        return super().whole(choices) | self.explained()

    def end(self) -> bytes:
        return b"data: %s\n\n%s" % (orjson.dumps(self.explained()), super().end())


async def explain(service: Service, exchange: Exchange, key: Key | None) -> None:
    request, heavy = await read_request(ChatWire, exchange, service.settings)
    if request.n > 1:  # every token of every choice would be held until the end
        raise invalid("n", "n: this route explains one choice. Use gateway explain for more.")
    request = replace(request, route="/v1/chat/completions")  # whose cache key is the one to show
    model = choose_model(ChatWire, request, service, exchange, key)
    report = exchange.report
    report.model = model.name
    origin = await admit(service, exchange, key, model)
    origin.heavy = heavy
    wire = _ExplainedWire(request, report, origin.record())
    try:
        await deliver(wire, origin, model, service, exchange)
    except GatewayError as error:
        report.error = error.code
        report.detail = error.detail or None if isinstance(error, BackendFault) else None
        await exchange.fail(error, error_body(error) | wire.explained())
