"""Whatever stands at any place of an agent's request, it is read or refused, and never a bug."""

import copy

import orjson
import pytest

from gateway.api.anthropic.messages import MessagesWire
from gateway.api.openai.chat import ChatWire
from gateway.api.openai.responses.compact import CompactWire
from gateway.api.openai.responses.wire import OpenResponsesWire
from gateway.config.sources import load_settings
from gateway.core.errors import GatewayError
from gateway.core.events import Delta, Finish
from gateway.core.messages import Text
from gateway.telemetry.report import Report

TEXT = {"type": "text", "text": "a"}
TOOL = {"name": "f", "description": "d", "input_schema": {}, "input_examples": [{}]}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {
            "role": "system",
            "content": [
                {"type": "tool_addition", "tool": {"definition": TOOL}},
                {"type": "tool_removal", "tool": {"name": "g"}},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "a"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": [TEXT], "is_error": True},
                {"type": "tool_reference", "tool_name": "f"},
                {"type": "document", "title": "a", "source": {"type": "content", "content": "a"}},
            ],
        },
    ],
    "tools": [TOOL | {"defer_loading": True}, {"type": "web_search_1", "name": "web_search"}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
    "metadata": {"user_id": "a"},
}
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": {}}
RESPONSES = {
    "model": "m",
    "input": [
        {"role": "user", "content": [TEXT]},
        {"type": "item_reference", "id": "1"},
        {"type": "reasoning", "summary": [TEXT]},
        {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{"},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "a"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "a"},
        {"type": "tool_search_call", "call_id": "3", "arguments": {}},
        {"type": "tool_search_output", "call_id": "3", "tools": [FUNCTION]},
        {"type": "web_search_call", "role": "user", "content": "a"},
        {"type": "compaction", "encrypted_content": "summary:YQ=="},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "description": "d", "tools": [FUNCTION]},
        {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex"}},
        {"type": "tool_search", "execution": "client", "description": "d"},
    ],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [FUNCTION | {"namespace": "n"}, {"type": "namespace", "name": "n"}],
    },
    "text": {"format": {"type": "json_schema", "name": "a", "description": "d", "schema": {}}},
    "reasoning": {"effort": "low"},
    "safety_identifier": "a",
}
CHAT = {
    "messages": [
        {"role": "assistant", "function_call": {"name": "f", "arguments": "{"}},
        {"role": "function", "name": "f", "content": "a"},
        {"role": "assistant", "tool_calls": [{"id": "1", "custom": {"name": "c", "input": "a"}}]},
    ],
    "functions": [{"name": "f"}],
    "function_call": {"name": "f"},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "description": "d"}},
}
LEFT_OUT = object()
STRANGE = [LEFT_OUT, None, True, 5, "", "é", [], [5], [{}], {}, {"type": []}, {"type": "mcp"}]


def variants(value):
    """Each way of making one place strange."""
    if not isinstance(value, dict | list):
        return
    for place in list(value) if isinstance(value, dict) else range(len(value)):
        for other in [*STRANGE, *variants(value[place])]:
            changed = copy.copy(value)
            changed[place] = other
            if other is LEFT_OUT:
                del changed[place]
            yield changed


@pytest.mark.parametrize(
    ("wire", "body"),
    [
        (MessagesWire, MESSAGES),
        (OpenResponsesWire, RESPONSES),
        (CompactWire, RESPONSES),
        (ChatWire, CHAT),
    ],
)
def test_one_strange_value_is_read_or_is_a_400(wire, body):
    settings = load_settings({"backends": ["http://127.0.0.1:1"]}, None, {})

    def answer(payload):
        written = wire(payload, settings, Report("1", "POST", "/", 0))
        return orjson.dumps(written.whole([Delta(0, [Text("a")], finish=Finish("eos", 1, 1))]))

    assert answer(body)
    for payload in variants(body):
        try:
            answer(payload)
        except GatewayError as error:
            assert error.status == 400 and "None" not in (error.param or ""), payload
