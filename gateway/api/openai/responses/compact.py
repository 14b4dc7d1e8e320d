"""Compaction: the model sums a conversation up, and the client holds the result."""

from msgspec.structs import replace

from gateway.api.http.exchange import new_id
from gateway.api.openai.messages import content_of
from gateway.api.openai.responses.items import packed_summary
from gateway.api.openai.responses.shortening import longest_allowed, shortened
from gateway.api.openai.responses.wire import ResponsesWire, usage_of
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError, invalid
from gateway.core.events import Delta
from gateway.core.messages import Image, Message, Text
from gateway.core.request import Chat, Json, Request
from gateway.telemetry.report import Report

_ASK = (
    "Summarize this conversation for someone who must carry it on without reading it. Give the "
    "goal, what was decided, what was done and found, and what is left to do. Keep names, paths "
    "and figures exact. Write only the summary."
)
_NOT_FOR_A_SUMMARY = ("tools", "tool_choice", "text", "stop")


def ends_in_trigger(payload: Json) -> bool:
    items = payload.get("input")
    last = items[-1] if items and isinstance(items, list) else None
    return isinstance(last, dict) and last.get("type") == "compaction_trigger"


class CompactWire(ResponsesWire):
    """POST /v1/responses/compact."""

    def read(self, payload: Json, settings: Settings) -> Request:
        if not payload.get("model"):
            raise invalid("model", "model: Field required.")
        unused = (*_NOT_FOR_A_SUMMARY, "stream")
        return _for_a_summary(super().read(_without(unused, payload), settings), payload, unused)

    def whole(self, choices: list[Delta]) -> Json:
        summary = _compaction(choices[0].text, choices[0])
        said = [one for one in self._body.items if one.get("role") not in (None, "assistant")]
        return {
            "id": self._id,
            "object": "response.compaction",
            "created_at": self._created,
            "output": [*[_message(one) for one in said if "content" in one], summary],
            "usage": usage_of(self.report.usage),
        }


class TriggeredWire(ResponsesWire):
    """A response whose input ends in a `compaction_trigger`. Its only output is the compaction."""

    def __init__(self, payload: Json, settings: Settings, report: Report) -> None:
        self.longest_result: int | None = None  # in characters, once results have been cut
        self._excess = 0
        self._summary: list[str] = []
        super().__init__(payload, settings, report)

    def read(self, payload: Json, settings: Settings) -> Request:
        used = _without(_NOT_FOR_A_SUMMARY, payload)
        if ends_in_trigger(used):  # it is gone when references are resolved
            used["input"] = used["input"][:-1]
        self._uncut = _for_a_summary(super().read(used, settings), payload, _NOT_FOR_A_SUMMARY)
        return self._cut() if self._excess else self._uncut

    def shorten(self, characters: int) -> None:
        self._excess += characters
        self.request = self._cut()

    def _cut(self) -> Request:
        chat = self._uncut.input
        assert isinstance(chat, Chat)
        self.longest_result = longest_allowed(chat.messages, self._excess)
        messages = shortened(chat.messages, self.longest_result)
        return replace(self._uncut, input=replace(chat, messages=messages))

    def _add(self, delta: Delta) -> None:
        self._summary.append(delta.text)
        if delta.finish:
            self._output.add_whole(_compaction("".join(self._summary), delta))
            self._status = "completed"


def _without(names: tuple[str, ...], payload: Json) -> Json:
    return {name: one for name, one in payload.items() if name not in names} | {"store": False}


def _for_a_summary(request: Request, payload: Json, unused: tuple[str, ...]) -> Request:
    chat = request.input
    assert isinstance(chat, Chat)
    chat = replace(chat, messages=[*chat.messages, Message("user", [Text(_ASK)])])
    ignored = (*request.ignored, *filter(payload.get, unused))
    return replace(request, payload=payload, input=chat, tools=None, format=None, ignored=ignored)


def _compaction(summary: str, last: Delta) -> Json:
    if not summary or (last.finish and last.finish.cause == "length"):
        message = "There was no room for a whole summary. Compact sooner, or raise the limit."
        raise GatewayError("context_length_exceeded", message)
    item = {"id": f"cmp_{new_id()}", "type": "compaction"}
    return item | {"encrypted_content": packed_summary(summary)}


def _message(item: Json) -> Json:
    return {
        "id": f"msg_{new_id()}",
        "type": "message",
        "status": "completed",
        "role": item["role"],
        "content": [*map(_part, content_of(item["content"], "input", item["role"]))],
    }


def _part(part: Text | Image) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    return {"type": "input_image", "image_url": part.url, "detail": "auto"}
