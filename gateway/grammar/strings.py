"""JSON strings and fixed values, as regex trees of their text."""

import json
import math
from functools import lru_cache
from typing import Any

from gateway.core.request import Json
from gateway.grammar import regex
from gateway.grammar.automaton import Automaton
from gateway.grammar.memory import remembered
from gateway.grammar.patterns import split_lookaheads
from gateway.grammar.regex import (
    EMPTY,
    Chars,
    Choice,
    Node,
    Repeat,
    Sequence,
    either,
    invert,
    maybe,
    text,
    then,
)
from gateway.grammar.work import Exhausted, Meter, constant, spend

MAX_COUNT = 500  # llama.cpp b9222 drops a grammar in which one repeat makes 2,000 rules
_FEW_RANGES = 8
_STEPS_FOR_A_PATTERN = 60_000

QUOTE = text('"')
NEEDS_ESCAPE = ((0, 31), (34, 34), (92, 92))
_SHORT = {8: "b", 9: "t", 10: "n", 12: "f", 13: "r", 34: '"', 47: "/", 92: "\\"}
_UNICODE = regex.parse("u" + "[0-9a-fA-F]" * 4)

_DAYS = "(0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)"
_DATE = f"[0-9]{{4}}-({_DAYS}|02-(0[1-9]|[12][0-9]))"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]{{1,9}})?([Zz]|[+-]{_CLOCK})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[A-Za-z0-9][A-Za-z0-9-]*(\.[A-Za-z0-9][A-Za-z0-9-]*)*"
_WORD = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_IN_URI = r"[A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=%-]*"
# These have a fixed shape, so they say more than a pattern or a length beside them.
SHAPES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
FORMATS = SHAPES | {
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "hostname": _HOST,
    "email": rf"{_WORD}(\.{_WORD})*@{_HOST}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_IN_URI}",
}


def _spelled(ranges: regex.Ranges) -> Node:
    """One of these characters inside a JSON string."""
    if len(ranges) <= _FEW_RANGES:
        return _spelled_often(ranges)
    spend(2 * len(ranges))
    return _spell(ranges)


@lru_cache(maxsize=512)  # about 1 MiB
def _spelled_often(ranges: regex.Ranges) -> Node:
    with Meter():  # the steps must not depend on what is cached
        return _spell(ranges)


def _spell(ranges: regex.Ranges) -> Node:
    def has(code: int) -> bool:
        return any(low <= code <= high for low, high in ranges)

    bare = invert([*invert(ranges), *NEEDS_ESCAPE])
    wide = ranges[-1][1] == regex.LAST
    letters = [ord(c) for code, c in _SHORT.items() if has(code) and (wide or c != "/")]
    escapes: list[Node] = [Chars(invert(invert((c, c) for c in letters)))] if letters else []
    if wide:
        escapes.append(_UNICODE)
    elif controls := [code for code in range(32) if has(code) and code not in _SHORT]:
        escapes.append(then(text("u00"), either(text(f"{code:02x}") for code in controls)))
    options: list[Node] = [Chars(bare)] if bare else []
    return either(options + ([then(text("\\"), either(escapes))] if escapes else []))


CHAR = _spelled(regex.ANY_CHAR.ranges)
STRING = then(QUOTE, Repeat(CHAR, 0, None), QUOTE)


def _escaped(node: Node) -> Node:
    spend(2)
    match node:
        case Chars(ranges):
            return _spelled(ranges)
        case Repeat(part, least, most):
            return Repeat(_escaped(part), least, most)
        case Sequence(parts) | Choice(parts):
            return type(node)(tuple(map(_escaped, parts)))


def string(node: Json) -> Node:
    return then(QUOTE, contents(node), QUOTE)


def contents(node: Json) -> Node:
    """What stands between the quotes."""
    least, most = node.get("minLength", 0), node.get("maxLength")
    format = node.get("format")
    if format in SHAPES or (format and "pattern" not in node and most is None):
        return _format(format)
    body = searched(node["pattern"]) if "pattern" in node else None
    return _escaped(_sized(body or Repeat(regex.ANY_CHAR, 0, None), least, most))


@constant
def _format(name: str) -> Node:
    return regex.parse(FORMATS[name])


def _sized(body: Node, least: int, most: int | None) -> Node:
    """Lengths can be applied where all of a pattern but one repeated class has a fixed length."""
    parts: list[Node] = list(body.parts) if isinstance(body, Sequence) else [body]
    loose = [place for place, part in enumerate(parts) if not isinstance(part, Chars)]
    run = parts[loose[0]] if len(loose) == 1 else None
    if not isinstance(run, Repeat) or not isinstance(run.part, Chars):
        return body
    fixed = len(parts) - 1
    tops = [top for top in (run.most, None if most is None else most - fixed) if top is not None]
    low, high = max(run.least, least - fixed), min(tops, default=None)
    if high is not None and low > high:
        return body
    parts[loose[0]] = EMPTY if high == 0 else Repeat(run.part, low, high)
    return then(*parts)


@remembered
def searched(pattern: str) -> Node | None:
    """The texts in which a schema's pattern is found, or None if an engine might not survive it."""
    meter = Meter(_STEPS_FOR_A_PATTERN)
    try:
        with meter:
            tree = regex.parse(split_lookaheads(pattern)[1], anywhere=True)
            is_safe = _measure(tree)[1] <= MAX_COUNT and Automaton(tree, 30_000).ambiguity <= 16
    except (regex.Refusal, Exhausted):
        is_safe = False
    spend(meter.spent)
    return tree if is_safe else None


def _measure(node: Node) -> tuple[int, float]:
    """Its shortest match, and its size with counts written out."""
    if isinstance(node, Chars):
        return 1, 1
    if isinstance(node, Repeat):
        shortest, size = _measure(node.part)
        count = node.least + 1 if node.most is None else node.most
        # To llama.cpp a repeat of something that may be empty is left recursion.
        unsafe = shortest == 0 and node.most != 1
        return shortest * node.least, math.inf if unsafe else size * count
    parts = [_measure(part) for part in node.parts]
    lengths = [shortest for shortest, _ in parts]
    shortest = min(lengths) if isinstance(node, Choice) else sum(lengths)
    return shortest, sum(size for _, size in parts)


def literal(value: Any) -> Node:
    """A string, number, boolean or null. Some tokenizers can write `é` only as `\\u00e9`."""
    if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        return then(text(str(int(value))), maybe(text(".0")))
    spend(8 + (len(value) if isinstance(value, str) else 0))
    spellings = [json.dumps(value, ensure_ascii=False), json.dumps(value)]
    return either(text(one) for one in spellings if not any(map(unwritable, one)))


def unwritable(char: str) -> bool:
    return "\ud800" <= char <= "\udfff"
