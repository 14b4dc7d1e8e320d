"""The body of POST /v1/responses, read as the chat that it is."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from gateway.api import fields
from gateway.api.fields import Limit
from gateway.api.http.body import List, Whole, validate
from gateway.api.openai.common import SampledBody
from gateway.api.openai.responses.items import is_reference, read_items
from gateway.api.openai.responses.tools import Toolbox
from gateway.api.openai.responses.updates import ReasoningOptions, TextOptions, latest_options
from gateway.config.settings import Settings
from gateway.core.errors import invalid, unsupported
from gateway.core.messages import Message, Text
from gateway.core.request import Chat, Json, Request

_STATELESS = "The gateway stores no prompts; send the whole conversation in input."
_SOMETHING_TO_ANSWER: Any = [
    {"required": ["input"], "properties": {"input": {"type": ["string", "array"], "minItems": 1}}},
    {
        "required": ["instructions"],
        "properties": {"instructions": {"type": "string", "minLength": 1}},
    },
]


class ResponsesBody(SampledBody):
    model_config = ConfigDict(json_schema_extra={"anyOf": _SOMETHING_TO_ANSWER})

    input: Annotated[str | List[Json] | None, Field(union_mode="left_to_right")] = None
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
    store: Any = None

    @property
    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input or []


def read_body(payload: Json) -> ResponsesBody:
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        if payload.get(name):
            raise unsupported(name, f"{name} is not supported. {_STATELESS}")
    if payload.get("response_format"):
        raise unsupported("response_format", "Responses takes a format in text.format.")
    if payload.get("messages") and not payload.get("input"):
        raise invalid("input", "input: Responses takes the conversation here, not in messages.")
    body = validate(ResponsesBody, payload)
    body.text, body.reasoning = latest_options(
        body.items, body.text or TextOptions(), body.reasoning or ReasoningOptions()
    )
    return body


def as_request(
    body: ResponsesBody, route: str, payload: Json, settings: Settings
) -> tuple[Request, Toolbox]:
    text, reasoning = body.text or TextOptions(), body.reasoning or ReasoningOptions()
    without_effect = {
        "text.verbosity": text.verbosity,
        "reasoning.summary": reasoning.summary,
        "truncation": body.truncation == "auto",
    }
    scored = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    toolbox = Toolbox()
    toolbox.add(body.tools or [], "tools")
    messages = _messages(body, toolbox, settings)
    request = Request(
        route=route,
        payload=payload,
        input=Chat(messages, fields.template_variables(body.chat_template_kwargs)),
        model=body.model,
        stream=bool(body.stream),
        sampling=body.sampling(),
        max_tokens=body.max_output_tokens,
        stops=fields.stops(body.stop, settings),
        format=body.format(text.format, "text.format", settings),
        tools=toolbox.offered(body.tool_choice, body.parallel_tool_calls),
        reasoning_effort=reasoning.effort,
        logprobs=body.top_logprobs or 0 if scored else None,
        adapter=body.adapter_id,
        user=fields.end_user(payload),
        ignored=(
            *dict.fromkeys(toolbox.ignored),
            *body.ignored(),
            *filter(without_effect.get, without_effect),
        ),
    )
    return request, toolbox


def _messages(body: ResponsesBody, toolbox: Toolbox, settings: Settings) -> list[Message]:
    opening = [Message("system", [Text(body.instructions)])] if body.instructions else []
    messages = opening + read_items(body.items, toolbox, settings)
    if not messages and not any(map(is_reference, body.items)):
        raise invalid("input", "input: there is nothing to answer. Give input or instructions.")
    return messages
