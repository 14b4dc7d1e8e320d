"""What flows back: `Step`s from a backend, then clean `Delta`s to the caller.

Events are made once per token, so they are structs, at a fraction of a dataclass's cost. None is
ever part of a cycle, and nothing changes one after yielding it.
"""

from collections.abc import AsyncGenerator, Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gateway.core.messages import Reasoning, Text

# Why generation ended: the model finished, a caller's stop matched, or the token limit came.
Cause = Literal["eos", "stop", "length"]

# OpenAI's stand-in for a logprob of minus infinity.
LOGPROB_FLOOR = -9999.0

# The size of a delta that is not folded further, in characters; a logprob counts as several.
_FULL, _LOGPROB = 8 * 1024, 8

_TEXT = attrgetter("text")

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

    @property
    def visible_text(self) -> str:
        return self.text if self.shown is None else self.shown


class Step(Struct, gc=False):
    """All that one read from a backend brought."""

    tokens: list[Token]
    end: Cause | None = None
    prompt_tokens: int | None = None
    prefill: Sequence[Token] = ()
    seed: int | None = None
    paused: bool = False  # the backend said `length` before the limit, and may be resumed
    cached_tokens: int | None = None  # how much of the prompt the engine's prefix cache held


class ToolCallPart(Struct, gc=False):
    """More of one tool call. Ids are the wire format's to make, so a replay gets fresh ones."""

    index: int
    name: str | None = None  # on a call's first part only
    arguments: str = ""

    @property
    def text(self) -> str:
        return self.arguments


Part = Text | Reasoning | ToolCallPart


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
    stop: str | None = None  # the caller's stop that matched


class Delta(Struct, gc=False):
    """More of one choice. A whole answer is the same thing, folded."""

    index: int
    parts: Sequence[Part] = ()  # in the order in which the model wrote them
    tokens: Sequence[Token] = ()  # only when the request asks for them
    finish: Finish | None = None
    echo: str = ""  # the prompt's text, on a choice's first delta
    prefill: Sequence[Token] = ()  # and its scored tokens

    @property
    def text(self) -> str:
        parts = self.parts
        if len(parts) == 1 and type(parts[0]) is Text:
            return parts[0].text
        return "".join([part.text for part in parts if type(part) is Text])

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Reasoning])

    @property
    def calls(self) -> list[ToolCallPart]:
        return [part for part in self.parts if type(part) is ToolCallPart]

    @property
    def characters(self) -> int:
        return sum(map(len, map(_TEXT, self.parts)))

    @property
    def logprobs(self) -> int:
        """About how many tokens and alternatives it holds, which is what it costs to write."""
        if not (self.tokens or self.prefill):
            return 0
        lists = filter(None, (self.tokens, self.prefill))
        return sum([len(tokens) * (1 + len(tokens[-1].top)) for tokens in lists])


Steps = AsyncGenerator[Step, None]
Deltas = AsyncGenerator[Delta, None]

# Most of a stream is plain text, one token at a time, while every layer above is only waiting.
# Such a token goes from socket to socket in plain calls, and wakes no task. A shortcut either
# takes all of it and returns True, or changes nothing, and the token is then yielded as usual.
Shortcut = Callable[[str], bool]  # for more text of the only choice
TokenShortcut = Callable[[Token], bool]


def fold(deltas: Sequence[Delta]) -> list[Delta]:
    """One delta per choice, in index order."""
    if len(deltas) == 1:
        return list(deltas)
    choices: dict[int, list[Delta]] = {}
    for delta in deltas:
        choices.setdefault(delta.index, []).append(delta)
    return [_join(choices[index]) for index in sorted(choices)]


def compact(deltas: Sequence[Delta]) -> list[Delta]:
    """Folds each choice's small deltas. A full one is left alone, so none is copied for ever."""
    compacted: list[Delta] = []
    runs: dict[int, tuple[list[Delta], int]] = {}
    for delta in deltas:
        run, size = runs.pop(delta.index, ([], 0))
        run.append(delta)
        size += delta.characters + _LOGPROB * delta.logprobs
        if size < _FULL:
            runs[delta.index] = run, size
        else:
            compacted.append(_join(run))
    return compacted + [_join(runs[index][0]) for index in sorted(runs)]


def _join(deltas: list[Delta]) -> Delta:
    first = deltas[0]
    if len(deltas) == 1:
        return first
    parts = join_parts([part for delta in deltas for part in delta.parts])
    tokens: list[Token] = []
    for delta in deltas:
        tokens += delta.tokens
    return Delta(first.index, parts, tokens, deltas[-1].finish, first.echo, first.prefill)


def join_parts(parts: Sequence[Part]) -> list[Part]:
    """Makes one part of each run of text, of reasoning, or of the same call."""
    if {*map(type, parts)} == {Text}:  # as in most answers
        return [Text("".join(map(_TEXT, parts)))]
    return [_join_run(list(run)) for _, run in groupby(parts, _run_of)]


def _run_of(part: Part) -> object:
    return part.index if isinstance(part, ToolCallPart) else type(part)


def _join_run(run: list[Part]) -> Part:
    first, text = run[0], "".join([part.text for part in run])
    if isinstance(first, ToolCallPart):
        return ToolCallPart(first.index, first.name, text)
    return type(first)(text)
