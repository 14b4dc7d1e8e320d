"""A schema's patterns: what each will cost, read from its text, and then the compiled pattern.

Each is compiled alone. Schemas can then share it, and no one call holds up the process for long.
"""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

import jsonschema_rs

from gateway.core.request import Json
from gateway.grammar.memory import MEMORY, Weighed, remembered
from gateway.grammar.regex import MAX_LENGTH, Refusal
from gateway.grammar.work import native, spend

MAX_BYTES = 2 << 20  # of one compiled pattern
BYTES_PER_STEP = 100  # how fast the library compiles
UNUSABLE = "the pattern is malformed or too large, or has a lookaround or backreference"

# The bytes of each part once compiled, measured on jsonschema-rs 0.66.
_BASE, _ASCII, _WIDE, _PROPERTY = 8000, 120, 1600, 52_000
_FOLDED = 1 << 20  # no bytes, but as slow: ignoring case in a class with most of Unicode
_SURELY_TOO_LARGE = 2 * MAX_BYTES
_TRIAL_BYTES, _TRIAL_STEPS = 16 << 10, 600
_MOST_SCRATCH = 1 << 20  # the library keeps 256 KiB for each of a few threads

_TOKEN = re.compile(
    r"\{\s*(?P<least>[0-9]{1,9})\s*(?P<comma>,\s*(?P<most>[0-9]{1,9})?\s*)?\}"
    r"|\\[pPxu]\{[^{}]*+\}|\\.|\[\^?(?:\\.|[^\]\\])*+\]?|\(\?[:=!]|.",
    re.DOTALL,
)
_BEYOND_ASCII = re.compile(r"\\[sSWD]|\[\^|^\.|-(?:\\[uU]|\\x[{89A-Fa-f]|[^\0-\x7f])")
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")
_VERBOSE = re.compile(r"\(\?[a-zA-Z]*x")


def patterns(node: Json) -> list[str]:
    own = node.get("pattern")
    return [own, *key_patterns(node)] if isinstance(own, str) else key_patterns(node)


def key_patterns(node: Json) -> list[str]:
    return list(keyed) if isinstance(keyed := node.get("patternProperties"), dict) else []


def split_lookaheads(pattern: str) -> tuple[list[str], str]:
    """`^(?=a)(?!b)c` as `["(?=a)", "(?!b)"]` and `^c`. Zod and pydantic write such patterns."""
    ends, depth = [1], 0
    for token in _TOKEN.finditer(pattern, 1) if pattern.startswith("^(?") else ():
        depth += (token[0][0] == "(") - (token[0] == ")")
        if depth == 0 and token[0] == "|":
            return [], pattern
        leading = pattern.startswith(("(?=", "(?!"), ends[-1])
        if depth == 0 and token[0] == ")" and leading:
            ends.append(token.end())
    looks = [pattern[start:end] for start, end in pairwise(ends)]
    return looks, pattern[:1] + pattern[ends[-1] :]


@dataclass(slots=True)
class _Part:
    size: int = 0  # bytes
    atoms: int = 0  # with its counts written out
    width: int = 0  # those of them that one character may have to be compared with
    is_fixed: bool = True  # whether all its matches have one length


def _measure(pattern: str, anchored: bool) -> _Part:
    """A count widens a pattern only if its repeat can start at several places in the text."""
    groups, last = [_Part()], _Part()
    floats = not anchored
    for token in _TOKEN.finditer(pattern):
        word, group = token[0], groups[-1]
        if word[0] == "(":
            groups.append(_Part())
        elif word == "|":
            group.is_fixed = False
            floats |= len(groups) == 1 and not pattern.startswith("^", token.end())
        elif word in ("*", "+", "?") or token["least"]:
            count = max(int(token["most"] or token["least"] or 1), 1)
            more = min(count, _SURELY_TOO_LARGE) - 1
            group.size += more * last.size
            group.atoms += more * last.atoms
            may_overlap = floats or not last.is_fixed
            group.width += (1 + more) * last.atoms - last.width if may_overlap else 0
            is_exact = bool(token["least"] and not token["comma"])
            group.is_fixed &= is_exact
            floats |= not is_exact
            atoms = min((1 + more) * last.atoms, _SURELY_TOO_LARGE)
            last = _Part(min((1 + more) * last.size, 2 * _SURELY_TOO_LARGE), atoms, 0, False)
        else:
            closes = word == ")" and len(groups) > 1
            last = groups.pop() if closes else _Part(_size(word), 1, 1)
            group = groups[-1]
            group.size += last.size
            group.atoms += last.atoms
            group.width += last.width
            group.is_fixed &= last.is_fixed
            floats |= not last.is_fixed
    return groups[0]


