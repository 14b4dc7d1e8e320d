"""One view of a reply, streamed or not. Reading a reply checks the rules that all must keep."""

import json
from dataclasses import dataclass, field

from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.shared_data import check_openai_schema

_SHAPES = {
    (True, False): ("chat.completion", "CreateChatCompletionResponse", ChatCompletion),
    (True, True): (
        "chat.completion.chunk",
        "CreateChatCompletionStreamResponse",
        ChatCompletionChunk,
    ),
    (False, False): ("text_completion", "CreateCompletionResponse", Completion),
    (False, True): ("text_completion", "CompletionChunk", None),
}


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def checked_error(body):
    error = body["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["message"] and error["type"] and error["code"]
    assert "Traceback" not in error["message"] and "127.0.0.1" not in error["message"]
    check_openai_schema("ErrorResponse", body)
    return error


def error_of(reply):
    """The status and code of an error reply, once its shape is checked."""
    assert reply.headers["x-request-id"]
    assert reply.status_code >= 400, reply.text
    return reply.status_code, checked_error(strict_json(reply.text))["code"]


@dataclass
class Choice:
    text: str = ""
    finish: str | None = None
    logprobs: list = field(default_factory=list)  # as chat's entries, on both routes


class Answer:
    def __init__(self, reply, request, lines=None):
        self.status = reply.status_code
        self.headers = reply.headers
        self.records = []
        self.comments = 0
        self.error = self.usage = None
        self._chat = reply.request.url.path.endswith("/chat/completions")
        self._choices = {}
        self._request = request
        assert self.headers["x-request-id"]
        if self.status != 200:
            self.error = checked_error(strict_json(reply.read()))
        elif request.get("stream"):
            assert self.headers["content-type"].startswith("text/event-stream")
            self._read_stream(reply.text.split("\n") if lines is None else lines)
        else:
            assert self.headers["content-type"].startswith("application/json")
            self._add(strict_json(reply.content), streamed=False)
            assert self.usage

    def __repr__(self):
        return f"Answer({self.status}, {self.error or ''}, {self._choices})"[:1000]

    @property
    def choices(self):
        assert self.error is None, self
        assert sorted(self._choices) == list(range(len(self._choices)))
        return [self._choices[index] for index in sorted(self._choices)]

    @property
    def choice(self):
        (only,) = self.choices
        return only

    @property
    def text(self):
        return self.choice.text

    @property
    def outcome(self):
        return self.choice.text, self.choice.finish

    @property
    def failure(self):
        """The status and the error's code. The status is 200 if a stream had begun."""
        assert self.error, self
        return self.status, self.error["code"]

    @property
    def text_so_far(self):
        return "".join(choice.text for choice in self._choices.values())

    @property
    def counts(self):
        return self.usage["prompt_tokens"], self.usage["completion_tokens"]

    @property
    def cache(self):
        return self.headers["x-cache"]

    def blames(self, name):
        return name in (self.error["param"] or "") or name in self.error["message"].lower()

    def _read_stream(self, lines):
        lines = [line for line in lines if line]
        self.comments = sum(line.startswith(":") for line in lines)
        *events, last = [line.removeprefix("data: ") for line in lines if not line.startswith(":")]
        for event in events:
            assert self.usage is None, "usage comes last"
            self._add(strict_json(event), streamed=True)
        assert len({(record["id"], record["created"]) for record in self.records}) <= 1
        if last != "[DONE]":
            self.error = checked_error(strict_json(last))
            return
        assert self._choices and all(choice.finish for choice in self._choices.values())
        if (self._request.get("stream_options") or {}).get("include_usage"):
            assert self.usage and self.records[-1]["choices"] == []
            assert all(record["usage"] is None for record in self.records[:-1])
        else:
            assert all(record["choices"] and not record.get("usage") for record in self.records)

    def _add(self, record, streamed):
        kind, schema, sdk_type = _SHAPES[self._chat, streamed]
        assert record["object"] == kind and record["id"] and record["model"]
        check_openai_schema(schema, record)
        if sdk_type:
            sdk_type.model_validate(record, strict=True)
        self.records.append(record)
        if usage := record.get("usage"):
            assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
            self.usage = usage
        for part in record["choices"]:
            first = part["index"] not in self._choices
            choice = self._choices.setdefault(part["index"], Choice())
            assert choice.finish is None, "nothing follows a choice's finish reason"
            choice.finish = part["finish_reason"]
            assert choice.finish in ("stop", "length") or (streamed and choice.finish is None)
            if self._chat:
                message = part["delta" if streamed else "message"]
                assert part["index"] < len(self._choices), "choices open in order"
                assert message.get("role") == ("assistant" if first else None)
                choice.text += message.get("content") or ""
                choice.logprobs += (part.get("logprobs") or {}).get("content") or []
            else:
                choice.text += part["text"]
                choice.logprobs += _entries(part["logprobs"]) if part["logprobs"] else []


def _entries(lists):
    tops = lists["top_logprobs"] or [None] * len(lists["tokens"])
    rows = zip(lists["tokens"], lists["token_logprobs"], lists["text_offset"], tops, strict=True)
    return [
        {
            "token": token,
            "logprob": logprob,
            "offset": offset,
            "top_logprobs": [{"token": t, "logprob": p} for t, p in (top or {}).items()],
        }
        for token, logprob, offset, top in rows
    ]
