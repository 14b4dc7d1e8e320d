"""`dialect: openai`, on a scripted service with the habits and faults of hosted ones."""

import json
from contextlib import ExitStack

import anthropic
import pytest

from tests.support.backends.hosted import Hosted, calling, chunk, refusal, said
from tests.support.backends.script import Fault
from tests.support.backends.tgi import Tgi
from tests.support.commands import run_command
from tests.support.gateway import run_gateway
from tests.support.pictures import data_url, encoded, image_block, image_part
from tests.support.served import CHAT, NO_CACHE, OFFLINE, Served, user

WEATHER = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": one} for one in (WEATHER, {"name": "time"})]
NUMBER = {
    "type": "object",
    "properties": {"n": {"type": "integer"}},
    "required": ["n"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBER}}
RATE_LIMIT = {"error": {"message": "Slow down, org-123", "code": "rate_limit_exceeded"}}


@pytest.fixture(scope="module")
def fleet():
    backends = {
        "hosted": Hosted(),
        "picky": Hosted(),
        "gemini": Hosted("/v1beta/openai", ["models/a", "models/b"]),
        "unlisted": Hosted(models=()),
        "raw": Tgi(),
    }
    own = {
        "hosted": {"backends": f"{backends['hosted'].url}/v1", "backend_token": "sk-upstream"},
        "gemini": {"backends": f"{backends['gemini'].url}/v1beta/openai/", "backend_model": "b"},
        "unlisted": {"backend_model": "c", "end_markers": ["<|end|>"], "on_unknown_tool": "pass"},
        "raw": {"dialect": None, "fallback": "hosted", "retries": 0},
    }
    models = {
        name: {"backends": backend.url, "dialect": "openai"} | own.get(name, {})
        for name, backend in backends.items()
    }
    with ExitStack() as stack:
        for backend in backends.values():
            stack.enter_context(backend)
        settings = {"models": models, "retries": 1, "log_format": "json"}
        gateway = stack.enter_context(run_gateway(settings=settings, env=OFFLINE))
        yield {name: Served(gateway, one, name, NO_CACHE) for name, one in backends.items()}


@pytest.fixture
def hosted(fleet):
    fleet["hosted"].backend.reset()
    return fleet["hosted"]


def with_tools(served, stream, **fields):
    chat = served.gateway.openai.chat.completions
    asked = {"model": served.name, "messages": [user("Hi")], "tools": TOOLS} | fields
    if not stream:
        return chat.create(**asked, extra_headers=NO_CACHE).choices[0]
    with chat.stream(**asked, extra_headers=NO_CACHE) as events:
        return events.get_final_completion().choices[0]


def calls_of(choice):
    return [(one.function.name, one.function.arguments) for one in choice.message.tool_calls]


def test_an_answer_with_the_servers_usage_and_our_token_and_log(hosted, stream):
    answer = hosted.chat(stream=stream, temperature=0.5, max_tokens=9, user="ann", min_tokens=2)
    assert (answer.outcome, answer.counts) == (("Hello world", "stop"), (11, 7))
    assert answer.headers["x-gateway-ignored"] == "min_tokens"
    (sent,) = hosted.backend.calls
    sent = {name: value for name, value in sent.items() if not name.startswith("stream")}
    assert sent == {"model": "big", "messages": [user("Hi")], "temperature": 0.5, "max_tokens": 9}
    assert hosted.backend.headers["authorization"] == "Bearer sk-upstream"
    assert [one["outcome"] for one in hosted.gateway.log_line(answer)["attempts"]] == ["ok"]


def test_answers_are_cached_and_errors_are_not(hosted):
    use = {"cache-control": "max-age=60"}
    hosted.backend.play(said(), said("Hello"))
    assert hosted.chat("Once", headers=use).failure == (422, "empty_output")
    answers = [hosted.chat("Once", headers=use, stream=stream) for stream in (False, True)]
    assert [(one.text, one.cache) for one in answers] == [("Hello", "miss"), ("Hello", "hit")]


@pytest.mark.parametrize(("name", "model"), [("gemini", "b"), ("unlisted", "c")])
def test_other_base_urls_and_a_service_that_lists_nothing(fleet, name, model):
    assert fleet[name].chat().text == "Hello world"
    assert fleet[name].backend.calls[-1]["model"] == model


def test_stops_and_end_markers_are_cut_however_they_are_split(hosted, fleet, stream):
    hosted.backend.play(said({"reasoning": "STOP?"}, "One ST", "O", "P two"))
    assert hosted.chat(stream=stream, stop=["STOP"]).outcome == ("One ", "stop")
    fleet["unlisted"].backend.play(said("One<|e", "nd|>two", finish="length"))
    assert fleet["unlisted"].chat(stream=stream).outcome == ("One", "stop")
    fleet["unlisted"].backend.reset()


