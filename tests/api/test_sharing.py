"""Identical requests in flight share one backend call."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.backends.script import Fault, Gate
from tests.support.backends.tgi import Tgi
from tests.support.served import PLAIN, serve
from tests.support.waiting import eventually

DIGITS = {"type": "regex", "value": "[0-9]+"}


@pytest.fixture(scope="module")
def running():
    with serve(Tgi(), **PLAIN | {"cache": "all", "cache_memory_bytes": 100_000}) as served:
        yield served


@pytest.fixture
def served(running):
    return running.fresh()


@pytest.fixture
def text():
    return uuid.uuid4().hex


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def pool(gate):
    with ThreadPoolExecutor(50) as pool:
        yield pool
        gate.open()


def wait_for_callers(served, count):
    eventually(lambda: served.gateway.metric("gateway_requests_in_flight") == count, "all callers")


def test_fifty_callers_make_one_call(served, text, gate, pool):
    served.backend.play("Hello", gate, " world")
    pending = [pool.submit(served.chat, text, stream=True)]
    gate.wait_until_reached()
    pending += [pool.submit(served.chat, text, stream=index % 2 == 0) for index in range(49)]
    wait_for_callers(served, 50)
    gate.open()
    answers = [future.result() for future in pending]
    assert {answer.outcome for answer in answers} == {("Hello world", "stop")}
    assert sorted(answer.cache for answer in answers) == ["hit"] * 49 + ["miss"]
    assert len({answer.records[0]["id"] for answer in answers}) == 50
    assert len(served.backend.calls) == 1


def test_a_stream_does_not_wait_for_an_identical_unstreamed_request(served, text, gate, pool):
    served.backend.play("Hello", gate, " world")
    whole = pool.submit(served.chat, text)
    gate.wait_until_reached()
    with served.open_stream(text) as first, served.open_stream(text) as second:
        first.read_text("Hello")
        second.read_text("Hello")
        gate.open()
        assert first.finish().text == second.finish().text == "Hello world"
    assert whole.result().text == "Hello world"
    assert [call.stream for call in served.backend.calls] == [False, True]


def test_a_latecomer_reads_from_the_start_and_outlives_the_first(served, text, gate):
    served.backend.play("Hello", gate, " world")
    shared = served.gateway.metric("gateway_cache_total", result="shared")
    with ExitStack() as staying:
        with served.open_stream(text) as first:
            first.read_text("Hello")
            second = staying.enter_context(served.open_stream(text))
            second.read_text("Hello")
        wait_for_callers(served, 1)
        gate.open()
        assert second.finish().text == "Hello world"
    assert (served.chat(text).cache, len(served.backend.calls)) == ("hit", 1)
    assert served.gateway.metric("gateway_cache_total", result="shared") == shared + 1


def test_the_call_is_cancelled_when_the_last_caller_leaves(served, text, gate):
    served.backend.play("Hello", gate)
    with served.open_stream(text) as first, served.open_stream(text) as second:
        first.read_text("Hello")
        second.read_text("Hello")
    served.backend.call.wait_for_hang_up()


@pytest.mark.parametrize("directive", ["no-cache", "no-store"])
def test_a_caller_who_wants_a_fresh_answer_never_joins(served, text, gate, directive):
    served.backend.play_each(["first", gate], ["second"])
    with served.open_stream(text) as first:
        first.read_text("first")
        assert served.chat(text, headers={"cache-control": directive}).text == "second"


def test_every_caller_hears_of_a_failure(served, text, gate, pool):
    served.backend.play(gate, Fault.ERROR)
    pending = [pool.submit(served.chat, text) for _ in range(3)]
    wait_for_callers(served, 3)
    gate.open()
    assert {future.result().failure for future in pending} == {(502, "backend_error")}


def test_after_a_failed_format_the_stream_errs_and_the_unstreamed_caller_retries(
    served, text, gate, pool
):
    served.backend.play_each(["12", gate, "x"], ["34"])
    with served.open_stream(text, response_format=DIGITS) as first:
        first.read_text("12")
        second = pool.submit(served.chat, text, response_format=DIGITS)
        wait_for_callers(served, 2)
        gate.open()
        assert first.finish().failure == (200, "format_violation")
    assert second.result().text == "34"


def test_the_memory_store_is_bounded(served, text):
    served.backend.play("x" * 10_000)
    for index in range(20):
        served.chat(f"{text} {index}")
    assert [served.chat(f"{text} {index}").cache for index in (19, 0)] == ["hit", "miss"]
