"""Requests of the size that agents send: tools, and a history that grows with every turn.

The tools are the same in every request. No text of a history is in another session's.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cache

import orjson

from benchmarks.load import Question, chat, new_order, passage, prose
from gateway.core.request import Json

_TOOLS = 20
_SYSTEM_BYTES, _ROUND_BYTES = 4000, 2000

_calls = itertools.count()


@cache
def _tools() -> list[Json]:
    return [{"type": "function", "function": _function(number)} for number in range(_TOOLS)]


def _function(number: int) -> Json:
    properties = {
        "path": {"type": "string", "description": prose(80)},
        "limit": {"type": "integer", "minimum": 1, "description": prose(60)},
        "mode": {"type": "string", "enum": ["read", "search", "list"], "description": prose(60)},
    }
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    return {"name": f"tool_{number}", "description": prose(300), "parameters": parameters}


def _call_and_result() -> list[Json]:
    number = next(_calls)
    arguments = orjson.dumps({"path": f"docs/page_{number}.rst", "limit": 200}).decode()
    function = {"name": f"tool_{number % _TOOLS}", "arguments": arguments}
    call = {"id": f"call_{number:024}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": prose(100), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": passage(_ROUND_BYTES - 100)},
    ]


def _answer_and_question() -> list[Json]:
    return [
        {"role": "assistant", "content": passage(_ROUND_BYTES - 300)},
        {"role": "user", "content": prose(300)},
    ]


def _growing(
    size: int, next_round: Callable[[], list[Json]], **fields: object
) -> Iterator[Question]:
    """Every turn, up to the first whose body has so many bytes."""
    number, order = new_order()
    messages: list[Json] = [
        {"role": "system", "content": order + passage(_SYSTEM_BYTES)},
        {"role": "user", "content": prose(300)},
    ]
    while True:
        yield (asked := chat(number, messages, **fields))
        if len(asked.body) >= size:
            return
        messages += next_round()


def agent_session(size: int) -> list[Question]:
    return [*_growing(size, _call_and_result, tools=_tools())]


def chat_session(size: int) -> list[Question]:
    return [*_growing(size, _answer_and_question)]
