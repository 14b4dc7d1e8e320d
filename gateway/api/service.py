"""What the handlers share."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gateway.access.keys import Keyring, may_use
from gateway.access.limits import Limiter
from gateway.api.http.exchange import Exchange
from gateway.cache.stores import Store
from gateway.catalog import Catalog
from gateway.config.settings import Key, Settings
from gateway.core.errors import GatewayError, not_ready, unsupported
from gateway.pipeline.job import Job, ServedModel, Stage
from gateway.raw.generator import RawGenerator
from gateway.raw.model.profile import Profile
from gateway.resources.threads import Workshop
from gateway.telemetry.logs import RequestLog
from gateway.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from gateway.tracing import Tracer


@dataclass
class State:
    """What outlives a change of the settings."""

    pipeline: Stage[Job]
    limiter: Limiter
    metrics: Metrics
    tracer: "Tracer | None"
    store: Store
    request_log: RequestLog = field(default_factory=RequestLog)
    workshop: Workshop = field(default_factory=Workshop)
    open_requests: set[Exchange] = field(default_factory=set)
    draining: bool = False  # readiness fails
    closed: bool = False  # and new requests are refused


@dataclass(frozen=True)
class Service:
    """One version of the settings, and what is made from it. A request keeps the one it met."""

    settings: Settings
    catalog: Catalog
    keyring: Keyring
    state: State

    def model(self, name: str | None, key: Key | None) -> ServedModel:
        model = self.catalog.find(name, lambda one: may_use(key, one.names))
        if key is None or may_use(key, model.names):
            return model
        if not model.generator.is_ready:  # its name may not be known yet
            raise not_ready()
        message = f"This API key may not use the model {model.name!r}."
        raise GatewayError("model_not_allowed", message, "model")


def profile_of(model: ServedModel) -> Profile:
    """For the routes that speak of tokens and templates, which only a raw backend shows."""
    if not isinstance(model.generator, RawGenerator):
        raise unsupported("model", "This model's backend does not show its tokens or template.")
    return model.generator.ready()
