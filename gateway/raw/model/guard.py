"""Keeps a control token's spelling in a message from acting as that token."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, groupby
from os.path import commonprefix
from typing import Any

from gateway.core.checkpoint import checkpoint

# For backends that take only text, this goes inside a spelling, and the model sees it there.
ZERO_WIDTH_SPACE = "\u200b"
# For backends that take ids, this goes inside a spelling only until the prompt is encoded. Where
# the caller's text has this character, it is doubled until then, to tell the two apart.
MARK = "\ufdd0"

_NOT_TEXT = "\ud800"  # no request can hold half a surrogate pair
_SLICE = 32 * 1024  # characters searched at once; no other thread runs meanwhile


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


class Guard:
    def __init__(self, controls: Collection[str], breaker: str) -> None:
        spellings = sorted({one for one in controls if len(one) > 1})
        self._breaker = breaker
        self._initials = {spelling[0] for spelling in spellings}
        self._longest = max(map(len, spellings), default=0)
        self._pattern = re.compile(_any_of(spellings))

    def protect(self, value: Any) -> Any:
        """A copy of a JSON value with every spelling in it broken."""
        if isinstance(value, str):
            return self._protect_text(value)
        if isinstance(value, dict):
            checkpoint()
            return {self._protect_text(name): self.protect(one) for name, one in value.items()}
        if isinstance(value, list):
            return [self.protect(one) for one in value]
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