def test_usage_is_estimated_if_the_server_tells_none(hosted, stream):
    hosted.backend.play(said("Hello", finish="length", usage=None))
    answer = hosted.chat("word " * 80, stream=stream)
    assert answer.outcome == ("Hello", "length") and answer.counts == (101, 1)


def test_each_choice_is_a_call_with_its_own_seed(hosted):
    assert len(hosted.chat(n=3, seed=5).choices) == 3
    assert len({call["seed"] for call in hosted.backend.calls}) == 3


def test_a_broken_format_is_tried_again_and_then_refused(hosted):
    hosted.backend.play(said('{"n": "x"}'), said('{"n": 1}'))
    assert hosted.chat(response_format=FORMAT).text == '{"n": 1}'
    assert hosted.backend.calls[0]["response_format"]["json_schema"]["strict"]
    hosted.backend.play(said("Sure!"))
    assert hosted.chat(response_format=FORMAT).failure == (422, "format_violation")


def test_nan_logprobs_are_a_422(hosted, stream):
    scores = {"content": [{"token": "!", "logprob": None, "top_logprobs": []}]}
    hosted.backend.play([chunk({"content": "!"}, "length", logprobs=scores)])
    assert hosted.chat(stream=stream, logprobs=True).failure == (422, "nan_output")


@pytest.mark.parametrize(
    "deltas",
    [
        [calling('{"a"', "weather"), calling("", "time", 1), calling(": 1}")],
        [calling('{"a": 1}', "weather", None, "x"), calling("{}", "time", None, "y")],
        [calling('{"a": 1}', "weather", 0, "x"), calling("{}", "time", 0, "y")],
    ],
    ids=["mixed", "no index", "one index"],
)
def test_calls_come_whole_however_the_service_numbers_them(hosted, stream, deltas):
    hosted.backend.play(said("Looking.", *deltas))
    choice = with_tools(hosted, stream)
    assert calls_of(choice) == [("weather", '{"a": 1}'), ("time", "{}")]
    assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")
    assert len(calls_of(with_tools(hosted, stream, parallel_tool_calls=False))) == 1


@pytest.mark.parametrize("delta", [calling("{}", "rm"), calling("{broken", "time"), "No."])
def test_a_wrong_or_missing_call_is_never_a_200(hosted, delta):
    hosted.backend.play(said(delta))
    forced = {"type": "function", "function": {"name": "time"}}
    answer = hosted.chat(tools=TOOLS, tool_choice=forced, temperature=0)
    assert answer.failure == (422, "format_violation")
    assert hosted.backend.calls[0]["tools"] == TOOLS[1:]


def test_an_unknown_tool_can_be_passed_on(fleet):
    fleet["unlisted"].backend.play(said(calling("{}", "rm")))
    assert calls_of(with_tools(fleet["unlisted"], stream=False)) == [("rm", "{}")]
    fleet["unlisted"].backend.reset()


def test_an_anthropic_history_with_thoughts_calls_and_images(hosted):
    hosted.backend.play(said({"reasoning_content": "Hm."}, "Red."))
    used = [{"type": "tool_use", "id": "t" * 50 + one, "name": "time", "input": {}} for one in "ab"]
    result = {"type": "tool_result", "tool_use_id": used[1]["id"]}
    messages = [
        user("Look."),
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "So."}, *used]},
        user([result | {"content": [image_block(encoded())]}, {"type": "text", "text": "And?"}]),
    ]
    with anthropic.Anthropic(base_url=hosted.gateway.url, api_key="x", max_retries=0) as client:
        reply = client.messages.create(model="hosted", messages=messages, max_tokens=9, system="S")
    assert reply.content[-1].text == "Red."
    sent = hosted.backend.calls[0]["messages"]
    assert [one["role"] for one in sent[:5]] == ["system", "user", "assistant", "tool", "tool"]
    assert image_part(data_url()) in sent[5]["content"] and "And?" in json.dumps(sent[5:])


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "regex", "value": "a+"}},
        {"continue_final_message": True},
        {"messages": [user([image_part("http://127.0.0.1:9/cat.png")])]},
    ],
)
def test_what_a_chat_route_cannot_do_is_a_400(hosted, fields):
    assert hosted.chat(**fields).failure == (400, "unsupported_parameter")
    assert hosted.backend.calls == []


def test_a_short_rate_limit_is_waited_out_and_a_long_one_passed_on(hosted, stream):
    hosted.backend.play(refusal(429, "Slow down", {"retry-after-ms": "10"}), said("Hello"))
    assert hosted.chat(stream=stream).text == "Hello"
    hosted.backend.play(refusal(429, "Slow down, org-123", {"retry-after": "19.5"}))
    answer = hosted.chat(stream=stream)
    assert (answer.failure, answer.headers["retry-after"]) == ((429, "overloaded"), "20")
    assert "org-123" not in answer.error["message"]


