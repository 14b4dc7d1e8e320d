"""The cache key: a hash of everything, so that a new field can never be forgotten."""

import hashlib
from collections.abc import Sequence
from typing import Any

import orjson

from gateway.core import large_json
from gateway.core.request import RawPrompt, Request

# Raise it when an entry's meaning changes, and keep reading the old one.
FORMAT_VERSION = 1

# They change only how the answer is delivered, so one entry serves both forms.
_DELIVERY = ("stream", "stream_options")
# In these, order and nulls change what the model writes.
_VERBATIM = frozenset(
    {"schema", "value", "tools", "functions", "structured_outputs", "guided_json"}
)
_NESTED = frozenset({dict, list})
_NESTED_OR_NULL = _NESTED | {type(None)}
_LONG = 1024 * 1024

ANSWERS = f"gateway:{FORMAT_VERSION}:"  # and a SHA-256 in hex. Nothing else starts so


def cache_key(request: Request, prompts: Sequence[RawPrompt], model: str, caller: str) -> str:
    """`model` is the profile's fingerprint, and `caller` the identity of the caller's key."""
    payload = {name: value for name, value in request.payload.items() if name not in _DELIVERY}
    parts = [request.route, model, caller, prompts, _canonical(payload)]
    is_long = sum(map(len, prompts)) > _LONG or request.images  # which the payload holds
    whole = orjson.dumps(_long_parts_encoded(parts) if is_long else parts)
    return f"{ANSWERS}{hashlib.sha256(whole).hexdigest()}"


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        if _NESTED_OR_NULL.isdisjoint(map(type, value.values())):  # as most messages are
            return dict(sorted(value.items()))
        return {
            name: field if name in _VERBATIM or type(field) not in _NESTED else _canonical(field)
            for name, field in sorted(value.items())
            if field is not None
        }
    if isinstance(value, list) and not _NESTED.isdisjoint(map(type, value)):  # not token ids
        return [_canonical(one) if isinstance(one, dict | list) else one for one in value]
    return value


def _long_parts_encoded(value: Any) -> Any:
    """The same JSON, for which orjson need not reserve hundreds of megabytes."""
    if isinstance(value, dict):
        return {name: _long_parts_encoded(field) for name, field in value.items()}
    if not isinstance(value, str | list | tuple):
        return value
    if isinstance(value, str) or set(map(type, value)) == {int}:
        return large_json.encoded(value) if len(value) > _LONG else value
    return [_long_parts_encoded(one) for one in value]
