"""/v1/embeddings and /v1/rerank, on scripted engines. tests/real has llama.cpp and Ollama."""

from contextlib import ExitStack

import pytest

from tests.support.answers import error_of
from tests.support.backends.tgi import Tgi
from tests.support.backends.vectors import (
    BATCH,
    POISONS,
    EmbeddingSGLang,
    PoolingVllm,
    Tei,
    vector_for,
)
from tests.support.gateway import run_gateway
from tests.support.served import CHAT, NO_CACHE, OFFLINE, user
from tests.support.wires import KEY, LIMITED_KEY, OTHER_KEY, bearer

embedders = pytest.mark.parametrize("model", ["tei", "vllm", "sglang", "hosted"])
rerankers = pytest.mark.parametrize("model", ["reranker", "vllm", "hosted"])


@pytest.fixture(scope="module")
def running():
    pooling = PoolingVllm()
    backends = {
        "tei": [Tei()],
        "reranker": [Tei("reranker")],
        "vllm": [pooling],
        "hosted": [pooling],
        "sglang": [EmbeddingSGLang()],
        "pair": [Tei(), Tei()],
        "first": [Tei()],
        "chat": [Tgi()],
    }
    models = {name: {"backends": [one.url for one in own]} for name, own in backends.items()}
    models["hosted"]["dialect"], models["first"]["fallback"] = "openai", "vllm"
    keys = [
        {"name": "ann", "key": KEY},
        {"name": "bob", "key": OTHER_KEY},
        {"name": "few", "key": LIMITED_KEY, "tokens_per_minute": 10},
    ]
    settings = {"models": models, "keys": keys, "log_format": "json"}
    with ExitStack() as stack:
        for backend in {one for own in backends.values() for one in own}:
            stack.enter_context(backend)
        gateway = stack.enter_context(run_gateway(settings=settings, env=OFFLINE))
        gateway.http.headers.update(bearer(KEY))
        gateway.openai.api_key = KEY
        yield gateway, backends


@pytest.fixture
def gateway(running):
    for own in running[1].values():
        for backend in own:
            backend.reset()
    return running[0]


@pytest.fixture
def backends(running):
    return running[1]


def embed(gateway, model, inputs, headers=NO_CACHE, **fields):
    body = {"model": model, "input": inputs} | fields
    return gateway.http.post("/v1/embeddings", json=body, headers=headers)


def rerank(gateway, model, documents, headers=NO_CACHE, **fields):
    body = {"model": model, "query": "Which?", "documents": documents} | fields
    return gateway.http.post("/v1/rerank", json=body, headers=headers)


def vectors(reply):
    assert reply.status_code == 200, reply.text
    data = reply.json()["data"]
    assert [item["index"] for item in data] == [*range(len(data))]
    return [item["embedding"] for item in data]


def blamed(reply):
    return *error_of(reply), reply.json()["error"]["param"]


@embedders
@pytest.mark.parametrize("given", ["One two", ["One", "two"], [5, 6], [[5], [6]]])
def test_every_form_of_input_as_floats_and_through_the_sdk(gateway, model, given):
    expected = [*map(vector_for, [given] if given in ("One two", [5, 6]) else given)]
    reply = embed(gateway, model, given)
    assert vectors(reply) == expected and reply.json()["usage"]["total_tokens"] == 2
    in_base64 = gateway.openai.embeddings.create(model=model, input=given)
    assert [item.embedding for item in in_base64.data] == expected


def test_dimensions_shorten_a_vector_to_length_one(gateway):
    assert vectors(embed(gateway, "tei", "Hi", dimensions=2)) == [pytest.approx([0.6, 0.8])]
    assert blamed(embed(gateway, "tei", "Hi", dimensions=5))[2] == "dimensions"


def test_a_batch_is_split_spread_and_put_back_in_order(gateway, backends):
    texts = [f"Text {number}" for number in range(10 * BATCH + 3)]
    assert vectors(embed(gateway, "pair", texts)) == [*map(vector_for, texts)]
    one, other = (sum(map(len, backend.batches)) for backend in backends["pair"])
    assert one + other == len(texts) and min(one, other) >= BATCH


def test_a_dead_replica_loses_nothing(gateway, backends):
    texts, dead = [f"Text {number}" for number in range(4 * BATCH)], backends["pair"][0]
    dead.stop()
    assert vectors(embed(gateway, "pair", texts)) == [*map(vector_for, texts)]
    dead.start()


