"""Real embedding models and rerankers under `local`, against sentence-transformers."""

import json

import httpx
import numpy as np
import psutil
import pytest

from gateway.core.errors import SetupError
from gateway.local import run_engine
from gateway.local.header import Pooled, pooling_of
from tests.fleet.editing import ADMIN, run_edited
from tests.real.encoders import (
    RECORDED,
    SEARCHES,
    TEXTS,
    TORCH_PYTHON,
    own_scores,
    own_vectors,
    with_torch,
)
from tests.real.test_manual import ADDRESS, commands
from tests.support.answers import error_of
from tests.support.gateway import REPOSITORY, run_gateway
from tests.support.served import CHAT, NO_CACHE, user
from tests.support.weights import EMBEDDER, RERANKER, real_weights

OWN = json.loads(RECORDED.read_text())
needs_torch = pytest.mark.skipif(not TORCH_PYTHON, reason="TORCH_PYTHON is not set")


@pytest.fixture(scope="module")
def embedder():
    return real_weights(EMBEDDER)


@pytest.fixture(scope="module")
def reranker():
    return real_weights(RERANKER)


@pytest.fixture(scope="module")
def gateway(embedder, reranker):
    local = {"embed": EMBEDDER, "rerank": RERANKER, "gguf": str(embedder.gguf)}
    models = {name: {"local": source} for name, source in local.items()}
    with run_gateway(settings={"models": models}) as gateway:
        yield gateway


def embed(gateway, inputs, model="embed"):
    reply = gateway.openai.embeddings.create(model=model, input=inputs, extra_headers=NO_CACHE)
    return np.array([item.embedding for item in reply.data])


def rerank(gateway, query, documents, model="rerank"):
    body = {"model": model, "query": query, "documents": documents}
    return gateway.http.post("/v1/rerank", json=body)


def scores(gateway, query, model="rerank"):
    results = rerank(gateway, query, SEARCHES[query], model).json()["results"]
    return [one["relevance_score"] for one in sorted(results, key=lambda one: one["index"])]


def cosines(ours, theirs):
    return (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)


def test_vectors_are_those_of_sentence_transformers(gateway):
    vectors = embed(gateway, list(TEXTS.values()))
    found = dict(zip(TEXTS, cosines(vectors, [OWN[name] for name in TEXTS]), strict=True))
    assert {name: cosine for name, cosine in found.items() if not cosine > 0.9999} == {}
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("query", SEARCHES)
def test_the_order_and_the_scores_are_the_cross_encoders_own(gateway, query):
    results = rerank(gateway, query, SEARCHES[query]).json()["results"]
    assert [one["index"] for one in results] == list(np.argsort(OWN[query])[::-1])
    assert scores(gateway, query) == pytest.approx(OWN[query], abs=0.03)


def test_the_models_own_length_is_the_limit(gateway):
    body = {"model": "embed", "input": TEXTS["all 256 tokens"]}
    assert gateway.http.post("/v1/embeddings", json=body).json()["usage"]["prompt_tokens"] == 256
    for more in (" more", " more" * 20_000):
        reply = gateway.http.post("/v1/embeddings", json=body | {"input": body["input"] + more})
        assert error_of(reply) == (400, "context_length_exceeded") and "256" in reply.text
    assert rerank(gateway, "a", ["b " * 508]).status_code == 200
    assert error_of(rerank(gateway, "a", ["b " * 509])) == (400, "context_length_exceeded")


def test_token_ids_are_a_text_with_or_without_its_first_and_last(gateway):
    by_ids = embed(gateway, [[7592, 2088], [101, 7592, 2088, 102]])
    assert cosines(by_ids, embed(gateway, ["hello world"])) == pytest.approx(1, abs=1e-5)
    reply = gateway.http.post("/v1/embeddings", json={"model": "embed", "input": [30522]})
    assert reply.status_code == 400 and "30522" in reply.text


def test_each_model_refuses_what_it_cannot_do(gateway):
    replies = [
        gateway.http.post(CHAT, json={"model": "embed", "messages": [user("Hi")]}),
        gateway.http.post("/v1/embeddings", json={"model": "rerank", "input": "Hi"}),
        rerank(gateway, "Hi", ["Ho"], "embed"),
    ]
    assert [reply.status_code for reply in replies] == [400] * 3


def test_a_gguf_file_is_known_by_its_header(gateway, embedder, gguf_path):
    assert (pooling_of(embedder.gguf), pooling_of(gguf_path)) == (Pooled("mean", 256), None)
    names = ["plain", "all 256 tokens"]
    vectors = embed(gateway, [TEXTS[name] for name in names], "gguf")
    assert min(cosines(vectors, [OWN[name] for name in names])) > 0.9999


