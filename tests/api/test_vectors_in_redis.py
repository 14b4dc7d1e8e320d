"""Vectors and scores in a real Redis, which other gateways read and anyone may have written."""

import math
import struct

import pytest

from tests.support.backends.vectors import PoolingVllm, vector_for
from tests.support.gateway import run_gateway
from tests.support.redis import run_redis
from tests.support.served import OFFLINE
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def servers():
    with run_redis() as redis, PoolingVllm() as backend:
        flags = ("--backend", backend.url, "--redis", redis.url, "--redis-timeout", 10)
        with run_gateway(*flags, env=OFFLINE) as one, run_gateway(*flags, env=OFFLINE) as other:
            for gateway in (one, other):
                eventually(lambda gateway=gateway: embed(gateway, ["warm"])[0] == "hit")
            yield redis.client, backend, one, other


@pytest.fixture
def empty(servers):
    redis, backend, *_ = servers
    redis.flushall()
    backend.reset()
    return servers


def embed(gateway, texts):
    reply = gateway.http.post("/v1/embeddings", json={"input": texts})
    return reply.headers["x-cache"], [item["embedding"] for item in reply.json()["data"]]


def entry(*numbers, mark=b"vec1", tokens=2):
    return mark + struct.pack(f"<I{len(numbers)}f", tokens, *numbers)


def test_an_entry_is_a_mark_a_count_of_tokens_and_the_numbers(empty):
    redis, _, gateway, _ = empty
    embed(gateway, ["Two words"])
    (key,) = redis.keys()
    assert key.startswith(b"gateway:1:") and 3500 < redis.ttl(key) <= 3600
    assert redis.get(key) == entry(*vector_for("Two words"))


def test_another_gateway_sends_only_the_inputs_that_are_new(empty):
    _, backend, one, other = empty
    texts = [f"Text {number}" for number in range(300)]
    embed(one, texts[::2])
    backend.reset()
    assert embed(other, texts) == ("miss", [*map(vector_for, texts)])
    assert sorted(text for batch in backend.batches for text in batch) == sorted(texts[1::2])
    assert embed(one, texts) == ("hit", [*map(vector_for, texts)])


def test_another_gateway_shares_scores(empty):
    _, _, one, other = empty
    body = {"query": "Which?", "documents": ["a", "ccc", "bb"]}
    first, second = (gateway.http.post("/v1/rerank", json=body) for gateway in (one, other))
    assert (first.headers["x-cache"], second.headers["x-cache"]) == ("miss", "hit")
    assert [result["relevance_score"] for result in second.json()["results"]] == [3, 2, 1]


DAMAGED = {
    "empty": b"",
    "no numbers": entry(),
    "another format": entry(1, 2, 3, 4, mark=b"vec9"),
    "too few numbers": entry(1, 2, 3),
    "cut in a number": entry(1, 2, 3, 4)[:-1],
    "NaN": entry(1, math.nan, 3, 4),
    "zeros": entry(0, 0, 0, 0),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_entry_is_a_miss_and_is_replaced(empty, damage):
    redis, _, gateway, _ = empty
    embed(gateway, ["Hi"])
    (key,) = redis.keys()
    redis.set(key, DAMAGED[damage])
    answers = [embed(gateway, ["Hi"]) for _ in range(2)]
    assert answers == [("miss", [vector_for("Hi")]), ("hit", [vector_for("Hi")])]
