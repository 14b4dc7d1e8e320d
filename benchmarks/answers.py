"""Reads an OpenAI reply, streamed or not, into what a caller would take from it."""

from dataclasses import dataclass, field
from typing import Any

import orjson

from benchmarks.client import Failure, Reply

CUT = "silently cut"


@dataclass(slots=True)
class Answer:
    texts: dict[int, str] = field(default_factory=dict)  # by choice
    finishes: dict[int, str] = field(default_factory=dict)
    usage: tuple[int, int] | None = None  # prompt and completion tokens
    error: str | None = None  # an error's code, or CUT


def read_answer(reply: Reply) -> Answer:
    if not reply.complete:
        return Answer(error=CUT)
    answer = Answer()
    try:
        if reply.headers.get(b"content-type", b"").startswith(b"text/event-stream"):
            events = [line[5:].strip() for line in reply.body.split(b"\n") if line[:5] == b"data:"]
            done = events[-1:] == [b"[DONE]"]
            for event in events[:-1] if done else events:
                _add(answer, orjson.loads(event))
            answer.error = answer.error or (None if done else CUT)
        else:
            _add(answer, orjson.loads(reply.body))
    except (ValueError, KeyError, TypeError):
        answer.error = f"unreadable: {bytes(reply.body[:200])!r}"
    if reply.status != 200 and not answer.error:
        answer.error = f"HTTP {reply.status}"
    return answer


def _add(answer: Answer, record: Any) -> None:
    if "error" in record:
        answer.error = str(record["error"]["code"])
        return
    for choice in record["choices"]:
        index, message = choice["index"], choice.get("message") or choice.get("delta") or {}
        text = choice.get("text") or message.get("content") or ""
        answer.texts[index] = answer.texts.get(index, "") + text
        if reason := choice.get("finish_reason"):
            answer.finishes[index] = answer.finishes.get(index, "") + reason
    if usage := record.get("usage"):
        answer.usage = usage["prompt_tokens"], usage["completion_tokens"]


def expect(reply: Reply, expected: Answer) -> None:
    if (answer := read_answer(reply)) != expected:
        ending = bytes(reply.body[-300:])
        raise Failure(f"expected {expected}\ngot {answer}\nHTTP {reply.status}, ending {ending!r}")
