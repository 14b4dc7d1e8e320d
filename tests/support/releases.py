"""What users stored or came to rely on under each release, kept in tests/data/releases."""

from contextlib import contextmanager
from pathlib import Path

from tests.support.agents import THINKER
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.ollama import Ollama
from tests.support.backends.sglang import SGLang
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm
from tests.support.model import tiny_model
from tests.support.redis import run_redis
from tests.support.served import serve_many

RELEASES = sorted((Path(__file__).parents[1] / "data" / "releases").iterdir())
HEADERS = {"authorization": "Bearer stored-key"}


@contextmanager
def as_when_stored():
    """The gateway and Redis in which the entries were made. A cache key depends on all of this."""
    model = tiny_model(THINKER)
    tokenizer = {"tokenizer": str(model.folder)}
    models = {
        "tgi": (Tgi(model=model, info={"model_id": "acme/tiny"}), tokenizer),
        "llamacpp": LlamaCpp(model=model),
        "vllm": (Vllm(model=model, root="acme/tiny"), tokenizer),
        "sglang": (SGLang(model=model, path="acme/tiny"), tokenizer),
        "ollama": (Ollama(model=model), tokenizer),
    }
    keys = [{"name": "team", "key": "stored-key", "tokens_per_minute": 10**6}]
    keys.append({"name": "spent", "key": "spent-key", "tokens_per_minute": 1})
    with run_redis() as redis, serve_many(models, HEADERS, redis=redis.url, keys=keys) as fleet:
        yield fleet, redis.client
