"""The embedded engine: llama.cpp's server in a child process, on loopback."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec

from gateway.config.settings import Settings
from gateway.core.errors import SetupError
from gateway.local.supervisor import Supervisor
from gateway.local.weights import find_model

__all__ = ["DEFAULT_MODEL", "LocalEngine", "require_extra", "run_engine", "with_local_engine"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# llama.cpp reserves memory for every slot at start-up, so a model's full context may not fit.
DEFAULT_CONTEXT = 4096
_EXTRA = ("xllamacpp", "gguf", "numpy")


@dataclass(frozen=True, slots=True)
class LocalEngine:
    url: str
    token: str = field(repr=False)
    name: str
    tokenizer: str | None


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
    supervisor = Supervisor(model.gguf, model.name, token, context_length or DEFAULT_CONTEXT)
    try:
        url = supervisor.start()
        yield LocalEngine(url, token, model.name, str(model.tokenizer) if model.tokenizer else None)
    finally:
        supervisor.stop()


@contextmanager
def with_local_engine(settings: Settings) -> Iterator[Settings]:
    """The settings, with the embedded engine as their backend if they ask for one."""
    if not settings.local:
        yield settings
        return
    source = DEFAULT_MODEL if settings.local == "true" else settings.local
    with run_engine(source, settings.context_length) as engine:
        yield settings.model_copy(
            update={
                "backends": [engine.url],
                "dialect": "llamacpp",
                "backend_token": engine.token,
                "name": settings.name or engine.name,
                "tokenizer": settings.tokenizer or engine.tokenizer,
            }
        )
