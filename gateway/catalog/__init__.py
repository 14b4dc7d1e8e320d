"""The served models under one version of the settings, by name."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from gateway.access.queue import RequestQueue
from gateway.config.settings import ModelOptions, Settings
from gateway.core.errors import GatewayError
from gateway.core.generator import Generator
from gateway.core.request import Request
from gateway.pipeline.job import ServedModel
from gateway.pipeline.split import Split

Entry = ServedModel | Split  # what a name leads to
E = TypeVar("E", ServedModel, Split)
# Makes a model's generator. It is also given the one that the model had under earlier settings.
MakeGenerator = Callable[[ModelOptions, Generator | None], Generator]


class Catalog:
    def __init__(
        self, settings: Settings, make: MakeGenerator, previous: "Catalog | None" = None
    ) -> None:
        """Changes nothing of `previous`, so that wrong settings can do no harm."""
        self.models = [
            _served(options, make, previous.namesake(options) if previous else None)
            for options in settings.served_models()
        ]
        served = _by_name(self.models)
        self.splits = [
            Split(entry, {served[side]: weight for side, weight in entry.split.items()})
            for entry in settings.models
            if entry.split
        ]
        self._by_name: dict[str, Entry] = {**served, **_by_name(self.splits)}
        # In the order of the settings. Only a lone model can be without a name.
        named = [self._by_name[entry.name] for entry in settings.models if entry.name]
        self.entries: Sequence[Entry] = named or self.models
        self.first_name = self.entries[0].options.name  # for routes whose clients name no model
        for model in self.models:
            model.fallback = _side(self._by_name.get(model.options.fallback or ""), None)

    def namesake(self, options: ModelOptions) -> ServedModel | None:
        return next((one for one in self.models if one.options.name == options.name), None)

    def get(self, name: str | None) -> Entry | None:
        """A lone model answers to any name: clients send `tgi`, `dummy` or `gpt-4o`."""
        return self.entries[0] if len(self.entries) == 1 else self._by_name.get(name or "")

    def entry(self, name: str | None, listed: Callable[[Entry], bool] = lambda _: True) -> Entry:
        if entry := self.get(name):
            return entry
        problem = f"There is no model {name[:100]!r}" if name else "Name a model"
        names = [one for entry in self.entries if listed(entry) for one in entry.names]
        message = f"{problem}. The models are: {', '.join(names)}."
        raise GatewayError("model_not_found", message, "model")

    def find(
        self,
        name: str | None,
        listed: Callable[[Entry], bool] = lambda _: True,
        request: Request | None = None,
    ) -> ServedModel:
        return self.resolve(self.entry(name, listed), request)

    def resolve(self, entry: Entry, request: Request | None) -> ServedModel:
        """The model that answers, with its fallback for this request. Either may be a side."""
        model = entry.side(request) if isinstance(entry, Split) else entry
        return self.with_fallback(model, entry, request) if self.splits else model

    def with_fallback(
        self, model: ServedModel, entry: Entry, request: Request | None
    ) -> ServedModel:
        """`entry` is the model itself, or a split that it is a side of."""
        named = self._by_name.get(model.options.fallback or entry.options.fallback or "")
        fallback = _side(named, request)
        return replace(model, fallback=None if fallback is model else fallback)

    def names_reaching(self, model: ServedModel) -> list[str]:
        """Its own names, and those of each split that it is a side of."""
        splits = (split for split in self.splits if model in split.weights)
        return [name for split in splits for name in split.names] + [*model.names]


def models_of(entry: Entry) -> list[ServedModel]:
    return entry.sides if isinstance(entry, Split) else [entry]


def _side(entry: Entry | None, request: Request | None) -> ServedModel | None:
    return entry.side(request) if isinstance(entry, Split) else entry


def _by_name(entries: Sequence[E]) -> dict[str, E]:
    return {name: one for one in entries for name in one.names if name}


def _served(options: ModelOptions, make: MakeGenerator, before: ServedModel | None) -> ServedModel:
    if before is None:
        return ServedModel(options, make(options, None), RequestQueue(options.max_in_flight))
    same = options.model_dump() == before.options.model_dump()
    generator = before.generator if same else make(options, before.generator)
    return ServedModel(options, generator, before.queue, before.places)
