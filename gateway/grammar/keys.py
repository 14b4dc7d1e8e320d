"""Keys other than an object's properties, so that a property cannot come back with another type.

Each character of a name that is compared costs an engine a pass over its vocabulary. So only the
first `depth` characters are, and then the last one or two: a key that agrees in those is out too.
"""

import json
from collections.abc import Iterable

from gateway.grammar.regex import EMPTY, Chars, Node, Repeat, either, invert, text, then
from gateway.grammar.strings import CHAR, NEEDS_ESCAPE, QUOTE, STRING, unwritable
from gateway.grammar.work import spend

REST = then(Repeat(CHAR, 0, None), QUOTE)


def other_key(names: Iterable[str], depth: int) -> Node:
    """Every branch runs to the closing quote, which xgrammar needs to be quick."""
    spelled = _spelled(names)
    return then(QUOTE, either(_ways(spelled, depth, REST, QUOTE))) if spelled else STRING


def short_other_key(names: Iterable[str], depth: int) -> Node:
    """The same keys, with the free rest written once."""
    spelled = _spelled(names)
    leaving = then(either(_ways(spelled, depth, EMPTY, None)), Repeat(CHAR, 0, None))
    staying = _ways(spelled, depth, None, EMPTY)
    return then(QUOTE, either([leaving, *staying]), QUOTE) if spelled else STRING


def early_other_key(names: Iterable[str], depth: int) -> Node:
    """Fewer keys: those that part from the names within `depth` characters, or go on after one.

    In between only the name can go on, and TGI scans such a state in a third of the time.
    """
    spelled = _spelled(names)
    ways = _ways(spelled, depth, EMPTY, None)
    for name in sorted(name for name in spelled if len(name) >= depth):
        spend(len(spelled) // 8)
        longer = (one[len(name)] for one in spelled if one != name and one.startswith(name))
        ways.append(then(text(name), _but(longer)))
    starts = {name[:length] for name in spelled for length in range(depth + 1)} - spelled
    short = [text(start) for start in sorted(starts) if "\\" not in start]
    leaving = then(either(ways), Repeat(CHAR, 0, None))
    return then(QUOTE, either([leaving, *short]), QUOTE) if spelled else STRING


def unlike(names: Iterable[str], others: Iterable[str], depth: int) -> list[str]:
    """Those of `names` that can be ruled out without ruling out one of `others`."""
    starts = {(other[:depth], other[-1:]) for other in others}
    return [name for name in names if (name[:depth], name[-1:]) not in starts]


def _spelled(names: Iterable[str]) -> set[str]:
    texts = (json.dumps(name, ensure_ascii=False)[1:-1] for name in names)
    spelled = set(texts)
    spend(sum(4 + len(name) // 8 for name in spelled))
    return {name for name in spelled if not any(map(unwritable, name))}


def _but(chars: Iterable[str]) -> Node:
    return Chars(invert([*NEEDS_ESCAPE, *((ord(char), ord(char)) for char in chars)]))


def _ways(names: set[str], depth: int, rest: Node | None, end: Node | None) -> list[Node]:
    """`rest` follows a character that no name has there, and `end` a key that is no name."""
    ways = [] if end is None or "" in names else [end]
    longer = sorted(filter(None, names))
    spend(2 + len(longer))
    if longer and not depth:
        lasts = sorted({name[-1] for name in longer})
        endings = [_but(lasts)]
        if len(longer) == 1 and len(name := longer[0]) > 1 and "\\" not in name:
            endings.append(then(_but(name[-2]), text(name[-1])))
        ending = then(Repeat(_but(""), 0, None), either(endings))
        return ways if end is None else [*ways, then(ending, end)]
    branches: dict[str, set[str]] = {}
    for name in longer:
        branches.setdefault(name[0], set()).add(name[1:])
    if rest is not None:
        ways.append(then(_but(branches), rest))
    for char, tails in branches.items():
        if char != "\\" and (onward := _ways(tails, depth - 1, rest, end)):
            ways.append(then(text(char), either(onward)))
    return ways
