"""Each key has its own part of an engine's prefix cache."""

import pytest

from tests.fleet.replicas import serve_models
from tests.support.backends.sglang import SGLang
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm
from tests.support.redis import run_redis
from tests.support.served import NO_CACHE
from tests.support.waiting import eventually

NAMES = ["ada", "bob", *(f"team-{number}" for number in range(24))]


def key(name):
    return {"authorization": f"Bearer secret-{name}"}


def gateway(redis, share=False, secret="secret"):
    models = {
        "vllm": ([Vllm()], {"share_prefix_cache": share, "cache": "all"}),
        "sglang": ([SGLang()], {}),
        "tgi": ([Tgi()], {}),
        "pair": ([Vllm(), Vllm()], {}),
    }
    keys = [{"name": name, "key": f"{secret}-{name}"} for name in NAMES]
    return serve_models(models, "--redis", redis.url, "--redis-timeout", 5, keys=keys)


@pytest.fixture(scope="module")
def redis():
    with run_redis() as server:
        yield server


@pytest.fixture(scope="module")
def gateways(redis):
    """The second shares the prefix cache of "vllm", and its keys have been rotated."""
    with gateway(redis) as one, gateway(redis, True, "new") as other:
        yield one, other


def salt(served, name, secret="secret", ask="chat", **fields):
    served.forget()
    headers = {"authorization": f"Bearer {secret}-{name}"} | NO_CACHE
    answer = getattr(served, ask)(headers=headers, **fields)
    assert answer.status == 200 and "x-gateway-ignored" not in answer.headers
    (call,) = served.calls
    return call.body.get("cache_salt")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_no_caller_can_reach_another_keys_salt(gateways, engine):
    served = gateways[0][engine]
    ada = salt(served, "ada")
    assert ada == salt(served, "ada", ask="complete") == salt(served, "ada", stream=True)
    others = [
        salt(served, "ada", cache_salt="x"),
        salt(served, "ada", cache_salt="y"),
        *(salt(served, "bob", cache_salt=given) for given in (None, "x", "ada", ada)),
    ]
    assert all(others) and len({ada, *others}) == 7


def test_a_salt_is_alike_on_every_gateway_and_outlasts_a_rotation(gateways):
    one, other = (models["sglang"] for models in gateways)
    assert salt(one, "ada", cache_salt="x") == salt(other, "ada", "new", cache_salt="x")


def test_a_shared_prefix_cache_has_only_the_callers_salt(gateways):
    served = gateways[1]["vllm"]
    assert [salt(served, "ada", "new", cache_salt=given) for given in (None, "x")] == [None, "x"]


def test_an_engine_without_salts_names_only_the_callers(gateways):
    served = gateways[0]["tgi"]
    assert salt(served, "ada") is None
    answer = served.chat(headers=key("ada"), cache_salt="x")
    assert answer.headers["x-gateway-ignored"] == "cache_salt"


def test_an_answer_stored_without_a_salt_is_a_hit_with_one(gateways, redis):
    salted, shared = (models["vllm"] for models in gateways)
    first = shared.chat("Stored", temperature=0, headers={"authorization": "Bearer new-ada"})
    assert (first.headers["x-cache"], shared.calls[-1].body.get("cache_salt")) == ("miss", None)
    eventually(lambda: redis.client.keys("gateway:1:*"), "the entry")
    assert salted.chat("Stored", temperature=0, headers=key("ada")).headers["x-cache"] == "hit"


def test_one_prompt_keeps_its_replica_only_within_a_salt(gateways):
    pair = gateways[0]["pair"]
    homes = [pair.home_of(headers=key(name) | NO_CACHE) for name in NAMES]
    assert set(homes) == set(pair.replicas)
    assert homes[:4] == [pair.home_of(headers=key(name) | NO_CACHE) for name in NAMES[:4]]
