"""What Codex, the Vercel SDK and Open Responses need from /v1/responses."""

import json
import random

import pytest
from openresponses_types.types import CompactResource

from gateway.api.openai.responses.custom_input import InputReader
from tests.support.agents import ADD, bare_call, call, pieces
from tests.support.answers import error_of
from tests.support.backends.tgi import Tgi
from tests.support.gateway import run_gateway
from tests.support.redis import run_redis
from tests.support.responses import (
    OPEN_RESPONSES,
    ROUTE,
    check_open_event,
    read_events,
    respond,
    split_events,
)
from tests.support.served import NO_CACHE, OFFLINE, Served, serve, user
from tests.support.waiting import eventually
from tests.support.wires import OTHER_KEY, bearer

FUNCTION = {"type": "function", **ADD}
MATHS = {"type": "namespace", "name": "maths", "description": "Sums.", "tools": [FUNCTION]}
LARK = {"type": "grammar", "syntax": "lark", "definition": "start: line+"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": LARK}
WEB = {"type": "web_search"}
TEXT = '*** "a\\b"\n\t+größer 😀'


def post(served, route=ROUTE, headers=None, **fields):
    body = served.body({"input": "Hi"} | fields)
    return served.gateway.http.post(route, json=body, headers=headers)


def say(role, content, **more):
    return {"type": "message", "role": role, "content": content, **more}


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def last_prompt(served):
    return served.backend.calls[-1].prompt


def test_a_namespaced_call_round_trips(coder, stream):
    coder.backend.play(*pieces(call("maths__add", a=1) + call(a=2)))
    inner, outer = respond(coder, stream, tools=[MATHS, FUNCTION])["output"]
    assert (inner["namespace"], inner["name"], inner["arguments"]) == ("maths", "add", '{"a": 1}')
    assert outer["name"] == "add" and "namespace" not in outer
    assert "Sums." in last_prompt(coder)
    output = {"type": "function_call_output", "call_id": inner["call_id"], "output": "1"}
    respond(coder, stream, tools=[MATHS, FUNCTION], input=[user("Hi"), inner, output])
    assert call("maths__add", a=1) in last_prompt(coder)


def test_a_custom_call_round_trips(coder):
    coder.backend.play(*pieces(call("patch", input=TEXT), 2))
    reply = post(coder, tools=[PATCH], stream=True)
    events = read_events(reply.text, only_openai=True)
    (item,) = events[-1]["response"]["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", TEXT)
    deltas = [one["delta"] for one in events if one["type"].endswith("tool_call_input.delta")]
    assert "".join(deltas) == TEXT
    assert "start: line+" in last_prompt(coder)
    assert reply.headers["x-gateway-ignored"] == "patch.format"
    output = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done!"}
    again = respond(coder, False, only_openai=True, tools=[PATCH], input=[user("Hi"), item, output])
    assert again["output"][0]["input"] == TEXT
    assert json.dumps(TEXT, ensure_ascii=False) in last_prompt(coder)
    assert "Done!" in last_prompt(coder)


def test_a_custom_input_is_the_same_for_any_split():
    chance = random.Random(0)
    for _ in range(200):
        wanted = "".join(chance.choices([*TEXT, "\\u", "\0", "}"], k=8))
        key = chance.choice(['{"input":', ' {\n "input" : ', '{"\\u0069nput": '])
        written = key + json.dumps(wanted, ensure_ascii=chance.random() < 0.5) + "}"
        reader = InputReader()
        read = "".join(map(reader.feed, pieces(written, chance.randint(1, 9))))
        assert read + reader.rest() == wanted


@pytest.mark.parametrize(
    ("arguments", "status"), [({"input": "12"}, 200), ({"input": "12x"}, 422), ({"x": "1"}, 422)]
)
def test_a_custom_input_is_checked_against_its_regex(coder, arguments, status):
    digits = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}}
    coder.backend.play(call("patch", **arguments))
    assert post(coder, tools=[digits]).status_code == status


@pytest.mark.parametrize(
    ("choice", "name", "arguments"),
    [
        ({"type": "custom", "name": "patch"}, "patch", {"input": "x"}),
        ({"type": "function", "name": "add"}, "maths__add", {"a": 1}),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [MATHS, WEB]},
            "maths__add",
            {"a": 1},
        ),
    ],
)
def test_each_kind_can_be_forced(coder, choice, name, arguments):
    coder.backend.play(bare_call(name, **arguments))
    fields = {"tools": [MATHS, PATCH, WEB], "tool_choice": choice}
    (item,) = respond(coder, False, only_openai=name == "patch", **fields)["output"]
    assert name.endswith(item["name"]) and name in str(coder.backend.call.grammar)


