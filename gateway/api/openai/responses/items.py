"""Input items, read into the gateway's own messages."""

import base64
from collections.abc import Iterator, Sequence

import orjson

from gateway.api.fields import string_at, validate_at
from gateway.api.http.body import Body, List
from gateway.api.openai.messages import content_of, past_call, text_of
from gateway.api.openai.responses.notes import NOTES
from gateway.api.openai.responses.tools import SEARCH, Toolbox, function_name
from gateway.api.openai.responses.updates import UPDATE, update_tools
from gateway.config.settings import Settings
from gateway.core.checkpoint import checkpoint
from gateway.core.errors import invalid, unsupported
from gateway.core.messages import Message, MessagePart, Reasoning, Role, Text, ToolCall, ToolResult
from gateway.core.request import Json

_ROLES = ("system", "developer", "user", "assistant")
_PICTURES = ("image_generation_call", "computer_call_output")
_SUMMARY_MARK = "summary:"
_BEFORE_SUMMARY = "This is a summary of the conversation so far. Go on from where it ends.\n\n"


class _WithTools(Body):
    tools: List[Json]


def is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def packed_summary(summary: str) -> str:
    """What a compaction item holds. It is opaque to clients, but not secret."""
    return _SUMMARY_MARK + base64.b64encode(summary.encode()).decode()


def read_items(items: Sequence[Json], toolbox: Toolbox, settings: Settings) -> list[Message]:
    """Tools that the items bring are added to `toolbox`. References are passed over."""
    turns: list[_Turn] = []
    for place, item in enumerate(items):
        checkpoint()
        for number, (role, part) in enumerate(_read(item, f"input[{place}]", toolbox, settings)):
            if not (number or (turns and turns[-1].is_continued_by(role, part))):
                turns.append(_Turn(role))
            turns[-1].add(part)
    return [Message(turn.role, turn.parts) for turn in turns]


class _Turn:
    def __init__(self, role: Role) -> None:
        self.role = role
        self.parts: list[MessagePart] = []
        self._has_text = self._has_call = False

    def is_continued_by(self, role: Role, part: MessagePart) -> bool:
        """A thought, a message and calls that follow each other are one assistant turn."""
        if not role == self.role == "assistant":
            return False
        if isinstance(part, Text):
            return self._has_call or not self._has_text
        return isinstance(part, ToolCall)

    def add(self, part: MessagePart) -> None:
        self.parts.append(part)
        self._has_text |= isinstance(part, Text) and bool(part.text)
        self._has_call |= isinstance(part, ToolCall)


def _read(
    item: Json, param: str, toolbox: Toolbox, settings: Settings
) -> Iterator[tuple[Role, MessagePart]]:
    kind = str(item.get("type") or "message")
    if is_reference(item):
        return
    if kind == "message":
        if string_at(item, "role", param) not in _ROLES:
            raise invalid(f"{param}.role", f"{param}.role: should be one of {', '.join(_ROLES)}.")
        for part in content_of(item.get("content"), f"{param}.content", item["role"]):
            yield item["role"], part
    elif kind == "reasoning":
        field = "content" if item.get("content") else "summary"
        if thought := text_of(item.get(field) or "", f"{param}.{field}"):
            yield "assistant", Reasoning(thought)
    elif kind in ("function_call", "custom_tool_call", "tool_search_call"):
        yield "assistant", _call(item, kind, param, settings)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        output = content_of(item.get("output"), f"{param}.output", "tool")
        yield "tool", ToolResult.of(string_at(item, "call_id", param), output)
    elif kind == "tool_search_output":
        names = ", ".join(_load_tools(item, param, toolbox))
        found = f"These tools can now be called: {names}." if names else "No tool was found."
        yield "tool", ToolResult(str(item.get("call_id") or SEARCH), found)
    elif kind == "additional_tools":
        _load_tools(item, param, toolbox)
    elif kind == UPDATE:
        update_tools(item, param, toolbox)
    elif kind in NOTES:
        yield from NOTES[kind](item, param)
    elif kind == "compaction":
        yield "user", Text(_BEFORE_SUMMARY + _summary(item, param))
    elif kind in _PICTURES or not (kind.endswith(("_call", "_output")) or kind.startswith("mcp_")):
        message = f"{param}: {kind[:40]!r} is not supported. Use messages and tool calls."
        raise unsupported(f"{param}.type", message)
    else:  # of a hosted tool, in a conversation that began elsewhere
        yield "user" if kind.endswith("_output") else "assistant", Text(orjson.dumps(item).decode())


def _call(item: Json, kind: str, param: str, settings: Settings) -> ToolCall:
    if kind == "tool_search_call":
        given = item.get("arguments")
        arguments = given if isinstance(given, str | dict) else None
        return past_call(str(item.get("call_id") or SEARCH), SEARCH, arguments, settings)
    if kind == "custom_tool_call":
        arguments = {"input": string_at(item, "input", param)}
    else:
        arguments = string_at(item, "arguments", param)
    namespace = string_at(item, "namespace", param) if item.get("namespace") else None
    id, name = string_at(item, "call_id", param), string_at(item, "name", param)
    return past_call(id, function_name(name, namespace), arguments, settings)


def _load_tools(item: Json, param: str, toolbox: Toolbox) -> list[str]:
    return toolbox.add(
        validate_at(_WithTools, item, param).tools, f"{param}.tools", may_repeat=True
    )


def _summary(item: Json, param: str) -> str:
    packed = string_at(item, "encrypted_content", param)
    try:
        if packed.startswith(_SUMMARY_MARK):
            return base64.b64decode(packed.removeprefix(_SUMMARY_MARK), validate=True).decode()
    except ValueError:
        pass
    message = f"{param}: this compaction was not made by the gateway. Send the conversation itself."
    raise invalid(f"{param}.encrypted_content", message)
