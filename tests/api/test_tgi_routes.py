"""TGI's own routes and the tokenizer routes, over every engine."""

import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import GenerationError, ValidationError

from tests.support.backends.engines import every_engine
from tests.support.backends.script import NAN, Fault, Gate, Token, special
from tests.support.backends.tgi import Tgi
from tests.support.model import BOS, END_OF_TURN, FILENAME, chatml, tiny_model
from tests.support.served import PLAIN, serve, serve_many

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def url(served, route=""):
    return f"{served.gateway.url}/models/{served.name}{route}"


def post(served, route, body):
    return served.gateway.http.post(url(served, route), json=body)


def events(reply):
    assert reply.status_code == 200, reply.text
    return [json.loads(line.removeprefix("data:")) for line in reply.text.split("\n\n") if line]


def generate(served, stream, inputs="Hi", **parameters):
    """The text, the details and the tokens, from either form of the reply."""
    body = {"inputs": inputs, "parameters": {"details": True} | parameters}
    if not stream:
        reply = post(served, "/generate", body).json()
        return reply["generated_text"], reply["details"], reply["details"]["tokens"]
    *early, last = every = events(post(served, "/generate_stream", body))
    assert [event["index"] for event in every] == list(range(1, len(every) + 1))
    assert all(event["details"] is event["generated_text"] is None for event in early)
    return last["generated_text"], last["details"], [event["token"] for event in every]


@pytest.mark.parametrize(
    ("script", "parameters", "text", "reason", "count"),
    [
        (["a", special(FILENAME), "b"], {}, "ab", "eos_token", 4),
        (["1, ", "6, 7", ", 8"], {"stop": ["7"]}, "1, 6, ", "stop_sequence", 2),
        (["a", "#", "#", "b"], {"stop": ["##"]}, "a", "stop_sequence", 3),
        (["a", "#", "c"], {"stop": ["##"], "max_new_tokens": 2}, "a#", "length", 2),
        (["a"] * 2 + ["b", "c"] * 60, {}, "aa" + "bc" * 49, "length", 100),
    ],
)
def test_the_text_is_clean_and_the_tokens_join_to_it(
    served, stream, script, parameters, text, reason, count
):
    served.backend.play(*script)
    generated, details, tokens = generate(served, stream, **parameters)
    assert generated == "".join(token["text"] for token in tokens) == text
    assert (details["finish_reason"], details["generated_tokens"]) == (reason, count)
    assert len(tokens) == count
    assert all(type(token["id"]) is int for token in tokens)


def test_curl_and_the_hub_client_make_the_same_call(served):
    client = InferenceClient(base_url=url(served))
    assert client.text_generation("What is 4*2 ?") == "Hello world"
    bare = post(served, "/generate", {"inputs": "What is 4*2 ?"})
    assert bare.json() == {"generated_text": "Hello world"}
    first, second = served.backend.calls
    assert first.body == second.body
    assert (first.prompt, first.greedy, first.max_tokens) == ("What is 4*2 ?", True, 100)


def test_the_hub_client_streams_follows_a_grammar_and_gets_typed_errors(served):
    client = InferenceClient(base_url=url(served, "/v1"))
    grammar = {"type": "json", "value": NUMBER}
    served.backend.play('{"n"', ": 1}")
    assert "".join(client.text_generation("Hi", stream=True, grammar=grammar)) == '{"n": 1}'
    assert served.backend.call.grammar
    answer = client.text_generation("Hi", details=True, grammar=grammar, top_n_tokens=2)
    assert (answer.generated_text, answer.details.finish_reason) == ('{"n": 1}', "eos_token")
    assert len(answer.details.top_tokens[0]) == 2
    served.backend.play("Sure!")
    with pytest.raises(GenerationError, match="does not fit"):
        client.text_generation("Hi", grammar=grammar)
    with pytest.raises(ValidationError, match="prompt is too long"):
        client.text_generation("x" * 5000)


@pytest.mark.parametrize(
    ("parameters", "greedy"),
    [
        (dict.fromkeys(["do_sample", "temperature", "stop", "details", "watermark"]), True),
        ({"temperature": 0, "do_sample": True}, True),
        ({"temperature": 0.0001}, True),
        ({"temperature": 1, "top_p": 1, "seed": 1}, True),
        ({"do_sample": True, "top_p": 1}, False),
        ({"temperature": 0.5}, False),
        ({"top_k": 5}, False),
    ],
)
def test_it_is_greedy_unless_sampling_is_asked_for(served, parameters, greedy):
    assert post(served, "/generate", {"inputs": "Hi", "parameters": parameters}).is_success
    assert served.backend.call.greedy is greedy


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    ("script", "code"), [([Token("a", NAN)], "nan_output"), ([], "empty_output")]
)
def test_garbage_is_a_422(served, route, script, code):
    served.backend.play(*script)
    reply = post(served, route, {"inputs": "Hi"})
    assert (reply.status_code, reply.json()["code"]) == (422, code)
    assert type(reply.json()["error"]) is str


