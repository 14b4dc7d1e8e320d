"""The served models under one version of the settings, by name."""

from collections.abc import Callable

from gateway.access.queue import RequestQueue
from gateway.config.settings import ModelOptions, Settings
from gateway.core.errors import GatewayError
from gateway.core.generator import Generator
from gateway.pipeline.job import ServedModel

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
        self._by_name = {
            name: model
            for model in self.models
            for name in (model.options.name, *model.options.aliases)
            if name
        }
        self.first_name = self.models[0].options.name  # for routes whose clients name no model
        for model in self.models:
            model.fallback = self._by_name.get(model.options.fallback or "")

    def namesake(self, options: ModelOptions) -> ServedModel | None:
        return next((one for one in self.models if one.options.name == options.name), None)

    def find(
        self, name: str | None, listed: Callable[[ServedModel], bool] = lambda _: True
    ) -> ServedModel:
        """A lone model answers to any name: clients send `tgi`, `dummy` or `gpt-4o`."""
        if len(self.models) == 1:
            return self.models[0]
        if name in self._by_name:
            return self._by_name[name]
        problem = f"There is no model {name[:100]!r}" if name else "Name a model"
        names = [one for one, model in self._by_name.items() if listed(model)]
        message = f"{problem}. The models are: {', '.join(names)}."
        raise GatewayError("model_not_found", message, "model")


def _served(options: ModelOptions, make: MakeGenerator, before: ServedModel | None) -> ServedModel:
    if before is None:
        return ServedModel(options, make(options, None), RequestQueue(options.max_in_flight))
    same = options.model_dump() == before.options.model_dump()
    generator = before.generator if same else make(options, before.generator)
    return ServedModel(options, generator, before.queue, before.places)
