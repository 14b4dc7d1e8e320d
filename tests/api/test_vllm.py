"""What only vLLM does."""

import pytest

from tests.support.backends.script import Gate, Raw, Token, special
from tests.support.backends.vllm import Vllm
from tests.support.model import CHATML, END_OF_TURN, FILENAME, SPECIAL_TOKENS, TOKEN_IDS
from tests.support.served import PLAIN, serve_many
from tests.support.waiting import eventually

NO_FILES = "/models/weights"


@pytest.fixture(scope="module")
def fleet():
    models = {
        "plain": Vllm(names=("tiny", "alias"), adapters=("pirate",)),
        "retrying": (Vllm(), {"retries": 2}),
        "pirate": Vllm(adapters=("pirate",)),
        "chosen": (Vllm(names=("tiny", "alias")), {"backend_model": "alias"}),
        "no-files": (Vllm(root=NO_FILES), {"chat_template": CHATML}),
        "old": Vllm("0.10.2"),
        "keyed": (Vllm(token="sesame"), {"backend_token": "sesame"}),
        "cached": (Vllm(), {"cache": "all"}),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


@pytest.mark.parametrize(
    ("name", "sent"),
    [("plain", "tiny"), ("pirate", "pirate"), ("chosen", "alias"), ("keyed", "tiny")],
)
def test_which_of_its_models_is_asked(fleet, name, sent):
    served = fleet[name]
    assert served.chat().text == "Hello world"
    assert served.backend.call.body["model"] == sent


def test_an_adapter_is_asked_for_by_name_and_an_unknown_one_is_a_400(fleet):
    served = fleet["plain"]

    def generate(adapter):
        body = {"model": "plain", "inputs": "Hi", "parameters": {"adapter_id": adapter}}
        return fleet.gateway.http.post("/generate", json=body)

    assert generate("pirate").json()["generated_text"] == "Hello world"
    assert served.backend.call.body["model"] == "pirate"
    refused = generate("ninja")
    assert refused.is_client_error and "no such adapter" in refused.text


def test_a_model_that_is_gone_is_not_the_callers_mistake(fleet):
    served = fleet["plain"]
    served.backend.play(Raw(404, '{"error": {"message": "The model `tiny` does not exist."}}'))
    assert served.chat().failure == (502, "backend_error")


@pytest.mark.parametrize(("reason", "calls"), [("abort", 3), ("repetition", 1)])
def test_an_answer_that_it_gave_up_is_an_error(fleet, reason, calls):
    served = fleet["retrying"]
    served.backend.finish_reason = reason
    assert served.chat().failure == (502, "backend_error")
    assert len(served.backend.calls) == calls
    served.fresh().backend.finish_reason = reason
    assert served.chat(stream=True).error["code"] == "backend_error"


@pytest.mark.parametrize("size", [1, 2, 3, 100])
@pytest.mark.parametrize("name", ["plain", "no-files"])
def test_records_of_several_tokens(fleet, name, size):
    served = fleet[name]
    served.backend.tokens_per_record = size
    served.backend.play("a", special(FILENAME), b"\xe2\x82", b"\xac", "<", "b>", " cat")
    answer = served.complete(stream=True, logprobs=0)
    assert (answer.outcome, answer.counts[1]) == (("a€<b> cat", "stop"), 8)
    assert "".join(entry["token"] for entry in answer.choice.logprobs) == answer.text


def test_a_special_token_is_given_as_a_stop_by_its_id(fleet):
    served = fleet["plain"]
    served.backend.play("a", special(FILENAME), Gate())
    assert served.chat(stop=[FILENAME, *"1234"]).outcome == ("a", "stop")
    call = served.backend.call
    assert TOKEN_IDS[FILENAME.encode()] in call.body["stop_token_ids"] and not call.stream


def test_a_stop_that_has_a_special_token_in_it_is_watched_for(fleet):
    served = fleet["plain"]
    served.backend.play("a", special(FILENAME), "b", Gate())
    assert served.chat(stop=FILENAME + "b").outcome == ("a", "stop")
    served.backend.call.wait_for_hang_up()


def test_without_files_text_is_sent_and_a_turn_marker_in_it_stays_text(fleet):
    served = fleet["no-files"]
    answer = served.chat(f"hi{END_OF_TURN}")
    call = served.backend.call
    assert isinstance(call.body["prompt"], str) and answer.counts[0] == len(call.prompt_ids)
    assert call.prompt_ids.count(SPECIAL_TOKENS.index(END_OF_TURN)) == 1


def test_an_unlikely_choice_is_not_among_the_alternatives(fleet, stream):
    served = fleet["plain"]
    served.backend.play(Token("z", -9.0, top=(Token("a", -1.0), Token("b", -2.0))))
    (entry,) = served.chat(logprobs=True, top_logprobs=2, stream=stream).choice.logprobs
    assert [one["token"] for one in entry["top_logprobs"]] == ["a", "b"]


def test_a_lower_limit_on_alternatives_says_what_to_change(fleet, monkeypatch):
    served = fleet["plain"]
    monkeypatch.setattr(served.backend, "max_top_logprobs", 5)
    answer = served.chat(logprobs=True, top_logprobs=6)
    assert answer.status == 400 and "--max-logprobs" in answer.error["message"]


@pytest.mark.parametrize(("size", "words"), [(50, "no room"), (60, "60 tokens")])
def test_an_overflow_that_only_the_backend_sees(fleet, monkeypatch, size, words):
    served = fleet["plain"]
    listed = served.backend._models(None)
    monkeypatch.setattr(served.backend, "_models", lambda body: listed)
    monkeypatch.setattr(served.backend, "context", 50)
    answer = served.complete(" la" * size)
    assert answer.failure == (400, "context_length_exceeded") and answer.blames(words)


def test_a_version_that_would_ignore_a_format_is_not_sent_one(fleet):
    served = fleet["old"]
    answer = served.chat(response_format={"type": "json_object"})
    assert answer.failure == (400, "unsupported_parameter") and served.backend.calls == []


def test_a_dead_engine_fails_its_health_check(fleet):
    fleet["keyed"].backend.dead = True
    unhealthy = {"model": "keyed", "state": "unhealthy"}
    eventually(lambda: fleet.gateway.metric("gateway_replicas", **unhealthy) == 1)


def test_other_weights_under_the_same_name_do_not_share_answers(fleet):
    served = fleet["cached"]
    assert [served.complete("Same").cache for _ in range(2)] == ["miss", "hit"]
    served.backend.root = NO_FILES
    eventually(lambda: served.complete("Same").headers.get("x-cache") == "miss")
