"""What the handlers share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gateway.access.keys import Keyring, may_use
from gateway.access.limits import Limiter
from gateway.api.http.exchange import Exchange
from gateway.cache.stores import Store
from gateway.catalog import Catalog, Entry, models_of
from gateway.config.settings import Key, Settings
from gateway.core.errors import GatewayError, not_ready, unsupported
from gateway.core.memo import Memos
from gateway.core.request import Json
from gateway.pipeline.job import Job, ServedModel, Stage
from gateway.raw.generator import RawGenerator
from gateway.raw.model.profile import Profile
from gateway.resources.memory import Memory
from gateway.resources.threads import Workshop
from gateway.telemetry.logs import RequestLog
from gateway.telemetry.metrics import Metrics
from gateway.upstream.pooled import PooledGenerator

if TYPE_CHECKING:
    from gateway.cache.redis import RedisLink
    from gateway.tracing import Tracer


@dataclass
class State:
    """What outlives a change of the settings."""

    pipeline: Stage[Job]
    limiter: Limiter
    metrics: Metrics
    tracer: "Tracer | None"
    store: Store
    memos: Memos
    request_log: RequestLog = field(default_factory=RequestLog)
    workshop: Workshop = field(default_factory=Workshop)
    memory: Memory = field(init=False)
    open_requests: set[Exchange] = field(default_factory=set)
    redis: "RedisLink | None" = None
    last_reload: Json | None = None
    ask_workers: Callable[[], Awaitable[list[Json]]] | None = None  # for each one's status
    starting: bool = True  # readiness waits for every model
    draining: bool = False  # readiness fails
    closed: bool = False  # and new requests are refused

    def __post_init__(self) -> None:
        self.memory = Memory(self.metrics.memory_held.set)


@dataclass(frozen=True)
class Service:
    """One version of the settings, and what is made from it. A request keeps the one it met."""

    settings: Settings
    catalog: Catalog
    keyring: Keyring
    state: State

    def entry(self, name: str | None, key: Key | None) -> Entry:
        entry = self.catalog.entry(name, lambda one: may_use(key, one.names))
        if key is None or may_use(key, entry.names):
            return entry
        if not entry.name:  # its backend has yet to give it one
            raise not_ready()
        message = f"This API key may not use the model {entry.name!r}."
        raise GatewayError("model_not_allowed", message, "model")

    def model(self, name: str | None, key: Key | None) -> ServedModel:
        """For a split, its heaviest side."""
        return self.catalog.resolve(self.entry(name, key), None)


def profile_of(model: ServedModel) -> Profile:
    """For the routes that speak of tokens and templates, which only a raw backend shows."""
    if not isinstance(model.generator, RawGenerator):
        raise unsupported("model", "This model's backend does not show its tokens or template.")
    return model.generator.ready()


def context_of(entry: Entry) -> int | None:
    """For a split, its smallest: a caller cannot know which side it will get."""
    return min(filter(None, map(_context, models_of(entry))), default=None)


def _context(model: ServedModel) -> int | None:
    generator = model.generator
    if isinstance(generator, PooledGenerator) and generator.found:
        return generator.found.context
    return model.options.context_length
