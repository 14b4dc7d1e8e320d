"""Requests that OpenAI accepts, though few clients still send them or they look malformed."""

import pytest

from tests.support.agents import ADD, NOW, bare_call, call, pieces, tools, turn
from tests.support.answers import error_of
from tests.support.responses import respond
from tests.support.served import CHAT, COMPLETIONS, user
from tests.support.shared_data import check_openai_schema
from tests.support.wires import KEY


def post(served, **fields):
    return served.gateway.http.post(CHAT, json=served.body({"messages": [user("Hi")]} | fields))


def test_functions_get_one_function_call(coder):
    coder.backend.play(*pieces(call(a=1) + call(a=2)))
    reply = post(coder, functions=[ADD, NOW]).json()
    check_openai_schema("CreateChatCompletionResponse", reply)
    sdk = coder.gateway.openai.with_options(api_key=KEY)
    with sdk.chat.completions.stream(
        model="coder", messages=[user("Hi")], functions=[ADD]
    ) as events:
        streamed = events.get_final_completion().to_dict()
    for (choice,) in (reply["choices"], streamed["choices"]):
        assert choice["message"]["function_call"] == {"name": "add", "arguments": '{"a": 1}'}
        assert choice["finish_reason"] == "function_call"
        assert not choice["message"].get("tool_calls")


def test_function_call_chooses_as_tool_choice_does(coder):
    coder.backend.play(bare_call("now"))
    reply = post(coder, functions=[ADD, NOW], function_call={"name": "now"}).json()
    assert reply["choices"][0]["message"]["function_call"]["name"] == "now"
    assert coder.backend.call.grammar
    coder.backend.play("Hello")
    assert post(coder, functions=[ADD], function_call="none").status_code == 200
    assert "größer" not in coder.backend.calls[-1].prompt


def test_the_older_history_gives_the_same_prompt(coder):
    function = {"name": "add", "arguments": '{"a": 1}'}
    older = [
        {"role": "assistant", "content": None, "function_call": function},
        {"role": "function", "name": "add", "content": "one"},
    ]
    newer = [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "one"},
    ]
    post(coder, messages=[user("Hi"), *older, *older], functions=[ADD])
    post(coder, messages=[user("Hi"), *newer, *newer], tools=tools(ADD))
    first, second = coder.backend.calls
    assert first.prompt == second.prompt


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"functions": [ADD], "tools": tools()}, "functions"),
        ({"functions": [{"name": "a b"}]}, "functions[0].name"),
        ({"functions": [ADD], "function_call": {"name": "sub"}}, "function_call"),
        ({"functions": [ADD], "function_call": "required"}, "function_call"),
        ({"tools": tools(), "function_call": {"name": "add"}}, "function_call"),
    ],
)
def test_wrong_functions_are_named(coder, fields, param):
    reply = post(coder, **fields)
    assert (error_of(reply), reply.json()["error"]["param"]) == ((400, "invalid_request"), param)


def test_a_json_schema_without_a_schema_is_any_object(coder):
    def status(**json_schema):
        format = {"type": "json_schema", "json_schema": json_schema}
        return post(coder, response_format=format).status_code

    assert status(name="answer") == 422
    coder.backend.play('{"a": 1}')
    assert status(name="answer", strict=True) == 200
    assert status(name="answer", parameters=ADD["parameters"]) == status(**ADD["parameters"]) == 400


def test_a_call_that_the_limit_cut_can_be_sent_back(coder):
    coder.backend.play('<tool_call>{"name": "add", ', '"arguments": {"b": "otters', '"}}')
    cut = turn(coder, False, tools=tools(), max_tokens=2)
    ((name, arguments),) = cut.calls
    assert (arguments, cut.finish) == ('{"b": "otters', "length")
    coder.backend.play("Fine")
    function = {"name": name, "arguments": arguments}
    history = [user("Hi"), {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}]
    assert turn(coder, False, tools=tools(), messages=[*history, user("Go on")]).content == "Fine"
    item = {"type": "function_call", "call_id": "1", **function}
    respond(coder, False, input=[user("Hi"), item, user("Go on")])
    assert all("otters" in one.prompt for one in coder.backend.calls[1:])


def test_a_history_may_hold_a_custom_tools_call(coder):
    custom = {"id": "1", "type": "custom", "custom": {"name": "patch", "input": "otters"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "Done"}
    post(coder, messages=[user("Hi"), {"role": "assistant", "tool_calls": [custom]}, result])
    assert call("patch", input="otters") in coder.backend.call.prompt


@pytest.mark.parametrize("name", ["maps:look", "maps.look", "maps/look-2"])
def test_a_tools_name_may_have_punctuation(coder, name):
    coder.backend.play(call(name))
    assert turn(coder, False, tools=tools({"name": name})).outcome[1] == [(name, {})]


@pytest.mark.parametrize(
    "label", [{"user": "ada"}, {"safety_identifier": "ada"}, {"metadata": {"user_id": "ada"}}]
)
def test_the_end_user_is_logged_on_every_route(coder, label):
    bodies = {
        CHAT: {"messages": [user("Hi")]},
        COMPLETIONS: {"prompt": "Hi"},
        "/v1/responses": {"input": "Hi"},
        "/v1/messages": {"messages": [user("Hi")]},
        "/generate": {"inputs": "Hi"},
    }
    for route, body in bodies.items():
        reply = coder.gateway.http.post(f"/models/coder{route}", json=body | label)
        assert "x-gateway-ignored" not in reply.headers
        assert coder.gateway.log_line(reply)["user"] == "ada"
