"""The body of POST /v1/responses, read as the chat that it is."""

from typing import Annotated, Any

from pydantic import Field

from gateway.api import fields
from gateway.api.http.body import Body, List, Whole, validate
from gateway.api.openai.chat import Limit, template_variables
from gateway.api.fields import ResponseFormat
from gateway.api.openai.messages import past_call, text_of
from gateway.api.openai.common import SampledBody
from gateway.api.openai.tools import parse_tools
from gateway.config.settings import Settings
from gateway.core.errors import invalid, unsupported
from gateway.core.request import Chat, Json, Request

_ROLES = ("system", "developer", "user", "assistant")
_STATELESS = "The gateway stores nothing; send the whole conversation in input."


class Text(Body):
    format: ResponseFormat | None = None
    verbosity: str | None = None


class Reasoning(Body):
    effort: str | None = None
    summary: str | None = None


class ResponsesBody(SampledBody):
    input: Annotated[
        str | Annotated[List[Json], Field(min_length=1)], Field(union_mode="left_to_right")
    ]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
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


def parse(route: str, payload: Json, settings: Settings) -> Request:
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        if payload.get(name):
            raise unsupported(name, f"{name} is not supported. {_STATELESS}")
    if payload.get("response_format"):
        raise unsupported("response_format", "Responses takes a format in text.format.")
    body = validate(ResponsesBody, payload)
    text, reasoning = body.text or Text(), body.reasoning or Reasoning()
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for place, item in enumerate(items):
        _add(messages, item, f"input[{place}]", settings)
    if not messages:
        raise invalid("input", "input: there is no message to answer.")
    without_effect = {
        "text.verbosity": text.verbosity,
        "reasoning.summary": reasoning.summary,
        "truncation": body.truncation == "auto",
    }
    scored = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    return Request(
        route=route,
        payload=payload,
        input=Chat(messages, template_variables(body.chat_template_kwargs)),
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


def _add(messages: list[Json], item: Json, param: str, settings: Settings) -> None:
    """A thought, a message and calls that follow each other are one assistant turn."""
    kind = item.get("type") or "message"
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None

    def string(name: str) -> str:
        if not isinstance(value := item.get(name), str):
            raise invalid(f"{param}.{name}", f"{param}.{name}: give a string.")
        return value

    def turn(joins: object) -> Json:
        if not (last and joins):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    if kind == "message":
        if string("role") not in _ROLES:
            raise invalid(f"{param}.role", f"{param}.role: should be one of {', '.join(_ROLES)}.")
        content = text_of(item.get("content"), f"{param}.content")
        if item["role"] == "assistant":
            turn(last and ("tool_calls" in last or not last["content"]))["content"] += content
        else:
            messages.append({"role": item["role"], "content": content})
    elif kind == "function_call":
        arguments = string("arguments")
        call = past_call(
            string("call_id"), string("name"), arguments, f"{param}.arguments", settings
        )
        turn(True).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        content = text_of(item.get("output"), f"{param}.output")
        messages.append({"role": "tool", "tool_call_id": string("call_id"), "content": content})
    elif kind == "reasoning":
        field = "content" if item.get("content") else "summary"
        if thought := text_of(item.get(field) or "", f"{param}.{field}"):
            turn(False).update(thinking=thought, reasoning_content=thought)
    else:
        advice = _STATELESS if kind == "item_reference" else "Use messages and function calls."
        raise unsupported(
            f"{param}.type", f"{param}: {str(kind)[:40]!r} is not supported. {advice}"
        )
