"""The body of POST /v1/messages, read as the chat that it is."""

from typing import Annotated, Literal

from pydantic import Field

from gateway.api import fields
from gateway.api.anthropic.blocks import History, Turn
from gateway.api.anthropic.tools import ToolChoice, read_tools
from gateway.api.fields import Limit, Seed
from gateway.api.http.body import Body, List, Whole
from gateway.config.settings import Settings
from gateway.core.errors import invalid, unsupported
from gateway.core.messages import Message, ToolCall
from gateway.core.request import Chat, Format, Json, Request

_SAMPLING = ("temperature", "top_p", "top_k", "seed")


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Whole] | None = None
    display: str | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountBody(Body):
    """All that decides the prompt."""

    model: str | None = None
    messages: Annotated[List[Turn], Field(min_length=1)]
    system: str | List[Json] | None = None
    tools: List[Json] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # where the format was while it was in beta
    chat_template_kwargs: Json | None = None
    cache_control: Json | None = None  # engines cache prefixes without being asked

    @property
    def shows_thoughts(self) -> bool:
        return not (self.thinking and self.thinking.type == "disabled")

    def effort(self) -> str | None:
        """None leaves it to the template."""
        if not self.shows_thoughts:
            return "none"
        given = self.output_config and self.output_config.effort
        return given or ("medium" if self.thinking else None)

    def format(self) -> Format | None:
        if self.output_config and self.output_config.format:
            return Format(schema=self.output_config.format.schema_, param="output_config.format")
        if self.output_format:
            return Format(schema=self.output_format.schema_, param="output_format")
        return None

    def ignored(self) -> list[str]:
        names = [*fields.unknown_fields(self)]
        if self.thinking and self.thinking.budget_tokens:
            names.append("thinking.budget_tokens")
        if self.thinking and self.thinking.display == "omitted":
            names.append("thinking.display")
        if self.output_config:
            names += [f"output_config.{name}" for name in self.output_config.model_extra or ()]
        return names


class MessagesBody(CountBody):
    max_tokens: Limit | None = None
    stream: bool | None = None
    stop_sequences: List[str] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0), Whole] | None = None
    seed: Seed | None = None


def as_request(body: MessagesBody, route: str, payload: Json, settings: Settings) -> Request:
    for name, ours in (("response_format", "output_config.format"), ("stop", "stop_sequences")):
        if payload.get(name):
            raise unsupported(name, f"Messages takes {ours}, not {name}.")
    history = History(body.system, body.messages)
    tools, hosted = read_tools(body.tools or [], body.tool_choice or ToolChoice(), history)
    return Request(
        route=route,
        payload=payload,
        input=_chat(history.messages, fields.template_variables(body.chat_template_kwargs)),
        model=body.model,
        stream=bool(body.stream),
        sampling={name: value for name in _SAMPLING if (value := getattr(body, name)) is not None},
        max_tokens=body.max_tokens,
        stops=fields.stops(body.stop_sequences, settings, "stop_sequences"),
        format=body.format(),
        tools=tools,
        reasoning_effort=body.effort(),
        user=fields.end_user(payload),
        ignored=(*hosted, *body.ignored()),
    )


def _chat(messages: list[Message], variables: Json) -> Chat:
    """The answer continues a last turn that is the assistant's."""
    last = messages[-1] if messages else None
    if last and last.role == "assistant" and not any(type(one) is ToolCall for one in last.parts):
        if last.text:
            return Chat(
                messages, variables, add_generation_prompt=False, continue_final_message=True
            )
        messages = messages[:-1]
    if not messages:
        raise invalid("messages", "messages: there is no message to answer.")
    return Chat(messages, variables)
