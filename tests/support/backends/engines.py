"""The set-ups that the contract tests run over. A new engine needs a line here."""

from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.ollama import Ollama
from tests.support.backends.sglang import SGLang
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm


def _with_tokenizer(backend):
    return backend, {"tokenizer": str(backend.model.folder)}


# Each makes a backend and the settings of its model.
ENGINES = {
    "tgi-3.3": lambda **options: (Tgi(**options), {}),
    "tgi-1.4": lambda **options: _with_tokenizer(
        Tgi("1.4.5", info={"model_id": "acme/tiny"}, **options)
    ),
    "llamacpp": lambda **options: (LlamaCpp(**options), {}),
    "llamacpp-tokenizer": lambda **options: _with_tokenizer(LlamaCpp(**options)),
    "vllm": lambda **options: (Vllm(**options), {}),
    "sglang": lambda **options: (SGLang(**options), {}),
    "sglang-incremental": lambda **options: (SGLang(incremental=True, **options), {}),
    "ollama": lambda **options: _with_tokenizer(Ollama(**options)),
}


def every_engine(suffix="", settings=None, **options):
    """Models for `serve_many`, named ENGINE + `suffix`."""
    made = {name + suffix: make(**options) for name, make in ENGINES.items()}
    return {name: (backend, own | (settings or {})) for name, (backend, own) in made.items()}