def _size(atom: str) -> int:
    if properties := atom.count("\\p") + atom.count("\\P"):
        return _PROPERTY + 2000 * properties
    if atom[0] not in "[\\.":
        return _ASCII
    return _ASCII + 20 * len(atom.encode()) + _WIDE * len(_BEYOND_ASCII.findall(atom))


def width(pattern: str, anchored: bool) -> int:
    """The most comparisons that matching takes for each character of a text."""
    return _measure(pattern, anchored).width


def _folding(pattern: str) -> int:
    if not _IGNORES_CASE.search(pattern):
        return 0
    classes = [atom for atom in map(re.Match.group, _TOKEN.finditer(pattern)) if atom[0] == "["]
    slow = sum(len(_BEYOND_ASCII.findall(atom[1:])) for atom in classes)
    slow += pattern.count("[") if any("[" in atom[1:] for atom in classes) else 0
    return _FOLDED * (slow + pattern.count("\\p") + pattern.count("\\P"))


@remembered
def estimate(pattern: str) -> tuple[int, int]:
    """About how many bytes it takes once compiled, and its `width`. Compiling takes as long."""
    if len(pattern) > MAX_LENGTH:
        raise Refusal(f"a pattern is longer than {MAX_LENGTH} characters")
    spend(10 + 2 * len(pattern))
    if any("\ud800" <= char <= "\udfff" for char in pattern):
        raise Refusal(UNUSABLE)
    whole = _measure(pattern, pattern.startswith("^"))
    size = _BASE + whole.size + _folding(pattern)
    if size > 8 * _TRIAL_BYTES and whole.width < 4 and _is_one_run(pattern):
        return _BASE + _PROPERTY * ("\\p" in pattern.lower()), 1
    if size > _SURELY_TOO_LARGE:
        raise Refusal("the pattern is too large; lower its counts, or use + and maxLength")
    if _VERBOSE.search(pattern):  # blanks and comments can hide what a count repeats
        return max(size, MAX_BYTES), MAX_BYTES // 32
    return size, whole.width


def _is_one_run(pattern: str) -> bool:
    """The library matches some patterns, such as `^.{1,999}$`, with a loop and a count."""
    if len(pattern) > 200 or _folding(pattern):
        return False
    spend(_TRIAL_STEPS)
    try:
        jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options(_TRIAL_BYTES))
    except ValueError:
        return False
    return True


def options(size: int) -> jsonschema_rs.RegexOptions:
    """Without the lazy automaton, which would grow as it is used."""
    return jsonschema_rs.RegexOptions(size_limit=min(size, MAX_BYTES), dfa_size_limit=0)


class Pattern(Weighed):
    def __init__(self, pattern: str) -> None:
        self.held_bytes = self._size = estimate(pattern)[0]
        self._scratch = 0
        try:
            with native(self._size // BYTES_PER_STEP):
                self._validator = jsonschema_rs.validator_for(
                    {"pattern": pattern}, pattern_options=options(4 * self._size)
                )
        except ValueError:
            raise Refusal(UNUSABLE) from None

    def is_in(self, text: str) -> bool:
        # The library keeps a bit for each state and each byte of the longest text so far.
        scratch = min(self._size * len(text) // 256, _MOST_SCRATCH)
        if scratch > self._scratch:
            more, self._scratch = scratch - self._scratch, scratch
            MEMORY.grow(self, more)
        return self._validator.is_valid(text)


_in_use: WeakValueDictionary[str, Pattern] = WeakValueDictionary()


def compiled(pattern: str) -> Pattern:
    return _in_use.get(pattern) or _in_use.setdefault(pattern, Pattern(pattern))


class PatternKeyword:
    """Stands for `pattern` in a validator."""

    def __init__(self, _schema: Json, pattern: Any, _path: list[str | int]) -> None:
        self._pattern = _in_use[pattern]  # what was not estimated is never compiled

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not self._pattern.is_in(instance):
            raise ValueError("it does not match")
