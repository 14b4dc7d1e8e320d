"""Finds spellings in text that arrives in pieces, with the same result however it is split."""

from bisect import bisect_left
from collections.abc import Collection

# Removing a marker can join its neighbours into another one. This bounds how deep that is
# followed, and with it how much a run such as "<<<<<<" is held back.
_NESTING = 8
_MANY = 64  # spellings with one last character; a tokenizer may reserve thousands

# A removal: how many characters follow it, and how many it took.
Cut = tuple[int, int]


class Spellings:
    """A fixed set of strings to look for."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._sorted = sorted(set(spellings))
        self._longest = max(map(len, spellings), default=0)
        self.initials = frozenset(spelling[0] for spelling in spellings)
        self._all = frozenset(spellings)
        by_final: dict[str, list[str]] = {}
        for spelling in sorted(self._all, key=len, reverse=True):
            by_final.setdefault(spelling[-1], []).append(spelling)
        self._by_final = {final: tuple(group) for final, group in by_final.items()}
        self._lengths = sorted(set(map(len, spellings)), reverse=True)

    def first_complete(self, text: str, searched: int) -> tuple[int, str] | None:
        """The match that ends first, after the `searched` characters; of several, the longest."""
        by_final = self._by_final
        for end, final in enumerate(text[searched:], searched + 1):
            if final in by_final and (spelling := self._ending(text, end, by_final[final])):
                return end - len(spelling), spelling
        return None

    def _ending(self, text: str, end: int, group: tuple[str, ...]) -> str:
        if len(group) > _MANY:
            tails = (text[end - length : end] for length in self._lengths if length <= end)
            return next((tail for tail in tails if tail in self._all), "")
        if not text.endswith(group, 0, end):
            return ""
        return next(spelling for spelling in group if text.endswith(spelling, 0, end))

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
        sent = len(self.released)
        searched = sent + len(self.held)
        if not searched and self.spellings.initials.isdisjoint(text):
            return text
        text = self.released + self.held + text
        if found := self.spellings.first_complete(text, searched):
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
        if not self.held and self.spellings.initials.isdisjoint(text):
            return text
        text, searched = self.held + text, len(self.held)
        while found := self.spellings.first_complete(text, searched):
            start, spelling = found
            rest = text[start + len(spelling) :]
            cuts.append((len(rest), len(spelling)))
            text, searched = text[:start] + rest, start
        start = len(text)
        for _ in range(_NESTING):
            start, end = self.spellings.open_from(text, start), start
            if start == end:
                break
        self.held = text[start:]
        return text[:start]
