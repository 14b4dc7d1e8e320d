"""What only SGLang does."""

import json

import pytest

from tests.support.backends.script import Raw, special
from tests.support.backends.sglang import SGLang
from tests.support.model import FILENAME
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
        "cached": (SGLang(), {"cache": "all"}),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


@pytest.mark.parametrize("size", [1, 2, 3, 100])
@pytest.mark.parametrize("name", [*MODES, "no-files"])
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
