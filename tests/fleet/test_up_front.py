"""Limits that are judged before the work, and those on work that no token count shows."""

import pytest

from tests.fleet.keyed import caller, keys
from tests.support.backends.script import Gate
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm
from tests.support.served import serve_many
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def fleet():
    named = keys(ann={"compile_seconds_per_minute": 1}, bob={}, few={"tokens_per_minute": 1000})
    models = {"tgi": Tgi(), "alone": Tgi(), "vllm": Vllm(), "large": Tgi(context=10**6)}
    headers = {"authorization": "Bearer secret-bob"}
    with serve_many(models, headers, keys=named, cache="off", log_format="json") as fleet:
        yield fleet


def new_regexes(served, count):
    served.backend.play("a")
    formats = [{"type": "regex", "value": f"a|{number}"} for number in range(count)]
    return [served.chat(response_format=format) for format in formats]


def test_new_grammars_are_limited_only_where_they_stall_other_keys(fleet):
    ann = caller(fleet["tgi"], "ann")  # which bob has just called
    answers = new_regexes(ann, 30)
    assert answers[0].text == "a" and answers[-1].failure == (429, "rate_limit_exceeded")
    assert answers[-1].headers["retry-after"] and len(ann.backend.calls) < 20
    assert new_regexes(ann, 1)[0].status == 200  # it is compiled already
    assert {one.status for one in new_regexes(caller(ann, "bob"), 30)} == {200}
    assert {one.status for one in new_regexes(caller(fleet["vllm"], "ann"), 30)} == {200}
    ann.name = "alone"
    assert ann.chat(response_format={"type": "regex", "value": "Hello world|x"}).status == 200


@pytest.mark.parametrize(
    ("name", "fields", "failure"),
    [
        ("few", {"max_tokens": 3200}, (429, "rate_limit_exceeded")),
        (
            "bob",
            {"max_tokens": 1000, "logprobs": True, "top_logprobs": 20},
            (413, "request_too_large"),
        ),
    ],
)
def test_choices_that_could_never_be_given_reach_no_backend(fleet, name, fields, failure):
    served = caller(fleet["large"], name)
    assert served.chat(n=128, **fields).failure == failure
    assert served.backend.calls == []


def test_a_prompt_far_past_the_context_is_refused_by_a_part_of_it(fleet):
    answer = fleet["tgi"].chat("word " * 10**6)
    assert answer.failure == (400, "context_length_exceeded")
    assert "at least" in answer.error["message"]


def test_a_key_that_abandons_a_whole_answer_has_its_next_calls_streamed(fleet):
    served, gate = fleet["large"], Gate()
    served.backend.play(gate)
    with served.unread_chat(max_tokens=50):
        gate.wait_until_reached()
    served.backend.call.wait_for_hang_up()
    eventually(lambda: '"status":499' in served.gateway.stdout)
    served.backend.reset()
    assert served.chat().text == caller(served, "ann").chat().text == "Hello world"
    assert [call.stream for call in served.backend.calls] == [True, False]
