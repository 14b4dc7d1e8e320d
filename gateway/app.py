"""Wires the parts of one serving process together."""

import asyncio
import json
import logging
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from gateway.access.keys import Keyring
from gateway.access.limits import Limiter
from gateway.api.http.router import Router, shutting_down
from gateway.api.service import Service
from gateway.cache.stores import MemoryStore, RedisStore
from gateway.config.settings import Settings
from gateway.catalog import Catalog
from gateway.raw.generator import Model
from gateway.pipeline.assembly import Pipeline

log = logging.getLogger("gateway")

_EXPOSED_HEADERS = [
    *("x-request-id", "x-cache", "x-gateway-ignored", "x-gateway-fallback", "retry-after"),
    *(
        f"x-ratelimit-{a}-{b}"
        for a in ("limit", "remaining", "reset")
        for b in ("requests", "tokens")
    ),
]
_POLICIES = {
    "all": "every valid answer, so a repeated request repeats its answer even when it samples "
    "(send x-use-cache: 0, or use --cache deterministic)",
    "deterministic": "greedy and seeded answers",
}


class App:
    def __init__(self, settings: Settings, url: str | None = None) -> None:
        """With `url`, where it can be reached, it announces each model that it finds."""
        self.settings = settings
        self._url = url
        self._redis = None
        if settings.redis:
            from gateway.cache.redis import RedisLink

            self._redis = RedisLink(settings.redis, settings.redis_timeout)
        self.store_address = self._redis.address if self._redis else "memory"
        store = RedisStore(self._redis) if self._redis else MemoryStore(settings.cache_memory_bytes)
        self.service = Service(
            settings,
            Catalog(settings.served_models()),
            Pipeline(store, settings.cache_entry_bytes),
            Keyring(settings),
            Limiter(self._redis),
        )
        if settings.tracing:
            from gateway.tracing import Tracer

            self.service.tracer = Tracer()
        self._router = Router(self.service)
        self.asgi: ASGIApp = self._router
        if settings.cors_origins:
            self.asgi = CORSMiddleware(
                self._router,
                allow_origins=[origin.rstrip("/") for origin in settings.cors_origins],
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=_EXPOSED_HEADERS,
            )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Watches the backends and Redis. If a watcher fails, so does the process."""
        async with asyncio.TaskGroup() as group:
            models = self.service.catalog.models
            watchers = [group.create_task(model.run(self._announce)) for model in models]
            if self._redis:
                watchers.append(group.create_task(self._redis.watch()))
            try:
                yield
            finally:
                self._router.request_log.flush()
                for watcher in watchers:
                    watcher.cancel()
                if self.service.tracer:
                    self.service.tracer.close()

    async def drain(self, hurry: asyncio.Event) -> None:
        """Fail readiness, let requests finish, and end the rest with an error."""
        service, settings, open = self.service, self.settings, self._router.open
        service.draining = True
        closes = monotonic() + settings.drain_delay
        while not hurry.is_set() and monotonic() < closes + settings.drain_timeout:
            service.closed = monotonic() >= closes
            if service.closed and not open:
                break
            await asyncio.sleep(0.02)
        service.closed = True
        for exchange in open:
            exchange.interrupt(shutting_down())

    def _announce(self, model: Model) -> None:
        if self._url is None:
            return
        profile, options = model.ready(), model.options
        facts = profile.dialect.facts
        cache = "off"
        if options.cache != "off":
            cache = f"{self.store_address}, for {options.cache_ttl:g} s: {_POLICIES[options.cache]}"
        template = f"from {profile.template_source}"
        if profile.template is None:
            template = (
                f"none ({profile.template_source}); chat needs --tokenizer or --chat-template"
            )
        lines = [
            f"Model:    {profile.name} (context {profile.context or 'unknown'})",
            f"Dialect:  {profile.dialect.name} {facts.version}",
            f"Template: {template}",
            f"Cache:    {cache}",
            f"Try it:   {self._curl(profile.name, chat=profile.template is not None)}",
        ]
        if self.settings.serves_playground:
            lines.append(f"Or chat:  {self._url}/playground")
        log.info("\n".join(lines))

    def _curl(self, name: str, chat: bool) -> str:
        question = "What is 4*2 ?"
        body = (
            {"messages": [{"role": "user", "content": question}]} if chat else {"prompt": question}
        )
        route = "/v1/chat/completions" if chat else "/v1/completions"
        keyed = self.settings.api_keys or self.settings.keys
        header = ' -H "Authorization: Bearer $API_KEY"' if keyed else ""
        data = json.dumps({"model": name, **body, "temperature": 0})
        return f"curl {self._url}{route}{header} -d {shlex.quote(data)}"
