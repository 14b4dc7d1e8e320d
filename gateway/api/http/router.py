"""Finds a request's handler, and gives every outcome a reply and a record."""

import asyncio
import logging
import traceback
from collections.abc import Sequence
from time import monotonic

from starlette.types import Receive, Scope, Send

from gateway.api.http.exchange import ClientLeft, Exchange
from gateway.api.http.route import ErrorBody, Route
from gateway.api.service import Service
from gateway.config.settings import Key
from gateway.core.errors import GatewayError
from gateway.core.garbage import drop_frames
from gateway.resources.threads import current_lane, take_turn_to_judge

log = logging.getLogger("gateway")

CLIENT_LEFT = 499  # nginx's status for it; only logs and metrics see this


class Router:
    """An ASGI application for HTTP requests, under one version of the settings."""

    def __init__(self, service: Service, routes: Sequence[Route], error_body: ErrorBody) -> None:
        self._service = service
        self._state = service.state
        self._routes = {route.path: route for route in routes}
        self._error_body = error_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = _own_path(scope)
        route, model = self._match(path)
        settings = self._service.settings
        label = route.path if route else "other"
        exchange = Exchange(scope, receive, send, settings, label, self._state.memory)
        exchange.model_in_path = model
        logged = not (route and route.probe)
        if logged:
            self._open(exchange)
        try:
            route, key = self._accept(route, path, exchange)
            if not route.probe:
                await take_turn_to_judge(0)
            if key and route.method == "POST":
                await self._within_limits(route, exchange, key)
            else:
                await route.handler(self._service, exchange, key)
        except asyncio.CancelledError as cancelled:
            task = asyncio.current_task()
            if exchange.interruption is None or task is None or task.uncancel():  # by the server
                exchange.report.status = exchange.report.status or CLIENT_LEFT
                raise
            drop_frames(cancelled)
            await self._fail(exchange.interruption, route, exchange)
        except Exception as error:  # a bug must still end in a well-formed reply
            await self._fail(error, route, exchange)
        finally:
            exchange.close()
            exchange.holding.release()
            seconds = monotonic() - exchange.report.started
            self._state.metrics.count_request(exchange.report, seconds)
            if logged:
                self._close(exchange, seconds)

    async def _within_limits(self, route: Route, exchange: Exchange, key: Key) -> None:
        """All of a key's limits are checked before its body is received."""
        service, limiter = self._service, self._state.limiter
        exchange.tab = await limiter.count_request(key, exchange.reply_headers)
        if key.max_in_flight is None:
            return await route.handler(service, exchange, key)
        since, held = monotonic(), exchange.bytes_before_reading()
        exchange.holding.add(held)
        async with limiter.in_flight(key.name, key.max_in_flight, service.settings):
            exchange.report.queued = monotonic() - since
            exchange.holding.remove(held)
            return await route.handler(service, exchange, key)

    def _open(self, exchange: Exchange) -> None:
        state = self._state
        state.open_requests.add(exchange)
        state.metrics.tally.add(state.metrics.in_flight, 1)
        if state.tracer is not None:
            exchange.span = state.tracer.begin(exchange.report, exchange.headers)

    def _close(self, exchange: Exchange, seconds: float) -> None:
        state = self._state
        state.open_requests.discard(exchange)
        state.metrics.tally.add(state.metrics.in_flight, -1)
        state.request_log.write(exchange.report, seconds, self._service.settings.log_format)
        if exchange.span is not None:
            exchange.span.end(exchange.report)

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

    def _accept(
        self, route: Route | None, path: str, exchange: Exchange
    ) -> tuple[Route, Key | None]:
        """Raises unless the request may go to its handler."""
        method = exchange.report.method
        if self._state.draining:
            exchange.reply_headers.append((b"connection", b"close"))
        if route is None:
            hint = " Does your base URL end in /v1?" * (f"/v1{path}" in self._routes)
            hint += " Leave /v1 off your base URL." * path.startswith("/v1/v1/")
            raise GatewayError("not_found", f"There is no route {path[:100]!r}.{hint}")
        if method != route.method and (method, route.method) != ("HEAD", "GET"):
            exchange.reply_headers.append((b"allow", route.method.encode()))
            if b"sec-websocket-key" in exchange.headers:
                raise no_websockets()
            raise GatewayError("method_not_allowed", f"Use {route.method} for {route.path}.")
        if route.probe:
            current_lane.set(self._state.workshop.lane(None))
            return route, None
        if self._state.closed:
            raise shutting_down()
        key = self._service.keyring.identify(exchange.headers)
        if key:
            exchange.report.caller = key.name
            exchange.holding.belongs_to(key.name)
        current_lane.set(self._state.workshop.lane(key.name if key else ""))
        return route, key

    async def _fail(self, raised: Exception, route: Route | None, exchange: Exchange) -> None:
        report = exchange.report
        if isinstance(raised, ClientLeft):
            report.status = CLIENT_LEFT
            return drop_frames(raised)
        error = raised if isinstance(raised, GatewayError) else _bug(raised, report.request_id)
        drop_frames(raised)
        if not (route and route.probe):
            report.note_error(error)
        error_body = (route and route.error_body) or self._error_body
        return await exchange.fail(error, error_body(error))


def _own_path(scope: Scope) -> str:
    """The path below the place where the gateway is mounted."""
    path: str = scope["path"]
    root = scope.get("root_path")
    if root and f"{path}/".startswith(f"{root.rstrip('/')}/"):
        return path[len(root.rstrip("/")) :] or "/"
    return path


def no_websockets() -> GatewayError:
    return GatewayError("websocket_unsupported", "WebSockets are not served. Send a POST.")


def shutting_down() -> GatewayError:
    message = "The gateway is shutting down. Send the request again."
    return GatewayError("backend_unavailable", message, retry_after=1)


def _bug(error: Exception, request_id: str) -> GatewayError:
    # The exception's own message may quote a prompt.
    where = "".join(traceback.format_tb(error.__traceback__))
    log.error("Request %s failed with %s:\n%s", request_id, type(error).__name__, where)
    return GatewayError("internal_error", "The gateway failed. Its log has the request id.")
