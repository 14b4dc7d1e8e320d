"""One budget bounds what all requests hold, and no key can take all of it."""

import socket
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from gateway.api import tokenizing
from gateway.core.errors import GatewayError
from gateway.raw.model.vocabulary import Vocabulary
from tests.fleet.keyed import caller, head, keys, message, wait_for_rest
from tests.fleet.replicas import Flood, serve_models
from tests.support.backends.script import Gate
from tests.support.backends.tgi import Tgi
from tests.support.model import TOKEN_IDS, tiny_model
from tests.support.served import CHAT, COMPLETIONS

MIB = 2**20
BUDGET = 24 * MIB


@pytest.fixture(scope="module")
def gateway_models():
    listed = {
        "main": ([Tgi("2.4.1", context=10**6)], {"tokenizer": str(tiny_model().folder)}),
        "flood": ([Flood()], {"cache": "all"}),
    }
    named = keys(greedy={}, second={}, other={})
    with serve_models(listed, keys=named, max_memory_bytes=BUDGET) as models:
        yield models


@pytest.fixture
def models(gateway_models):
    yield gateway_models
    wait_for_rest(gateway_models["main"].gateway)  # so all that was held has been given back
    for served in gateway_models.values():
        served.forget()


def held(gateway):
    return gateway.metric("gateway_memory_held_bytes")


def status_of(connection):
    connection.settimeout(0)
    with suppress(BlockingIOError):
        return int(connection.recv(12)[9:])
    return None


def test_unfinished_uploads_are_bounded_and_leave_room_for_another_key(models):
    served = models["main"]
    with ExitStack() as stack:
        uploads = {}
        for key in ("greedy", "second") * 15:
            connection = stack.enter_context(served.gateway.connect())
            connection.sendall(head(CHAT, MIB + 1, key) + b" " * MIB)
            uploads[connection] = None
            assert caller(served, "other").chat().text == "Hello world"
        statuses = [status_of(connection) for connection in uploads]
        assert set(statuses) == {None, 429} and 12 <= statuses.count(None) < 24
        assert BUDGET / 2 < held(served.gateway) < BUDGET


def test_a_body_that_could_never_fit_is_refused_before_it_is_sent(models):
    with models["main"].gateway.connect() as connection:
        connection.sendall(head(CHAT, 12 * MIB, "greedy"))
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_small_json_that_would_be_large_in_memory_is_refused(models):
    refused = caller(models["main"], "greedy").complete([300] * 500_000)
    assert refused.failure == (413, "request_too_large")
    assert "max_memory_bytes" in refused.error["message"]


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"prompt": ["a" * 20_000] * 16, "n": 128}, "Lower n"),
        ({"prompt": [[300] * 5000] * 16, "n": 128}, "Lower n"),
        ({"prompt": ["a" * 5000] * 16, "logprobs": 0}, "Send fewer"),
    ],
)
def test_echoes_and_scores_are_judged_before_any_call(models, fields, advice):
    served = models["main"]
    refused = caller(served, "greedy").complete(echo=True, max_tokens=0, **fields)
    assert refused.failure == (400, "invalid_request") and advice in refused.error["message"]
    assert not served.calls


def test_an_answer_that_outgrows_the_budget_is_ended(models):
    served = models["main"]
    served.play(*[" la"] * 1000)
    asked = {"n": 128, "logprobs": True, "top_logprobs": 5, "max_tokens": 1000}
    refused = caller(served, "greedy").chat(**asked)
    assert refused.failure == (413, "request_too_large") and len(served.calls) <= 48


@pytest.mark.parametrize("stream", [False, True])
def test_replies_that_are_not_read_count(models, stream):
    served = models["flood"]
    body = {"model": "flood", "prompt": f"Streamed: {stream}", "max_tokens": 1200}
    filled = caller(served, "greedy").post(COMPLETIONS, body | {"stream": True})
    assert len(filled.text) == 3_600_000
    with ExitStack() as stack:
        statuses = []
        for _ in range(12):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536
            )  # so buffers stay small
            connection.connect(("127.0.0.1", served.gateway.http.base_url.port))
            connection.sendall(message(COMPLETIONS, body | {"stream": stream}, "greedy"))
            statuses.append(int(connection.recv(12)[9:]))
        assert statuses[0] == 200 and statuses.count(429) >= 8
        assert caller(models["main"], "other").chat().text == "Hello world"
    assert len(served.calls) == 1


def test_a_flight_that_outlives_its_first_request_gives_its_memory_back(models):
    served = models["flood"]
    gate = served.backend.gate = Gate()
    greedy = caller(served, "greedy")
    with ExitStack() as first:
        first.enter_context(greedy.open_stream("Shared", max_tokens=20))
        with greedy.open_stream("Shared", max_tokens=20) as second:
            first.close()
            served.gateway.wait_for(
                lambda: served.gateway.metric("gateway_requests_in_flight") == 1, "one to leave"
            )
            assert held(served.gateway) > 0
            gate.open()
            assert second.finish().text == Flood.PIECE * 20


def test_a_huge_word_gives_the_same_tokens_and_a_longer_one_is_refused():
    vocabulary, word = Vocabulary(tiny_model().folder / "tokenizer.json"), "鬱Hello" * 100_000
    assert vocabulary.encode(word) == tiny_model().encode(word)
    with pytest.raises(GatewayError, match="without a space"):
        vocabulary.count(word * 10)
    assert vocabulary.count(f"{word} " * 2) == 2 * (len(vocabulary.encode(word)) + 1)


def test_a_stream_with_logprobs_is_not_charged_for_what_it_has_sent(models):
    served = models["main"]
    served.play(*[" la"] * 120)
    asked = {"n": 128, "logprobs": True, "top_logprobs": 5, "max_tokens": 120}
    greedy = caller(served, "greedy")
    with greedy.open_stream(**asked) as stream:
        assert [line for line in stream._lines if line][-1] == "data: [DONE]"
    assert greedy.chat(**asked).failure == (413, "request_too_large")


def test_many_short_answers_count_too(models):
    served = models["main"]
    served.play(*[" la"] * 12)
    refused = caller(served, "greedy").complete(["Hi"] * 128, n=16, logprobs=5, max_tokens=12)
    assert refused.failure == (413, "request_too_large")


def test_detokenizing_is_bounded_by_the_text_that_it_would_give(monkeypatch):
    profile = SimpleNamespace(tokenizing=SimpleNamespace(vocabulary=None))
    profile.tokenizing.vocabulary = Vocabulary(tiny_model().folder / "tokenizer.json")
    monkeypatch.setattr(tokenizing, "_MOST_SPELLED", 100)
    long, short = ([TOKEN_IDS[piece]] * 20 for piece in (b"assistant", b"a"))
    assert tokenizing._spells_too_much(long, profile)
    assert not tokenizing._spells_too_much(short, profile)