def test_only_inputs_that_the_keys_cache_lacks_are_sent(gateway, backends):
    replies = [embed(gateway, "tei", texts.split(), {}) for texts in ("a b", "b c c a", "c a")]
    assert [reply.headers["x-cache"] for reply in replies] == ["miss", "miss", "hit"]
    assert vectors(replies[1]) == [*map(vector_for, "bcca")]
    embed(gateway, "tei", ["a"], bearer(OTHER_KEY))
    assert backends["tei"][0].batches == [["a", "b"], ["c"], ["a"]]
    assert gateway.log_line(replies[1])["prompt_tokens"] == 4


@embedders
@pytest.mark.parametrize("poison", POISONS)
def test_a_useless_vector_is_a_422_that_names_its_input_and_is_not_cached(gateway, model, poison):
    inputs = [f"Text {number}" for number in range(BATCH + 2)] + [poison, "Last"]
    for _ in range(1 if model == "hosted" else 2):  # which tries twice, after a pause
        reply = embed(gateway, model, inputs, {})
        assert blamed(reply) == (422, "nan_output", f"input[{BATCH + 2}]")


@embedders
def test_a_long_input_is_named_and_never_cut(gateway, model):
    reply = embed(gateway, model, ["One", "Two", "word " * 65, "Four"])
    assert blamed(reply) == (400, "context_length_exceeded", "input[2]")


def test_an_input_that_looks_too_long_is_tried_alone_and_first(gateway, backends):
    texts, long = [f"Text {number}" for number in range(100 * BATCH)], "word " * 65
    assert blamed(embed(gateway, "tei", [*texts, long]))[2] == f"input[{len(texts)}]"
    assert [long] in backends["tei"][0].batches[:20]


def test_an_input_that_only_looks_too_long_keeps_its_place(gateway):
    texts = ["One", "Two", "w" * 500, "Four"]
    assert vectors(embed(gateway, "tei", texts)) == [*map(vector_for, texts)]


@pytest.mark.parametrize("given", ["", [], ["a", ""], [[]], ["a", 1], [-1], None, ["a"] * 2049])
def test_bad_input_is_a_400_before_any_call(gateway, backends, given):
    status, _, param = blamed(embed(gateway, "tei", given))
    assert (status, param[:5], backends["tei"][0].batches) == (400, "input", [])


@rerankers
def test_rerank_orders_by_score(gateway, model):
    documents = ["x" * size for size in (2, 9, 4, 1, 7, 3, 8, 6, 5, 10)]
    results = rerank(gateway, model, documents, top_n=3, return_documents=True).json()["results"]
    assert [(one["index"], one["relevance_score"]) for one in results] == [(9, 10), (1, 9), (6, 8)]
    assert results[0]["document"] == {"text": "x" * 10}
    assert blamed(rerank(gateway, model, ["a", "nan", "b"])) == (422, "nan_output", "documents[1]")


def test_a_score_is_cached_with_its_query(gateway):
    replies = [rerank(gateway, "reranker", ["a"], {}, query=query) for query in "QRQ"]
    assert [reply.headers["x-cache"] for reply in replies] == ["miss", "miss", "hit"]


def test_a_route_that_the_model_cannot_serve_names_the_one_that_it_can(gateway):
    replies = {
        CHAT: embed(gateway, "chat", "Hi"),
        "/v1/rerank": embed(gateway, "reranker", "Hi"),
        "/v1/embeddings": gateway.http.post(CHAT, json={"model": "tei", "messages": [user("Hi")]}),
    }
    for route, reply in replies.items():
        assert error_of(reply) == (400, "unsupported_parameter") and route in reply.text


def test_a_new_models_vector_is_not_served_as_the_old_ones():
    with Tei() as backend, run_gateway("--backend", backend.url, env=OFFLINE) as gateway:

        def wait_for(model):
            gateway.wait_for(lambda: gateway.openai.models.list().data[0].id == model, model)

        old, backend.model_id = backend.model_id, "acme/other"
        embed(gateway, "any", "Early", {})  # before the check that finds the change
        wait_for("acme/other")
        backend.model_id = old
        wait_for(old)
        statuses = [embed(gateway, "any", "Early", {}).headers["x-cache"] for _ in range(2)]
        assert statuses == ["miss", "hit"]


def test_a_fallback_with_the_same_vectors_stands_in(gateway, backends):
    backends["first"][0].stop()
    reply = embed(gateway, "first", "Hi")
    assert (vectors(reply), reply.json()["model"]) == ([vector_for("Hi")], "vllm")


def test_inputs_count_against_a_keys_tokens(gateway):
    first, second = (embed(gateway, "tei", "word " * 30, bearer(LIMITED_KEY)) for _ in range(2))
    assert (first.status_code, error_of(second)) == (200, (429, "rate_limit_exceeded"))