@pytest.mark.parametrize(
    ("reply", "failure", "words"),
    [
        (refusal(429, "Pay", code="insufficient_quota"), (502, "backend_error"), "credit"),
        (refusal(404, "No", code="model_not_found"), (502, "backend_error"), "backend_model"),
        (refusal(401, "Incorrect key sk-up***"), (502, "backend_error"), "backend_token"),
        (refusal(400, "Bad messages"), (400, "invalid_request"), "Bad messages"),
        (said("Sec", finish="content_filter"), (400, "invalid_request"), "filter"),
        (
            refusal(400, "Maximum context length is 80 tokens. Messages resulted in 99 tokens."),
            (400, "context_length_exceeded"),
            "too long: 99 tokens, and the limit is 80",
        ),
    ],
)
def test_errors_say_what_to_change(hosted, reply, failure, words):
    hosted.backend.play(reply)
    answer = hosted.chat()
    assert answer.failure == failure and words in answer.error["message"]


@pytest.mark.parametrize(
    "ending",
    [[RATE_LIMIT], [{"error": {"code": 502}}], [chunk({}, "error")], []],
    ids=["rate limit", "error event", "finish reason", "no finish"],
)
def test_an_error_midway_is_retried_unless_text_has_been_sent(hosted, ending):
    broken = [chunk({"content": "Hel"}), *ending]
    hosted.backend.play(broken, said("Hello"))
    assert hosted.chat(stop=["so it is streamed"]).text == "Hello"
    hosted.backend.play(broken, said("Hello"))
    answer = hosted.chat(stream=True)
    assert answer.error["code"] in ("overloaded", "backend_error")
    assert answer.text_so_far == "Hel"


def test_a_reset_before_any_text_is_retried(hosted, stream):
    hosted.backend.play([chunk({"role": ""}), Fault.RESET], said("Hello"))
    assert hosted.chat(stream=stream).text == "Hello"


def test_fields_that_the_service_refuses_are_reworded_once(fleet):
    picky = fleet["picky"]
    picky.backend.play(
        refusal(400, "max_tokens is too large. This model supports at most 4096 completion tokens"),
        refusal(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
        refusal(400, "Unsupported value: 'temperature' does not support 0.5", param="temperature"),
        refusal(422, "stream_options: Extra inputs are not permitted"),
        said("Hello"),
    )
    for calls in (5, 6):
        answer = picky.chat(stream=True, max_tokens=32000, temperature=0.5)
        assert (answer.text, len(picky.backend.calls)) == ("Hello", calls)
        assert answer.headers["x-gateway-ignored"] == "temperature"
        assert answer.headers["x-gateway-adjusted"] == "max_tokens=4096"
    sent = {"model": "big", "messages": [user("Hi")], "stream": True, "max_completion_tokens": 4096}
    assert picky.backend.calls[-1] == sent
    assert picky.chat(temperature=1).text and picky.backend.calls[-1]["temperature"] == 1


def test_a_limit_past_the_context_is_lowered_and_a_strict_schema_loosened(hosted):
    words = "Its maximum context length is 8192 tokens and your request has 192 input tokens"
    hosted.backend.play(
        refusal(400, words), refusal(400, "Invalid schema for response_format"), said('{"n": 1}')
    )
    answer = hosted.chat(max_tokens=32000, response_format=FORMAT)
    assert (answer.text, answer.headers["x-gateway-adjusted"]) == ('{"n": 1}', "max_tokens=8000")
    assert not hosted.backend.calls[-1]["response_format"]["json_schema"]["strict"]


def test_it_is_a_fallback_for_every_wire_format(hosted, fleet):
    raw = fleet["raw"]
    raw.backend.play(Fault.ERROR)
    hosted.backend.play(said("From afar"))
    bodies = {
        CHAT: {"messages": [user("Hi")]},
        "/v1/messages": {"messages": [user("Hi")], "max_tokens": 9},
        "/v1/responses": {"input": "Hi"},
    }
    for path, body in bodies.items():
        reply = raw.gateway.http.post(path, json=body | {"model": "raw"})
        assert (reply.json()["model"], "From afar" in reply.text) == ("hosted", True)


def test_it_is_never_guessed_but_suggested_and_can_be_examined(hosted):
    url = hosted.backend.url
    unnamed = run_command("doctor", url)
    assert unnamed.exit_code and "set dialect: openai" in unnamed.stderr
    assert "200 'Hello world'" in run_command("doctor", url, "--dialect", "openai").stdout
    explained = run_command("explain", "--backend", url, "--dialect", "openai", "Hi").stdout
    assert "POST /v1/chat/completions" in explained and "Hello world" in explained
