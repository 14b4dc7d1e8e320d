"""A record of all that was done for one request, kept only when it is to be explained."""

from dataclasses import dataclass, field

from gateway.core.events import Cause, Delta, Token
from gateway.core.request import Json, RawPrompt


@dataclass(slots=True)
class AttemptRecord:
    """One try at one choice. Retries and failover can give it several backend calls."""

    number: int
    choice: int
    end_markers: frozenset[str]
    tokens: list[Token] = field(default_factory=list)  # cleaning marks on each what it left of it
    tokens_read: int = 0
    end: Cause | None = None
    stop: str | None = None  # the caller's stop that was trimmed from the text
    parsed: bool = False  # it had reasoning or a tool call
    breach: str | None = None  # why it failed the format check


@dataclass(slots=True)
class CallRecord:
    attempt: AttemptRecord | None  # None for a call that only counts the prompt
    path: str = ""
    payload: Json = field(default_factory=dict)
    tokens: int = 0
    end: Cause | None = None
    error: str | None = None


@dataclass(slots=True)
class Trace:
    prompts: list[RawPrompt] = field(default_factory=list)  # the fallback's, if it was tried
    cache_key: str | None = None
    notes: list[str] = field(default_factory=list)
    attempts: list[AttemptRecord] = field(default_factory=list)
    calls: list[CallRecord] = field(default_factory=list)
    answer: list[Delta] = field(default_factory=list)

    def new_attempt(self, choice: int, end_markers: frozenset[str]) -> AttemptRecord:
        self.attempts.append(AttemptRecord(len(self.attempts) + 1, choice, end_markers))
        return self.attempts[-1]

    def reject(self, choice: int, breach: str) -> None:
        next(one for one in reversed(self.attempts) if one.choice == choice).breach = breach
