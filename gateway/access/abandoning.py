"""Counts the tokens of an unstreamed call whose client leaves. Its backend never tells them."""

from time import monotonic

from gateway.telemetry.report import Report

_FIRST_GUESS = 50  # tokens a second, until the model has finished an answer
_TELLING_TOKENS = 16  # a shorter answer's time is mostly its prompt's
_SMOOTHING = 0.2
_SAMPLED = 7  # one answer in so many
_WATCHED_FOR_EACH, _MOST_WATCHED = 32, 1024  # requests


class Abandoning:
    """It estimates them, and has the key's next calls streamed, so that those can be counted."""

    def __init__(self) -> None:
        self._paces: dict[str, float] = {}  # each model's tokens a second
        self._to_watch: dict[str, int] = {}  # how many of each key's next requests
        self._answers = 0

    def watches(self, key_name: str) -> bool:
        """Asked once for each unstreamed request."""
        if left := self._to_watch.get(key_name):
            self._to_watch[key_name] = left - 1
        return bool(left)

    def note_answer(self, report: Report) -> None:
        self._answers += 1
        if report.model in self._paces and self._answers % _SAMPLED:
            return
        notes, tokens = report.calls.notes, report.usage.completion_tokens
        if tokens >= _TELLING_TOKENS and len(notes) == 1:
            pace = tokens / max(0.001, (notes[0].ended or monotonic()) - notes[0].started)
            usual = self._paces.get(report.model, pace)
            self._paces[report.model] = usual + _SMOOTHING * (pace - usual)

    def note_leaving(self, report: Report) -> None:
        """Adds what its calls have probably written to its usage."""
        key_name, pace = report.caller or "", self._paces.get(report.model, _FIRST_GUESS)
        for note in report.calls.notes:
            if note.outcome == "cancelled":
                written = round(pace * ((note.ended or monotonic()) - note.started))
                report.usage.completion_tokens += min(written, note.most_unseen)
        if report.calls.notes:
            watched = self._to_watch.get(key_name, 0) + _WATCHED_FOR_EACH
            self._to_watch[key_name] = min(watched, _MOST_WATCHED)
