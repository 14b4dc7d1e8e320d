"""One gateway: its parts wired together, the tasks that watch its backends, and its settings."""

import asyncio
import gc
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
from gateway.catalog.handover import is_answering, share_replicas, stranded
from gateway.config.changes import with_keys_of
from gateway.config.settings import ModelOptions, Settings
from gateway.core.errors import SetupError
from gateway.core.generator import Generator
from gateway.core.memo import Memos
from gateway.hosted.generator import HostedGenerator
from gateway.pipeline.job import ServedModel
from gateway.raw.generator import RawGenerator
from gateway.resources.cancelling import cancel_for_good
from gateway.telemetry.metrics import Metrics
from gateway.upstream.dialects.openai import OpenAi

_EXPOSED_HEADERS = [
    *("x-request-id", "x-cache", "x-gateway-ignored", "x-gateway-adjusted"),
    *("x-gateway-fallback", "x-gateway-side", "retry-after"),
    *(
        f"x-ratelimit-{a}-{b}"
        for a in ("limit", "remaining", "reset")
        for b in ("requests", "tokens")
    ),
]


_MEMO_SHARE = 16  # they take one part in so many of the memory budget, beside it
_LOADING_SECONDS = 30
_COLLECT_AFTER_SECONDS = 1


class NotAnswering(SetupError):
    """The settings would move traffic to backends that do not answer, or not yet."""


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
        memos = Memos(settings.max_memory_bytes // _MEMO_SHARE)
        self.state = State(pipeline, Limiter(self._redis), metrics, tracer, store, memos)
        self.state.redis = self._redis
        self._send = assembly.call_stages(tracer)
        self._tasks: asyncio.TaskGroup | None = None
        self._watchers: dict[Generator, asyncio.Task[None]] = {}
        self._swapping = asyncio.Lock()
        self._serve(settings, Catalog(settings, self._make_generator))

    @property
    def settings(self) -> Settings:
        return self.service.settings

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._asgi(scope, receive, send)

    def _make_generator(self, options: ModelOptions, previous: Generator | None) -> Generator:
        kind = HostedGenerator if options.dialect == OpenAi.name else RawGenerator
        return kind(options, previous, self._send, self.state.metrics)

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

    async def apply(
        self, settings: Settings, hurry: asyncio.Event | None = None, force: bool = False
    ) -> None:
        """Swaps the settings while it runs. Wrong ones raise `SetupError`, and change nothing.

        Running requests finish as they began. Connections, breakers, queues, counters and the
        cache stay, and so do the store, tracing and all that belongs to the listening socket.

        The keys change at once, and the models once their new backends have answered, or `hurry`
        is set. If a name that works would then stop working, only the keys change, and this
        raises `NotAnswering`, unless it is forced.
        """
        # Half a swap would leave no watcher.
        await asyncio.shield(self._apply_in_turn(settings, hurry, force))

    async def _apply_in_turn(
        self, settings: Settings, hurry: asyncio.Event | None, force: bool
    ) -> None:
        async with self._swapping:
            old = self.service.catalog
            new = await asyncio.to_thread(Catalog, settings, self._make_generator, old)
            self._serve(with_keys_of(settings, self.settings), old)
            started = await self._watch_beside(new, old)
            await self._wait_for_models(started, settings.health_timeout, hurry)
            if not force and (problem := stranded(old, new)):
                await self._watch_only(old)
                self._retire(new, old)
                raise NotAnswering(problem)
            for model in new.models:
                model.queue.resize(model.options.max_in_flight)
            self._serve(settings, new)
            await self._watch_only(new)
            self._retire(old, new)

    async def _watch_beside(self, new: Catalog, old: Catalog) -> list[Generator]:
        """The old models still serve, so they stay watched. Gives the generators that are new."""
        models = [model for model in new.models if model.generator not in self._watchers]
        for model in models:
            before = old.namesake(model.options)
            if before and share_replicas(before.generator, model.generator):
                await self._stop_watching(before.generator)  # a pool has one watcher
            self._watch(model)
        return [model.generator for model in models]

    async def _watch_only(self, catalog: Catalog) -> None:
        for generator in self._watchers.keys() - {model.generator for model in catalog.models}:
            await self._stop_watching(generator)
        for model in catalog.models:
            self._watch(model)

    def _retire(self, gone: Catalog, staying: Catalog) -> None:
        names = {model.name for model in staying.models}
        for model in gone.models:
            if model.name not in names:
                self.state.metrics.withdraw_replicas(model.name)
            successor = staying.namesake(model.options)
            model.generator.close(successor.generator if successor else None)
        if not {model.generator for model in gone.models} <= self._watchers.keys():
            # A cancelled watcher leaves a cycle that holds its tokenizer, and collections are rare.
            asyncio.get_running_loop().call_later(_COLLECT_AFTER_SECONDS, gc.collect)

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
            self._start = self._tasks.create_task(self._finish_starting())
            redis = self._tasks.create_task(self._redis.watch()) if self._redis else None
            try:
                yield
            finally:
                self._start.cancel()
                self.state.request_log.flush()
                for generator, watcher in self._watchers.items():
                    cancel_for_good(watcher)
                    generator.close()
                self._watchers.clear()
                if redis:
                    cancel_for_good(redis)
                if self.state.tracer:
                    self.state.tracer.flush()

    async def first_contact(self) -> None:
        """Waits until each model has been found, or has failed its first health check."""
        await asyncio.wait([self._start], timeout=self.settings.health_timeout)

    async def _finish_starting(self) -> None:
        generators = [model.generator for model in self.service.catalog.models]
        await self._wait_for_models(generators, self.settings.health_timeout, None)
        self.state.starting = False

    async def _wait_for_models(
        self, generators: list[Generator], health_timeout: float, hurry: asyncio.Event | None
    ) -> None:
        await self._contact(generators, health_timeout, hurry)
        # Once a backend has answered, its model's files may still have to be loaded.
        await self._contact(list(filter(is_answering, generators)), _LOADING_SECONDS, hurry)

    async def _contact(
        self, generators: list[Generator], seconds: float, hurry: asyncio.Event | None
    ) -> None:
        give_up = monotonic() + seconds
        await asyncio.sleep(0)  # their watchers start
        while any(one.is_connecting for one in generators):
            if monotonic() >= give_up or (hurry and hurry.is_set()):
                return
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
