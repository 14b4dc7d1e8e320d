"""The tokens and spellings that must not reach an answer."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property

from gateway.raw.output.scanner import Spellings

# Spellings that are turn markers wherever a template prints them, flagged as special or not.
MARKER_SHAPE = re.compile(r"<[|｜][^<>\s]{1,60}[|｜]>|<(?:start|end)_of_turn>|\[/?INST\]|<</?SYS>>")
_ANGLED, _SQUARE = re.compile(r"<[^<>]+>"), re.compile(r"\[[^\[\]]+\]")


class Markers:
    def __init__(
        self,
        ends: Collection[str] = (),
        stripped: Collection[str] = (),
        specials: Mapping[int, str] | None = None,
        parsed: Collection[str] = (),
    ) -> None:
        self.ends = frozenset(ends)  # these end an answer, as a token or spelled out
        self.parsed = frozenset(parsed) - self.ends  # these are the tool and reasoning parser's
        self.stripped = frozenset(stripped) - self.parsed | self.ends  # removed even if spelled out
        self.parsed_in_order = tuple(sorted(self.parsed))
        self.specials = specials or {}  # these are removed by id; their spellings are real text
        self.special_ids = {spelling: id for id, spelling in self.specials.items()}
        self.end_spellings = Spellings(self.ends)
        self.stripped_spellings = Spellings(self.stripped)
        self._known = self.stripped | frozenset(self.specials.values())
        self._initials = frozenset(spelling[0] for spelling in self._known)
        self._all_spelled = "\0".join(self._known)
        self._longest = max(map(len, self._known), default=0)
        self._unbracketed = [
            one for one in self._known if not (_ANGLED.fullmatch(one) or _SQUARE.fullmatch(one))
        ]

    @cached_property
    def without_ends(self) -> "Markers":
        """For `ignore_eos`: end markers are still removed, but the answer goes on."""
        return Markers((), self.stripped, self.specials, self.parsed)

    def inside(self, stop: str) -> set[str]:
        """The markers that are a part, but not the whole, of a caller's stop."""
        if self._initials.isdisjoint(stop):
            return set()
        # There may be thousands, but nearly all are in brackets, which one search finds.
        found = self._known.intersection(_ANGLED.findall(stop) + _SQUARE.findall(stop))
        return {*found, *[marker for marker in self._unbracketed if marker in stop]} - {stop}

    def within_a_marker(self, stop: str) -> bool:
        """Whether a backend that matches stops on raw tokens could see this one in a marker."""
        return len(stop) < self._longest and stop not in self._known and stop in self._all_spelled
