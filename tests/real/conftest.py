"""A real small model, on both builds of llama.cpp's server."""

import pytest

from gateway.local import DEFAULT_MODEL
from tests.real.servers import llama_server, wheel_server
from tests.support.weights import real_weights

SLOTS = 2
CONTEXT = 1024


@pytest.fixture(scope="session")
def real_model():
    return real_weights(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def gguf_path(real_model):
    return real_model.gguf


@pytest.fixture(scope="session")
def tokenizer_path(real_model):
    return real_model.tokenizer


@pytest.fixture(scope="session", params=["xllamacpp", "llama-server"])
def llamacpp_build(request):
    return request.param


@pytest.fixture(scope="session")
def start_llamacpp(llamacpp_build, tmp_path_factory):
    """`with start_llamacpp(gguf) as url` serves a file with CONTEXT tokens in each slot."""

    def start(gguf):
        folder, total = tmp_path_factory.mktemp("llamacpp"), SLOTS * CONTEXT
        if llamacpp_build == "xllamacpp":
            return wheel_server(folder, gguf, SLOTS, total)
        return llama_server(folder, gguf, "--parallel", SLOTS, "--ctx-size", total)

    return start


@pytest.fixture(scope="session")
def llamacpp_url(start_llamacpp, gguf_path):
    with start_llamacpp(gguf_path) as url:
        yield url
