"""What a change of the settings may do to a running gateway."""

from typing import Any

from gateway.config.settings import ModelEntry, Settings
from gateway.core.errors import SetupError

NEEDS_RESTART = (
    *("host", "port", "workers", "local", "redis", "redis_timeout", "cache_memory_bytes"),
    *("tracing", "log_format"),
)
_OF_THE_LOCAL_ENGINE = ("backends", "dialect", "backend_token", "backend_proxy", "context_length")


def without_restart(wanted: Settings, running: Settings) -> tuple[Settings, list[str]]:
    """As much of `wanted` as can take effect now, and the names of the settings that cannot."""
    if running.has_keys and not wanted.has_keys:
        raise SetupError("removing the last key needs a restart, since anyone could then call")
    if bool(wanted.local) != bool(running.local):
        raise SetupError("turning local on or off needs a restart")
    waiting = [name for name in NEEDS_RESTART if getattr(wanted, name) != getattr(running, name)]
    kept = [*waiting]
    if bool(wanted.tls_cert) != bool(running.tls_cert):
        waiting.append("tls_cert")
        kept += ["tls_cert", "tls_key"]
    update: dict[str, Any] = {}
    if running.local:
        waiting += ["context_length"] * (wanted.context_length != running.context_length)
        kept += _OF_THE_LOCAL_ENGINE
        update["name"] = wanted.name or running.name
        update["tokenizer"] = wanted.tokenizer or running.tokenizer
    if any(model.local for model in (*wanted.models, *running.models)):
        update["models"] = _on_running_engines(wanted, running, waiting)
    update |= {name: getattr(running, name) for name in kept}
    return wanted.model_copy(update=update), waiting


def _on_running_engines(
    wanted: Settings, running: Settings, waiting: list[str]
) -> list[ModelEntry]:
    """The wanted models, each local one on its engine. What must wait is added to `waiting`."""
    engines = [model for model in running.models if model.local]
    if sorted(str(one.local) for one in engines) != sorted(
        one.local for one in wanted.models if one.local
    ):
        raise SetupError("adding, removing or replacing a local model needs a restart")
    models = []
    for place, model in enumerate(wanted.models):
        if model.local:
            old = next(one for one in engines if one.local == model.local)
            engines.remove(old)
            if (model.context_length or wanted.context_length) != old.context_length:
                waiting.append(f"models[{place}].context_length")
            kept = {name: getattr(old, name) for name in _OF_THE_LOCAL_ENGINE}
            kept["name"] = model.name or old.name
            kept["tokenizer"] = model.tokenizer or wanted.tokenizer or old.tokenizer
            model = model.model_copy(update=kept)
        models.append(model)
    return models


def with_keys_of(wanted: Settings, running: Settings) -> Settings:
    """The running models with the wanted keys, for as long as new backends are waited for.

    A key keeps its `models` meanwhile, since the new list may name none that is served yet.
    """
    allowed = {key.name: key.models for key in running.keys}
    keys = [
        key.model_copy(update={"models": allowed.get(key.name, key.models)}) for key in wanted.keys
    ]
    return running.model_copy(update={"keys": keys, "api_keys": wanted.api_keys})
