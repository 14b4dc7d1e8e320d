"""What the handlers share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gateway.access.keys import Keyring, may_use
from gateway.access.limits import Limiter
from gateway.config.settings import Key, Settings
from gateway.core.errors import GatewayError
from gateway.catalog import Catalog
from gateway.raw.generator import Model
from gateway.pipeline.assembly import Pipeline

if TYPE_CHECKING:
    from gateway.tracing import Tracer


@dataclass
class Service:
    settings: Settings
    catalog: Catalog
    pipeline: Pipeline
    keyring: Keyring
    limiter: Limiter
    tracer: "Tracer | None" = None
    draining: bool = False  # readiness fails
    closed: bool = False  # and new requests are refused

    def model(self, name: str | None, key: Key | None) -> Model:
        model = self.catalog.find(name, lambda one: may_use(key, one))
        if not may_use(key, model):
            model.ready()  # its name may not be known yet
            message = f"This API key may not use the model {model.name!r}."
            raise GatewayError("model_not_allowed", message, "model")
        return model
