"""What only SGLang does."""

import asyncio
import json

import pytest

from gateway.upstream.dialects.base import Wanted, notices
from gateway.upstream.dialects.sglang import SGLang as Dialect
from tests.support.backends.script import Raw, special
from tests.support.backends.sglang import SGLang
from tests.support.model import FILENAME, VOCABULARY
from tests.support.served import PLAIN, serve_many
from tests.support.waiting import eventually

MODES = ["cumulative", "incremental"]
EMOJI = [b"\xf0\x9f", b"\x98", b"\x80"]


@pytest.fixture(scope="module")
def fleet():
    models = {
        "cumulative": SGLang(adapters=("pirate",)),
        "incremental": SGLang(incremental=True),
        "pirate": SGLang(adapters=("pirate",)),
        "no-files": SGLang(path="/models/weights"),
        "speculative": SGLang(flags={"speculative_algorithm": "EAGLE"}),
        "deterministic": SGLang(flags={"enable_deterministic_inference": True}),
        "short-of-memory": SGLang(flags={"max_req_len": 100, "max_req_input_len": 94}),
        "outlines": SGLang(flags={"grammar_backend": "outlines"}),
        "rust": SGLang(rust=True),
        "0.4.10": SGLang("0.4.10"),
        "0.5.5": (SGLang("0.5.5"), {"nan_check": False}),
        "0.5.10": SGLang("0.5.10", incremental=True),
        "0.5.11": SGLang("0.5.11", flags={"enable_deterministic_inference": True}),
        "uno-unchecked": (SGLang(flags={"speculative_algorithm": "UNO"}), {"nan_check": False}),
        "unchecked": (SGLang(incremental=True), {"nan_check": False}),
        "cached": (SGLang(), {"cache": "all"}),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


@pytest.mark.parametrize("size", [1, 2, 3, 100])
@pytest.mark.parametrize("name", [*MODES, "no-files", "rust", "0.4.10", "0.5.5", "0.5.10"])
def test_records_of_any_size_in_either_mode(fleet, name, size):
    served = fleet[name]
    served.backend.tokens_per_record = size
    served.backend.play("ha", "ha", "haha", special(FILENAME), *EMOJI, *EMOJI, "<", "b>")
    answer = served.complete(stream=True, logprobs=1)
    assert (answer.outcome, answer.counts[1]) == (("hahahaha😀😀<b>", "stop"), 13)
    tokens = ["ha", "ha", "haha", "", "", "😀", "", "", "😀", "<", "b>"]
    assert [entry["token"] for entry in answer.choice.logprobs] == tokens


@pytest.mark.parametrize("name", MODES)
@pytest.mark.parametrize(
    ("reason", "code"),
    [
        ({"type": "abort", "message": "Aborted"}, "backend_error"),
        ({"type": "abort", "message": "Paused", "status_code": 503}, "backend_unavailable"),
        ({"type": "abort", "message": "Bad grammar", "status_code": 400}, "invalid_request"),
        ({"type": "stop", "matched": "NaN happened"}, "nan_output"),
    ],
)
def test_failures_that_come_with_status_200(fleet, name, stream, reason, code):
    served = fleet[name]
    served.backend.finish_reason = reason
    assert served.chat(stream=stream).error["code"] == code


def test_the_token_that_completes_a_grammar_is_kept(fleet, stream):
    served = fleet["cumulative"]
    served.backend.play("{", "}")
    served.backend.finish_reason = {"type": "stop", "matched": 131}
    answer = served.chat(response_format={"type": "json_object"}, max_tokens=2, stream=stream)
    assert answer.outcome == ("{}", "stop")


@pytest.mark.parametrize(
    "reply",
    [
        Raw(400, json.dumps({"error": "no good"})),
        Raw(400, json.dumps({"error": {"message": "no good"}})),
        Raw(400, json.dumps({"object": "error", "message": "no good", "code": 400})),
        Raw(200, 'data: {"error": {"message": "no good", "code": 400}}\n\ndata: [DONE]\n\n'),
    ],
    ids=["text", "nested", "flat", "event"],
)
def test_every_shape_of_refusal(fleet, reply):
    served = fleet["cumulative"]
    served.backend.play(reply)
    answer = served.chat(stream=True)
    assert answer.failure == (400, "invalid_request") and answer.blames("no good")


def test_a_prompt_that_it_cut_in_silence_is_a_400(fleet, stream):
    served = fleet["cumulative"]
    served.backend.truncates_to = 10
    assert served.complete(" la" * 11, stream=stream).failure == (400, "context_length_exceeded")


def test_the_rest_of_the_context_leaves_out_what_it_reserves(fleet, stream):
    served = fleet["cumulative"]
    served.backend.reserved = 8
    assert served.chat(stream=stream).text == "Hello world"
    answer = served.complete("Hello", max_tokens=served.backend.context - 4, stream=stream)
    assert answer.failure == (400, "context_length_exceeded")


def test_the_context_is_what_its_memory_allows(fleet):
    served = fleet["short-of-memory"]
    assert served.complete(" la" * 95).blames("limit is 94")
    assert served.complete(max_tokens=100).blames("context of 100")


def test_a_stop_that_it_would_find_inside_a_special_token_is_not_given(fleet, stream):
    served = fleet["cumulative"]
    served.backend.play("a", special(FILENAME), "b")
    assert served.chat(stop="file", stream=stream).outcome == ("ab", "stop")


def test_token_ids_that_nothing_can_check_are_refused(fleet):
    served = fleet["no-files"]
    answer = served.complete([10**6])
    assert answer.status == 400 and answer.blames("--tokenizer") and served.backend.calls == []


def test_a_seed_that_speculative_decoding_ignores_is_named(fleet):
    assert fleet["speculative"].chat(seed=1).headers["x-gateway-ignored"] == "seed"


def test_choices_differ_on_a_server_whose_default_seed_is_fixed(fleet):
    served = fleet["deterministic"]
    served.chat(n=3)
    assert len({call.seed for call in served.backend.calls}) == 3


def test_adapters(fleet):
    def generate(adapter):
        body = {"model": "cumulative", "inputs": "Hi", "parameters": {"adapter_id": adapter}}
        return fleet.gateway.http.post("/generate", json=body)

    by_request, by_name = fleet["cumulative"], fleet["pirate"]
    assert generate("pirate").is_success and by_name.chat().status == 200
    assert [one.backend.call.body["lora_path"] for one in (by_request, by_name)] == ["pirate"] * 2
    refused = generate("ninja")
    assert refused.is_client_error and "no such adapter" in refused.text


def test_a_health_check_does_not_wait_for_the_scheduler(fleet):
    backend = fleet["pirate"].backend
    eventually(lambda: backend.paths.count("/model_info") > 2)
    assert set(backend.paths) == {"/model_info", "/v1/models"}


def test_replaced_weights_do_not_share_answers(fleet):
    served = fleet["cached"]
    assert [served.complete("Same").cache for _ in range(2)] == ["miss", "hit"]
    served.backend.weight_version = "step-200"
    eventually(lambda: served.complete("Same").headers.get("x-cache") == "miss")


@pytest.mark.parametrize("name", MODES)
def test_a_cut_emoji_leaves_the_others_on_their_own_tokens(fleet, name, stream):
    served = fleet[name]
    served.backend.play(*[bytes([byte]) for byte in "😀😀".encode()])
    answer = served.complete(max_tokens=7, logprobs=0, stream=stream)
    assert answer.outcome == ("😀", "length")
    assert [entry["token"] for entry in answer.choice.logprobs] == ["", "", "", "😀", "", "", ""]


@pytest.mark.parametrize("name", [*MODES, "no-files"])
def test_an_answer_may_end_in_the_replacement_character(fleet, name, stream):
    served = fleet[name]
    served.backend.play("a", b"\xef", b"\xbf", b"\xbd")
    assert served.complete(stream=stream).outcome == ("a\ufffd", "stop")


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"seed": 7}, 2**30 - 1),
        ({"seed": 7, "top_k": 5}, 5),
        ({"top_k": 2**31}, 2**30 - 1),
        ({}, -1),
    ],
)
def test_a_seeded_call_always_gets_the_sampler_that_a_greedy_neighbour_forces(fleet, fields, sent):
    served = fleet["cumulative"]
    served.chat(**fields)
    assert served.backend.call.body["sampling_params"]["top_k"] == sent


