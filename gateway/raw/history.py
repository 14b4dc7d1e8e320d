"""Typed messages in the shape that chat templates expect: text content, and no nulls."""

from collections.abc import Sequence

from gateway.core.messages import Message, Reasoning, Text, ToolCall, ToolResult
from gateway.core.request import Json


def template_messages(messages: Sequence[Message]) -> list[Json]:
    turns: list[Json] = []
    for message in messages:
        parts = message.parts
        if len(parts) == 1 and type(parts[0]) is Text and not message.extras:  # as most are
            turns.append({"role": message.role, "content": parts[0].text})
            continue
        results = [_result(part, message) for part in parts if isinstance(part, ToolResult)]
        turns += results
        if len(parts) > len(results) or not results:
            turns.append(_turn(message))
    return turns


def _result(result: ToolResult, message: Message) -> Json:
    """Templates take each result as a turn of its own."""
    turn: Json = {"role": "tool", "content": result.text, **(message.extras or {})}
    return turn if result.call_id is None else turn | {"tool_call_id": result.call_id}


def _turn(message: Message) -> Json:
    content = "".join([part.text for part in message.parts if isinstance(part, Text)])
    turn: Json = {"role": message.role, "content": content, **(message.extras or {})}
    if calls := [_call(part) for part in message.parts if isinstance(part, ToolCall)]:
        turn["tool_calls"] = calls
    # Templates read earlier reasoning under one of two names.
    if thought := "".join([part.text for part in message.parts if isinstance(part, Reasoning)]):
        turn |= {"thinking": thought, "reasoning_content": thought}
    return turn


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
