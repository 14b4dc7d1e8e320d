"""One gateway: its parts wired together, the tasks that watch its backends, and its settings."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from functools import partial
from time import monotonic

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway import assembly
from gateway.access.keys import Keyring
from gateway.access.limits import Limiter
from gateway.announce import announce
from gateway.api.http.router import Router, shutting_down
from gateway.api.openai.common import error_body
from gateway.api.routes import routes_for
from gateway.api.service import Service, State
from gateway.cache.stores import MemoryStore, RedisStore
from gateway.catalog import Catalog
from gateway.config.settings import Settings
from gateway.core.generator import Generator
from gateway.pipeline.job import ServedModel
from gateway.raw.generator import RawGenerator
from gateway.telemetry.metrics import Metrics

_EXPOSED_HEADERS = [
    *("x-request-id", "x-cache", "x-gateway-ignored", "x-gateway-adjusted"),
    *("x-gateway-fallback", "x-gateway-side", "retry-after"),
    *(
        f"x-ratelimit-{a}-{b}"
        for a in ("limit", "remaining", "reset")
        for b in ("requests", "tokens")
    ),
]


class Gateway:
    """An ASGI application for HTTP requests, which works while `running`."""

    def __init__(self, settings: Settings, url: str | None = None) -> None:
        """With `url`, where it can be reached, it announces each model that it finds."""
        self._url = url
        metrics, self._redis, tracer = Metrics(), None, None
        # Both libraries are slow to load, so they are loaded only when they are used.
        if settings.redis:
            from gateway.cache.redis import RedisLink

            self._redis = RedisLink(settings.redis, settings.redis_timeout, metrics)
        if settings.tracing:
            from gateway.tracing import Tracer

            tracer = Tracer()
        self.store_address = self._redis.address if self._redis else "memory"
        store = RedisStore(self._redis) if self._redis else MemoryStore(settings.cache_memory_bytes)
        pipeline = assembly.request_stages(store, metrics)
        self.state = State(pipeline, Limiter(self._redis), metrics, tracer, store)
        send = assembly.call_stages(tracer)
        self._make_generator = partial(RawGenerator, send=send, metrics=metrics)
        self._tasks: asyncio.TaskGroup | None = None
        self._watchers: dict[Generator, asyncio.Task[None]] = {}
        self._swapping = asyncio.Lock()
        self._serve(settings, Catalog(settings, self._make_generator))

    @property
    def settings(self) -> Settings:
        return self.service.settings

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._asgi(scope, receive, send)

    def _serve(self, settings: Settings, catalog: Catalog) -> None:
        """From the next request on."""
        self.service = Service(settings, catalog, Keyring(settings), self.state)
        self._asgi: ASGIApp = Router(self.service, routes_for(settings), error_body)
        if settings.cors_origins:
            self._asgi = CORSMiddleware(
                self._asgi,
                allow_origins=[origin.rstrip("/") for origin in settings.cors_origins],
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=_EXPOSED_HEADERS,
            )

    async def apply(self, settings: Settings) -> None:
        """Swaps the settings while it runs. Wrong ones raise `SetupError`, and change nothing.

        Running requests finish as they began. Connections, breakers, queues, counters and the
        cache stay, and so do the store, tracing and all that belongs to the listening socket.
        """
        await asyncio.shield(self._apply_in_turn(settings))  # half a swap would leave no watcher

    async def _apply_in_turn(self, settings: Settings) -> None:
        async with self._swapping:
            await self._swap(settings)

    async def _swap(self, settings: Settings) -> None:
        old = self.service.catalog
        new = await asyncio.to_thread(Catalog, settings, self._make_generator, old)
        for model in new.models:
            if before := old.namesake(model.options):
                await self._hand_over(before, model)
            self._watch(model)
        await self.first_contact(new)
        self._serve(settings, new)
        for model in old.models:
            successor = new.namesake(model.options)
            if successor is None:
                await self._stop_watching(model.generator)
                self.state.metrics.withdraw_replicas(model.name)
            model.generator.close(successor.generator if successor else None)

    async def _hand_over(self, before: ServedModel, after: ServedModel) -> None:
        after.queue.resize(after.options.max_in_flight)
        if after.generator is not before.generator:
            await self._stop_watching(before.generator)

    def _watch(self, model: ServedModel) -> None:
        assert self._tasks is not None, "the gateway is not running"
        if model.generator not in self._watchers:
            watch = model.generator.watch(partial(self._announce, model))
            self._watchers[model.generator] = self._tasks.create_task(watch)

    async def _stop_watching(self, generator: Generator) -> None:
        watcher = self._watchers.pop(generator)
        watcher.cancel()
        await asyncio.wait([watcher])

    def _announce(self, model: ServedModel) -> None:
        if self._url is not None:
            announce(model, self.settings, self._url, self.store_address)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Watches the backends and Redis. If a watcher fails, so does this."""
        async with asyncio.TaskGroup() as self._tasks:
            for model in self.service.catalog.models:
                self._watch(model)
            redis = self._tasks.create_task(self._redis.watch()) if self._redis else None
            try:
                yield
            finally:
                self.state.request_log.flush()
                for generator, watcher in self._watchers.items():
                    watcher.cancel()
                    generator.close()
                self._watchers.clear()
                if redis:
                    redis.cancel()
                if self.state.tracer:
                    self.state.tracer.flush()

    async def first_contact(self, catalog: Catalog | None = None) -> None:
        """Waits until each model has been found, or has failed its first health check."""
        generators = [model.generator for model in (catalog or self.service.catalog).models]
        give_up = monotonic() + self.settings.health_timeout
        await asyncio.sleep(0)  # their watchers start
        while monotonic() < give_up and any(one.is_connecting for one in generators):
            await asyncio.sleep(0.01)

    async def drain(self, hurry: asyncio.Event) -> None:
        """Fail readiness, let requests finish, and end the rest with an error."""
        state, settings = self.state, self.settings
        state.draining = True
        closes = monotonic() + settings.drain_delay
        while not hurry.is_set() and monotonic() < closes + settings.drain_timeout:
            state.closed = monotonic() >= closes
            if state.closed and not state.open_requests:
                break
            await asyncio.sleep(0.02)
        state.closed = True
        for exchange in state.open_requests:
            exchange.interrupt(shutting_down())
