"""The problems that show only when several settings are compared."""

import difflib
from collections.abc import Iterable
from hashlib import sha256

from gateway.config.settings import ModelEntry, ModelOptions, Settings

_OF_A_SPLIT = {"name", "aliases", "split", "fallback"}


def nearest(name: str, valid: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(valid), 1, cutoff=0.3)
    return f"; did you mean {close[0]}?" if close else ""


def conflicts(settings: Settings) -> Iterable[str]:
    if settings.local and (settings.backends or settings.models):
        yield "local cannot be combined with backends or models; set it on an entry of models"
    if not (settings.local or settings.backends or settings.models):
        yield "no model to serve: give --backend URL, --local or --config FILE"
    if settings.models and (settings.name or settings.aliases or settings.fallback):
        yield "with models, set name, aliases and fallback on each model"
    if settings.tls_key and not settings.tls_cert:
        yield "tls_key needs tls_cert, the file with the certificate"
    entries: list[ModelOptions] = [*settings.models] or [settings]
    names = [name for entry in entries for name in _names(entry)]
    for place, entry in enumerate(entries):
        where = f"models[{place}]." if settings.models else ""
        yield from (where + problem for problem in _model_conflicts(entry, settings, names))
    yield from _key_conflicts(settings)
    if all(entry.name for entry in entries):  # else a backend may yet give the name
        yield from _unknown_models_of_keys(settings, names)


def _names(model: ModelOptions) -> list[str]:
    return [name for name in (model.name, *model.aliases) if name]


def _model_conflicts(model: ModelOptions, settings: Settings, names: list[str]) -> Iterable[str]:
    own = _names(model)
    inherits = "backends" not in model.model_fields_set
    if isinstance(model, ModelEntry) and model.split:
        yield from _split_conflicts(model, settings)
    elif isinstance(model, ModelEntry) and model.local:
        if model.backends:
            yield "local: give either local or backends"
    elif not (model.backends or (inherits and settings.backends) or settings.local):
        yield "backends: give at least one URL"
    if len(settings.models) > 1 and not model.name:
        yield "name: each of several models needs a name"
    if any(names.count(name) > 1 for name in own):
        yield "name: a name or alias is used twice"
    others = [name for name in names if name not in own]
    if model.fallback and model.fallback not in others:
        yield f"fallback: name another model{nearest(model.fallback, others)}"


def _split_conflicts(entry: ModelEntry, settings: Settings) -> Iterable[str]:
    for name in sorted(entry.model_fields_set - _OF_A_SPLIT):
        yield f"{name}: a split has no {name} of its own; set it on the models that it names"
    models = {name: model for model in settings.models for name in _names(model)}
    served = [name for name, model in models.items() if not model.split]
    sides = [*(entry.split or ())]
    for side in sides:
        if side not in models:
            yield f"split: there is no model {side!r}{nearest(side, served)}"
        elif side not in served:
            yield f"split: {side!r} is a split too; name models that have backends"
        elif sum(models.get(other) is models[side] for other in sides) > 1:
            yield f"split: {side!r} is there twice, once by an alias"


def _key_conflicts(settings: Settings) -> Iterable[str]:
    digests = {sha256(key.encode()).digest() for key in settings.api_keys}
    names = set()
    for place, key in enumerate(settings.keys):
        if key.digests & digests:
            yield f"keys[{place}]: another key has the same secret"
        if key.name in names:
            yield f"keys[{place}].name: {key.name!r} is used twice"
        digests |= key.digests
        names.add(key.name)


def _unknown_models_of_keys(settings: Settings, names: list[str]) -> Iterable[str]:
    for place, key in enumerate(settings.keys):
        for name in key.models or ():
            if name not in names:
                yield f"keys[{place}].models: there is no model {name!r}{nearest(name, names)}"
