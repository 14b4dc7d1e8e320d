"""OpenAI's messages, read into the gateway's own."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from gateway.api.fields import embedded_object
from gateway.api.http.body import List
from gateway.config.settings import Settings
from gateway.core.checkpoint import checkpoint
from gateway.core.errors import GatewayError, invalid, unsupported
from gateway.core.messages import (
    Content,
    Image,
    Message,
    MessagePart,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    joined,
)
from gateway.core.request import Json
from gateway.media.reading import from_url, misplaced, not_fetched

_open_shape = with_config(ConfigDict(strict=True, extra="allow"))

# A part's type, and the field that holds its text.
_TEXT_PARTS = {"refusal": "refusal"} | dict.fromkeys(
    ("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"
)
_IMAGE_PARTS = ("image_url", "input_image")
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
        checkpoint()
        if given.get("function_call"):
            call_id = f"call_{place}"
        messages.append(_message(given, f"messages[{place}]", call_id, settings))
    return messages


def _message(given: ChatMessage, param: str, call_id: str | None, settings: Settings) -> Message:
    role, content = given["role"], given.get("content")
    if content is None and role not in ("assistant", "function"):
        raise invalid(f"{param}.content", f"{param}.content: Field required.")
    extras = _extras(given, param)
    said = content_of(content or extras.get("refusal") or "", f"{param}.content", role)
    if role == "function":
        return Message("tool", (ToolResult.of(call_id, said),), extras)
    if role == "tool":
        return Message(role, (ToolResult.of(extras.pop("tool_call_id", None), said),), extras)
    parts: list[MessagePart] = [*_reasoning(extras), *said]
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


def content_of(content: object, param: str, role: str) -> Content:
    """One text, unless there are images."""
    if isinstance(content, str):
        return (Text(content),)
    if not isinstance(content, list):
        raise invalid(param, f"{param}: should be a string or a list of parts.")
    return joined([_part(one, f"{param}[{at}]", role) for at, one in enumerate(content)], "")


def text_of(content: object, param: str) -> str:
    """Of a content that can have no images."""
    return "".join([one.text for one in content_of(content, param, "") if isinstance(one, Text)])


def _part(part: Any, param: str, role: str) -> str | Image:
    kind = str(part.get("type") if isinstance(part, dict) else None)
    if field := _TEXT_PARTS.get(kind):
        if not isinstance(text := part.get(field), str):
            raise invalid(f"{param}.{field}", f"{param}.{field}: give a string.")
        return text
    if kind not in _IMAGE_PARTS:
        raise unsupported(param, f"{param}: only text and images are supported, not {kind[:40]!r}.")
    if role not in ("user", "tool", "function"):
        raise misplaced(param)
    given = part.get("image_url")
    if given is None and part.get("file_id"):
        raise not_fetched(f"{param}.file_id")
    if isinstance(given, dict):
        return from_url(given.get("url"), f"{param}.image_url.url")
    return from_url(given, f"{param}.image_url")


def past_call(id: str, name: str, arguments: str | Json | None, settings: Settings) -> ToolCall:
    """Arguments that are no JSON object stay text, as those of a call that the limit cut."""
    if arguments and isinstance(arguments, str):
        with suppress(GatewayError):
            arguments = embedded_object(arguments, "arguments", settings)
    return ToolCall(id, name, arguments or {})