def test_a_stream_that_breaks_ends_with_an_error_event(served):
    gate = Gate()
    served.backend.play("The", gate, Fault.RESET)
    body = {"inputs": "Hi", "stream": True}
    with served.gateway.http.stream("POST", url(served), json=body) as reply:
        lines = filter(None, reply.iter_lines())
        assert json.loads(next(lines)[5:])["token"]["text"] == "The"
        gate.open()
        (last,) = lines
    assert json.loads(last[5:])["error_type"] == "incomplete_generation"


def test_the_root_answers_with_a_list_and_echoes_only_when_asked(served):
    assert post(served, "", {"inputs": "Hi"}).json() == [{"generated_text": "Hello world"}]
    for stream in (False, True):
        assert generate(served, stream, return_full_text=True)[0] == "HiHello world"


def test_info_always_names_the_model(served):
    info = served.gateway.http.get(url(served, "/info")).json()
    assert all(info[name] for name in ("model_id", "model_sha", "model_dtype"))
    assert info["max_input_length"] == info["max_input_tokens"] < info["max_total_tokens"]


def test_truncate_keeps_the_end_of_the_prompt(served):
    generate(served, False, "0123456789" * 1000, truncate=4)
    assert served.backend.call.prompt == "6789"


def test_tokenizing_both_ways(served):
    text = f"Hello €{END_OF_TURN}"
    ids = post(served, "/tokenize", {"prompt": text, "add_special_tokens": False}).json()["tokens"]
    assert ids == served.backend.model.encode(text)
    assert post(served, "/detokenize", {"tokens": ids}).json() == {"prompt": text}
    assert post(served, "/detokenize", {"tokens": [-1]}).json()["error"]["param"] == "tokens[0]"
    info = served.gateway.http.get(url(served, "/tokenizer_info")).json()
    assert (info["eos_token"], info["bos_token"]) == (END_OF_TURN, BOS)


@pytest.mark.parametrize(
    ("body", "blamed"),
    [
        ({}, "inputs"),
        ({"inputs": ""}, "inputs"),
        ({"inputs": "a", "parameters": {"top_p": "1"}}, "parameters.top_p"),
        ({"inputs": "a", "parameters": {"best_of": 2}}, "best_of"),
        ({"inputs": "a", "parameters": {"stop": [""]}}, "parameters.stop"),
        ({"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "("}}}, "regex"),
    ],
)
def test_a_bad_body_is_a_validation_error(engines, body, blamed):
    reply = post(engines["llamacpp"], "/generate", body)
    assert (reply.status_code, reply.json()["error_type"]) == (400, "validation")
    assert blamed in reply.json()["error"]


def test_a_missing_prefill_is_an_error_only_when_the_request_scores(engines):
    served = engines["llamacpp"]
    parameters = {"decoder_input_details": True, "max_new_tokens": 5}
    reply = post(served, "/generate", {"inputs": "Hi", "parameters": parameters})
    assert reply.json()["details"]["prefill"] == []
    assert reply.headers["x-gateway-ignored"] == "decoder_input_details"
    scoring = {"inputs": "Hi", "parameters": parameters | {"max_new_tokens": 1}}
    assert post(served, "/generate", scoring).status_code == 400


def test_all_four_routes_share_one_cache_entry():
    with serve(Tgi(model=tiny_model(adds_bos=True))) as served:
        http = served.gateway.http
        assert http.post("/generate", json={"inputs": "Hi"}).headers["x-cache"] == "miss"
        for route in ("/", "/v1", "/generate_stream"):
            reply = http.post(route, json={"inputs": "Hi", "parameters": {}})
            assert reply.headers["x-cache"] == "hit"
        assert events(reply)[-1]["generated_text"] == "Hello world"
        assert len(served.backend.calls) == 1
        assert http.post("/tokenize", json={"inputs": "Hello€"}).json() == [
            {"id": id, "text": text, "start": start, "stop": stop}
            for id, (text, start, stop) in zip(
                served.backend.model.encode("Hello€"),
                [("", 0, 0), ("Hello", 0, 5), ("\ufffd", 5, 7), ("\ufffd", 7, 8)],
                strict=True,
            )
        ]


def test_template_inputs_and_the_first_model_as_the_default():
    models = every_engine(settings={"template_inputs": True})
    with serve_many(models, **PLAIN) as fleet:
        for name in models:
            served = fleet[name]
            generate(served, False, "What is 4*2 ?")
            assert served.backend.call.prompt == chatml(("user", "What is 4*2 ?"))
        first = fleet[next(iter(models))]
        assert fleet.gateway.http.post("/generate", json={"inputs": "Hi"}).is_success
        assert first.backend.call
        assert fleet.gateway.http.post("/models/nope", json={"inputs": "Hi"}).status_code == 404
