"""What flows back: `Step`s from a backend, then clean `Delta`s to the caller.

Events are made once per token, so they are structs, at a fraction of a dataclass's cost. None is
ever part of a cycle, and nothing changes one after yielding it.
"""

from collections.abc import AsyncGenerator, Iterable, Sequence
from itertools import groupby
from typing import Annotated, Literal

from msgspec import Meta, Struct

# Why generation ended: the model finished, a caller's stop matched, or the token limit came.
Cause = Literal["eos", "stop", "length"]

# OpenAI's stand-in for a logprob of minus infinity.
LOGPROB_FLOOR = -9999.0

MOST = 2**30 - 1  # above any token id or count
Natural = Annotated[int, Meta(ge=0, lt=MOST)]


class Token(Struct, gc=False):
    text: str  # empty for the leading parts of a multi-byte character
    id: int | None = None
    logprob: float | None = 0.0  # None is NaN, except on the first token of a prompt
    special: bool = False
    top: Sequence["Token"] = ()
    span: int = 1  # how many model tokens this stands for, where a backend merges them
    utf8: list[int] | None = None  # the true bytes, where they differ from the text's
    shown: str | None = None  # what cleaning left of the text, where it removed some


class Step(Struct, gc=False):
    """All that one read from a backend brought."""

    tokens: list[Token]
    end: Cause | None = None
    prompt_tokens: int | None = None
    prefill: Sequence[Token] = ()
    seed: int | None = None
    paused: bool = False  # the backend said `length` before the limit, and may be resumed
    cached_tokens: int | None = None  # how much of the prompt the engine's prefix cache held


class CallPart(Struct, gc=False):
    """More of one tool call. Ids are the wire format's to make, so a replay gets fresh ones."""

    index: int
    name: str | None = None  # on a call's first part only
    arguments: str = ""


class Finish(Struct, gc=False):
    cause: Cause
    prompt_tokens: int
    completion_tokens: int
    seed: int | None = None
    empty: bool = False
    cacheable: bool = True
    reasoning_tokens: int = 0
    calls: int = 0
    problem: str | None = None  # why the calls cannot be used
    cached_tokens: int | None = None


class Delta(Struct, gc=False):
    """More of one choice. A whole answer is the same thing, folded."""

    index: int
    text: str = ""
    tokens: Sequence[Token] = ()  # only when the request asks for them
    finish: Finish | None = None
    echo: str = ""  # the prompt's text, on a choice's first delta
    prefill: Sequence[Token] = ()  # and its scored tokens
    reasoning: str = ""
    calls: Sequence[CallPart] = ()


Steps = AsyncGenerator[Step, None]
Deltas = AsyncGenerator[Delta, None]


def fold(deltas: Iterable[Delta]) -> list[Delta]:
    """One delta per choice, in index order."""
    choices: dict[int, list[Delta]] = {}
    for delta in deltas:
        choices.setdefault(delta.index, []).append(delta)
    return [_join(choices[index]) for index in sorted(choices)]


def _join(parts: list[Delta]) -> Delta:
    if len(parts) == 1:
        return parts[0]
    return Delta(
        parts[0].index,
        "".join([part.text for part in parts]),
        [token for part in parts for token in part.tokens],
        parts[-1].finish,
        parts[0].echo,
        parts[0].prefill,
        "".join([part.reasoning for part in parts]),
        join_calls([call for part in parts for call in part.calls]),
    )


def join_calls(parts: list[CallPart]) -> list[CallPart]:
    """One part per call."""
    calls = [list(same) for _, same in groupby(parts, lambda part: part.index)]
    return [
        CallPart(call[0].index, call[0].name, "".join([part.arguments for part in call]))
        for call in calls
    ]
