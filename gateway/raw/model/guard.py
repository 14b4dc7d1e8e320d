"""Keeps a control token's spelling in a message from acting as that token."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import re2

# For backends that take only text, this goes inside a spelling, and the model sees it there.
ZERO_WIDTH_SPACE = "\u200b"
# For backends that take ids, this goes inside a spelling only until the prompt is encoded. Where
# the caller's text has this character, it is doubled until then, to tell the two apart.
MARK = "\ufdd0"

_MARKS = re.compile(f"{MARK}({MARK}?)")


def unmark(text: str) -> str:
    return _MARKS.sub(r"\1", text)


class Guard:
    def __init__(self, controls: Collection[str], breaker: str) -> None:
        spellings = sorted({one for one in controls if len(one) > 1}, key=len, reverse=True)
        self._breaker = breaker
        self._initials = {spelling[0] for spelling in spellings}
        # RE2 stays linear with the thousand special tokens that some models have.
        self._pattern = re2.compile("|".join(map(re2.escape, spellings)))

    def protect(self, value: Any) -> Any:
        """A copy of a JSON value with every spelling in it broken."""
        if isinstance(value, str):
            return self._protect_text(value)
        if isinstance(value, dict):
            return {self._protect_text(name): self.protect(one) for name, one in value.items()}
        if isinstance(value, list):
            return [self.protect(one) for one in value]
        return value

    def _protect_text(self, text: str) -> str:
        if self._breaker == MARK:
            text = text.replace(MARK, MARK + MARK)
        for initial in self._initials:
            if initial in text:
                break
        else:
            return text
        # One spelling may lie inside another, so this goes on until none is left.
        while found := self._pattern.search(text):
            text = self._break_all(text, found[0])
        return text

    def _break_all(self, text: str, spelling: str) -> str:
        return text.replace(spelling, spelling[0] + self._breaker + spelling[1:])

    def split(self, prompt: str) -> Iterator[tuple[str, bool]]:
        """The parts of a marked prompt, each with whether it must be encoded as plain text."""
        if not self._initials:
            yield unmark(prompt), True
            return
        done = start = 0
        for control in (*self._pattern.finditer(prompt), None):
            end = control.start() if control else len(prompt)
            if prompt.find(MARK, start, end) >= 0:
                if done < start:
                    yield prompt[done:start], False
                yield unmark(prompt[start:end]), True
                done = end
            start = control.end() if control else end
        if done < len(prompt):
            yield prompt[done:], False