def test_a_search_that_the_client_runs_brings_more_tools(coder, stream):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    coder.backend.play(call("tool_search", query="sums"))
    (item,) = respond(coder, stream, only_openai=True, tools=[search])["output"]
    assert (item["type"], item["arguments"]) == ("tool_search_call", {"query": "sums"})
    found = {"type": "tool_search_output", "call_id": item["call_id"], "tools": [MATHS]}
    coder.backend.play(call("maths__add", a=1))
    (item,) = respond(coder, stream, tools=[search], input=[user("Hi"), item, found])["output"]
    assert (item["namespace"], item["name"]) == ("maths", "add")


def test_hosted_tools_are_left_out_and_named(coder):
    reply = post(coder, tools=[WEB, FUNCTION, {"type": "mcp", "authorization": "secret"}])
    assert reply.headers["x-gateway-ignored"] == "web_search, mcp"
    assert "web_search" not in last_prompt(coder) and "secret" not in reply.text
    searched = {"type": "web_search_call", "action": {"query": "otters"}}
    respond(coder, False, tools=[WEB], input=[user("Hi"), searched, user("And?")])
    assert "otters" in last_prompt(coder)


@pytest.mark.parametrize(
    ("listed", "choice"),
    [
        ([WEB, FUNCTION], WEB),
        ([WEB], "required"),
        ([WEB, FUNCTION], {"type": "allowed_tools", "mode": "required", "tools": [WEB]}),
    ],
)
def test_forcing_a_hosted_tool_is_a_400(coder, listed, choice):
    reply = post(coder, tools=listed, tool_choice=choice)
    assert error_of(reply) == (400, "unsupported_parameter") and "web_search" in reply.text


def test_the_limit_on_tools_counts_those_in_namespaces(coder):
    many = [{"type": "function", "name": f"f{n}"} for n in range(300)]
    reply = post(coder, tools=[MATHS | {"name": name, "tools": many} for name in "ab"])
    assert error_of(reply) == (400, "invalid_request") and "at most 512" in reply.text


def test_references_give_the_same_prompt_as_the_items(coder, stream):
    coder.backend.play(f"<think>hm</think>So.{call(a=1)}")
    first = respond(coder, stream, tools=[FUNCTION])
    assert first["store"] is True
    id = first["output"][-1]["call_id"]
    output = {"type": "function_call_output", "call_id": id, "output": "1"}
    untyped = [{"id": item["id"]} for item in first["output"]]
    for items in (first["output"], references(first), untyped):
        respond(coder, stream, tools=[FUNCTION], input=[user("Hi"), *items, output], store=False)
    whole, *named = [one.prompt for one in coder.backend.calls[1:]]
    assert named == [whole, whole] and "So." in whole
    fields = {"tools": [FUNCTION], "input": [user("Hi"), *references(first), output]}
    counted = post(coder, f"{ROUTE}/input_tokens", **fields).json()
    tokens = len(coder.backend.calls[-1].prompt_ids)
    assert counted == {"object": "response.input_tokens", "input_tokens": tokens}


def test_the_items_of_a_cached_answer_are_kept_too(coder):
    _, hit = [post(coder, input="Once more", temperature=0) for _ in range(2)]
    assert hit.headers["x-cache"] == "hit"
    respond(coder, False, input=[user("Hi"), *references(hit.json()), user("More")])
    assert "Hello world" in last_prompt(coder)


@pytest.mark.parametrize(
    ("model", "fields", "headers"),
    [("coder", {"store": False}, {}), ("coder", {}, NO_CACHE), ("forgetful", {}, {})],
)
def test_a_reply_says_when_it_was_not_kept(for_agents, stream, model, fields, headers):
    served = for_agents[model]
    response = respond(served, stream, headers, **fields)
    assert response["store"] is False
    reply = post(served, input=[user("Hi"), *references(response)])
    assert error_of(reply) == (400, "invalid_request")
    assert reply.json()["error"]["param"] == "input[1].id"
    assert "store: false" in reply.text and "Redis" in reply.text


def test_items_are_one_keys_and_expire(for_agents, coder):
    items = [user("Hi"), *references(respond(coder, False)), user("More")]
    assert post(coder, input=items).status_code == 200
    assert post(coder, input=items, headers=bearer(OTHER_KEY)).status_code == 400
    brief = for_agents["brief"]
    items = [user("Hi"), *references(respond(brief, False)), user("More")]
    eventually(lambda: post(brief, input=items).status_code == 400, "the item to expire")


