"""POST /v1/chat/completions."""

from typing import Annotated, Any

import orjson
from pydantic import Field

from gateway.api import fields
from gateway.api.fields import Limit, template_variables
from gateway.api.http.body import List, Whole, validate
from gateway.api.http.exchange import new_id
from gateway.api.openai.common import ChoicesBody, ChoicesWire, finish_reason
from gateway.api.openai.logprobs import LogprobQueue, entry, shown_tokens
from gateway.api.openai.messages import ChatMessage, read_messages
from gateway.api.openai.tools import parse_functions, parse_tools
from gateway.config.settings import Settings
from gateway.core.errors import invalid, unsupported
from gateway.core.events import Delta, Finish, Part, Token, ToolCallPart
from gateway.core.large_json import listed
from gateway.core.messages import Text
from gateway.core.request import Chat, Json, Request, Tools
from gateway.telemetry.report import Report


class ChatBody(ChoicesBody):
    messages: Annotated[List[ChatMessage], Field(min_length=1)]
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20), Whole] | None = None
    modalities: List[str] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    tools: List[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    functions: List[Json] | None = None
    function_call: Any = None
    reasoning_effort: str | None = None

    def offered(self) -> Tools | None:
        if not self.functions:
            if isinstance(self.function_call, dict):
                raise invalid("function_call", "function_call needs functions. Use tool_choice.")
            return parse_tools(self.tools, self.tool_choice, self.parallel_tool_calls)
        if self.tools or self.tool_choice not in (None, "auto"):
            raise invalid("functions", "Give functions or tools and tool_choice, not both.")
        return parse_functions(self.functions, self.function_call)

    def chat(self, settings: Settings) -> Chat:
        continues = bool(self.continue_final_message)
        if continues and self.add_generation_prompt:
            message = "Set continue_final_message or add_generation_prompt, not both."
            raise invalid("continue_final_message", message)
        messages = read_messages(self.messages, settings)
        opens_turn = not continues and self.add_generation_prompt is not False
        return Chat(messages, template_variables(self.chat_template_kwargs), opens_turn, continues)


class ChatWire(ChoicesWire):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, payload: Json, settings: Settings, report: Report) -> None:
        self._opened = 0  # choices whose first chunk has been sent
        self._text_event = b""  # most chunks are this one, with their text filled in
        self._queues: dict[int, LogprobQueue] = {}
        super().__init__(payload, settings, report)

    def read(self, payload: Json, settings: Settings) -> Request:
        body = validate(ChatBody, payload)
        self.include_usage = body.include_usage
        self._older_calls = bool(body.functions)  # the reply then has `function_call`
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs: true.")
        if body.modalities and body.modalities != ["text"]:
            raise unsupported("modalities", "Only text is generated.")
        return Request(
            route=self.report.route,
            payload=fields.without_stray_schema(payload),
            input=body.chat(settings),
            model=body.model,
            stream=bool(body.stream),
            n=body.choices_per_prompt(1, settings),
            sampling=body.sampling(),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stops=fields.stops(body.stop, settings),
            format=body.format(body.response_format, "response_format", settings),
            tools=body.offered(),
            reasoning_effort=body.reasoning_effort,
            logprobs=body.top_logprobs or 0 if body.logprobs else None,
            adapter=body.adapter_id,
            user=fields.end_user(payload),
            ignored=body.ignored(),
        )

    def choice(self, choice: Delta) -> Json:
        assert choice.finish
        text = choice.text
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if len(choice.parts) > bool(text):
            self._add_beside_text(choice, message)
        return {
            "index": choice.index,
            "message": message,
            "logprobs": None
            if self.request.logprobs is None
            else _logprobs(shown_tokens(choice.tokens)),
            "finish_reason": self._reason(choice.finish),
        }

    def _add_beside_text(self, choice: Delta, message: Json) -> None:
        reasoning, calls = choice.reasoning, choice.calls
        if reasoning or calls:
            message["content"] = message["content"] or None
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls and self._older_calls:
            message["function_call"] = _call(calls[0])["function"]
        elif calls:
            message["tool_calls"] = [*map(_call, calls)]

    def _reason(self, finish: Finish) -> str:
        reason = finish_reason(finish)
        return "function_call" if self._older_calls and reason == "tool_calls" else reason

    def chunk(self, delta: Delta) -> bytes:
        parts = delta.parts
        if self._text_event and len(parts) == 1 and type(parts[0]) is Text and not delta.finish:
            return self._text_event % orjson.dumps(parts[0].text)
        return self._events(delta)

    def more_text(self, text: str) -> bytes:
        return self._text_event % orjson.dumps(text)

    def _events(self, delta: Delta) -> bytes:
        events = b""
        while self._opened <= delta.index:  # OpenAI's SDK needs choices to open in order
            events += self._event(self._opened, {"role": "assistant", "content": ""})
            self._opened += 1
            if self.request.n == 1 and self.request.logprobs is None:
                self._text_event = self._template_for_text()
        if self.request.logprobs is None:
            for part in delta.parts:
                events += self._part(delta.index, part)
        else:
            events += self._scored_parts(delta)
        if delta.finish:
            events += self._event(delta.index, {}, None, self._reason(delta.finish))
        return events

    def _template_for_text(self) -> bytes:
        event = self._event(0, {"content": 0}).replace(b"%", b"%%")
        before, _, after = event.rpartition(b'"content":0')
        return before + b'"content":%s' + after

    def _part(self, index: int, part: Part) -> bytes:
        if isinstance(part, Text):
            return self._event(index, {"content": part.text})
        if isinstance(part, ToolCallPart):
            if self._older_calls:
                return self._event(index, {"function_call": _call(part)["function"]})
            return self._event(index, {"tool_calls": [{"index": part.index} | _call(part)]})
        return self._event(index, {"reasoning_content": part.text})

    def _scored_parts(self, delta: Delta) -> bytes:
        queue, index = self._queues.setdefault(delta.index, LogprobQueue()), delta.index
        queue.add(delta.tokens)

        def content(text: str, all_left: bool = False) -> bytes:
            scores = queue.take(text, all_left)
            logprobs = _logprobs(scores) if scores else None
            return self._event(index, {"content": text}, logprobs) if text or scores else b""

        events = [
            content(part.text) if isinstance(part, Text) else content("") + self._part(index, part)
            for part in delta.parts
        ]
        return b"".join(events) + content("", all_left=delta.finish is not None)

    def _event(
        self, index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None
    ) -> bytes:
        return self.event(
            {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        )


def _call(call: ToolCallPart) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{new_id()}", "type": "function", "function": function}


def _logprobs(tokens: list[Token]) -> Json:
    return {"content": listed(tokens, entry), "refusal": None}
