"""Redis is shared between gateways, and never needed for an answer."""

import json
import pickle
import re
import uuid

import pytest

from tests.support.backends.tgi import Tgi
from tests.support.gateway import run_gateway
from tests.support.model import CHATML
from tests.support.redis import run_redis
from tests.support.served import OFFLINE, Served, serve
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def redis():
    with run_redis() as server:
        yield server


@pytest.fixture(scope="module")
def running(redis):
    with serve(Tgi(), "--redis", redis.url, health_interval=0.1, redis_timeout=1) as served:
        yield served


@pytest.fixture
def served(running, redis):
    wait_until_caching(running)
    redis.client.flushall()
    return running.fresh()


def wait_until_caching(served):
    def caches():
        text = uuid.uuid4().hex
        return [served.chat(text).cache for _ in range(2)] == ["miss", "hit"]

    eventually(caches, "the cache to work")


def stored_key(served, redis, text):
    served.chat(text)
    (key,) = eventually(redis.client.keys)
    return key


def test_an_entry_is_json_under_a_hash_for_an_hour(served, redis):
    key = stored_key(served, redis, "a private question")
    assert re.fullmatch(rb"[\w:{}-]{0,24}[0-9a-f]{64}", key)
    assert 3500 < redis.client.ttl(key) <= 3600
    assert "Hello world" in json.dumps(json.loads(redis.client.get(key)))
    assert b"private" not in redis.client.get(key)


@pytest.mark.parametrize(
    ("settings", "result"),
    [
        ({"idle_timeout": 7}, "hit"),
        ({"chat_template": CHATML + "Answer: "}, "miss"),
        ({"end_markers": [" world"]}, "miss"),
        ({"defaults": {"temperature": 0}}, "miss"),
    ],
    ids=["same answers", "template", "end markers", "defaults"],
)
def test_another_gateway_shares_entries_unless_its_answers_differ(served, redis, settings, result):
    stored_key(served, redis, "Hi")
    args = ("--backend", served.backend.url, "--redis", redis.url, "--redis-timeout", 10)
    with run_gateway(*args, settings=settings, env=OFFLINE) as gateway:
        assert Served(gateway, served.backend).chat("Hi").cache == result


def test_a_new_revision_of_the_model_has_new_entries(served, redis):
    served.backend.play("old")
    stored_key(served, redis, "Hi")
    served.backend.play("new")
    served.backend.info["model_sha"] = "0" * 40
    eventually(lambda: served.chat("Hi").text_so_far == "new")


@pytest.mark.parametrize(
    "entry",
    [
        b"",
        b"\xff{",
        b"null",
        b"[]",
        b"{}",
        b"[[]]",
        b'[{"text": 5}]',
        b"[[1,2,3,4]]",
        pickle.dumps([1]),
    ],
)
def test_an_unreadable_entry_is_a_miss(served, redis, stream, entry):
    redis.client.set(stored_key(served, redis, "Hi"), entry)
    answer = served.chat("Hi", stream=stream)
    assert (answer.cache, answer.text) == ("miss", "Hello world")


def test_a_key_of_another_type_is_a_miss(served, redis):
    key = stored_key(served, redis, "Hi")
    redis.client.delete(key)
    redis.client.lpush(key, "x")
    assert served.chat("Hi").text == "Hello world"


@pytest.mark.parametrize(("fail", "recover"), [("kill", "start"), ("freeze", "thaw")])
def test_answers_flow_through_an_outage(served, redis, fail, recover):
    gateway = served.gateway
    lines_before = gateway.output.lower().count("redis")
    getattr(redis, fail)()
    try:
        for index in range(30):
            assert served.chat(f"Hi {index}", stream=index % 2 == 0).text == "Hello world"
        assert gateway.is_ready()
        eventually(lambda: gateway.metric("gateway_redis_up") == 0)
        assert gateway.output.lower().count("redis") - lines_before < 10
    finally:
        getattr(redis, recover)()
    wait_until_caching(served)
    assert gateway.metric("gateway_redis_up") == 1


def test_a_frozen_redis_is_skipped_after_one_timeout(served, redis):
    def connections():
        return redis.client.info("stats")["total_connections_received"]

    before = connections()
    redis.freeze()
    try:
        for index in range(30):
            served.chat(f"Hi {index}")
    finally:
        redis.thaw()
    wait_until_caching(served)
    # Every command that times out costs its connection.
    assert connections() - before < 15


def test_answers_flow_when_redis_is_full(served, redis):
    redis.client.config_set("maxmemory", 1)
    try:
        assert [served.chat("Hi").text for _ in range(3)] == ["Hello world"] * 3
    finally:
        redis.client.config_set("maxmemory", 0)
    wait_until_caching(served)


def test_a_gateway_starts_before_redis_and_keeps_its_password_to_itself():
    with run_redis("--requirepass", "hunter2") as redis:
        redis.kill()
        with serve(Tgi(), "--redis", f"redis://:hunter2@127.0.0.1:{redis.port}") as served:
            assert served.chat().text == "Hello world"
            redis.start()
            wait_until_caching(served)
            assert "hunter2" not in served.gateway.output
