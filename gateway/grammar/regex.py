"""A caller's regex as a small tree, and that tree in a syntax which every engine reads alike."""

import re
import warnings
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from gateway.grammar.work import spend

MAX_LENGTH = 10_000
MAX_NESTING = 32
MAX_COUNT = 1000  # RE2's limit, for one repeat and for the product of nested ones
MAX_LISTED = 100_000  # TGI expands each range of a class in memory
LAST = 0x10FFFF

# The standard parser warns of `[[` and `[a&&b]`, and a caller must not write to the log.
warnings.filterwarnings("ignore", "Possible (nested set|set )", FutureWarning)

Ranges = tuple[tuple[int, int], ...]


class Refusal(Exception):
    """The format cannot be used. The message names the construct."""


@dataclass(frozen=True, slots=True)
class Chars:
    ranges: Ranges


@dataclass(frozen=True, slots=True)
class Sequence:
    parts: tuple["Node", ...]


@dataclass(frozen=True, slots=True)
class Choice:
    parts: tuple["Node", ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    part: "Node"
    least: int
    most: int | None


Node = Chars | Sequence | Choice | Repeat
EMPTY = Sequence(())


def invert(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """All other characters, sorted and merged. Surrogates are not characters."""
    gaps, start = [], 0
    listed = [*ranges, (0xD800, 0xDFFF), (LAST + 1, LAST + 1)]
    spend(1 + len(listed) // 2)
    for low, high in sorted(listed):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


ANY_CHAR = Chars(invert(()))
_ANY_TEXT = Repeat(ANY_CHAR, 0, None)


def text(fixed: str) -> Node:
    return then(*map(_one, fixed))


@lru_cache(maxsize=4096)
def _one(char: str) -> Chars:
    return Chars(((ord(char), ord(char)),))


def then(*nodes: Node) -> Node:
    parts = [p for node in nodes for p in (node.parts if isinstance(node, Sequence) else [node])]
    spend(2 + len(parts) // 3)
    return parts[0] if len(parts) == 1 else Sequence(tuple(parts))


def maybe(node: Node) -> Node:
    return node if node == EMPTY else Repeat(node, 0, 1)


def either(nodes: Iterable[Node]) -> Node:
    """One of the nodes. No branch is left empty, which some engines cannot parse."""
    given = list(nodes)
    spend(2 + 3 * len(given))
    parts: list[Node] = []
    for node in given:
        # Only neighbours are compared, since an enum may have thousands of values.
        if node != EMPTY and node not in parts[-8:]:
            parts.append(node)
    choice = Choice(tuple(parts)) if len(parts) > 1 else (*parts, EMPTY)[0]
    return maybe(choice) if EMPTY in given else choice


_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": ((48, 57),),
    "SPACE": ((9, 13), (32, 32)),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
}
_CONSTRUCTS = {
    "AT": r"a word boundary (\b, \B) or an anchor (^, $) inside the pattern",
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}


def parse(pattern: str, anywhere: bool = False) -> Node:
    """The pattern without its outer anchors. `anywhere` allows any text at an end without one."""
    if len(pattern) > MAX_LENGTH:
        raise Refusal(f"it is longer than {MAX_LENGTH} characters")
    if re.search(r"\[:\^?[a-z]+:\][^\[]*\]", pattern):
        raise Refusal("a POSIX class such as [:alpha:] is not supported; list the characters")
    spend(10 + 3 * len(pattern))
    try:
        parsed = _parser.parse(pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise Refusal(
            f"bad syntax: {ascii(str(error))[1:-1][:120]}".replace("\\\\", "\\")
        ) from None
    except RecursionError:
        raise Refusal(f"groups nest more than {MAX_NESTING} deep") from None
    tree = _sequence(parsed, _Place(parsed.state.flags, 0), True, True)
    if _listed(tree) > MAX_LISTED:
        raise Refusal(f"its classes list more than {MAX_LISTED} characters; negate a small one")
    if not anywhere:
        return tree
    before, after = (EMPTY if _anchored(parsed, end) else _ANY_TEXT for end in (0, -1))
    return then(before, tree, after)


def _anchored(parsed: Any, end: int) -> bool:
    if not len(parsed):
        return False
    op, value = parsed[end]
    if op.name == "BRANCH":
        return all(_anchored(branch, end) for branch in value[1])
    if op.name == "SUBPATTERN":
        return _anchored(value[3], end)
    return op.name == "AT" and ("END" if end else "BEGINNING") in value.name


def _listed(node: Node) -> int:
    if isinstance(node, Chars):
        return sum(high - low + 1 for low, high in _spelled(node.ranges))
    return _listed(node.part) if isinstance(node, Repeat) else sum(map(_listed, node.parts))


@dataclass(frozen=True, slots=True)
class _Place:
    flags: int
    depth: int


def _sequence(parsed: Any, place: _Place, first: bool, last: bool) -> Node:
    """`first` and `last` say whether it touches the ends of the text, where anchors are idle."""
    if place.depth > MAX_NESTING:
        raise Refusal(f"groups nest more than {MAX_NESTING} deep")
    items = list(parsed)
    while first and items and items[0][0].name == "AT" and "BEGINNING" in items[0][1].name:
        del items[0]
    while last and items and items[-1][0].name == "AT" and "END" in items[-1][1].name:
        del items[-1]
    nodes = (
        _node(op.name, value, place, first and index == 0, last and index == len(items) - 1)
        for index, (op, value) in enumerate(items)
    )
    parts = tuple(node for node in nodes if node != EMPTY)
    return parts[0] if len(parts) == 1 else Sequence(parts)


def _node(op: str, value: Any, place: _Place, first: bool, last: bool) -> Node:
    if op in _CONSTRUCTS:
        raise Refusal(f"{_CONSTRUCTS[op]} is not supported; remove it")
    if op not in ("SUBPATTERN", "BRANCH", "MAX_REPEAT", "MIN_REPEAT"):
        return _chars(op, value, place)
    flags = (place.flags | value[1]) & ~value[2] if op == "SUBPATTERN" else place.flags
    inner = _Place(flags, place.depth + 1)
    if op == "SUBPATTERN":
        return _sequence(value[3], inner, first, last)
    if op == "BRANCH":
        return either(_sequence(branch, inner, first, last) for branch in value[1])
    least, most = value[0], None if value[1] == _parser.MAXREPEAT else value[1]
    if max(least, most or 0) > MAX_COUNT:
        raise Refusal(f"a repeat count is above {MAX_COUNT}; lower it, or use * or +")
    part = _sequence(value[2], inner, first and most == 1, last and most == 1)
    return EMPTY if part == EMPTY or most == 0 else Repeat(part, least, most)


def _chars(op: str, value: Any, place: _Place) -> Chars:
    listed: list[tuple[int, int]] = []
    negated = op in ("ANY", "NOT_LITERAL")
    if op == "ANY":
        listed = [] if place.flags & re.DOTALL else [(10, 10)]
    elif op != "IN":
        listed = [(value, value)]
    for kind, item in value if op == "IN" else ():
        if kind.name == "NEGATE":
            negated = True
        elif kind.name == "CATEGORY":
            ranges = _CATEGORIES[item.name.rpartition("_")[2]]
            listed += invert(ranges) if "_NOT_" in item.name else ranges
        else:
            listed.append(item if kind.name == "RANGE" else (item, item))
    if place.flags & re.IGNORECASE:
        listed += _other_cases(invert(invert(listed)))
    ranges = invert(listed if negated else invert(listed))
    if not ranges:
        raise Refusal("a character class matches nothing, or a character is a lone surrogate")
    if ranges == ((0, 0),):  # llama.cpp takes it for the end of a token, and fails
        raise Refusal("a model cannot be made to write a NUL character")
    return Chars(ranges)


@cache
def _case_pairs() -> list[tuple[int, int]]:
    letters = [(c, c.upper()) for c in map(chr, range(0x1F000)) if c.islower()]
    pairs = [(ord(c), ord(upper)) for c, upper in letters if upper != c and upper.lower() == c]
    return sorted(pairs + [(b, a) for a, b in pairs])


def _other_cases(ranges: Ranges) -> Iterable[tuple[int, int]]:
    pairs = _case_pairs()
    for low, high in ranges:
        inside = pairs[bisect_left(pairs, (low, 0)) : bisect_left(pairs, (high + 1, 0))]
        spend(len(inside) // 8)
        yield from ((other, other) for _, other in inside if not low <= other <= high)


def emit(node: Node) -> str:
    """Only plain groups, classes and \\xHH: no flags or shorthands, whose meanings differ."""
    spend(1)
    match node:
        case Chars(ranges):
            return _class(ranges)
        case Sequence(parts):
            return "".join(map(emit, parts))
        case Choice(parts):
            return f"({'|'.join(map(emit, parts))})"
        case Repeat(part, least, most):
            text = emit(part) if isinstance(part, Chars | Choice) else f"({emit(part)})"
            return text + quantifier(least, most)


def quantifier(least: int, most: int | None) -> str:
    counted = f"{{{least}}}" if least == most else f"{{{least},{'' if most is None else most}}}"
    return {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((least, most), counted)


def _spelled(ranges: Ranges) -> Ranges:
    """What a class lists: an open-ended one is written negated."""
    return invert(ranges) if ranges[-1][1] == LAST else ranges


def _class(ranges: Ranges) -> str:
    listed = _spelled(ranges)
    if not listed:
        return r"([^\x0A]|[\x0A])"
    spend(2 + 2 * len(listed))
    body = "".join(_char(a) if a == b else f"{_char(a)}-{_char(b)}" for a, b in listed)
    # xgrammar 0.2 reads every hex digit after \x, not only two.
    body = re.sub(r"(?<=\\x..)[0-9A-Fa-f]+", lambda run: _escaped(run[0]), body)
    if listed is not ranges:
        return f"[^{body}]"
    return body if len(body) == 1 and body.isascii() else f"[{body}]"


def _char(code: int) -> str:
    char = chr(code)
    return char if code > 127 or char.isalnum() or char in "_@:,=" else _escaped(char)


def _escaped(text: str) -> str:
    return "".join(f"\\x{ord(char):02X}" for char in text)


_ESCAPE = r"\\[nrt\\.+*?()\[\]{}|^$-]"
_MEMBER = rf"(?:[^\\\[\]^&~|\0-]|{_ESCAPE})"
_ATOM = rf"[^\\\[\](){{}}|^$*+?\0]|{_ESCAPE}|\[\^?(?:{_MEMBER}(?:-{_MEMBER})?)++-?\]|\)"
_COUNT = r"(?:[*+?]|\{[1-9][0-9]*(?:,[0-9]*)?\}|\{0,[1-9][0-9]*\})\??"
_RUN = rf"(?:(?:\((?:\?:)?(?![|)]))*+(?:{_ATOM})(?:{_COUNT})?)++"
_PLAIN = re.compile(rf"(?:\^|\\A)?({_RUN}(?:\|(?!\)){_RUN})*+)(?:\$|\\Z)?")


def as_written(pattern: str) -> str | None:
    """A valid pattern without its anchors, if every engine takes it as it is."""
    plain = _PLAIN.fullmatch(pattern)
    # A range that holds a surrogate raises in TGI's model server.
    return plain[1] if plain and not re.search("[\ud800-\udfff]|-[^\0-\udfff]", pattern) else None
