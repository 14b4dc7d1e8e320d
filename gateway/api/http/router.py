"""The ASGI application: finds a request's handler, and gives every outcome a reply and a record."""

import asyncio
import gc
import logging
import traceback
from time import monotonic

from starlette.types import Receive, Scope, Send

from gateway import telemetry
from gateway.api import openai
from gateway.api.http.exchange import ClientLeft, Exchange
from gateway.api.routes import Route, routes_for
from gateway.api.service import Service
from gateway.core.errors import BackendFault, GatewayError, drop_frames

log = logging.getLogger("gateway")

CLIENT_LEFT = 499  # nginx's status for it; only logs and metrics see this
_COLLECT_AFTER_BYTES = 8 * 1024 * 1024


class Router:
    def __init__(self, service: Service) -> None:
        self.open: set[Exchange] = set()
        self.request_log = telemetry.RequestLog(service.settings.log_format)
        self._service = service
        self._routes = {route.path: route for route in routes_for(service.settings)}
        self._failed_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, model = self._match(scope["path"])
        settings = self._service.settings
        exchange = Exchange(scope, receive, send, settings, route.path if route else "other")
        exchange.model_in_path = model
        report, counted = exchange.report, not (route and route.probe)
        if counted:
            self.open.add(exchange)
            telemetry.in_flight.inc()
            if self._service.tracer is not None:
                exchange.span = self._service.tracer.begin(report, exchange.headers)
        try:
            await self._handle(route, exchange)
        except ClientLeft as left:
            report.status = CLIENT_LEFT
            drop_frames(left)
        except Exception as raised:  # a bug must still end in a well-formed reply
            error = raised if isinstance(raised, GatewayError) else _bug(raised, report.request_id)
            if counted:
                report.error = error.code
                report.detail = error.detail or None if isinstance(error, BackendFault) else None
            body = route.error_body(error) if route else openai.error_body(error)
            await exchange.fail(error, body)
            drop_frames(raised)
        finally:
            exchange.close()
            seconds = monotonic() - report.started
            telemetry.measure(report, seconds)
            if counted:
                self.open.discard(exchange)
                telemetry.in_flight.dec()
                self.request_log.write(report, seconds)
                if exchange.span is not None:
                    exchange.span.end(report)
            if report.error or report.status == CLIENT_LEFT:
                self._free_failed(exchange.body_bytes)

    def _free_failed(self, body_bytes: int) -> None:
        """A rare failure may still leave a cycle, and the collector counts objects, not bytes."""
        self._failed_bytes += body_bytes
        if self._failed_bytes > _COLLECT_AFTER_BYTES:
            self._failed_bytes = 0
            asyncio.get_running_loop().call_soon(gc.collect)

    def _match(self, path: str) -> tuple[Route | None, str | None]:
        """The route, and the model if the path names one: /models/NAME goes before any route."""
        if route := self._routes.get(path):
            return route, None
        path = "/" + "/".join(filter(None, path.split("/")))  # base URLs often end in a slash
        if path.startswith("/v1/models/"):
            return self._routes["/v1/models/{id}"], path.removeprefix("/v1/models/")
        if path.startswith("/models/"):
            named = path.removeprefix("/models/")
            ending = max((one for one in self._routes if named.endswith(one)), key=len, default="/")
            return self._routes[ending], named.removesuffix(ending)
        return self._routes.get(path), None

    async def _handle(self, route: Route | None, exchange: Exchange) -> None:
        service, method = self._service, exchange.report.method
        if service.draining:
            exchange.reply_headers.append((b"connection", b"close"))
        if route is None:
            hint = " Does your base URL end in /v1?" * (f"/v1{exchange.path}" in self._routes)
            raise GatewayError("not_found", f"There is no route {exchange.path[:100]!r}.{hint}")
        if method != route.method and (method, route.method) != ("HEAD", "GET"):
            exchange.reply_headers.append((b"allow", route.method.encode()))
            raise GatewayError("method_not_allowed", f"Use {route.method} for {route.path}.")
        key = None
        if not route.probe:
            if service.closed:
                raise shutting_down()
            key = service.keyring.identify(exchange.headers)
            exchange.report.caller = key.name if key else None
        try:
            await route.handler(service, exchange, key)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if exchange.interruption is None or task is None or task.uncancel():
                raise
            raise exchange.interruption from None


def shutting_down() -> GatewayError:
    message = "The gateway is shutting down. Send the request again."
    return GatewayError("backend_unavailable", message, retry_after=1)


def _bug(error: Exception, request_id: str) -> GatewayError:
    # The exception's own message may quote a prompt.
    where = "".join(traceback.format_tb(error.__traceback__))
    log.error("Request %s failed with %s:\n%s", request_id, type(error).__name__, where)
    return GatewayError("internal_error", "The gateway failed. Its log has the request id.")
