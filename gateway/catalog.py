"""The served models, by name."""

from collections.abc import Callable, Sequence

from gateway.config.settings import ModelOptions
from gateway.core.errors import GatewayError
from gateway.raw.generator import Model


class Catalog:
    def __init__(self, options: Sequence[ModelOptions]) -> None:
        self.models = [Model(one) for one in options]
        self._by_name = {
            name: model
            for model in self.models
            for name in (model.options.name, *model.options.aliases)
            if name
        }
        self.first_name = self.models[0].options.name  # for routes whose clients name no model
        for model in self.models:
            model.fallback = self._by_name.get(model.options.fallback or "")

    def find(self, name: str | None, listed: Callable[[Model], bool] = lambda _: True) -> Model:
        """A lone model answers to any name: clients send `tgi`, `dummy` or `gpt-4o`."""
        if len(self.models) == 1:
            return self.models[0]
        if name in self._by_name:
            return self._by_name[name]
        problem = f"There is no model {name[:100]!r}" if name else "Name a model"
        names = [one for one, model in self._by_name.items() if listed(model)]
        message = f"{problem}. The models are: {', '.join(names)}."
        raise GatewayError("model_not_found", message, "model")
