"""Calls beyond a model's places wait in the gateway, and keys take turns."""

import json
from contextlib import ExitStack

import pytest

from tests.fleet.keyed import caller, keys, wait_for_rest
from tests.fleet.replicas import Flood, serve_models, several
from tests.support.backends.script import Gate
from tests.support.served import CHAT, user


@pytest.fixture(scope="module")
def gateway_models():
    listed = {
        "one": several(1, replica_concurrency=1, max_queue=0, queue_timeout=0.01),
        "pair": several(2, replica_concurrency=1),
        "wide": several(1),  # TGI says 128
        "impatient": several(1, replica_concurrency=1, first_token_timeout=0.5, total_timeout=60),
        "brief": several(1, replica_concurrency=1, total_timeout=0.5),
        "flood": ([Flood()], {"replica_concurrency": 1}),
        "narrow": several(1, max_in_flight=1, max_queue=2, queue_timeout=60),
    }
    named = keys(batch={}, other={}, urgent={"priority": 1}, two={"max_in_flight": 2})
    with serve_models(listed, keys=named, log_format="json", max_queue=1, queue_timeout=60) as all:
        yield all


@pytest.fixture
def models(gateway_models):
    yield gateway_models
    wait_for_rest(gateway_models["one"].gateway)
    for served in gateway_models.values():
        served.forget()


def wait_for_waiting(served, count):
    served.gateway.wait_for(lambda: served.metric("calls_waiting") == count, f"{count} to wait")


def test_priority_goes_first_then_the_lighter_key_and_nobody_gets_a_429(models, background, stream):
    served = models["one"]
    gate, answers = served.hold(), []
    sent = [("batch", "0"), ("batch", "1"), ("batch", "2"), ("other", "light"), ("urgent", "first")]
    for waiting, (key, prompt) in enumerate(sent):
        answers.append(background(caller(served, key).complete, prompt, stream=stream))
        served.wait_for_calls(1)
        wait_for_waiting(served, waiting)
    gate.open()
    assert [answer.result().text for answer in answers] == ["done"] * 5
    order = [call.prompt for call in served.calls]
    assert order[:2] == ["0", "first"] and order.index("light") < order.index("2")


def test_the_wait_is_in_the_log(models, background):
    served = models["one"]
    gate = served.hold()
    first = background(caller(served, "batch").chat)
    served.wait_for_calls(1)
    second = background(caller(served, "other").chat)
    wait_for_waiting(served, 1)
    gate.open()
    first, second = (served.gateway.log_line(one.result()) for one in (first, second))
    assert not first.get("queue_ms") and second["queue_ms"] > 0


def test_each_choice_takes_a_place(models, background):
    served = models["pair"].wait_for_healthy()
    gate = served.hold()
    answer = background(caller(served, "batch").chat, n=5)
    wait_for_waiting(served, 3)
    served.wait_for_calls(2)
    gate.open()
    assert answer.result().status == 200 and len(served.calls) == 5


def test_a_replica_that_comes_back_brings_its_places_to_those_who_wait(models, background):
    served = models["pair"].wait_for_healthy()
    served.replicas[1].stop()
    served.wait_for_healthy(1)
    gate = served.hold()
    answers = [background(caller(served, "batch").chat) for _ in range(2)]
    wait_for_waiting(served, 1)
    served.replicas[1].start()
    served.wait_for_calls(2)
    gate.open()
    assert [answer.result().text for answer in answers] == ["done"] * 2


def test_many_choices_leave_places_for_another_key(models, background):
    served = models["wide"]
    assert caller(served, "other").chat().status == 200
    served.forget()
    gate = Gate()
    served.play_by(lambda call: [gate, "done"] if "Batch" in call.prompt else ["quick"])
    with ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(caller(served, "batch").unread_chat("Batch", n=128))
        served.wait_for_calls(112)
        wait_for_waiting(served, 16)
        assert [caller(served, "other").chat().text for _ in range(10)] == ["quick"] * 10


@pytest.mark.parametrize(("model", "stream"), [("impatient", True), ("brief", False)])
def test_the_wait_counts_against_the_timeouts(models, background, model, stream):
    served = models[model]
    served.hold("Begun")
    with ExitStack() as stack:
        for key in ("urgent",) * 8:  # so the place stays taken
            stack.enter_context(caller(served, key).unread_chat(stream=stream))
        stack.enter_context(caller(served, "urgent").unread_chat(n=16, stream=True))
        served.gateway.wait_for(lambda: served.metric("calls_waiting"), "a queue")
        refused = caller(served, "other").chat("Late", stream=stream)
    assert refused.failure == (504, "backend_timeout")


def test_a_client_that_leaves_while_it_waits_is_never_sent(models, stream):
    served = models["one"]
    served.hold()
    with caller(served, "batch").unread_chat("Running"):
        served.wait_for_calls(1)
        with caller(served, "other").unread_chat("Waiting", stream=stream):
            wait_for_waiting(served, 1)
        wait_for_waiting(served, 0)
    wait_for_rest(served.gateway)
    assert len(served.calls) == 1


def test_a_stream_that_is_not_read_gives_up_its_place_to_one_that_waits(models):
    served = models["flood"]
    body = served.body({"messages": [user("Unread")], "stream": True, "max_tokens": 12_000})
    headers = caller(served, "batch").headers
    with served.gateway.http.stream("POST", CHAT, json=body, headers=headers) as unread:
        served.gateway.wait_for(lambda: served.backend.held_up, "back-pressure")
        assert caller(served, "other").chat().text == "Hello world"
        served.calls[0].wait_for_hang_up()
        last = [line for line in unread.iter_lines() if line][-1]
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "overloaded"


def test_a_key_that_fills_the_queue_does_not_keep_another_out(models, background):
    served = models["narrow"]
    gate, answers = served.hold(), []
    for place in range(3):
        answers.append(background(caller(served, "batch").complete, f"{place}"))
        served.wait_for_calls(1)
        served.gateway.wait_for(lambda n=place: served.metric("requests_queued") == n, "the queue")
    other = background(caller(served, "other").complete, "other")
    assert answers.pop().result().failure == (429, "overloaded")
    gate.open()
    assert [answer.result().text for answer in (*answers, other)] == ["done"] * 3


def test_a_keys_own_max_in_flight(models, background):
    served = models["wide"]
    gate = served.hold()
    answers = [background(caller(served, "two").chat) for _ in range(4)]
    served.wait_for_calls(2)
    served.gateway.wait_for(lambda: any(one.done() for one in answers), "a refusal")
    (refused,) = [one.result() for one in answers if one.done()]
    assert refused.failure == (429, "rate_limit_exceeded") and refused.headers["retry-after"]
    assert len(served.calls) == 2
    gate.open()
    assert sorted(one.result().status for one in answers) == [200, 200, 200, 429]
