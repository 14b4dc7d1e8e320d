"""Lets a parser read text that is still arriving as if all of it were there.

A reader is a generator that yields when it needs more text. It never decides on a part of a
marker, so its result cannot depend on how the text was split.
"""

import re
from collections import deque
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_WINDOW = 256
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


@lru_cache(maxsize=1024)
def _by_initial(options: tuple[str, ...]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for option in filter(None, options):
        groups.setdefault(option[0], []).append(option)
    return groups


class Source:
    """The reader sees a window of the text. Past its end, it yields as if no more had come.

    So whoever moves the window decides how much is read at once, even after a long step back.
    """

    def __init__(self) -> None:
        self.length = 0
        self.closed = False  # no more text will be added
        self.ended = False  # and the window reaches its end
        self.cut = False  # it was the token limit that ended it
        self.later: deque[str] = deque()  # the text after the window
        self._earlier: list[str] = []
        self._text = ""
        self._start = 0
        self._at = 0

    @property
    def offset(self) -> int:
        return self._start + self._at

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    def add(self, text: str) -> None:
        self.length += len(text)
        if len(text) > _WINDOW:
            self.later += [text[at : at + _WINDOW] for at in range(0, len(text), _WINDOW)]
        elif text:
            self.later.append(text)

    def close(self, cut: bool) -> None:
        self.closed, self.ended, self.cut = True, not self.later, cut

    def advance(self) -> int:
        """Moves the window on, and returns by how many characters. A pause counts as many."""
        if self._at > _WINDOW:
            self._earlier.append(self._text[: self._at])
            self._text, self._start, self._at = self._text[self._at :], self.offset, 0
        text = self.later.popleft()
        self._text += text
        self.ended = self.closed and not self.later
        return len(text) or _WINDOW

    def seek(self, offset: int) -> None:
        """Go back to text that was read before."""
        while offset < self._start:
            self.later.appendleft(self._text)
            self._text, self.ended = self._earlier.pop(), False
            self._start -= len(self._text)
        self._at = offset - self._start

    def read_apart(self, text: str, read: "Callable[[Source], Reading[None]]") -> Reading[None]:
        """Runs a reader over a text of its own, and pauses after each window of that."""
        apart = Source()
        apart.add(text)
        apart.close(cut=False)
        reading = read(apart)
        next(reading, None)
        while apart.later:
            apart.advance()
            next(reading, None)
            self.later.appendleft("")
            yield

    def comes(self, *options: str) -> Reading[str]:
        """The first of the options in the rest of the text, or "". Nothing is consumed."""
        start = self.offset
        found = yield from self.until(spellings(*options), lambda _: None)
        self.seek(start)
        return found

    def follows(self, *options: str) -> Reading[str]:
        """Like `peek`, past any whitespace."""
        start = self.offset
        option = yield from self.next(*options)
        self.seek(start)
        return option

    def ends_here(self) -> Reading[bool]:
        """Whether only whitespace is left."""
        start = self.offset
        yield from self.blank()
        exhausted = self.exhausted
        self.seek(start)
        return exhausted

    def skip_rest(self) -> Reading[None]:
        yield from self.until(spellings(), lambda _: None)

    def peek(self, *options: str) -> Reading[str]:
        """The first of the options that comes next, or ""."""
        while self._at == len(self._text) and any(options) and not self.ended:
            yield
        first = self._text[self._at : self._at + 1]
        for option in _by_initial(options).get(first, ()):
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