def test_a_gguf_reranker_that_would_score_wrongly_is_refused(reranker):
    with pytest.raises(SetupError, match=r"token types.*safetensors"):
        run_engine(str(reranker.gguf)).__enter__()


def test_the_flag_alone_serves_embeddings_and_the_engine_comes_back(embedder):
    with run_gateway("--local", EMBEDDER) as gateway:
        assert [model.id for model in gateway.openai.models.list()] == [EMBEDDER]
        (engine,) = psutil.Process(gateway.process.pid).children()
        listening = [one for one in engine.net_connections() if one.status == psutil.CONN_LISTEN]
        assert {one.laddr.ip for one in listening} == {"127.0.0.1"}
        for one in listening:
            url = f"http://127.0.0.1:{one.laddr.port}"
            asked = [httpx.post(url + path, trust_env=False) for path in ("/embed", "/embedding")]
            assert 401 in [reply.status_code for reply in asked]
        engine.kill()
        gateway.wait_for(lambda: "running again" in gateway.stderr, "a restart")
        gateway.wait_until_ready()
        assert cosines(embed(gateway, TEXTS["plain"], EMBEDDER), [OWN["plain"]]) > 0.9999


def test_a_reload_keeps_the_engines_and_cannot_add_one(embedder, tmp_path):
    first = {"keys": [ADMIN], "models": [{"name": "old", "local": EMBEDDER}]}
    with run_edited(tmp_path / "gateway.yaml", settings=first) as edited:
        renamed = {"name": "new", "local": EMBEDDER, "context_length": 99}
        reload = edited.change(first | {"models": [renamed]})
        assert reload["needs_restart"] == ["models[0].context_length"]
        edited.change(first | {"models": [renamed, {"name": "chat", "local": True}]}, "rejected")
        assert "local model needs a restart" in edited.gateway.stderr
        edited.gateway.openai.api_key = ADMIN["key"]
        assert cosines(embed(edited.gateway, TEXTS["plain"], "new"), [OWN["plain"]]) > 0.9999


@needs_torch
def test_the_recorded_answers_are_still_those_of_sentence_transformers(embedder, reranker):
    vectors = own_vectors(embedder.tokenizer, list(TEXTS.values()))
    assert np.array(vectors) == pytest.approx(np.array([OWN[name] for name in TEXTS]), abs=2e-4)
    for query, own in zip(SEARCHES, own_scores(reranker.tokenizer), strict=True):
        assert own == pytest.approx(OWN[query], abs=2e-4)


# Small models with random weights, saved by sentence-transformers itself.
MAKE_MODELS = """
import sys, torch, transformers
from sentence_transformers import SentenceTransformer, models
root, source = sys.argv[1:]
torch.manual_seed(0)
for kind in ("bert", "xlm-roberta"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if kind != "bert":
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), hidden_size=64, intermediate_size=128, num_labels=1,
        num_hidden_layers=2, num_attention_heads=2, max_position_embeddings=514, pad_token_id=1,
        initializer_range=0.1,
    )
    classifier = transformers.AutoModelForSequenceClassification.from_config(config)
    for part in (classifier, tokenizer):
        part.save_pretrained(f"{root}/{kind}-rerank")
    modules = [models.Transformer(f"{root}/{kind}-rerank"), models.Pooling(64, "cls")]
    model = SentenceTransformer(modules=modules, prompts={"q": "Find: "}, default_prompt_name="q")
    model.save(f"{root}/{kind}-embed", create_model_card=False)
print("null")
"""


@needs_torch
def test_other_architectures_poolings_and_activations(reranker, tmp_path):
    with_torch(MAKE_MODELS, tmp_path / "models", reranker.tokenizer)
    folders = {folder.name: folder for folder in (tmp_path / "models").iterdir()}
    models = {name: {"local": str(folder)} for name, folder in folders.items()}
    assert len(models) == 4
    with run_gateway(settings={"models": models}, env={"HF_HOME": tmp_path / "hub"}) as gateway:
        for name, folder in folders.items():
            if name.endswith("embed"):
                own = np.array(own_vectors(folder, list(TEXTS.values())))
                assert embed(gateway, list(TEXTS.values()), name) == pytest.approx(own, abs=0.01)
            else:
                for query, own in zip(SEARCHES, own_scores(folder), strict=True):
                    assert scores(gateway, query, name) == pytest.approx(own, abs=0.001)


@pytest.mark.parametrize("words", commands("curl ", [REPOSITORY / "docs/vectors.md"]), ids=" ".join)
def test_the_manuals_examples(gateway, words):
    reply = gateway.http.post(words[1].removeprefix(ADDRESS), content=words[-1])
    assert reply.status_code == 200, reply.text
