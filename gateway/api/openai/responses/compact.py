"""POST /v1/responses/compact: the model sums a conversation up, and the client holds the result."""

from msgspec.structs import replace

from gateway.api.http.exchange import new_id
from gateway.api.openai.messages import text_of
from gateway.api.openai.responses.items import packed_summary
from gateway.api.openai.responses.wire import ResponsesWire, usage_of
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError, invalid
from gateway.core.events import Delta
from gateway.core.messages import Message, Text
from gateway.core.request import Chat, Json, Request

_ASK = (
    "Summarize this conversation for someone who must carry it on without reading it. Give the "
    "goal, what was decided, what was done and found, and what is left to do. Keep names, paths "
    "and figures exact. Write only the summary."
)
_NOT_FOR_A_SUMMARY = ("stream", "tools", "tool_choice", "text", "stop")


class CompactWire(ResponsesWire):
    def read(self, payload: Json, settings: Settings) -> Request:
        if not payload.get("model"):
            raise invalid("model", "model: Field required.")
        used = {name: one for name, one in payload.items() if name not in _NOT_FOR_A_SUMMARY}
        request = super().read(used | {"store": False}, settings)
        assert isinstance(request.input, Chat)
        chat = replace(
            request.input, messages=[*request.input.messages, Message("user", [Text(_ASK)])]
        )
        unused = [name for name in _NOT_FOR_A_SUMMARY if payload.get(name)]
        ignored = (*request.ignored, *unused)
        return replace(request, payload=payload, input=chat, tools=None, ignored=ignored)

    def whole(self, choices: list[Delta]) -> Json:
        (answer,) = choices
        if not answer.text or (answer.finish and answer.finish.cause == "length"):
            message = "There was no room for a whole summary. Compact sooner, or raise the limit."
            raise GatewayError("context_length_exceeded", message)
        said = [one for one in self._body.items if one.get("role") not in (None, "assistant")]
        summary = {"id": f"cmp_{new_id()}", "type": "compaction"}
        summary["encrypted_content"] = packed_summary(answer.text)
        return {
            "id": self._id,
            "object": "response.compaction",
            "created_at": self._created,
            "output": [*[_message(one) for one in said if "content" in one], summary],
            "usage": usage_of(self.report.usage),
        }


def _message(item: Json) -> Json:
    return {
        "id": f"msg_{new_id()}",
        "type": "message",
        "status": "completed",
        "role": item["role"],
        "content": [{"type": "input_text", "text": text_of(item["content"], "input")}],
    }
