"""One gateway for the tests of what agents need from the wire formats."""

from contextlib import contextmanager

from tests.support.agents import THINKER
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm
from tests.support.model import tiny_model
from tests.support.served import PLAIN, serve_many

KEY, OTHER_KEY, LIMITED_KEY = (f"sk-{name}-0123456789abcdef" for name in ("ann", "bob", "few"))


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@contextmanager
def serve_agents():
    model = tiny_model(THINKER)
    known = {"tokenizer": str(model.folder), "cache": "deterministic"}
    models = {
        "coder": (Vllm(model=model, context=131_072), known),
        "small": (Vllm(model=model, context=8192), known),
        "forgetful": (Tgi(model=model), {"cache": "off"}),
        "brief": (Tgi(model=model), {"cache": "all", "cache_ttl": 0.05}),
    }
    keys = [
        {"name": "ann", "key": KEY},
        {"name": "bob", "key": OTHER_KEY},
        {"name": "few", "key": LIMITED_KEY, "requests_per_minute": 2},
    ]
    settings = {"keys": keys, "log_format": "json", "max_body_bytes": 2**20}
    with serve_many(models, bearer(KEY), **PLAIN | settings) as fleet:
        fleet.gateway.http.headers.update(bearer(KEY))
        yield fleet
