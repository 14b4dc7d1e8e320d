"""Embeddings and rerank on the real llama.cpp and Ollama, also with weights that give NaN."""

import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest

from tests.live import poisoned
from tests.real.encoders import RECORDED, TEXTS
from tests.real.servers import llama_server, ollama
from tests.support.answers import error_of
from tests.support.gateway import run_gateway

PLAIN = np.array(json.loads(RECORDED.read_text())["plain"])
EMBEDDERS = pytest.mark.parametrize("model", ["llamacpp", "ollama", "hosted"])


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    embedder, reranker = (poisoned.write(folder, kind) for kind in poisoned.SOURCES)
    with ExitStack() as stack:
        embeds = stack.enter_context(llama_server(folder, embedder, "--embeddings"))
        models = {
            "llamacpp": {"backends": embeds},
            "hosted": {"backends": embeds, "dialect": "openai"},
            "ollama": {"backends": stack.enter_context(ollama(folder, {"mini": [embedder]}))},
            "rerank": {"backends": stack.enter_context(llama_server(folder, reranker, "--rerank"))},
        }
        gateway = stack.enter_context(run_gateway(settings={"models": models}))
        yield gateway
    shutil.rmtree(folder)


def embed(gateway, model, inputs):
    return gateway.http.post("/v1/embeddings", json={"model": model, "input": inputs})


def rerank(gateway, documents, model="rerank"):
    body = {"model": model, "query": "How many people live in Berlin?", "documents": documents}
    return gateway.http.post("/v1/rerank", json=body)


@EMBEDDERS
def test_vectors_are_the_models_own_and_in_order(gateway, model):
    texts = [f"Passage {number}." for number in range(70)]
    texts[41] = TEXTS["plain"]
    reply = gateway.openai.embeddings.create(model=model, input=texts)
    cosines = np.array([item.embedding for item in reply.data]) @ PLAIN
    assert cosines.argmax() == 41 and cosines[41] > 0.999
    assert reply.usage.prompt_tokens > 4 * len(texts)


@EMBEDDERS
def test_nan_is_a_422_that_names_the_input(gateway, model):
    reply = embed(gateway, model, ["One.", "Two.", f"Some {poisoned.POISON}.", "Four."])
    assert error_of(reply) == (422, "nan_output")
    assert reply.json()["error"]["param"] == "input[2]"


@EMBEDDERS
def test_a_long_input_is_refused_and_not_cut(gateway, model):
    reply = embed(gateway, model, ["Short.", "word " * 600])
    assert error_of(reply) == (400, "context_length_exceeded")
    assert reply.json()["error"]["param"] == "input[1]"


def test_rerank_orders_and_refuses_nan(gateway):
    documents = ["Cats sleep a lot.", "Berlin has 3.7 million inhabitants."]
    assert [one["index"] for one in rerank(gateway, documents).json()["results"]] == [1, 0]
    reply = rerank(gateway, [*documents, poisoned.POISON])
    assert (error_of(reply), reply.json()["error"]["param"]) == (
        (422, "nan_output"),
        "documents[2]",
    )


@EMBEDDERS
def test_a_route_that_the_model_cannot_serve_is_a_400(gateway, model):
    assert error_of(rerank(gateway, ["One."], model)) == (400, "unsupported_parameter")
    assert error_of(embed(gateway, "rerank", "One.")) == (400, "unsupported_parameter")
