"""OpenAI's messages, read into the gateway's own."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from gateway.api.fields import embedded_object
from gateway.api.http.body import List
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError, invalid, unsupported
from gateway.core.messages import (
    Message,
    MessagePart,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from gateway.core.request import Json

_open_shape = with_config(ConfigDict(strict=True, extra="allow"))

# A part's type, and the field that holds its text.
_TEXT_PARTS = {"refusal": "refusal"} | dict.fromkeys(
    ("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"
)
_REASONING = ("reasoning_content", "thinking", "reasoning")


@_open_shape
class ContentPart(TypedDict):
    type: str


@_open_shape
class CalledFunction(TypedDict):
    name: str
    arguments: NotRequired[str | Json | None]


@_open_shape
class CalledCustomTool(TypedDict):
    name: str
    input: str


@_open_shape
class PastCall(TypedDict):
    id: NotRequired[str | None]
    function: NotRequired[CalledFunction | None]
    custom: NotRequired[CalledCustomTool | None]


@_open_shape
class ChatMessage(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: NotRequired[str | List[ContentPart] | None]
    name: NotRequired[str | None]
    tool_calls: NotRequired[List[PastCall] | None]
    tool_call_id: NotRequired[str | None]
    function_call: NotRequired[CalledFunction | None]


def read_messages(listed: Sequence[ChatMessage], settings: Settings) -> list[Message]:
    messages = []
    call_id = None  # of the last `function_call`, which has none of its own
    for place, given in enumerate(listed):
        role, content = given["role"], given.get("content")
        if len(given) == 2 and isinstance(content, str) and role != "tool" and role != "function":
            messages.append(Message(role, (Text(content),)))  # as most are
            continue
        if given.get("function_call"):
            call_id = f"call_{place}"
        messages.append(_message(given, f"messages[{place}]", call_id, settings))
    return messages


def _message(given: ChatMessage, param: str, call_id: str | None, settings: Settings) -> Message:
    role, content = given["role"], given.get("content")
    if content is None and role not in ("assistant", "function"):
        raise invalid(f"{param}.content", f"{param}.content: Field required.")
    extras = _extras(given, param)
    text = text_of(content or extras.get("refusal") or "", f"{param}.content")
    if role == "function":
        return Message("tool", (ToolResult(call_id, text),), extras)
    if role == "tool":
        return Message(role, (ToolResult(extras.pop("tool_call_id", None), text),), extras)
    parts: list[MessagePart] = [*_reasoning(extras), Text(text)]
    calls = [
        (call.get("id"), _function(call, f"{param}.tool_calls[{place}].function"))
        for place, call in enumerate(given.get("tool_calls") or ())
    ]
    if not calls and (older := given.get("function_call")):  # some libraries give both forms
        calls = [(call_id, older)]
    for id, function in calls:
        parts.append(past_call(id or "", function["name"], function.get("arguments"), settings))
    return Message(role, parts, extras)


def _function(call: PastCall, param: str) -> CalledFunction:
    if function := call.get("function"):
        return function
    if custom := call.get("custom"):
        return {"name": custom["name"], "arguments": {"input": custom["input"]}}
    raise invalid(param, f"{param}: Field required.")


def _extras(given: ChatMessage, param: str) -> Json:
    read = ("role", "content", "tool_calls", "function_call")
    extras = {name: one for name, one in given.items() if one is not None and name not in read}
    if "audio" in extras:
        raise unsupported(f"{param}.audio", f"{param}.audio is not supported.")
    return extras


def _reasoning(fields: Json) -> list[Reasoning]:
    """Clients send earlier reasoning back under one of several names."""
    thought = next((fields[name] for name in _REASONING if name in fields), None)
    return [Reasoning(thought)] if thought and isinstance(thought, str) else []


def text_of(content: object, param: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise invalid(param, f"{param}: should be a string or a list of parts.")
    texts = []
    for place, part in enumerate(content):
        kind = str(part.get("type") if isinstance(part, dict) else None)
        if kind not in _TEXT_PARTS:
            message = f"{param}[{place}]: only text is supported, not {kind[:40]!r}."
            raise unsupported(f"{param}[{place}]", message)
        field = _TEXT_PARTS[kind]
        if not isinstance(part.get(field), str):
            raise invalid(f"{param}[{place}].{field}", f"{param}[{place}].{field}: give a string.")
        texts.append(part[field])
    return "".join(texts)


def past_call(id: str, name: str, arguments: str | Json | None, settings: Settings) -> ToolCall:
    """Arguments that are no JSON object stay text, as those of a call that the limit cut."""
    if arguments and isinstance(arguments, str):
        with suppress(GatewayError):
            arguments = embedded_object(arguments, "arguments", settings)
    return ToolCall(id, name, arguments or {})
