"""What is known of a model behind a chat route. It is little: the server keeps the rest."""

import hashlib

import orjson
from msgspec import Struct

from gateway.hosted.amending import Habits
from gateway.raw.output.markers import Markers
from gateway.upstream.dialects.base import Facts
from gateway.upstream.retries import Backends


class HostedModel(Struct, frozen=True):
    backends: Backends
    model_id: str  # the server's name for it
    context: int | None
    fingerprint: str  # changes with the settings that change its answers, for the cache key
    markers: Markers
    habits: Habits


def hosted_model(backends: Backends, facts: Facts) -> HostedModel:
    options = backends.options
    identity = [
        *(options.name, *backends.identity, options.defaults.model_dump(exclude_none=True)),
        *(options.end_markers, options.on_empty, options.on_unknown_tool, options.template_inputs),
    ]
    return HostedModel(
        backends,
        facts.model_id,
        min(filter(None, (options.context_length, facts.context)), default=None),
        hashlib.sha256(orjson.dumps(identity)).hexdigest(),
        Markers(options.end_markers),
        Habits(options.clamp_max_tokens),
    )
