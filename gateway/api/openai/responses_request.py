"""The body of POST /v1/responses, read as the chat that it is."""

from typing import Annotated, Any

from pydantic import Field

from gateway.api import fields
from gateway.api.fields import ResponseFormat
from gateway.api.http.body import Body, List, Whole, validate
from gateway.api.openai.chat import Limit, template_variables
from gateway.api.openai.common import SampledBody
from gateway.api.openai.messages import past_call, text_of
from gateway.api.openai.tools import parse_tools
from gateway.config.settings import Settings
from gateway.core.errors import invalid, unsupported
from gateway.core.messages import Message, MessagePart, Reasoning, Role, Text, ToolCall, ToolResult
from gateway.core.request import Chat, Json, Request

_ROLES = ("system", "developer", "user", "assistant")
_STATELESS = "The gateway stores nothing; send the whole conversation in input."


class TextOptions(Body):
    format: ResponseFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(Body):
    effort: str | None = None
    summary: str | None = None


class ResponsesBody(SampledBody):
    input: Annotated[
        str | Annotated[List[Json], Field(min_length=1)], Field(union_mode="left_to_right")
    ]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    tools: List[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    include: List[str] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20), Whole] | None = None
    truncation: str | None = None
    metadata: dict[str, str] | None = None
    stream_options: Json | None = None
    chat_template_kwargs: Json | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool | None = None
    store: Any = None  # the response itself says that it was not stored


def read_body(payload: Json) -> ResponsesBody:
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        if payload.get(name):
            raise unsupported(name, f"{name} is not supported. {_STATELESS}")
    if payload.get("response_format"):
        raise unsupported("response_format", "Responses takes a format in text.format.")
    return validate(ResponsesBody, payload)


def as_request(body: ResponsesBody, route: str, payload: Json, settings: Settings) -> Request:
    text, reasoning = body.text or TextOptions(), body.reasoning or ReasoningOptions()
    without_effect = {
        "text.verbosity": text.verbosity,
        "reasoning.summary": reasoning.summary,
        "truncation": body.truncation == "auto",
    }
    scored = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    return Request(
        route=route,
        payload=payload,
        input=Chat(_messages(body, settings), template_variables(body.chat_template_kwargs)),
        model=body.model,
        stream=bool(body.stream),
        sampling=body.sampling(),
        max_tokens=body.max_output_tokens,
        stops=fields.stops(body.stop, settings),
        format=body.format(text.format, "text.format", settings),
        tools=parse_tools(body.tools, body.tool_choice, body.parallel_tool_calls, flat=True),
        reasoning_effort=reasoning.effort,
        logprobs=body.top_logprobs or 0 if scored else None,
        adapter=body.adapter_id,
        ignored=body.ignored() + tuple(filter(without_effect.get, without_effect)),
    )


def _messages(body: ResponsesBody, settings: Settings) -> list[Message]:
    turns: list[tuple[Role, list[MessagePart]]] = []
    if body.instructions:
        turns.append(("system", [Text(body.instructions)]))
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for place, item in enumerate(items):
        role, part = _read_item(item, f"input[{place}]", settings)
        if isinstance(part, Reasoning) and not part.text:
            continue
        if turns and role == turns[-1][0] == "assistant" and _continues(turns[-1][1], part):
            turns[-1][1].append(part)
        else:
            turns.append((role, [part]))
    if not turns:
        raise invalid("input", "input: there is no message to answer.")
    return [Message(role, parts) for role, parts in turns]


def _continues(turn: list[MessagePart], part: MessagePart) -> bool:
    """A thought, a message and calls that follow each other are one assistant turn."""
    if not isinstance(part, Text):
        return isinstance(part, ToolCall)
    has_text = any(isinstance(one, Text) and one.text for one in turn)
    return not has_text or any(isinstance(one, ToolCall) for one in turn)


def _read_item(item: Json, param: str, settings: Settings) -> tuple[Role, MessagePart]:
    def string(name: str) -> str:
        if not isinstance(value := item.get(name), str):
            raise invalid(f"{param}.{name}", f"{param}.{name}: give a string.")
        return value

    kind = item.get("type") or "message"
    if kind == "message":
        if string("role") not in _ROLES:
            raise invalid(f"{param}.role", f"{param}.role: should be one of {', '.join(_ROLES)}.")
        return item["role"], Text(text_of(item.get("content"), f"{param}.content"))
    if kind == "function_call":
        arguments, where = string("arguments"), f"{param}.arguments"
        return "assistant", past_call(string("call_id"), string("name"), arguments, where, settings)
    if kind == "function_call_output":
        output = text_of(item.get("output"), f"{param}.output")
        return "tool", ToolResult(string("call_id"), output)
    if kind == "reasoning":
        field = "content" if item.get("content") else "summary"
        return "assistant", Reasoning(text_of(item.get(field) or "", f"{param}.{field}"))
    advice = _STATELESS if kind == "item_reference" else "Use messages and function calls."
    raise unsupported(f"{param}.type", f"{param}: {str(kind)[:40]!r} is not supported. {advice}")
