"""A trace as JSON, which `gateway explain` and the playground both show. It holds no address."""

from collections.abc import Iterator
from itertools import groupby

from gateway.core.events import Token
from gateway.core.request import GREEDY_BELOW, Chat, Json, RawPrompt
from gateway.raw.model.guard import unmark
from gateway.raw.output.pending import visible_text
from gateway.pipeline.assembly import key_of
from gateway.pipeline.job import Job
from gateway.core.trace import Attempt, Sent, Trace
from gateway.telemetry import Report

# A piece of a token's text, and what became of it: kept, trimmed, stripped, parsed, nan or unread.
Part = list[str]

_REMOVALS = {
    "trimmed": "Trimmed {} at a stop sequence.",
    "stripped": "Stripped {}, which is a special token or a marker.",
    "parsed": "Read {} as reasoning or a tool call.",
    "nan": "Refused {}, whose logprob is NaN.",
    "unread": "Dropped {}, which came after the answer had ended.",
}
_QUOTED_CHARACTERS = 80


def explanation(trace: Trace, report: Report) -> Json:
    """With no job, the request was refused before it had a prompt."""
    jobs = trace.jobs
    attempts = [_attempt(attempt) for attempt in trace.attempts]
    return {
        "model": report.model,
        "prompts": [_prompt(jobs[-1], prompt) for prompt in jobs[-1].prompts] if jobs else [],
        "cache_key": key_of(jobs[0]) if jobs and not report.fell_back else None,
        "calls": [_call(sent) for sent in trace.calls],
        "attempts": attempts,
        "notes": list(_notes(trace, report, attempts)),
    }


def _prompt(job: Job, prompt: RawPrompt) -> RawPrompt:
    marked = job.profile.sends_ids and isinstance(job.request.input, Chat)
    return unmark(prompt) if marked and isinstance(prompt, str) else prompt


def _call(sent: Sent) -> Json:
    return {
        "attempt": sent.attempt and sent.attempt.number,
        "path": sent.path,
        "payload": sent.payload,
        "tokens": sent.tokens,
        "end": sent.end,
        "error": sent.error and sent.error.message,
    }


def _attempt(attempt: Attempt) -> Json:
    parts = _parts(attempt)
    return {
        "number": attempt.number,
        "choice": attempt.choice,
        "tokens": [
            {"id": token.id, "text": token.text, "logprob": token.logprob, "parts": own}
            for token, own in zip(attempt.tokens, parts, strict=True)
        ],
        "cleaned": "".join(text for own in parts for text, fate in own if fate == "kept"),
        "end": attempt.cleaner.cause,
        "rejected": attempt.breach,
    }


def _parts(attempt: Attempt) -> list[list[Part]]:
    """The cleaner counts the tokens that it read, and marks what it left of each."""
    cleaner, splitter = attempt.cleaner, attempt.splitter
    parsed = splitter is not None and (splitter.reasoned or splitter.calls > 0)
    by_token, count = [], 0
    for token in attempt.tokens:
        if count < cleaner.count or (count == cleaner.count and not token.span):
            ends = token.text in attempt.job.profile.markers.ends
            by_token.append(_split(token, "parsed" if parsed and not ends else "stripped"))
        else:
            spoiled = token.logprob is None and not cleaner.cause
            by_token.append([[token.text, "nan" if spoiled else "unread"]])
        count += token.span
    if cleaner.trimmed:
        _mark_stop([part for parts in by_token for part in parts], attempt.job.request.stops)
    return by_token


def _split(token: Token, removal: str) -> list[Part]:
    text, kept = token.text, visible_text(token)
    if token.shown is None or not kept:
        return [[text, "kept" if token.shown is None else removal]]
    parts = []
    for piece in [kept] if kept in text else kept:  # a long token can be cut in several places
        before, _, text = text.partition(piece)
        parts += [[before, removal], [piece, "kept"]]
    parts.append([text, removal])
    return [part for part in parts if part[0]]


def _mark_stop(parts: list[Part], stops: tuple[str, ...]) -> None:
    """What was removed last, back to where a stop begins, went because of that stop."""
    tail = ""
    for part in reversed(parts):
        if part[1] == "kept" or any(stop in tail for stop in stops):
            return
        if part[1] != "unread":
            tail, part[1] = part[0] + tail, "trimmed"


def _notes(trace: Trace, report: Report, attempts: list[Json]) -> Iterator[str]:
    if report.ignored:
        yield f"Ignored {', '.join(report.ignored)}: no effect on this backend or route."
    if any(0 < job.sampling.temperature < GREEDY_BELOW for job in trace.jobs):
        yield f"Decoded greedily, because the temperature is below {GREEDY_BELOW}."
    if any(map(_guarded, trace.jobs)):
        yield "A message spells a special token. The model gets that spelling as plain text."
    for number, sent in enumerate(trace.calls, 1):
        if sent.error:
            again = any(later.attempt is sent.attempt for later in trace.calls[number:])
            yield f"Call {number} failed{' and was retried' * again}: {sent.error.message}"
    if report.fell_back:
        yield f"Fell back to the model {report.model}, whose answers are not cached."
    for attempt in attempts:
        label = f"Attempt {attempt['number']}: " * (len(attempts) > 1)
        parts = [part for token in attempt["tokens"] for part in token["parts"]]
        for fate, run in groupby(parts, lambda part: part[1]):
            if fate != "kept":
                yield label + _REMOVALS[fate].format(_quoted("".join(text for text, _ in run)))
        if attempt["rejected"]:
            later = attempts[attempt["number"] :]
            again = any(one["choice"] == attempt["choice"] for one in later)
            outcome = "Rejected and retried" if again else "Rejected"
            yield f"{label}{outcome}, as it does not fit {attempt['rejected'].rstrip('.')}."


def _guarded(job: Job) -> bool:
    chat, profile = job.request.input, job.profile
    for message in chat.messages if isinstance(chat, Chat) else ():
        guard = profile.assistant_guard if message["role"] == "assistant" else profile.guard
        if guard.protect(message["content"]) != message["content"]:
            return True
    return False


def _quoted(text: str) -> str:
    if len(text) > _QUOTED_CHARACTERS:
        return f"{text[:_QUOTED_CHARACTERS]!r}…"
    return repr(text) if text else "a token with no text"
