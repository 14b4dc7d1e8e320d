"""Lets a parser read text that is still arriving as if all of it were there.

A reader is a generator that yields when it needs more text. It never decides on a part of a
marker, so its result cannot depend on how the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_BLANK = re.compile(r"[ \t\r\n]*")


class MarkerSet:
    def __init__(self, spellings: tuple[str, ...]) -> None:
        ordered = sorted(filter(None, spellings), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, ordered)) or "(?!)")
        self.initials = frozenset(spelling[0] for spelling in ordered)
        self._prefixes = {spelling[:n] for spelling in ordered for n in range(1, len(spelling))}
        self._longest = len(ordered[0]) if ordered else 0

    def open_from(self, text: str, start: int = 0) -> int:
        """Where the longest tail of `text[start:]` that could grow into a spelling begins."""
        for place in range(max(start, len(text) - self._longest), len(text)):
            if text[place] in self.initials and text[place:] in self._prefixes:
                return place
        return len(text)


@lru_cache(maxsize=256)
def spellings(*texts: str) -> MarkerSet:
    return MarkerSet(texts)


class Source:
    def __init__(self) -> None:
        self.length = 0
        self.ended = False
        self.cut = False  # it was the token limit that ended it
        self._earlier: list[str] = []
        self._text = ""
        self._at = 0

    @property
    def offset(self) -> int:
        return self.length - len(self._text) + self._at

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    def add(self, text: str) -> None:
        self._earlier.append(self._text[: self._at])
        self._text, self._at = self._text[self._at :] + text, 0
        self.length += len(text)

    def seek(self, offset: int) -> None:
        """Go back to text that was read before."""
        self._at += offset - self.offset
        parts = [self._text]
        while self._at < 0:
            parts.append(self._earlier.pop())
            self._at += len(parts[-1])
        self._text = "".join(reversed(parts))

    def peek(self, *options: str) -> Reading[str]:
        """The first of the options that comes next, or ""."""
        for option in filter(None, options):
            while (ahead := self._text[self._at : self._at + len(option)]) != option:
                if self.ended or not option.startswith(ahead):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Reading[str]:
        option = yield from self.peek(*options)
        self._at += len(option)
        return option

    def run(self, pattern: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Pass on a run of the characters in a class: `pattern` is `[class]*`."""
        while True:
            if (match := pattern.match(self._text, self._at)) and match[0]:
                self._at = match.end()
                sink(match[0])
            if self.ended or self._at < len(self._text):
                return
            yield

    def blank(self) -> Reading[str]:
        parts: list[str] = []
        yield from self.run(_BLANK, parts.append)
        return "".join(parts)

    def next(self, *options: str) -> Reading[str]:
        """Take one of the options and the whitespace before it, or nothing at all."""
        start = self.offset
        yield from self.blank()
        if not (option := (yield from self.take(*options))):
            self.seek(start)
        return option

    def until(self, stops: MarkerSet, sink: Sink) -> Reading[str]:
        """Pass on the text before the first stop. Return that stop, unread, or "" at the end."""
        while True:
            text, start = self._text, self._at
            certain = len(text) if self.ended else stops.open_from(text, start)
            match = stops.pattern.search(text, start)
            stop = match[0] if match and match.start() < certain else ""
            self._at = match.start() if match and stop else certain
            if self._at > start:
                sink(text[start : self._at])
            if stop or self.ended:
                return stop
            yield

    def before(self, *stops: str) -> Reading[str]:
        parts: list[str] = []
        yield from self.until(spellings(*stops), parts.append)
        return "".join(parts)
