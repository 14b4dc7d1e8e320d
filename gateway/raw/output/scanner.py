"""Finds spellings in text that arrives in pieces, with the same result however it is split."""

from bisect import bisect_left
from collections.abc import Collection

# Removing a marker can join its neighbours into another one. This bounds how deep that is
# followed, and with it how much a run such as "<<<<<<" is held back.
_NESTING = 8

# A removal: how many characters follow it, and how many it took.
Cut = tuple[int, int]


class Spellings:
    """A fixed set of strings to look for."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._sorted = sorted(set(spellings))
        self._longest = max(map(len, spellings), default=0)
        self.initials = frozenset(spelling[0] for spelling in spellings)

    def first_complete(self, text: str) -> tuple[int, str] | None:
        """The match that ends first; of several, the longest."""
        matches = [
            (start + len(spelling), start, spelling)
            for spelling in self._sorted
            if (start := text.find(spelling)) >= 0
        ]
        return min(matches)[1:] if matches else None

    def open_from(self, text: str, end: int) -> int:
        """Where the longest tail of `text[:end]` that could grow into a match begins."""
        for start in range(max(0, end - self._longest + 1), end):
            if text[start] in self.initials:
                tail = text[start:end]
                place = bisect_left(self._sorted, tail)
                if place < len(self._sorted) and self._sorted[place].startswith(tail):
                    return start
        return end


class Scanner:
    """Passes text on, holding back only what could still begin one of the spellings."""

    def __init__(self, spellings: Spellings) -> None:
        self.spellings = spellings
        self.held = ""
        self.match: str | None = None  # set once the text has ended

    def feed(self, text: str, cuts: list[Cut]) -> str:
        """Return the text that is now certain, and add what was removed to `cuts`."""
        raise NotImplementedError

    def flush(self) -> str:
        text, self.held = self.held, ""
        return text


class Ender(Scanner):
    """Ends the text before the first spelling to complete."""

    released = ""  # text before `held` that has been passed on, and could still begin a match

    def feed(self, text: str, cuts: list[Cut]) -> str:
        text, sent = self.released + self.held + text, len(self.released)
        if found := self.spellings.first_complete(text):
            start, self.match = found
            self.released = self.held = ""
            cuts.append((0, len(text) - max(start, sent)))
        else:
            start = self.spellings.open_from(text, len(text))
            self.released, self.held = text[start:sent], text[max(start, sent) :]
        return text[sent:start]

    def release(self) -> str:
        """Passes on what is held. If a match completes later, only its rest is cut."""
        self.released += self.held
        return self.flush()


class Stripper(Scanner):
    """Removes every spelling, and lets the text go on."""

    def feed(self, text: str, cuts: list[Cut]) -> str:
        text = self.held + text
        while found := self.spellings.first_complete(text):
            start, spelling = found
            rest = text[start + len(spelling) :]
            cuts.append((len(rest), len(spelling)))
            text = text[:start] + rest
        start = len(text)
        for _ in range(_NESTING):
            start, end = self.spellings.open_from(text, start), start
            if start == end:
                break
        self.held = text[start:]
        return text[:start]
