"""POST /v1/messages."""

import json

import orjson
from pydantic_core import from_json

from gateway.api.anthropic.errors import error_body
from gateway.api.anthropic.request import MessagesBody, as_request
from gateway.api.http.body import validate
from gateway.api.http.exchange import new_id
from gateway.api.wire import Wire, named_event
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from gateway.core.events import Delta, Finish, Part, ToolCallPart, join_parts
from gateway.core.messages import Reasoning, Text
from gateway.core.request import Json, Request
from gateway.telemetry.report import Report

# Nothing is signed, but some clients drop a thought that has no signature.
_SIGNATURE = "unsigned"
# A block's type: the type of its deltas, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesWire(Wire):
    heartbeat = named_event("ping")

    def __init__(self, payload: Json, settings: Settings, report: Report) -> None:
        self._started = False
        self._open: str | None = None  # the type of the block that is being written
        self._index = 0  # and its place
        super().__init__(payload, settings, report)

    def read(self, payload: Json, settings: Settings) -> Request:
        body = validate(MessagesBody, payload)
        self._shows_thoughts = body.shows_thoughts
        return as_request(body, self.report.route, payload, settings)

    def whole(self, choices: list[Delta]) -> Json:
        (answer,) = choices
        assert answer.finish
        content = [_whole_block(part) for part in join_parts(self._shown(answer))]
        return self._message(content, self._usage()) | _ending(answer.finish)

    def chunk(self, delta: Delta) -> bytes:
        events = b"" if self._started else self._start()
        for part in self._shown(delta):
            events += self._write(part)
        if delta.finish:
            events += self._close()
            events += named_event("message_delta", delta=_ending(delta.finish), usage=self._usage())
        return events

    def end(self) -> bytes:
        return named_event("message_stop")

    def broken(self, error: GatewayError) -> bytes:
        return named_event("error", error=error_body(error)["error"])

    def _shown(self, delta: Delta) -> list[Part]:
        return [part for part in delta.parts if self._shows_thoughts or type(part) is not Reasoning]

    def _start(self) -> bytes:
        """Engines tell what they had cached only at the end, so `message_delta` corrects this."""
        self._started, meter = True, self.report.meter
        so_far = meter.total() if meter else self.report.usage
        usage = {"input_tokens": so_far.prompt_tokens, "output_tokens": 0}
        return named_event("message_start", message=self._message([], usage))

    def _write(self, part: Part) -> bytes:
        events, kind = b"", _type_of(part)
        if kind != self._open or (isinstance(part, ToolCallPart) and part.name is not None):
            events = self._close()
            block = _empty_block(part)
            events += named_event("content_block_start", index=self._index, content_block=block)
            self._open = kind
        return events + self._delta(*_DELTAS[kind], part.text) if part.text else events

    def _delta(self, kind: str, field: str, text: str) -> bytes:
        delta = {"type": kind, field: text}
        return named_event("content_block_delta", index=self._index, delta=delta)

    def _close(self) -> bytes:
        if self._open is None:
            return b""
        events = named_event("content_block_stop", index=self._index)
        if self._open == "thinking":
            events = self._delta("signature_delta", "signature", _SIGNATURE) + events
        self._open, self._index = None, self._index + 1
        return events

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": f"msg_{new_id()}",
            "type": "message",
            "role": "assistant",
            "model": self.report.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _usage(self) -> Json:
        usage = self.report.usage
        cached = min(usage.cached_tokens or 0, usage.prompt_tokens)
        return {
            "input_tokens": usage.prompt_tokens - cached,  # Anthropic's counts do not overlap
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _ending(finish: Finish) -> Json:
    if finish.cause == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if finish.calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if finish.cause == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
    return {"stop_reason": "end_turn", "stop_sequence": None}


def _type_of(part: Part) -> str:
    if isinstance(part, ToolCallPart):
        return "tool_use"
    return "text" if isinstance(part, Text) else "thinking"


def _empty_block(part: Part) -> Json:
    if isinstance(part, ToolCallPart):
        return {"type": "tool_use", "id": f"toolu_{new_id()}", "name": part.name, "input": {}}
    if isinstance(part, Text):
        return {"type": "text", "text": ""}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _whole_block(part: Part) -> Json:
    block = _empty_block(part)
    if isinstance(part, ToolCallPart):
        return block | {"input": _input(part.arguments)}
    if isinstance(part, Text):
        return block | {"text": part.text}
    return block | {"thinking": part.text, "signature": _SIGNATURE}


def _input(arguments: str) -> object:
    """Of a call that the limit cut, the values that are whole."""
    try:
        orjson.loads(arguments)
        return orjson.Fragment(arguments)  # as written: parsing would round large numbers
    except orjson.JSONDecodeError:
        pass
    try:
        # A number at the very end may have lost digits.
        whole_values = from_json(arguments.rstrip("0123456789+-.eE"), allow_partial=True)
        return orjson.Fragment(json.dumps(whole_values, allow_nan=False))
    except ValueError:
        return {}
