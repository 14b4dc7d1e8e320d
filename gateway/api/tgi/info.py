"""GET /info."""

import re
from pathlib import Path

from gateway.api.http.exchange import Exchange
from gateway.api.service import Service, profile_of
from gateway.config.settings import Key, Settings
from gateway.core.request import Json
from gateway.core.version import __version__
from gateway.pipeline.job import ServedModel


async def info(service: Service, exchange: Exchange, key: Key | None) -> None:
    model = service.model(exchange.model_in_path or service.catalog.first_name, key)
    await exchange.respond_json(describe(model, service.settings))


def describe(model: ServedModel, settings: Settings) -> Json:
    """The fields of every TGI version at once, since each client reads those of its own day."""
    profile, options = profile_of(model), model.options
    facts = profile.dialect.facts
    # Harnesses load a tokenizer by this name.
    tokenizer = options.tokenizer or ""
    on_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", tokenizer) and not Path(tokenizer).exists()
    return {
        "model_id": tokenizer if on_hub else facts.repository or profile.name,
        "model_sha": facts.revision or profile.fingerprint[:40],
        "model_dtype": facts.dtype or "unknown",
        "model_device_type": "unknown",
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": options.max_in_flight,
        "max_best_of": 1,
        "max_stop_sequences": settings.max_stops,
        "max_input_length": profile.max_input,
        "max_input_tokens": profile.max_input,
        "max_total_tokens": profile.context,
        "max_client_batch_size": settings.max_choices,
        "validation_workers": settings.workers,
        "router": "generate-gateway",
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }
