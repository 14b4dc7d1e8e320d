"""Tokens that come one at a time skip most layers. Those layers must still know of them."""

import json

import pytest

from tests.support.agents import THINKER
from tests.support.backends.script import NAN, Fault, Gate, Pause, Token
from tests.support.backends.tgi import Tgi
from tests.support.model import tiny_model
from tests.support.served import NO_CACHE, serve_many

WORDS = [f" w{number}" for number in range(12)]
TEXT = "".join(WORDS)
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def slowly(*steps):
    return [one for step in steps for one in (step, Pause(0.003))]


@pytest.fixture(scope="module")
def fleet():
    twice = Tgi()
    addresses = [twice.url, twice.url.replace("127.0.0.1", "localhost")]  # so, two replicas
    models = {"one": Tgi(model=tiny_model(THINKER)), "two": (twice, {"backends": addresses})}
    with serve_many(models, log_format="json") as fleet:
        yield fleet


def test_a_request_that_joins_midway_and_the_cache_get_all_of_it(fleet):
    served, gate = fleet["one"], Gate()
    served.backend.play(*slowly("Go", *WORDS, gate, *WORDS))
    with served.open_stream("Join") as first:
        first.read_text("Go" + TEXT)
        with served.open_stream("Join") as second:
            second.read_text("Go" + TEXT)
            gate.open()
            answers = [first.finish(), second.finish(), served.chat("Join")]
    assert {(one.text, one.counts[1]) for one in answers} == {("Go" + TEXT * 2, 26)}
    assert len(served.backend.calls) == 1


def test_another_replica_continues_after_them(fleet):
    served = fleet["two"]
    served.backend.play_each(slowly("Go", *WORDS, Fault.RESET), ["!"])
    assert served.chat(stream=True, headers=NO_CACHE).text == f"Go{TEXT}!"
    assert served.backend.calls[-1].prompt.endswith("Go" + TEXT)


def test_stops_and_nan_are_still_seen(fleet):
    served = fleet["one"]
    served.backend.play(*slowly("Go", *WORDS, " E", "ND", *WORDS))
    assert served.chat(stream=True, stop=["END"], headers=NO_CACHE).text == f"Go{TEXT} "
    served.backend.play(*slowly("Go", *WORDS, Token("!", NAN)))
    answer = served.chat(stream=True, headers=NO_CACHE)
    assert (answer.failure, answer.text_so_far) == ((200, "nan_output"), "Go" + TEXT)


@pytest.mark.parametrize(("closing", "is_valid"), [('"}', True), ('", "b": 1}', False)])
def test_a_format_is_judged_on_all_of_them(fleet, closing, is_valid):
    served = fleet["one"]
    served.backend.play(*slowly('{"a": "', *WORDS, closing))
    schema = {"properties": {"a": {"const": TEXT}}, "additionalProperties": False}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    answer = served.chat(
        stream=True, response_format=format, reasoning_effort="none", headers=NO_CACHE
    )
    assert (answer.error is None) == is_valid
    assert json.loads(answer.text_so_far)["a"] == TEXT


def test_a_client_that_leaves_is_charged_for_them(fleet):
    served = fleet["one"]
    served.backend.play(*slowly("Go", *WORDS, Gate()))
    with served.open_stream(tools=TOOLS, headers=NO_CACHE) as stream:
        stream.read_text("Go" + TEXT)
    assert served.gateway.log_line(stream.reply)["completion_tokens"] == 13
