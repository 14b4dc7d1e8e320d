"""POST /v1/responses. An unstreamed reply is what a stream would end with."""

import time
from collections.abc import Mapping
from typing import ClassVar

from gateway.api.http.exchange import new_id
from gateway.api.openai.common import error_body
from gateway.api.openai.responses import codex, references
from gateway.api.openai.responses.output import STEMS, Output
from gateway.api.openai.responses.repeated import repeated_fields
from gateway.api.openai.responses.request import as_request, read_body
from gateway.api.wire import Wire
from gateway.cache.items import KeptItems
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from gateway.core.events import Delta
from gateway.core.request import Json, Request, Sampling
from gateway.core.usage import Usage
from gateway.resources.threads import in_thread
from gateway.telemetry.report import Report

# Clients act on these codes. To them, any other is a server_error.
_KNOWN_CODES = ("context_length_exceeded", "rate_limit_exceeded")


class ResponsesWire(Wire):
    keeps_items = True
    stems: ClassVar[Mapping[str, str]] = STEMS
    full_at: int | None = None  # for Codex: the tokens from which it is told to compact

    def __init__(self, payload: Json, settings: Settings, report: Report) -> None:
        super().__init__(payload, settings, report)
        self._id, self._created = f"resp_{new_id()}", int(time.time())
        self._status = "in_progress"
        self._keeper: KeptItems | None = None  # None unless the output is to be kept

    def read(self, payload: Json, settings: Settings) -> Request:
        body = read_body(payload)
        self._payload, self._body = payload, body
        self._named = references.named_items(body.items)
        request, toolbox = as_request(body, self.report.route, payload, settings)
        self._repeated = repeated_fields(body, request, toolbox)
        self._output = Output(toolbox.targets, self.stems, request.stream)
        return request

    async def recall(self, items: KeptItems, settings: Settings) -> int:
        if items.writable and self._body.store is not False:
            self._keeper = items
        if not self._named:
            return 0
        found = await references.fetch(self._named, items, settings.max_body_bytes)
        self.request = await in_thread(self._read_with, found, settings)
        return sum(map(len, found.values()))

    def _read_with(self, found: dict[int, bytes], settings: Settings) -> Request:
        whole_items = references.resolved(self._body.items, found)
        return self.read(self._payload | {"input": whole_items}, settings)

    async def keep(self) -> None:
        if self._keeper:
            items = self._output.items
            await self._keeper.write({one["id"]: references.stored_form(one) for one in items})

    def whole(self, choices: list[Delta]) -> Json:
        self._add(choices[0])
        return self._response()

    def chunk(self, delta: Delta) -> bytes:
        self._begin()
        self._add(delta)
        return self._output.take_events()

    def end(self) -> bytes:
        self._output.emit(f"response.{self._status}", response=self._response())
        return self._output.take_events()

    def broken(self, error: GatewayError) -> bytes:
        self._begin()
        self._status, self._keeper = "failed", None
        code = error.code if error.code in _KNOWN_CODES else "server_error"
        response = self._response() | {"error": {"code": code, "message": error.message}}
        # The `error` beside the response is what makes OpenAI's SDK raise.
        self._output.emit("response.failed", response=response, **error_body(error))
        return self._output.take_events()

    def _begin(self) -> None:
        if not self._output.sequence:
            for kind in ("response.created", "response.in_progress"):
                self._output.emit(kind, response=self._response())

    def _add(self, delta: Delta) -> None:
        self._output.add(delta)
        if delta.finish:
            self._status = "incomplete" if delta.finish.cause == "length" else "completed"

    def _response(self) -> Json:
        sampling = self.report.sampling or Sampling()
        cut, completed = self._status == "incomplete", self._status == "completed"
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "completed_at": int(time.time()) if completed else None,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "model": self.report.model,
            "output": self._output.items,
            **self._repeated,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "store": self._keeper is not None,
            # Open Responses requires the field from the start, and OpenAI's schema has no null.
            "usage": usage_of(Usage()) if self._status == "in_progress" else self._usage(),
        }

    def _usage(self) -> Json:
        usage = self.report.usage
        is_full = self.full_at is not None and usage.total_tokens >= self.full_at
        return usage_of(usage) | {"total_tokens": codex.FULL} if is_full else usage_of(usage)


class OpenResponsesWire(ResponsesWire):
    """Open Responses' side of the two points on which no reply fits both specifications."""

    stems: ClassVar[Mapping[str, str]] = STEMS | {"reasoning": "response.reasoning"}

    def read(self, payload: Json, settings: Settings) -> Request:
        request = super().read(payload, settings)
        if "schema" in (format := self._repeated["text"]["format"]):
            format["schema"] = None
        return request


def usage_of(usage: Usage) -> Json:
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