def test_references_cannot_multiply_a_large_item(coder):
    coder.backend.play("x" * 5000)
    (reference,) = references(respond(coder, False))
    assert error_of(post(coder, input=[reference] * 4000)) == (413, "request_too_large")
    assert error_of(post(coder, input=[reference] * 5000)) == (400, "invalid_request")


def test_instructions_alone_are_answered(coder):
    for nothing in (None, []):
        assert respond(coder, False, input=nothing, instructions="Greet me.")["output"]
        assert "Greet me." in last_prompt(coder)


# The shapes of the text cases in Open Responses' compliance suite.
CASES = {
    "basic-response": [say("user", "Hi")],
    "system-prompt": [say("system", "Be brief."), say("user", "Hi")],
    "multi-turn": [say("user", "I am Ada."), say("assistant", "Hi Ada."), say("user", "Who am I?")],
    "assistant-phase": [
        say("assistant", "Let me think.", phase="commentary"),
        say("assistant", "It is five.", phase="final_answer"),
        say("user", "Say it again."),
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_open_responses_cases(coder, stream, case):
    response = respond(coder, stream, input=CASES[case])
    assert response["status"] == "completed" and response["completed_at"]
    assert response["output"][0]["content"][0]["text"] == "Hello world"
    assert all(item["content"] in last_prompt(coder) for item in CASES[case])


def test_what_a_response_repeats_fits_both_specifications(coder):
    coder.backend.play("hm</think>{}")
    fields = {
        "tools": [{"type": "function", "name": "now"}, MATHS, PATCH, WEB],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "now"}]},
        "text": {"format": {"type": "json_object"}},
        "reasoning": {"effort": "minimal", "summary": "auto"},
        "presence_penalty": 0.5,
        "prompt_cache_key": "session",
    }
    response = respond(coder, True, **fields)
    assert [tool["name"] for tool in response["tools"]] == ["now", "maths__add", "patch"]
    assert (response["presence_penalty"], response["prompt_cache_key"]) == (0.5, "session")


def test_a_header_chooses_open_responses_where_the_two_conflict(coder):
    format = {"type": "json_schema", "name": "sum", "schema": ADD["parameters"], "strict": True}
    coder.backend.play('{"a": 1}')
    response = respond(coder, False, only_openai=True, text={"format": format})
    assert response["text"]["format"].items() >= format.items()
    for fields, script in (
        ({"text": {"format": format}}, '{"a": 1}'),
        ({}, "<think>hm</think>So."),
    ):
        coder.backend.play(script)
        events = split_events(post(coder, headers=OPEN_RESPONSES, stream=True, **fields).text)
        for event in events:
            check_open_event(event)
        assert events[-1]["type"] == "response.completed"
    assert [one["delta"] for one in events if one["type"] == "response.reasoning.delta"] == ["hm"]


def test_a_compaction_stands_in_for_the_assistants_turns(coder):
    coder.backend.play("They chose größer.")
    items = [say("user", "Choose one."), say("assistant", "A long deliberation.")]
    reply = post(coder, f"{ROUTE}/compact", input=items, tools=[FUNCTION])
    compacted = CompactResource.model_validate_json(reply.content, strict=True)
    assert [item.type for item in compacted.output] == ["message", "compaction"]
    assert "A long deliberation." in last_prompt(coder)
    respond(coder, False, input=[*reply.json()["output"], user("Which?")])
    assert "Choose one." in last_prompt(coder) and "They chose größer." in last_prompt(coder)
    assert "deliberation" not in last_prompt(coder)


def test_compactions_that_cannot_be_made_or_read(coder):
    compact = f"{ROUTE}/compact"
    assert error_of(post(coder, compact, model=None)) == (400, "invalid_request")
    assert error_of(post(coder, compact, max_output_tokens=1)) == (400, "context_length_exceeded")
    foreign = {"type": "compaction", "encrypted_content": "gAAAAB"}
    assert error_of(post(coder, input=[foreign])) == (400, "invalid_request")


def test_two_gateways_share_items_through_redis():
    with (
        run_redis() as redis,
        serve(Tgi(), "--redis", redis.url, redis_timeout=5, cache="deterministic") as first,
        run_gateway("--backend", first.backend.url, "--redis", redis.url, env=OFFLINE) as other,
    ):
        second = Served(other, first.backend)

        def resolves():
            items = [user("Hi"), *references(respond(first, True)), user("More")]
            return post(second, input=items).status_code == 200

        eventually(resolves, "both gateways to reach Redis")
        assert "Hello world" in last_prompt(second)
        kept = redis.client.keys("gateway:item:*")
        assert kept and all(0 < redis.client.ttl(key) <= 3600 for key in kept)
