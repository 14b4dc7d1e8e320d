"""POST /v1/responses."""

import openai
import pytest

from tests.support.agents import ADD, THINKER, call, pieces
from tests.support.answers import error_of
from tests.support.backends.script import NAN, Fault, Gate, Token
from tests.support.backends.tgi import Tgi
from tests.support.model import tiny_model
from tests.support.responses import ROUTE, read_events, respond
from tests.support.served import CHAT, PLAIN, serve, user

TOOLS = [{"type": "function", **ADD}]


@pytest.fixture(scope="module")
def running():
    with serve(Tgi(model=tiny_model(THINKER)), **PLAIN) as served:
        yield served


@pytest.fixture
def served(running):
    return running.fresh()


def summary(response):
    return [
        (item["type"], item["arguments"] if "call_id" in item else item["content"][0]["text"])
        for item in response["output"]
    ]


def test_a_thought_a_message_and_calls_are_items(served, stream):
    served.backend.play("<think>", "hm", "</think>", *pieces(f"So.{call(a=1)}{call(a=2)}"))
    response = respond(served, stream, tools=TOOLS)
    assert summary(response) == [
        *(("reasoning", "hm"), ("message", "So.")),
        *(("function_call", '{"a": 1}'), ("function_call", '{"a": 2}')),
    ]
    assert response["status"] == "completed"
    assert response["usage"]["input_tokens"] == len(served.backend.call.prompt_ids)
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": 3}


def test_the_event_sequence(served):
    served.backend.play(f"<think>hm</think>So.{call(a=1)}")
    reply = served.gateway.http.post(ROUTE, json={"input": "Hi", "stream": True, "tools": TOOLS})

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(stem):
        return item("content_part.added", f"{stem}.delta", f"{stem}.done", "content_part.done")

    assert [event["type"].removeprefix("response.") for event in read_events(reply.text)] == [
        *("created", "in_progress", *text("reasoning_text"), *text("output_text")),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]


def test_the_token_limit_makes_it_incomplete(served, stream):
    response = respond(served, stream, max_output_tokens=1, top_logprobs=2)
    assert (response["status"], summary(response)) == ("incomplete", [("message", "Hello")])
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    (entry,) = response["output"][0]["content"][0]["logprobs"]
    assert (entry["token"], len(entry["top_logprobs"])) == ("Hello", 2)


def test_items_give_the_same_prompt_as_the_chat_they_stand_for(served):
    function = {"name": "add", "arguments": '{"a":1}'}
    thought = [{"type": "reasoning_text", "text": "hm"}]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Add"}]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": thought},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "So."}],
        },
        {"type": "function_call", "call_id": "1", **function},
        {"type": "function_call_output", "call_id": "1", "output": "2"},
    ]
    respond(served, False, input=items, instructions="Be brief.", tools=TOOLS)
    calls = [{"id": "1", "function": function}]
    messages = [
        {"role": "system", "content": "Be brief."},
        user("Add"),
        {"role": "assistant", "content": "So.", "reasoning_content": "hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    served.post(CHAT, {"messages": messages, "tools": [{"type": "function", "function": ADD}]})
    first, second = served.backend.calls
    assert first.body == second.body


def test_an_early_failure_is_a_status(served, stream):
    served.backend.play(Token("a", NAN))
    reply = served.gateway.http.post(ROUTE, json={"input": "Hi", "stream": stream})
    assert error_of(reply) == (422, "nan_output")


def test_a_late_failure_is_a_failed_response_that_the_sdk_raises(served):
    served.backend.play("The", gate := Gate(), Fault.RESET)
    with pytest.raises(openai.APIError, match="backend"):
        for event in served.gateway.openai.responses.create(model="m", input="Hi", stream=True):
            if event.type == "response.output_text.delta":
                gate.open()
    # Without the gate, a busy gateway reads the whole answer at once, and fails early.
    served.backend.play("Sure", gate := Gate(), "!")
    body = {"input": "Hi", "stream": True, "text": {"format": {"type": "json_object"}}}
    with served.gateway.http.stream("POST", ROUTE, json=body) as reply:
        gate.open()
        last = read_events(reply.read().decode())[-1]
    assert (last["type"], last["error"]["code"]) == ("response.failed", "format_violation")


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "unsupported_parameter"),
        ({"conversation": "conv_1"}, "conversation", "unsupported_parameter"),
        ({"background": True}, "background", "unsupported_parameter"),
        ({"tools": [{"type": "fuction"}]}, "tools[0].type", "unsupported_parameter"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id", "invalid_request"),
        ({"input": [{"type": "picture"}]}, "input[0].type", "unsupported_parameter"),
        ({"input": None}, "input", "invalid_request"),
        (
            {"input": None, "instructions": "Hi", "messages": [user("Hi")]},
            "input",
            "invalid_request",
        ),
        (
            {"input": [user([{"type": "input_file"}])]},
            "input[0].content[0]",
            "unsupported_parameter",
        ),
        ({"input": []}, "input", "invalid_request"),
        ({"input": [{"role": "robot", "content": "x"}]}, "input[0].role", "invalid_request"),
        ({"input": [{"type": "function_call"}]}, "input[0].arguments", "invalid_request"),
        ({"text": {"format": {"type": "xml"}}}, "text.format.type", "invalid_request"),
    ],
)
def test_what_cannot_be_served_is_a_400(served, fields, param, code):
    reply = served.gateway.http.post(ROUTE, json={"input": "Hi"} | fields)
    assert (error_of(reply), reply.json()["error"]["param"]) == ((400, code), param)


def test_what_has_no_effect_is_named(served):
    body = {"input": "Hi", "text": {"verbosity": "low"}, "truncation": "auto", "store": True}
    reply = served.gateway.http.post(ROUTE, json=body)
    assert reply.headers["x-gateway-ignored"] == "text.verbosity, truncation"
    assert reply.json()["store"] is False
