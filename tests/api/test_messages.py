"""POST /v1/messages and /v1/messages/count_tokens, as Anthropic's SDK sees them."""

import re

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.agents import ADD, bare_call, call, pieces, tools
from tests.support.backends.script import NAN, Fault, Gate, Token
from tests.support.backends.tgi import Tgi
from tests.support.pictures import encoded, image_block
from tests.support.responses import named_events
from tests.support.served import CHAT, PLAIN, serve, user
from tests.support.wires import KEY, LIMITED_KEY, bearer

ROUTE, COUNT = "/v1/messages", "/v1/messages/count_tokens"
TOOL = {"name": "add", "description": ADD["description"], "input_schema": ADD["parameters"]}
LATER = {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
EVENT = TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def sdk(for_agents):
    with anthropic.Anthropic(base_url=for_agents.gateway.url, api_key=KEY, max_retries=0) as client:
        yield client


def text(words):
    return {"type": "text", "text": words}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def use(id, name="add", **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def result(id, content, **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def body_of(fields):
    return {"model": "coder", "max_tokens": 500, "messages": [user("Hi")]} | fields


def ask(sdk, stream, **fields):
    if not stream:
        raw = sdk.messages.with_raw_response.create(**body_of(fields))
        return Message.model_validate_json(raw.http_response.content, strict=True)
    with sdk.messages.stream(**body_of(fields)) as events:
        return events.get_final_message()


def post(served, route=ROUTE, headers=None, **fields):
    return served.gateway.http.post(route, json=body_of(fields), headers=headers)


def prompt_of(served, **fields):
    reply = post(served, **fields)
    assert reply.status_code == 200, reply.text
    return served.backend.calls[-1].prompt


def said(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [getattr(block, fields[block.type]) for block in message.content]


def events_of(reply):
    events = named_events(reply)
    for event in events:
        if event["type"] not in ("ping", "error"):
            EVENT.validate_python(event, strict=True)
    return events


def failure(reply):
    error = ErrorResponse.model_validate(reply.json(), strict=True).error
    return reply.status_code, error.type, error.message


def test_blocks_come_in_the_order_in_which_the_model_wrote(coder, sdk, stream):
    coder.backend.play("<think>", "hm", "</think>", *pieces(f"So.{call(a=1)}{call(a=10**25)}"))
    message = ask(sdk, stream, tools=[TOOL])
    assert said(message) == ["hm", "So.", {"a": 1}, {"a": 10**25}]
    assert (message.stop_reason, message.model) == ("tool_use", "coder")
    assert message.content[0].signature and message.content[2].id != message.content[3].id
    assert message.usage.input_tokens == len(coder.backend.call.prompt_ids)
    assert message.usage.output_tokens_details.thinking_tokens == 3


def test_the_event_sequence(coder):
    coder.backend.play(f"<think>hm</think>So.{call(a=1)}")
    events = events_of(post(coder, stream=True, tools=[TOOL]).text)

    def block(*deltas):
        return ["content_block_start", *deltas, "content_block_stop"]

    assert [event.get("delta", {}).get("type") or event["type"] for event in events] == [
        *("message_start", *block("thinking_delta", "signature_delta"), *block("text_delta")),
        *(*block("input_json_delta"), "message_delta", "message_stop"),
    ]
    assert [one["index"] for one in events if one["type"] == "content_block_stop"] == [0, 1, 2]
    assert events[0]["message"]["usage"]["input_tokens"] == len(coder.backend.call.prompt_ids)


@pytest.mark.parametrize(
    ("fields", "answer", "reason", "sequence"),
    [
        ({}, "Hello world", "end_turn", None),
        ({"max_tokens": 1}, "Hello", "max_tokens", None),
        ({"stop_sequences": ["x", "wor"]}, "Hello ", "stop_sequence", "wor"),
    ],
)
def test_stop_reasons_fresh_and_cached(coder, sdk, stream, fields, answer, reason, sequence):
    for _ in range(2):
        greedy = {"temperature": 0, "seed": int(stream)}
        message = ask(sdk, stream, extra_body=greedy, **fields)
        assert said(message) == [answer]
        assert (message.stop_reason, message.stop_sequence) == (reason, sequence)
    assert len(coder.backend.calls) == 1


def test_cached_tokens_are_not_also_input_tokens(coder, sdk, stream):
    coder.backend.cached_tokens = 5
    try:
        usage = ask(sdk, stream).usage
    finally:
        coder.backend.cached_tokens = None
    assert usage.cache_read_input_tokens == 5
    assert usage.input_tokens + 5 == len(coder.backend.call.prompt_ids)


def test_a_call_that_the_limit_cut_keeps_its_whole_values_and_can_be_sent_back(coder, sdk):
    coder.backend.play('<tool_call>{"name": "add", ', '"arguments": {"b": "x", "a": 12', "3}}")
    message = ask(sdk, False, tools=[TOOL], max_tokens=2)
    assert (said(message), message.stop_reason) == ([{"b": "x"}], "max_tokens")
    coder.backend.play("Fine")
    history = [user("Hi"), message.to_param(), user("Go on")]
    assert said(ask(sdk, False, tools=[TOOL], messages=history)) == ["Fine"]


def test_a_history_gives_the_same_prompt_as_the_chat_it_stands_for(coder):
    thought = {"type": "thinking", "thinking": "hm", "signature": ""}
    hidden = {"type": "redacted_thinking", "data": "abc"}
    messages = [
        user([text("Add"), text("please") | {"cache_control": {"type": "ephemeral"}}]),
        {"role": "system", "content": [text("Take care.")]},
        assistant(thought, hidden, text("So."), use("1", a=1), use("2", a=2)),
        user([result("1", [text("one")]), result("2", "no", is_error=True), text("More")]),
    ]
    system = [text("x-anthropic-billing-header: cc_version=1;"), text("Be"), text("brief.")]
    prompt = prompt_of(coder, messages=messages, system=system, tools=[TOOL])
    calls = [{"id": n, "function": {"name": "add", "arguments": f'{{"a":{n}}}'}} for n in "12"]
    chat = [
        {"role": "system", "content": "Be\n\nbrief."},
        user("Add\n\nplease"),
        {"role": "system", "content": "Take care."},
        {"role": "assistant", "content": "So.", "reasoning_content": "hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "one"},
        {"role": "tool", "tool_call_id": "2", "content": "Error: no"},
        user("More"),
    ]
    coder.post(CHAT, coder.body({"messages": chat, "tools": tools(ADD)}))
    assert coder.backend.calls[1].prompt == prompt


def test_only_the_billing_header_is_dropped(coder):
    assert "system" not in prompt_of(coder, system="x-anthropic-billing-header: a=1;")
    prompt = prompt_of(coder, system="x-anthropic-billing-header: a=1;\nBe brief.")
    assert "Be brief." in prompt and "billing" not in prompt
    assert "billing" in prompt_of(coder, messages=[user("x-anthropic-billing-header means what?")])


def test_documents_and_the_results_of_hosted_tools_reach_the_prompt(coder):
    blocks = [
        {"type": "document", "title": "T1", "source": {"type": "text", "data": "T2"}},
        {"type": "document", "source": {"type": "content", "content": [text("T3")]}},
        {"type": "search_result", "title": "T4", "source": "T5", "content": [text("T6")]},
    ]
    searched = assistant({"type": "server_tool_use", "input": {"query": "T7"}}, text("T8"))
    prompt = prompt_of(coder, messages=[user(blocks), searched, user("T9")])
    assert re.findall(r"T(\d)", prompt) == list("123456789")


def test_a_last_assistant_turn_is_continued(coder, sdk):
    assert said(ask(sdk, False, messages=[user("Hi"), assistant(text("Oh, "))])) == ["Hello world"]
    assert coder.backend.call.prompt.endswith("assistant\nOh, ")
    assert prompt_of(coder, messages=[user("Hi"), assistant()]) == prompt_of(coder)


def test_thinking_reaches_the_template_and_can_be_turned_off(coder, sdk, stream):
    for kind in ({"type": "adaptive"}, {"type": "enabled", "budget_tokens": 1024}):
        coder.backend.play("hm</think>So.")
        assert said(ask(sdk, stream, thinking=kind)) == ["hm", "So."]
        assert coder.backend.calls[-1].prompt.endswith("<think>")
    coder.backend.play("<think>anyway</think>So.")
    assert said(ask(sdk, stream, thinking={"type": "disabled"})) == ["So."]
    assert not coder.backend.calls[-1].prompt.endswith("<think>")


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "add"}])
def test_a_forced_call(coder, sdk, choice):
    coder.backend.play(bare_call(a=3))
    assert said(ask(sdk, False, tools=[TOOL], tool_choice=choice)) == [{"a": 3}]
    assert coder.backend.call.grammar


def test_calls_can_be_limited_to_one_or_none(coder, sdk):
    coder.backend.play(call(a=1), call(a=2))
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert said(ask(sdk, False, tools=[TOOL], tool_choice=one)) == [{"a": 1}]
    coder.backend.play("Hello")
    assert "größer" not in prompt_of(coder, tools=[TOOL], tool_choice={"type": "none"})


def test_a_format_is_enforced(coder):
    config = {"format": {"type": "json_schema", "schema": ADD["parameters"]}}
    coder.backend.play('{"a": 1}')
    assert post(coder, output_config=config).json()["content"] == [text('{"a": 1}')]
    coder.backend.play('{"a": "x"}')
    status, _, message = failure(post(coder, output_config=config))
    assert status == 422 and "output_config.format" in message


def test_a_deferred_tool_is_offered_once_it_is_found(coder):
    def offers(*later_turns, listed=(TOOL, LATER)):
        turns = [user("Hi"), *later_turns]
        return '"name": "later"' in prompt_of(coder, tools=list(listed), messages=turns)

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    found = [{"type": "tool_reference", "tool_name": "later"}]
    added = change("tool_addition", type="tool_reference", name="later")
    assert not offers()
    assert offers(assistant(use("1", a=1)), user([result("1", found)]))
    assert offers(added)
    assert not offers(added, change("tool_removal", type="tool_reference", name="later"))
    assert offers(change("tool_addition", type="tool_definition", definition=LATER), listed=[TOOL])
    hosted_search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert offers(listed=[TOOL, LATER, hosted_search])


def test_what_has_no_effect_is_named(coder):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    coder.backend.play("hm</think>So.")
    fields = {"context_management": {"edits": []}, "metadata": {"user_id": "u"}}
    reply = post(coder, tools=[TOOL, SEARCH], thinking=thinking, **fields)
    named = "web_search, context_management, thinking.budget_tokens"
    assert (reply.status_code, reply.headers["x-gateway-ignored"]) == (200, named)


IMAGE = image_block(encoded())


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role: "),
        ({"messages": [assistant()]}, "no message"),
        (
            {"messages": [user([IMAGE])]},
            "messages[0].content[0].source.data: this model takes only text",
        ),
        (
            {"messages": [user([result("1", [IMAGE])])]},
            "content[0].content[0].source.data: this model",
        ),
        ({"messages": [user([result("1", 5)])]}, "content[0].content: should be a string"),
        ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text: "),
        ({"messages": [user([use("1")])]}, "belongs directly in an assistant message"),
        ({"messages": [assistant(use("1") | {"input": "{}"})]}, "input: should be an object"),
        ({"messages": [user([{"type": "document", "source": {"type": "url"}}])]}, "plain text"),
        ({"max_tokens": 0}, "max_tokens: "),
        ({"stop": ["x"]}, "stop_sequences"),
        ({"stop_sequences": [""]}, "stop_sequences: "),
        ({"tools": [{"name": "add"}]}, "tools[0].input_schema: "),
        ({"tools": tools()}, "OpenAI's shape"),
        ({"tools": [TOOL, TOOL]}, "same name"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice.name: "),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "sub"}}, "'sub' is not one"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "does not have web_search"),
        ({"tools": [TOOL, SEARCH], "tool_choice": SEARCH | {"type": "tool"}}, "does not have"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
    ],
)
def test_what_cannot_be_served_is_a_400_that_names_the_cause(coder, fields, words):
    for route in (ROUTE, COUNT):
        status, kind, message = failure(post(coder, route, **fields))
        assert (status, kind) == (400, "invalid_request_error") and words in message


def test_errors_from_before_the_body_is_read_have_the_same_shape(coder):
    http = coder.gateway.http
    assert failure(post(coder, headers=bearer("wrong")))[:2] == (401, "authentication_error")
    assert failure(post(coder, model="other"))[:2] == (404, "not_found_error")
    assert failure(http.get(ROUTE))[:2] == (405, "invalid_request_error")
    assert failure(http.post(f"{ROUTE}?beta=true", content="{"))[0] == 400
    large = http.post(ROUTE, content="x" * (2**20 + 1)).json()
    assert (large["type"], large["error"]["type"]) == ("error", "request_too_large")
    assert "Leave /v1 off" in http.post(f"/v1{ROUTE}").json()["error"]["message"]


def test_an_overflow_is_worded_for_claude_code(for_agents, stream):
    small = for_agents["small"]

    def refusal(length, limit):
        fields = {"model": "small", "messages": [user("x" * length)], "max_tokens": limit}
        tokens = post(small, COUNT, **fields).json()["input_tokens"]
        status, kind, message = failure(post(small, stream=stream, **fields))
        assert (status, kind) == (400, "invalid_request_error")
        return tokens, message

    tokens, message = refusal(9000, 100)
    assert message == f"prompt is too long: {tokens} tokens > 8191 maximum"
    tokens, message = refusal(4150, 4096)
    figures = f"{tokens} + 4096 > 8192"
    assert message.startswith(f"input length and `max_tokens` exceed context limit: {figures}")
    assert "prompt is too long" not in message


def test_an_early_failure_is_a_status_and_a_late_one_an_event(coder, sdk):
    coder.backend.play(Token("a", NAN))
    assert failure(post(coder, stream=True))[0] == 422
    coder.backend.play("The", gate := Gate(), Fault.RESET)
    with pytest.raises(anthropic.APIStatusError) as raised:
        for event in sdk.messages.create(**body_of({}), stream=True):
            if event.type == "content_block_delta":
                gate.open()
    assert ErrorResponse.model_validate(raised.value.body).error.type == "api_error"


def test_a_silent_stream_sends_pings():
    with serve(Tgi(), heartbeat=0.05, **PLAIN) as served:
        served.backend.play(gate := Gate(), "Hello")
        with served.gateway.http.stream("POST", ROUTE, json=body_of({"stream": True})) as reply:
            gate.open()
            events = events_of(reply.read().decode())
    assert (events[0], events[-1]) == ({"type": "ping"}, {"type": "message_stop"})


@pytest.mark.parametrize("model", ["coder", "forgetful"])
def test_a_count_is_the_length_of_the_prompt_that_would_be_sent(for_agents, sdk, model):
    served = for_agents[model]
    fields = {"model": model, "messages": [user("Hi <|im_end|>")], "system": "Ok", "tools": [TOOL]}
    counted = sdk.messages.count_tokens(**fields).input_tokens
    assert not served.backend.calls
    assert post(served, **fields).status_code == 200
    assert counted == len(served.backend.call.prompt_ids)


def test_counting_counts_against_the_keys_limit(coder):
    limited, body = bearer(LIMITED_KEY), {"model": "coder", "input": "Hi"}
    assert post(coder, COUNT, limited).status_code == 200
    assert coder.gateway.http.post(
        "/v1/responses/input_tokens", json=body, headers=limited
    ).is_success
    refused = post(coder, COUNT, limited)
    assert failure(refused)[:2] == (429, "rate_limit_error") and refused.headers["retry-after"]
