"""What the errors of OpenAI-compatible servers mean. Each server words them in its own way."""

import re
from typing import Any

from gateway.core.errors import BackendFault, GatewayError, nan_output, prompt_too_long
from gateway.upstream.dialects.base import (
    UNWRITABLE_NAN,
    message_of,
    positive,
    refusal,
    status_error,
)

_OVERFLOW = re.compile(
    r"context[_ ](length|size|window)|prompt is too long|exceeds the maximum number of tokens"
    r"|`inputs` (tokens|must have less than)"
)
_CONTEXT = re.compile(r"(?:context (?:length|size) (?:is|of)?|tokens >) ?\(?(\d+)")
_PROMPT = re.compile(r"(\d+) (?:input tokens|in the messages|tokens from the input)")
_ALL_TOKENS = re.compile(r"(?:resulted in|too long:) (\d+) tokens")
_LONGEST_ANSWER = re.compile(
    r"max_(?:completion_)?tokens.*?(?:at most |less than or equal to `?|valid range.*\[1, )(\d+)"
)
_NOT_TAKEN = re.compile(
    r"unsupported|not support|unrecognized|unknown (field|param|name)|not permitted|not allowed",
    re.IGNORECASE,
)
_STATUS_OF_KIND = {"rate_limit": 429, "overloaded": 429, "invalid_request": 400}


class Objection(GatewayError):
    """A 400 that another wording of the same request may avoid."""

    words = ""  # the server's own, with the field that it names
    is_not_taken = False  # it does not know a field, or that value of it
    longest_answer: int | None = None  # tokens that the model writes at most
    room: int | None = None  # tokens of the context that the prompt leaves
    overflow: GatewayError | None = None  # what the caller is told if the room is too small


def error_for(status: int, reply: Any) -> GatewayError:
    message, fields = message_of(reply)[:2000], _fields(reply)
    kind = f"{fields.get('code')} {fields.get('type')}"
    if "insufficient_quota" in kind or status == 402:
        return _operators("The backend's account has no credit left.", status)
    if status == 404 or "model_not_found" in kind:
        return _operators("The backend has no such chat model. Check backend_model.", status)
    if UNWRITABLE_NAN in message:
        return nan_output()
    if status in (400, 413, 422):
        return _refusal(status, message, f"{fields.get('param')} {kind} {message}", fields)
    return status_error(429 if status == 529 else status, message)


def error_in_stream(event: Any) -> GatewayError:
    fields = _fields(event)
    kind, code = f"{fields.get('code')} {fields.get('type')}", str(fields.get("code"))
    status = next((status for word, status in _STATUS_OF_KIND.items() if word in kind), 500)
    return error_for(int(code) if re.fullmatch(r"[45]\d\d", code) else status, event)


def _fields(reply: Any) -> dict[str, Any]:
    reply = reply[0] if isinstance(reply, list) and reply else reply  # as Gemini sends it
    error = reply.get("error", reply) if isinstance(reply, dict) else None
    return error if isinstance(error, dict) else {}


def _operators(message: str, status: int) -> BackendFault:
    """No caller can mend it, so a fallback may answer."""
    return BackendFault("backend_error", message, f"HTTP {status}")


def _refusal(status: int, message: str, words: str, fields: dict[str, Any]) -> GatewayError:
    overflows = _OVERFLOW.search(words)
    if status == 413 and not overflows:
        return status_error(status, message)
    objection = Objection("invalid_request", refusal(message).message)
    objection.words, objection.is_not_taken = words, bool(_NOT_TAKEN.search(words))
    if overflows:
        context = positive(fields.get("n_ctx")) or _number(_CONTEXT, message)
        prompt = positive(fields.get("n_prompt_tokens")) or _number(_PROMPT, message)
        objection.room = context - prompt if context and prompt else None
        tokens = prompt or _number(_ALL_TOKENS, message)
        objection.overflow = prompt_too_long(tokens or "too many", context or "the model's context")
    else:
        objection.longest_answer = _number(_LONGEST_ANSWER, message)
    return objection


def _number(pattern: re.Pattern[str], message: str) -> int | None:
    return int(found[1][:9]) if (found := pattern.search(message)) else None
