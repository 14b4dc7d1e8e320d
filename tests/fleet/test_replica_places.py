"""How many calls a model's replicas can run at once, and which replica gets the next."""

import pytest

from tests.fleet.replicas import serve_models, several
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.sglang import SGLang
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm


def tgi(places):
    backend = Tgi()
    backend.info = {"max_concurrent_requests": places}
    return backend


@pytest.fixture(scope="module")
def models():
    schedulers = [{"effective_max_running_requests_per_dp": 24}] * 2
    listed = {
        "tgi": several(2),
        "llamacpp": several(3, LlamaCpp),
        "sglang": ([SGLang(flags={"internal_states": schedulers})], {}),
        "old-sglang": ([SGLang(flags={"max_running_requests": 7})], {}),
        "vllm": several(1, Vllm),
        "set": several(2, Vllm, replica_concurrency=5),
        "overridden": several(2, replica_concurrency=1),
        "nonsense": ([tgi(8), tgi(0)], {}),
        "shrinking": ([tgi(3), tgi(10)], {}),
        "uneven": ([tgi(1), tgi(1), tgi(6)], {}),
    }
    with serve_models(listed) as served:
        yield served


@pytest.mark.parametrize(
    ("name", "places"),
    {"tgi": 256, "llamacpp": 12, "sglang": 48, "old-sglang": 7, "set": 10, "overridden": 2}.items(),
)
def test_places_are_the_sum_over_the_replicas(models, name, places):
    assert models[name].wait_for_healthy().metric("places") == places


@pytest.mark.parametrize("name", ["vllm", "nonsense"])
def test_one_replica_without_a_number_lifts_the_limit(models, name):
    samples = models[name].wait_for_healthy().gateway.samples()
    assert name not in [one.labels["model"] for one in samples if one.name == "gateway_places"]


def test_places_follow_health_but_never_reach_zero(models):
    served = models["shrinking"].wait_for_healthy()
    served.replicas[1].stop()
    assert served.wait_for_healthy(1).metric("places") == 3
    served.replicas[0].stop()
    assert served.wait_for_healthy(0).metric("places") == 13


def test_a_free_place_wins_over_a_conversations_own_replica(models, background):
    served = models["uneven"].wait_for_healthy()
    gate = served.hold()
    answers = [background(served.chat) for _ in range(8)]
    served.wait_for_calls(8)
    gate.open()
    assert [len(replica.calls) for replica in served.replicas] == [1, 1, 6]
    assert {answer.result().text for answer in answers} == {"done"}
