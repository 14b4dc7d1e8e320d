"""What only vLLM does."""

import asyncio

import pytest

from gateway.core.request import BackendCall, Prompt, Sampling
from gateway.upstream.dialects.base import Wanted
from gateway.upstream.dialects.vllm import Vllm as Dialect
from tests.support.backends.script import NAN, Framing, Gate, Raw, Token, special
from tests.support.backends.vllm import Vllm
from tests.support.model import CHATML, END_OF_TURN, FILENAME, SPECIAL_TOKENS, TOKEN_IDS
from tests.support.served import PLAIN, serve_many
from tests.support.waiting import eventually

NO_FILES = "/models/weights"
REPLACEMENT = [b"\xef", b"\xbf", b"\xbd"]


@pytest.fixture(scope="module")
def fleet():
    models = {
        "plain": Vllm(names=("tiny", "alias"), adapters=("pirate",)),
        "retrying": (Vllm(), {"retries": 2}),
        "pirate": Vllm(adapters=("pirate",)),
        "chosen": (Vllm(names=("tiny", "alias")), {"backend_model": "alias"}),
        "no-files": (Vllm(root=NO_FILES), {"chat_template": CHATML}),
        "old": Vllm("0.10.2"),
        "oldest": (Vllm("0.8.5"), {"nan_check": False}),
        "outlines": (Vllm(), {"retries": 1, "health_interval": 60}),
        "rust": Vllm(rust=True),
        "rust-by-name": (Vllm(rust=True), {"dialect": "vllm"}),
        "unchecked": (Vllm(), {"nan_check": False}),
        "unchecked-no-files": (Vllm(root=NO_FILES), {"nan_check": False}),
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
@pytest.mark.parametrize("name", ["plain", "no-files", "rust", "oldest"])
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


@pytest.mark.parametrize("name", ["oldest", "rust", "rust-by-name"])
def test_other_versions_and_front_ends_are_served(fleet, name, stream):
    answer = fleet[name].complete("Hello", stream=stream)
    assert (answer.outcome, answer.counts) == (("Hello world", "stop"), (1, 3))


@pytest.mark.parametrize("name", ["plain", "rust"])
def test_a_regex_may_end_in_the_replacement_character(fleet, name, stream):
    served = fleet[name]
    served.backend.play("a", *REPLACEMENT)
    wanted = {"type": "regex", "value": "a\ufffd"}
    assert served.chat(response_format=wanted, stream=stream).outcome == ("a\ufffd", "stop")


@pytest.mark.parametrize("name", ["plain", "no-files", "rust"])
def test_a_prompt_that_ends_in_the_replacement_character_is_not_repeated(fleet, name, stream):
    served = fleet[name]
    assert served.complete("a\ufffd secret\ufffd", stream=stream).text == "Hello world"


def test_nan_that_the_rust_front_end_writes_as_the_floor(fleet, stream):
    served = fleet["rust"]
    served.backend.play("a", Token("!", NAN))
    assert served.chat(stream=stream).error["code"] == "nan_output"


@pytest.mark.parametrize("name", ["plain", "rust"])
@pytest.mark.parametrize("fields", [{}, {"stop": "o w"}, {"max_tokens": 1}], ids=str)
def test_cached_tokens_however_the_answer_ends(fleet, name, stream, fields):
    served = fleet[name]
    served.backend.cached_tokens = 3
    served.backend.framing = Framing(write_size=40)  # so that no read brings two records
    usage = served.chat(stream=stream, **fields).usage
    assert usage["prompt_tokens_details"]["cached_tokens"] == 3


def test_no_cached_tokens_are_made_up(fleet, stream):
    assert not fleet["plain"].chat(stream=stream).usage.get("prompt_tokens_details")


@pytest.mark.parametrize("size", [1, 2, 100])
def test_without_the_nan_check_ids_stand_in_for_logprobs(fleet, stream, size):
    served = fleet["unchecked"]
    served.backend.tokens_per_record = size
    served.backend.play(" cat", b"\xe2\x82", b"\xac", special(FILENAME), " la", Gate())
    answer = served.chat(stream=stream, max_tokens=5, stop=FILENAME + " la")
    assert (answer.outcome, answer.counts[1]) == ((" cat€", "stop"), 5)
    assert "logprobs" not in served.backend.call.body


@pytest.mark.parametrize("name", ["oldest", "unchecked-no-files"])
def test_logprobs_are_still_asked_for_where_nothing_else_spells_a_token(fleet, name):
    served = fleet[name]
    served.backend.play("a", special(FILENAME), "b")
    assert served.complete(stop=FILENAME).outcome == ("a", "stop")
    assert served.backend.call.body["logprobs"] == 0


def test_its_own_fields_are_sent_only_when_given(fleet):
    given = {"ignore_eos": True, "min_tokens": 2, "cache_salt": "pepper"}
    served = fleet["plain"]
    served.chat()
    answer = served.chat(max_tokens=3, **given)
    without, sent = (call.body for call in served.backend.calls)
    assert not without.keys() & given.keys() and "x-gateway-ignored" not in answer.headers
    assert (sent["ignore_eos"], sent["min_tokens"]) == (True, 2) and sent["cache_salt"]


def test_a_salt_that_an_old_version_would_drop_is_named(fleet):
    assert fleet["oldest"].chat(cache_salt="pepper").headers["x-gateway-ignored"] == "cache_salt"


@pytest.mark.parametrize(
    ("version", "details", "advised"),
    [("0.35.0", None, True), ("0.35.0", {"cached_tokens": 0}, False), ("0.11.0", None, False)],
)
def test_an_answer_shows_that_a_flag_is_missing(version, details, advised):
    routes = Vllm(version).routes()

    async def fetch(path, body):
        return routes.get(f"GET {path}", lambda body: None)(body)

    dialect = asyncio.run(Dialect.detect(fetch, Wanted()))
    assert dialect.advice() == []
    choice = {"text": "", "token_ids": [], "finish_reason": "length"}
    reply = {"choices": [choice], "usage": {"prompt_tokens": 1, "prompt_tokens_details": details}}
    dialect.decoder(BackendCall(Prompt("Hi"), Sampling(), 1)).whole(reply, {})
    later = asyncio.run(Dialect.detect(fetch, Wanted(known=dialect.facts)))
    assert ("--enable-prompt-tokens-details" in "".join(later.advice())) == advised
    assert later.facts == asyncio.run(Dialect.detect(fetch, Wanted())).facts


def test_a_server_that_takes_no_grammar_gets_the_schema(fleet):
    served = fleet["outlines"]
    served.backend.takes_gbnf = False
    served.backend.play("{}")
    for stream in (True, False):
        assert served.chat(response_format={"type": "json_object"}, stream=stream).text == "{}"
    sent = [list(call.body["structured_outputs"]) for call in served.backend.calls]
    assert sent == [["grammar"], ["json"], ["json"]]