@pytest.mark.parametrize(
    ("name", "ignored"),
    [
        ("0.4.10", {"seed", "repetition_penalty", "cache_salt"}),
        ("0.5.5", {"seed", "repetition_penalty", "cache_salt"}),
        ("0.5.10", {"seed", "cache_salt"}),
        ("0.5.11", {""}),  # which is deterministic
        ("cumulative", {""}),
    ],
)
def test_what_a_version_would_ignore_is_named(fleet, name, ignored):
    answer = fleet[name].chat(seed=1, repetition_penalty=1.1, cache_salt="pepper")
    assert answer.text == "Hello world"
    assert set(answer.headers.get("x-gateway-ignored", "").replace(" ", "").split(",")) == ignored


@pytest.mark.parametrize(("name", "field"), [("0.5.11", "extra_key"), ("cumulative", "cache_salt")])
def test_its_own_fields_are_sent_only_when_given(fleet, name, field):
    served = fleet[name]
    served.chat()
    served.chat(max_tokens=3, ignore_eos=True, min_tokens=2, cache_salt="pepper")
    without, sent = (call.body | call.body["sampling_params"] for call in served.backend.calls)
    assert sent.keys() - without.keys() == {"ignore_eos", "min_new_tokens", field}
    assert (sent["ignore_eos"], sent["min_new_tokens"]) == (True, 2)


