"""A limit on tokens holds against large `n`, concurrency and callers that leave."""

from contextlib import ExitStack

import pytest

from tests.fleet.keyed import caller, head, keys, message, wait_for_rest
from tests.fleet.replicas import serve_models, several
from tests.support.backends.script import Gate
from tests.support.backends.tgi import Tgi
from tests.support.redis import run_redis
from tests.support.served import CHAT, COMPLETIONS

LIMIT = 2000
NEAR_THE_LIMIT = 1.5 * LIMIT
NAMES = ["wide", "wide-stream", "many", "prompts", "long", "left", "shared", "scored", "tokens"]
NAMES += ["deposit"]


@pytest.fixture(scope="module")
def gateways():
    named = keys(
        **{name: {"tokens_per_minute": LIMIT} for name in NAMES},
        **{name: {"requests_per_minute": 1} for name in ("upload", "tokenizer")},
    )
    with ExitStack() as stack:
        redis = stack.enter_context(run_redis())
        settings = {"keys": named, "redis": redis.url, "redis_timeout": 5, "log_format": "json"}
        listed = [{"main": several(1, engine=_roomy)} for _ in range(2)]
        yield [stack.enter_context(serve_models(one, **settings))["main"] for one in listed]


def _roomy():
    return Tgi("2.4.1", context=10_000)


@pytest.fixture
def served(gateways):
    gateways[0].forget()
    return gateways[0]


def charged(served, answer):
    line = served.gateway.log_line(answer)
    return line.get("prompt_tokens", 0) + line.get("completion_tokens", 0)


@pytest.mark.parametrize(("key", "stream"), [("wide", False), ("wide-stream", True)])
def test_one_request_for_many_choices_is_cut_off_near_the_limit(served, key, stream):
    served.play(*[" la"] * 100)
    answer = caller(served, key).chat(n=128, max_tokens=100, stream=stream)
    assert answer.error["code"] == "rate_limit_exceeded"
    assert LIMIT < charged(served, answer) < NEAR_THE_LIMIT + 16 * 100
    assert len(served.calls) <= 48
    assert caller(served, key).chat().failure == (429, "rate_limit_exceeded")


def test_requests_at_once_are_cut_off_together(served, background):
    gate = Gate()
    served.play(gate, *[" la"] * 200)
    answers = [background(caller(served, "many").chat, max_tokens=200) for _ in range(40)]
    served.wait_for_calls(40)
    gate.open()
    statuses = [answer.result().status for answer in answers]
    assert set(statuses) <= {200, 429} and statuses.count(200) * 200 < NEAR_THE_LIMIT


def test_prompts_count_from_the_start_of_their_calls(served, background):
    gate = served.hold()
    answers = [background(caller(served, "prompts").complete, "a" * 1500) for _ in range(10)]
    served.gateway.wait_for(lambda: sum(one.done() for one in answers) == 8, "eight refusals")
    gate.open()
    assert sorted(answer.result().status for answer in answers) == [200] * 2 + [429] * 8
    assert len(served.calls) == 2


def test_one_prompt_above_the_limit_is_still_answered(served):
    served.play(*[" la"] * 300)
    assert caller(served, "long").complete("a" * 3 * LIMIT, max_tokens=300).text == " la" * 300
    assert caller(served, "long").chat().failure == (429, "rate_limit_exceeded")


def test_a_batch_of_prompts_to_score_is_cut_off_and_charged(served):
    answer = caller(served, "scored").complete(
        ["a" * 500] * 64, echo=True, logprobs=0, max_tokens=0
    )
    assert answer.failure == (429, "rate_limit_exceeded")
    assert len(served.calls) <= NEAR_THE_LIMIT / 500 + 1
    assert caller(served, "scored").chat().failure == (429, "rate_limit_exceeded")


def test_an_abandoned_unstreamed_request_is_charged_what_it_cost(served):
    served.hold(*[" la"] * 900)

    def remaining():
        refused = caller(served, "left").chat(n=0)
        return int(refused.headers["x-ratelimit-remaining-tokens"])

    with caller(served, "left").unread_chat():
        served.gateway.wait_for(lambda: remaining() < LIMIT - 700, "the running charge")
    wait_for_rest(served.gateway)
    assert served.gateway.metric("gateway_key_tokens_total", key="left", kind="completion") > 600
    assert remaining() < LIMIT - 500


def test_another_gateway_sees_tokens_while_they_are_generated(gateways, served):
    gateways[1].forget()
    served.hold(*[" la"] * (LIMIT + 400))
    with caller(served, "shared").unread_chat():
        other = caller(gateways[1], "shared")
        served.gateway.wait_for(lambda: other.chat(n=0).status == 429, "the other's refusal")


def test_tokenizing_counts(served):
    for key, text in (("tokenizer", "Hi"), ("tokens", "a" * 2 * LIMIT)):
        tokenizer = caller(served, key)
        path, body = "/tokenize", {"prompt": text}
        first = served.gateway.http.post(path, json=body, headers=tokenizer.headers)
        assert first.status_code == 200
        for path in ("/tokenize", "/detokenize"):
            again = served.gateway.http.post(path, json=body, headers=tokenizer.headers)
            assert again.status_code == 429


def test_a_key_over_its_limit_is_refused_before_its_body_is_sent(served):
    assert caller(served, "upload").chat().status == 200
    with served.gateway.connect() as connection:
        connection.sendall(head(CHAT, 10**7, "upload", "expect: 100-continue\r\n"))
        assert connection.recv(12) == b"HTTP/1.1 429"


def test_a_scoring_call_that_is_abandoned_costs_its_token_limit(served):
    asked = {"prompt": "Hi", "echo": True, "logprobs": 0, "max_tokens": 2 * LIMIT}
    scorer = caller(served, "deposit")
    for _ in range(2):  # one that finishes costs only what it wrote
        assert served.gateway.http.post(COMPLETIONS, json=asked, headers=scorer.headers).is_success
    served.forget()
    served.hold()
    with served.gateway.connect() as connection:
        connection.sendall(message(COMPLETIONS, asked, "deposit"))
        served.wait_for_calls(1)
    wait_for_rest(served.gateway)
    assert scorer.chat().failure == (429, "rate_limit_exceeded")
