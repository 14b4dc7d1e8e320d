"""Rewords a call that a server has refused for a field. No route says which fields one takes."""

import re

from gateway.core.calls import Calls
from gateway.core.errors import GatewayError, invalid
from gateway.core.garbage import detached
from gateway.core.request import Json
from gateway.hosted.fields import SAMPLING
from gateway.upstream.dialects.openai_errors import Objection

_LEAST_ROOM = 1024  # tokens; with fewer, the client had better shorten its history
_NEWER_LIMIT = "max_completion_tokens"  # older servers would ignore it in silence
# The answer is the same without these: the gateway keeps to one call, and can estimate usage.
_SPARE = ("stream_options", "parallel_tool_calls")
# It differs without these, but is still right. The caller is told.
_HINTS = (*SAMPLING, "reasoning_effort", "chat_template_kwargs")
_MOST_REMEMBERED = 64


class Habits:
    """What one model's server has refused, so that later calls need not find it out again."""

    def __init__(self, may_lower_limit: bool) -> None:
        self._may_lower_limit = may_lower_limit
        self._wants_newer_limit = False
        self._longest_answer: int | None = None
        # With its value, which may be all that was wrong. So one caller cannot take another's away.
        self._refused: list[tuple[str, object]] = []

    def fit(self, body: Json, calls: Calls) -> Json:
        """The body as the server is known to take it. `calls` is told what the caller loses."""
        body = dict(body)
        for name, value in self._refused:
            if name in body and body[name] == value:
                del body[name]
                if name in _HINTS and name not in calls.ignored:
                    calls.ignored += (name,)
        if self._longest_answer and body.get("max_tokens", 0) > self._longest_answer:
            body = _lowered(body, self._longest_answer, calls)
        if self._wants_newer_limit and "max_tokens" in body:
            body[_NEWER_LIMIT] = body.pop("max_tokens")
        return body

    def amend(self, body: Json, objection: Objection, calls: Calls) -> Json:
        """Another try at a body that `fit` was given. Raises if none could do better."""
        limit, room = body.get("max_tokens", 0), objection.room or 0
        if objection.overflow:
            if self._may_lower_limit and limit > room >= _LEAST_ROOM:
                return _lowered(body, room, calls)
            raise detached(objection.overflow)
        before = self.fit(body, calls)
        self._learn(before, objection)
        if self.fit(body, calls) != before:
            return body
        return _loosened(body, objection)

    def _learn(self, sent: Json, objection: Objection) -> None:
        if objection.longest_answer and self._may_lower_limit:
            self._longest_answer = objection.longest_answer
        elif objection.is_not_taken and "max_tokens" in sent and _NEWER_LIMIT in objection.words:
            self._wants_newer_limit = True
        elif objection.is_not_taken:
            named = set(re.findall(r"\w+", objection.words)).intersection(sent)
            self._refused += [(name, sent[name]) for name in (*_SPARE, *_HINTS) if name in named]
            del self._refused[:-_MOST_REMEMBERED]


def _lowered(body: Json, limit: int, calls: Calls) -> Json:
    calls.adjusted = (f"max_tokens={limit}",)
    return body | {"max_tokens": limit}


def _loosened(body: Json, objection: Objection) -> Json:
    """A strict schema may hold only some keywords. The gateway checks the answer all the same."""
    format = body.get("response_format", {})
    if format.get("json_schema", {}).get("strict") and "response_format" in objection.words:
        loose = format | {"json_schema": format["json_schema"] | {"strict": False}}
        return body | {"response_format": loose}
    raise plain(objection)


def plain(objection: Objection) -> GatewayError:
    """What the caller is told."""
    return detached(objection.overflow) if objection.overflow else invalid(None, objection.message)