@pytest.mark.parametrize(("size", "limit"), [(60, 1), (40, 20)])
def test_an_overflow_in_an_old_versions_words(fleet, monkeypatch, size, limit):
    served = fleet["0.5.5"]
    listed = served.backend._models(None)
    monkeypatch.setattr(served.backend, "_models", lambda body: listed)
    monkeypatch.setattr(served.backend, "context", 50)
    answer = served.complete(" la" * size, max_tokens=limit)
    assert answer.failure == (400, "context_length_exceeded") and answer.blames(f"{size} tokens")


def test_speculation_that_refuses_logprobs_needs_the_nan_check_off(fleet, monkeypatch, stream):
    served = fleet["cumulative"]
    monkeypatch.setitem(served.backend.flags, "speculative_algorithm", "UNO")
    refused = served.chat(stream=stream)
    assert refused.failure == (400, "unsupported_parameter") and refused.blames("nan_check")
    assert fleet["uno-unchecked"].chat(stream=stream).outcome == ("Hello world", "stop")


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize("name", ["unchecked", "uno-unchecked"])
def test_without_the_nan_check_ids_stand_in_for_logprobs(fleet, name, stream, size):
    served = fleet[name]
    served.backend.tokens_per_record = size
    served.backend.play(" cat", " cat", b"\xe2\x82", b"\xac", special(FILENAME), " la", " la")
    answer = served.chat(stream=stream, stop=FILENAME + " la")
    assert (answer.outcome, answer.counts[1]) == ((" cat cat€", "stop"), 6)
    assert "return_logprob" not in served.backend.call.body


def test_a_prompt_with_the_vocabularys_last_token_is_scored(fleet):
    last = len(VOCABULARY) - 1
    body = {"model": "cumulative", "prompt": [last, last], "max_tokens": 0}
    reply = fleet.gateway.http.post("/v1/completions", json=body | {"echo": True, "logprobs": 0})
    assert reply.json()["choices"][0]["logprobs"]["token_logprobs"] == [None, -1.0]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"incremental": True}, []),
        ({}, ["--incremental-streaming-output"]),
        ({"incremental": True, "flags": {"allow_auto_truncate": True}}, ["--allow-auto-truncate"]),
        ({"incremental": True, "flags": {"speculative_algorithm": "UNO"}}, ["nan_check"]),
        ({"incremental": True, "flags": {"grammar_backend": "outlines"}}, ["--grammar-backend"]),
        ({"version": "0.5.9"}, ["--enable-deterministic-inference"]),
        ({"version": "0.5.2"}, []),  # which has neither flag
        ({"version": "0.4.9"}, ["before 0.4.10"]),
    ],
)
def test_advice_names_only_what_this_server_lacks(options, named):
    routes = SGLang(**options).routes()

    async def fetch(path, body):
        return routes.get(f"GET {path}", lambda body: None)(body)

    lines = notices(asyncio.run(Dialect.detect(fetch, Wanted())))
    assert all(words in line for words, line in zip(named, lines, strict=True))


@pytest.mark.parametrize(("name", "field"), [("cumulative", "ebnf"), ("outlines", "json_schema")])
def test_a_format_is_sent_as_its_grammar_backend_takes_it(fleet, name, field):
    served = fleet[name]
    served.backend.play("{}")
    assert served.chat(response_format={"type": "json_object"}).text == "{}"
    assert served.backend.call.body["sampling_params"].keys() & {"ebnf", "json_schema"} == {field}
