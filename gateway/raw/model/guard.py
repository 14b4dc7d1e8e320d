"""Keeps a control token's spelling in a message from acting as that token."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, groupby
from os.path import commonprefix
from typing import Any

from gateway.core import large_json
from gateway.core.checkpoint import checkpoint

# For backends that take only text, this goes inside a spelling, and the model sees it there.
ZERO_WIDTH_SPACE = "\u200b"
# For backends that take ids, this goes inside a spelling only until the prompt is encoded. Where
# the caller's text has this character, it is doubled until then, to tell the two apart.
MARK = "\ufdd0"

_NOT_TEXT = "\ud800"  # no request can hold half a surrogate pair
_SLICE = 32 * 1024  # characters that are broken at once; no other thread runs meanwhile
_SEARCHED_AT_ONCE = 512 * 1024


def unmark(text: str) -> str:
    if MARK not in text:
        return text
    return text.replace(MARK + MARK, _NOT_TEXT).replace(MARK, "").replace(_NOT_TEXT, MARK)


def _any_of(spellings: list[str]) -> str:
    """A regex for the longest of these sorted strings.

    It is a tree, so the thousand special tokens that some models have cost no more than a few.
    """
    branches = []
    for _, group in groupby(filter(None, spellings), key=lambda one: one[0]):
        alike = list(group)
        shared = commonprefix(alike)  # noqa: RUF071
        rest = _any_of([one[len(shared) :] for one in alike]) if len(alike) > 1 else ""
        branches.append(re.escape(shared) + rest)
    return f"(?:{'|'.join(branches)}){'?' * ('' in spellings)}"


def _in_json(spellings: list[str]) -> list[tuple[bytes, re.Pattern[bytes]]]:
    """A regex for each first byte that these have inside JSON. One with a fixed start is fast."""
    written = sorted(large_json.dumps(one)[1:-1].decode("latin-1") for one in spellings)
    return [
        (initial.encode("latin-1"), re.compile(_any_of([*group]).encode("latin-1")))
        for initial, group in groupby(written, key=lambda one: one[0])
    ]


class Guard:
    def __init__(self, controls: Collection[str], breaker: str) -> None:
        spellings = sorted({one for one in controls if len(one) > 1})
        self._breaker = breaker
        self._initials = {spelling[0] for spelling in spellings}
        self._longest = max(map(len, spellings), default=0)
        self._pattern = re.compile(_any_of(spellings))
        self._in_json = _in_json([*spellings, MARK] if breaker == MARK else spellings)

    def protect(self, value: Any) -> Any:
        """A JSON value with every spelling in it broken. The value itself is not changed."""
        if isinstance(value, str):
            return self._protect_text(value)
        return value if self.is_clean(value) else self._copy(value)

    def is_clean(self, value: Any) -> bool:
        """True only if `protect` has nothing to do. It searches all of a value's texts at once."""
        try:
            written = large_json.dumps(value)
        except UnicodeEncodeError:  # a mark of the gateway's own
            return False
        if len(written) > _SEARCHED_AT_ONCE:
            return False
        for initial, pattern in self._in_json:
            if (start := written.find(initial)) >= 0 and pattern.search(written, start):
                return False
        return True

    def next_control(self, prompt: str, start: int) -> re.Match[str] | None:
        return self._pattern.search(prompt, start) if self._initials else None

    def _copy(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._protect_text(value)
        if isinstance(value, dict):
            checkpoint()
            return {self._protect_text(name): self._copy(one) for name, one in value.items()}
        if isinstance(value, list):
            return [self._copy(one) for one in value]
        return value

    def _protect_text(self, text: str) -> str:
        if self._breaker == MARK:
            text = text.replace(MARK, MARK + MARK)
        for initial in self._initials:
            if initial in text:
                return "".join([self._broken(text, at) for at in range(0, len(text), _SLICE)])
        return text

    def _broken(self, text: str, start: int) -> str:
        """One slice of the text, with the breaker after the first character of each spelling."""
        checkpoint()
        pieces, end = [], start + _SLICE
        # One spelling may lie inside another, so each search starts within the last match.
        while (found := self._pattern.search(text, start, end + self._longest)) and (
            found.start() < end
        ):
            pieces.append(text[start : found.start() + 1])
            start = found.start() + 1
        return self._breaker.join([*pieces, text[start:end]])

    def split(self, prompt: str) -> Iterator[tuple[str, bool]]:
        """The parts of a marked prompt, each with whether it must be encoded as plain text."""
        if not self._initials:
            yield unmark(prompt), True
            return
        done = start = 0
        for control in chain(self._pattern.finditer(prompt), [None]):
            checkpoint()
            end = control.start() if control else len(prompt)
            if prompt.find(MARK, start, end) >= 0:
                if done < start:
                    yield prompt[done:start], False
                yield unmark(prompt[start:end]), True
                done = end
            start = control.end() if control else end
        if done < len(prompt):
            yield prompt[done:], False
