"""POST /v1/responses, stateless. An unstreamed reply is what a stream would end with."""

import time

import orjson

from gateway.api.http.exchange import new_id
from gateway.api.openai.common import error_body
from gateway.api.openai.logprobs import LogprobQueue
from gateway.api.openai.responses_request import as_request, read_body
from gateway.api.wire import Wire
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from gateway.core.events import Delta, ToolCallPart
from gateway.core.messages import Reasoning, Text
from gateway.core.request import Json, Request, Sampling
from gateway.telemetry.report import Report

# An item's type: the prefix of its id, and the stem of the events that carry its text.
_KINDS = {
    "reasoning": ("rs", "response.reasoning_text"),
    "message": ("msg", "response.output_text"),
    "function_call": ("fc", "response.function_call_arguments"),
}
# Clients act on these codes. To them, any other is a server_error.
_KNOWN_CODES = ("context_length_exceeded", "rate_limit_exceeded")


class ResponsesWire(Wire):
    def __init__(self, payload: Json, settings: Settings, report: Report) -> None:
        self._repeated: Json = {}  # the fields of the request that the response repeats
        super().__init__(payload, settings, report)
        self._id, self._created = f"resp_{new_id()}", int(time.time())
        self._status = "in_progress"
        self._output: list[Json] = []
        self._item: Json | None = None  # the one being written
        self._text: list[str] = []
        self._logprobs: list[Json] = []
        self._events: list[bytes] = []
        self._sequence = 0
        self._queue = LogprobQueue()

    def read(self, payload: Json, settings: Settings) -> Request:
        body = read_body(payload)
        request = as_request(body, self.report.route, payload, settings)
        self._repeated = {
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "tools": [{"strict": None, "parameters": None} | one for one in body.tools or ()],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": {"format": (payload.get("text") or {}).get("format") or {"type": "text"}},
            "metadata": body.metadata or {},
        }
        return request

    def whole(self, choices: list[Delta]) -> Json:
        self._add(choices[0])
        return self._response()

    def chunk(self, delta: Delta) -> bytes:
        self._begin()
        self._add(delta)
        return self._take_events()

    def end(self) -> bytes:
        self._emit(f"response.{self._status}", response=self._response())
        return self._take_events()

    def broken(self, error: GatewayError) -> bytes:
        self._begin()
        self._status = "failed"
        code = error.code if error.code in _KNOWN_CODES else "server_error"
        response = self._response() | {"error": {"code": code, "message": error.message}}
        # The `error` beside the response is what makes OpenAI's SDK raise.
        self._emit("response.failed", response=response, **error_body(error))
        return self._take_events()

    def _begin(self) -> None:
        if not self._sequence:
            for kind in ("response.created", "response.in_progress"):
                self._emit(kind, response=self._response())

    def _add(self, delta: Delta) -> None:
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
            if not (self._output or self._item):
                self._write("message", "", [])
            self._status = "incomplete" if delta.finish.cause == "length" else "completed"
            self._close(self._status)

    def _write_late_logprobs(self, all_left: bool = False) -> None:
        is_open = self._item is None or self._item["type"] == "message"
        if is_open and (logprobs := self._queue.take(all_left=all_left)):
            self._write("message", "", logprobs)

    def _write_call(self, call: ToolCallPart) -> None:
        if call.name is not None:
            self._open("function_call", call_id=f"call_{new_id()}", name=call.name, arguments="")
        if call.arguments:
            self._write("function_call", call.arguments)

    def _write(self, kind: str, text: str, logprobs: list[Json] | None = None) -> None:
        if self._item is None or self._item["type"] != kind:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._open(kind, content=[], **own)
            self._emit_on_item("response.content_part.added", part=self._part(""))
        self._text.append(text)
        self._logprobs += logprobs or ()
        scores = {} if logprobs is None else {"logprobs": logprobs}
        self._emit_on_item(f"{_KINDS[kind][1]}.delta", delta=text, **scores)

    def _open(self, kind: str, **fields: object) -> None:
        self._close("completed")
        id = f"{_KINDS[kind][0]}_{new_id()}"
        self._item = {"id": id, "type": kind, "status": "in_progress", **fields}
        self._emit("response.output_item.added", output_index=len(self._output), item=self._item)

    def _close(self, status: str) -> None:
        if (item := self._item) is None:
            return
        text, done = "".join(self._text), f"{_KINDS[item['type']][1]}.done"
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit_on_item(done, name=item["name"], arguments=text)
        else:
            item["content"] = [part := self._part(text)]
            self._emit_on_item(done, **{n: part[n] for n in ("text", "logprobs") if n in part})
            self._emit_on_item("response.content_part.done", part=part)
        item["status"] = status
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item, self._text, self._logprobs = None, [], []

    def _part(self, text: str) -> Json:
        if self._item and self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _emit_on_item(self, kind: str, **fields: object) -> None:
        assert self._item
        if "content" in self._item:
            fields["content_index"] = 0
        self._emit(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        if self.request.stream:
            data = orjson.dumps({"type": kind, "sequence_number": self._sequence, **fields})
            self._events.append(b"event: %s\ndata: %s\n\n" % (kind.encode(), data))
            self._sequence += 1

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _response(self) -> Json:
        sampling = self.report.sampling or Sampling()
        cut = self._status == "incomplete"
        response = {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "model": self.report.model,
            "output": self._output,
            **self._repeated,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
        }
        return (
            response | {"usage": self._usage()} if cut or self._status == "completed" else response
        )

    def _usage(self) -> Json:
        usage = self.report.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens or 0,
                "cache_write_tokens": 0,
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
