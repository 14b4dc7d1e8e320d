"""An answer's parts as output items, with the events that build them."""

import secrets
from collections.abc import Mapping

import orjson

from gateway.api.http.exchange import new_id
from gateway.api.openai.logprobs import LogprobQueue, entry
from gateway.api.openai.responses.custom_input import InputReader
from gateway.api.openai.responses.tools import Target
from gateway.api.wire import named_event
from gateway.core.events import Delta, Token, ToolCallPart
from gateway.core.large_json import as_list, encoded_items
from gateway.core.messages import Reasoning, Text
from gateway.core.request import Json

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# The stem of the events that carry an item's text.
STEMS = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}


class Output:
    def __init__(self, targets: Mapping[str, Target], stems: Mapping[str, str], streams: bool):
        self.items: list[Json] = []  # those that are finished
        self.sequence = 0
        self._targets = targets
        self._stems = stems
        self._streams = streams
        self._events: list[bytes] = []
        self._item: Json | None = None  # the one being written
        self._text: list[str] = []
        self._logprobs: list[bytes] = []  # encoded once, since four events repeat them
        self._queue = LogprobQueue()
        self._input = InputReader()

    def add(self, delta: Delta) -> None:
        self._queue.add(delta.tokens)
        for part in delta.parts:
            if isinstance(part, Text):
                self._write("message", part.text, self._queue.take(part.text))
                continue
            self._write_late_logprobs()
            if isinstance(part, Reasoning):
                self._write("reasoning", part.text)
            else:
                self._write_call(part)
        self._write_late_logprobs(all_left=delta.finish is not None)
        if delta.finish:
            if not (self.items or self._item):
                self._write("message", "", [])
            self._close("incomplete" if delta.finish.cause == "length" else "completed")

    def add_whole(self, item: Json) -> None:
        for stage in ("added", "done"):
            self.emit(f"response.output_item.{stage}", output_index=len(self.items), item=item)
        self.items.append(item)

    def emit(self, kind: str, **fields: object) -> None:
        if self._streams:
            self._events.append(named_event(kind, sequence_number=self.sequence, **fields))
            self.sequence += 1

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _write_late_logprobs(self, all_left: bool = False) -> None:
        is_open = self._item is None or self._item["type"] == "message"
        if is_open and (logprobs := self._queue.take(all_left=all_left)):
            self._write("message", "", logprobs)

    def _write_call(self, call: ToolCallPart) -> None:
        if call.name is not None:
            target = self._targets.get(call.name) or Target("function_call", call.name)
            self._open(target.item_type, call_id=f"call_{new_id()}", **_call_fields(target))
            self._input = InputReader()
        assert self._item
        kind = self._item["type"]
        text = self._input.feed(call.arguments) if kind == "custom_tool_call" else call.arguments
        if text:
            self._write(kind, text)

    def _write(self, kind: str, text: str, tokens: list[Token] | None = None) -> None:
        if self._item is None or self._item["type"] != kind:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._open(kind, content=[], **own)
            self._emit_on_item("response.content_part.added", part=self._part(""))
        self._text.append(text)
        scores = {}
        if tokens is not None:
            self._logprobs.append(encoded_items(tokens, entry))
            scores = {"logprobs": as_list(self._logprobs[-1:])}
        if kind in self._stems:
            self._emit_on_item(f"{self._stems[kind]}.delta", delta=text, **scores)

    def _open(self, kind: str, **fields: object) -> None:
        self._close("completed")
        id = f"{_ID_PREFIXES[kind]}_{secrets.token_hex(12)}"  # to know it is to have the item
        self._item = {"id": id, "type": kind, "status": "in_progress", **fields}
        self.emit("response.output_item.added", output_index=len(self.items), item=self._item)

    def _close(self, status: str) -> None:
        if (item := self._item) is None:
            return
        if item["type"] == "custom_tool_call" and (rest := self._input.rest()):
            self._write("custom_tool_call", rest)
        self._fill(item, "".join(self._text))
        item["status"] = status
        self.emit("response.output_item.done", output_index=len(self.items), item=item)
        self.items.append(item)
        self._item, self._text, self._logprobs = None, [], []

    def _fill(self, item: Json, text: str) -> None:
        kind = item["type"]
        if kind == "tool_search_call":
            item["arguments"] = _parsed(text)
            return
        done = f"{self._stems[kind]}.done"
        if kind == "function_call":
            item["arguments"] = text
            self._emit_on_item(done, name=item["name"], arguments=text)
        elif kind == "custom_tool_call":
            item["input"] = text
            self._emit_on_item(done, input=text)
        else:
            item["content"] = [part := self._part(text)]
            self._emit_on_item(done, **{n: part[n] for n in ("text", "logprobs") if n in part})
            self._emit_on_item("response.content_part.done", part=part)

    def _part(self, text: str) -> Json:
        if self._item and self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = as_list(self._logprobs)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _emit_on_item(self, kind: str, **fields: object) -> None:
        assert self._item
        if "content" in self._item:
            fields["content_index"] = 0
        self.emit(kind, item_id=self._item["id"], output_index=len(self.items), **fields)


def _call_fields(target: Target) -> Json:
    if target.item_type == "tool_search_call":
        return {"execution": "client", "arguments": {}}
    namespace = {"namespace": target.namespace} if target.namespace else {}
    text = "input" if target.item_type == "custom_tool_call" else "arguments"
    return {"name": target.name, **namespace, text: ""}


def _parsed(arguments: str) -> object:
    try:
        return orjson.loads(arguments)
    except orjson.JSONDecodeError:  # the limit cut them
        return arguments
