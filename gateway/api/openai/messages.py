"""OpenAI's messages, turned into what chat templates expect."""

from typing import Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from gateway.api.http.body import List
from gateway.api.fields import embedded_object
from gateway.config.settings import Settings
from gateway.core.errors import invalid, unsupported
from gateway.core.request import Json

_open_shape = with_config(ConfigDict(strict=True, extra="allow"))

# A part's type, and the field that holds its text.
_TEXT_PARTS = {"refusal": "refusal"} | dict.fromkeys(
    ("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"
)
_REASONING = ("reasoning_content", "thinking", "reasoning")


@_open_shape
class Part(TypedDict):
    type: str


@_open_shape
class CalledFunction(TypedDict):
    name: str
    arguments: NotRequired[str | Json | None]


@_open_shape
class PastCall(TypedDict):
    id: NotRequired[str | None]
    function: CalledFunction


@_open_shape
class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | List[Part] | None]
    name: NotRequired[str | None]
    tool_calls: NotRequired[List[PastCall] | None]
    tool_call_id: NotRequired[str | None]


def template_message(message: Message, param: str, settings: Settings) -> Json:
    given: Json = {name: value for name, value in message.items() if value is not None}
    content = given.get("content")
    if len(given) == 2 and isinstance(content, str):
        return given
    if content is None and given["role"] != "assistant":
        raise invalid(f"{param}.content", f"{param}.content: Field required.")
    for name in ("audio", "function_call"):
        if name in given:
            raise unsupported(f"{param}.{name}", f"{param}.{name} is not supported.")
    given["content"] = text_of(content or given.get("refusal") or "", f"{param}.content")
    if calls := given.pop("tool_calls", None):
        given["tool_calls"] = [
            past_call(
                call.get("id") or "",
                call["function"]["name"],
                call["function"].get("arguments"),
                f"{param}.tool_calls[{place}].function.arguments",
                settings,
            )
            for place, call in enumerate(calls)
        ]
    # Templates read earlier reasoning under one of two names.
    if reasoning := next((given[name] for name in _REASONING if name in given), None):
        given |= {"thinking": reasoning, "reasoning_content": reasoning}
    return given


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


def past_call(
    id: str, name: str, arguments: str | Json | None, param: str, settings: Settings
) -> Json:
    if isinstance(arguments, str) and arguments:  # templates encode the arguments themselves
        arguments = embedded_object(arguments, param, settings)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments or {}}}
