"""The embedded engine: llama.cpp's server in a child process, on loopback."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from typing import Any, TypeVar

from gateway.config.settings import ModelEntry, Settings
from gateway.core.errors import SetupError
from gateway.local.header import pooling_of
from gateway.local.supervisor import Supervisor
from gateway.local.weights import LocalWeights, find_model

__all__ = ["DEFAULT_MODEL", "LocalEngine", "require_extra", "run_engine", "with_local_engine"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# llama.cpp reserves memory for every slot at start-up, so a model's full context may not fit.
DEFAULT_CONTEXT = 4096
_EXTRA = ("xllamacpp", "gguf", "numpy")

Local = TypeVar("Local", Settings, ModelEntry)


@dataclass(frozen=True, slots=True)
class LocalEngine:
    url: str
    token: str = field(repr=False)
    name: str
    tokenizer: str | None
    dialect: str


def require_extra() -> None:
    if missing := [package for package in _EXTRA if find_spec(package) is None]:
        raise SetupError(
            f"--local needs the extra 'local' ({', '.join(missing)} not installed). "
            "In the gateway's checkout, run: pip install '.[local]'"
        )


@contextmanager
def run_engine(source: str, context_length: int | None = None) -> Iterator[LocalEngine]:
    """Serves a GGUF file, a folder or a Hub repository. Blocks until the model is loaded."""
    require_extra()
    model = find_model(source)
    # The engine needs a key: every user of the machine, and any web page, can reach loopback.
    token = secrets.token_urlsafe(32)
    settings = {"gguf": str(model.gguf), "name": model.name, "token": token}
    supervisor = Supervisor(settings | _purpose(model, context_length or DEFAULT_CONTEXT))
    tokenizer = str(model.tokenizer) if model.tokenizer and not model.encoder else None
    try:
        url = supervisor.start()
        yield LocalEngine(url, token, model.name, tokenizer, "tei" if model.encoder else "llamacpp")
    finally:
        supervisor.stop()


def _purpose(model: LocalWeights, context_length: int) -> dict[str, Any]:
    """The engine's settings that depend on whether the model generates, embeds or reranks."""
    if encoder := model.encoder:
        front = {"folder": str(model.tokenizer), "described": asdict(encoder)}
        return {"context_length": encoder.length, "pooling": encoder.pooling, "front": front}
    if pooled := pooling_of(model.gguf):
        context_length = min(context_length, pooled.length or context_length)
    return {"context_length": context_length, "pooling": pooled and pooled.pooling}


@contextmanager
def with_local_engine(settings: Settings) -> Iterator[Settings]:
    """The settings, with an embedded engine as the backend of each model that asks for one."""
    with ExitStack() as engines:
        if settings.local:
            settings = _on_an_engine(settings, settings, engines)
        elif any(model.local for model in settings.models):
            models = [_on_an_engine(model, settings, engines) for model in settings.models]
            settings = settings.model_copy(update={"models": models})
        yield settings


def _on_an_engine(model: Local, settings: Settings, engines: ExitStack) -> Local:
    if not model.local:
        return model
    source = DEFAULT_MODEL if model.local == "true" else model.local
    context_length = model.context_length or settings.context_length
    engine = engines.enter_context(run_engine(source, context_length))
    return model.model_copy(
        update={
            "backends": [engine.url],
            "dialect": engine.dialect,
            "backend_token": engine.token,
            "backend_proxy": None,
            "context_length": context_length,
            "name": model.name or engine.name,
            "tokenizer": model.tokenizer or settings.tokenizer or engine.tokenizer,
        }
    )
