"""A trace as JSON, which `gateway explain` and the playground both show. It holds no address."""

from collections.abc import Iterator
from itertools import groupby

from gateway.core.events import Token
from gateway.core.request import Json
from gateway.core.trace import AttemptRecord, CallRecord, Trace
from gateway.telemetry.report import Report

# A piece of a token's text, and what became of it: "kept", or one of the removals.
Fragment = list[str]

_REMOVALS = {
    "trimmed": "Trimmed {} at a stop sequence.",
    "stripped": "Stripped {}, which is a special token or a marker.",
    "parsed": "Read {} as reasoning or a tool call.",
    "nan": "Refused {}, whose logprob is NaN.",
    "unread": "Dropped {}, which came after the answer had ended.",
    "unfinished": "Dropped part of a character, such as an emoji: the answer ended inside it.",
}
_QUOTED_CHARACTERS = 80


def explanation(trace: Trace, report: Report) -> Json:
    """With no prompts, the request was refused before it had any."""
    attempts = [_attempt(attempt) for attempt in trace.attempts]
    return {
        "model": report.model,
        "prompts": trace.prompts,
        "cache_key": trace.cache_key,
        "calls": [_call(call) for call in trace.calls],
        "attempts": attempts,
        "notes": [*_request_notes(trace, report), *_attempt_notes(attempts)],
    }


def _call(call: CallRecord) -> Json:
    return {
        "attempt": call.attempt and call.attempt.number,
        "path": call.path,
        "payload": call.payload,
        "tokens": call.tokens,
        "end": call.end,
        "error": call.error,
    }


def _attempt(attempt: AttemptRecord) -> Json:
    fragments = _fragments(attempt)
    return {
        "number": attempt.number,
        "choice": attempt.choice,
        "tokens": [
            {"id": token.id, "text": token.text, "logprob": token.logprob, "parts": own}
            for token, own in zip(attempt.tokens, fragments, strict=True)
        ],
        "cleaned": "".join(text for own in fragments for text, fate in own if fate == "kept"),
        "end": attempt.end,
        "rejected": attempt.breach,
    }


def _fragments(attempt: AttemptRecord) -> list[list[Fragment]]:
    by_token, count = [], 0
    for token in attempt.tokens:
        if count < attempt.tokens_read or (count == attempt.tokens_read and not token.span):
            parsed = attempt.parsed and token.text not in attempt.end_markers
            by_token.append(_split(token, "parsed" if parsed else "stripped"))
        else:
            spoiled = token.logprob is None and not attempt.end
            by_token.append([[token.text, "nan" if spoiled else "unread"]])
        count += token.span
    if attempt.end in ("length", "eos"):
        _mark_unfinished(attempt.tokens, by_token)
    if attempt.stop:
        _mark_stop([fragment for own in by_token for fragment in own], attempt.stop)
    return by_token


def _split(token: Token, removal: str) -> list[Fragment]:
    text, kept = token.text, token.visible_text
    if token.shown is None or not kept:
        return [[text, "kept" if token.shown is None else removal]]
    fragments = []
    for piece in [kept] if kept in text else kept:  # a long token can be cut in several places
        before, _, text = text.partition(piece)
        fragments += [[before, removal], [piece, "kept"]]
    fragments.append([text, removal])
    return [fragment for fragment in fragments if fragment[0]]


def _mark_unfinished(tokens: list[Token], by_token: list[list[Fragment]]) -> None:
    """An ordinary token has no text only if it leaves its character to a later one."""
    for token, own in zip(reversed(tokens), reversed(by_token), strict=True):
        if token.special or own[0][1] == "unread":
            continue
        if token.text:
            return
        own[0][1] = "unfinished"


def _mark_stop(fragments: list[Fragment], stop: str) -> None:
    """What was removed last, back to where the stop begins, went because of that stop."""
    tail = ""
    for fragment in reversed(fragments):
        if fragment[1] == "kept" or stop in tail:
            return
        if fragment[1] != "unread":
            tail, fragment[1] = fragment[0] + tail, "trimmed"


def _request_notes(trace: Trace, report: Report) -> Iterator[str]:
    if ignored := report.ignored + report.calls.ignored:
        yield f"Ignored {', '.join(ignored)}: no effect on this backend or route."
    yield from dict.fromkeys(trace.notes)  # a fallback repeats them
    for number, call in enumerate(trace.calls, 1):
        if call.error:
            again = any(later.attempt is call.attempt for later in trace.calls[number:])
            yield f"Call {number} failed{' and was retried' * again}: {call.error}"
    if report.fell_back:
        yield f"Fell back to the model {report.model}, whose answers are not cached."


def _attempt_notes(attempts: list[Json]) -> Iterator[str]:
    for attempt in attempts:
        label = f"Attempt {attempt['number']}: " * (len(attempts) > 1)
        fragments = [fragment for token in attempt["tokens"] for fragment in token["parts"]]
        for fate, run in groupby(fragments, lambda fragment: fragment[1]):
            if fate != "kept":
                yield label + _REMOVALS[fate].format(_quoted("".join(text for text, _ in run)))
        if attempt["rejected"]:
            later = attempts[attempt["number"] :]
            again = any(one["choice"] == attempt["choice"] for one in later)
            outcome = "Rejected and retried" if again else "Rejected"
            yield f"{label}{outcome}, as it does not fit {attempt['rejected'].rstrip('.')}."


def _quoted(text: str) -> str:
    if len(text) > _QUOTED_CHARACTERS:
        return f"{text[:_QUOTED_CHARACTERS]!r}…"
    return repr(text) if text else "a token with no text"
