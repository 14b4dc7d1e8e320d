"""LlamaIndex indexes, retrieves and answers through one gateway, on real local models."""

import json
import subprocess
from contextlib import contextmanager
from itertools import product

import psutil
import pytest

from tests.support.gateway import run_gateway
from tests.support.reference import reference_program
from tests.support.weights import EMBEDDER, RERANKER, real_weights

TRADES = ["baker", "smith", "weaver", "doctor", "miller", "potter", "judge", "cook", "vet", "pilot"]
TOWNS = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Dakar", "Hanoi", "Turin", "Leeds", "Kyoto"]
THINGS = ["boat", "piano", "horse", "clock", "kite", "lamp", "tent", "drum", "sofa", "bicycle"]
COLOURS = ["red", "blue", "green", "yellow", "black", "white", "purple"]
PASSAGES = [
    f"The {thing} of the {trade} in {town} is {COLOURS[number % len(COLOURS)]}."
    for number, (trade, town, thing) in enumerate(product(TRADES, TOWNS, THINGS))
]
QUESTIONS = {
    "What colour is the piano of the doctor in Cairo?": PASSAGES[321],
    "What colour is the tent of the pilot in Oslo?": PASSAGES[906],
}

APPLICATION = """
import json, sys
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike

url, passages, questions = json.load(sys.stdin)
client = {"api_base": url, "api_key": "unused", "max_retries": 0, "timeout": 200}
embedder = OpenAILikeEmbedding("embed", embed_batch_size=100, **client)
llm = OpenAILike(model="chat", is_chat_model=True, temperature=0, max_tokens=24, **client)
documents = [Document(text=passage) for passage in passages]
index = VectorStoreIndex.from_documents(documents, embed_model=embedder)
retriever = index.as_retriever(similarity_top_k=3)
# So small a model cannot choose between passages that differ by a word, so it gets the best.
engine = index.as_query_engine(llm=llm, similarity_top_k=1)
print(json.dumps({
    "indexed": len(index.vector_store.data.embedding_dict),
    "found": [[one.text for one in retriever.retrieve(question)] for question in questions],
    "answers": [str(engine.query(question)) for question in questions],
}))
"""


def run_application(python, gateway):
    done = subprocess.run(
        [python, "-I", "-c", APPLICATION],
        input=json.dumps([f"{gateway.url}/v1", PASSAGES, list(QUESTIONS)]),
        capture_output=True,
        text=True,
        env={},
    )
    assert done.returncode == 0, done.stderr
    outcome = json.loads(done.stdout)
    for question, found in zip(QUESTIONS, outcome["found"], strict=True):
        body = {"model": "rerank", "query": question, "documents": found[::-1], "top_n": 1}
        (best,) = gateway.http.post("/v1/rerank", json=body).json()["results"]
        outcome.setdefault("best", []).append(body["documents"][best["index"]])
    return outcome


@contextmanager
def frozen(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


@pytest.mark.timeout(600)
def test_a_thousand_passages_and_a_second_run_without_the_backends(real_model):
    python = reference_program("python")
    local = {"embed": EMBEDDER, "rerank": RERANKER, "chat": real_model.name}
    for name in local.values():
        real_weights(name)
    models = {name: {"local": source} for name, source in local.items()}
    with run_gateway(settings={"models": models}) as gateway:
        first = run_application(python, gateway)
        assert first["indexed"] == len(set(PASSAGES)) == 1000
        assert [found[0] for found in first["found"]] == first["best"] == list(QUESTIONS.values())
        for answer, passage in zip(first["answers"], QUESTIONS.values(), strict=True):
            assert passage.split()[-1].strip(".") in answer.lower()

        # A frozen engine answers nothing, so any backend call would fail the run.
        engines = psutil.Process(gateway.process.pid).children()
        assert len(engines) == len(models)
        misses = gateway.metric("gateway_cache_total", result="miss")
        with frozen(engines):
            assert run_application(python, gateway) == first
        assert gateway.metric("gateway_cache_total", result="miss") == misses > 0
