"""Regex trees for JSON, from exact and large to rough and small."""

import re
from collections.abc import Callable, Iterator
from itertools import groupby

from gateway.core.request import Json
from gateway.grammar import keys, numbers, regex, strings, structure
from gateway.grammar.merge import TYPES
from gateway.grammar.regex import EMPTY, Chars, Node, Repeat, either, maybe, text, then
from gateway.grammar.structure import COLON, COMMA
from gateway.grammar.work import constant, spend

Inside = Callable[[Json], Node]  # writes a value that an object or array holds

FREE_DEPTH = 8  # of the brackets in a value that is left free
_MAX_COUNT = 64  # TGI scans the vocabulary once for each counted character or item
_KEY_DEPTH = 3
_ALL = frozenset(TYPES)
_SCALAR = _ALL - {"array", "object"}
_UNNAMED: Json = {}  # stands for the free value of a key that the schema does not name
_GAP = maybe(COMMA)  # before a member that may or may not be the first

# Text that is JSON if the model puts commas and brackets where they belong. It grows by a few
# states for each level, where exact JSON doubles.
_ROUGH = r'[-+.0-9Eaeflnrstu]|[,:] ?|"([^"\\\x00-\x1F]|\\["\\/bfnrtu])*"'
_ROUGH_CHAR = regex.parse(r'[^"\\\x00-\x1F]|\\["\\/bfnrtu]')


@constant
def _rough(opener: str, closer: str, depth: int) -> Node:
    inner = [_rough(r"[\[{]", r"[\]}]", depth - 1)] if depth > 1 else []
    inside = Repeat(either([regex.parse(_ROUGH), *inner]), 0, None)
    return then(regex.parse(opener), inside, regex.parse(closer))


@constant
def of_types(kinds: frozenset[str], depth: int = FREE_DEPTH) -> Node:
    """The smallest regex that binds a value's type."""
    options = [strings.STRING] if "string" in kinds else []
    if numeric := sorted(kinds & {"integer", "number"}):
        options.append(numbers.number({"type": numeric[-1]}, None))
    for kind in sorted(kinds & structure.WORDS.keys()):
        options += map(strings.literal, structure.WORDS[kind])
    pairs = [pair for kind, pair in (("array", "[]"), ("object", "{}")) if kind in kinds]
    if pairs:
        opener, closer = (f"[{re.escape(''.join(side))}]" for side in zip(*pairs, strict=True))
        options.append(_rough(opener, closer, depth))
    return either(options)


@constant
def free(kind: str, levels: int) -> Node:
    """Any object or array, exact for so many levels."""
    inner = of_types(_ALL)
    if levels > 1:
        scalars = of_types(_SCALAR)
        inner = either([scalars, free("array", levels - 1), free("object", levels - 1)])
    if kind == "array":
        return _bracketed(structure.listed(inner, 0, None))
    return _braced(structure.listed(then(strings.STRING, COLON, inner), 0, None))


def _bracketed(inside: Node) -> Node:
    return then(text("["), inside, text("]"))


def _braced(inside: Node) -> Node:
    return then(text("{"), inside, text("}"))


@constant
def anything() -> Node:
    return either([of_types(_SCALAR), free("array", 1), free("object", 1)])


def rough_escapes(tree: Node) -> Node:
    """In strings of any length, the four digits after `\\u` are left to the model.

    They take more states than the rest of a string. Read backwards they take far more, since any
    four hex digits may turn out to be an escape.
    """
    spend(1)
    if isinstance(tree, Chars):
        return tree
    if not isinstance(tree, Repeat):
        return type(tree)(tuple(map(rough_escapes, tree.parts)))
    free_text = tree.most is None and tree.part == strings.CHAR
    return Repeat(_ROUGH_CHAR if free_text else rough_escapes(tree.part), tree.least, tree.most)


def rough_value(depth: int = FREE_DEPTH) -> Node:
    return of_types(_ALL, depth)


def scalars(node: Json, count_digits: bool) -> Iterator[Node]:
    """A string or a number, each time saying less of it."""
    if node["type"] != "string":
        if count_digits:
            yield numbers.number(node)
        yield numbers.number(node, None)
        if max(node.get("minimum", -1), node.get("exclusiveMinimum", -1)) >= 0:
            yield numbers.number({"type": node["type"], "minimum": 0}, None)
        return
    shape = {key: node[key] for key in ("pattern", "format") if key in node}
    least = min(node.get("minLength", 0), _MAX_COUNT)
    if node.get("maxLength", _MAX_COUNT + 1) <= _MAX_COUNT:
        yield strings.string(node)
    yield strings.string(shape | {"minLength": least})
    yield strings.string(shape | {"minLength": min(least, 1)})
    yield strings.string({"minLength": min(least, 1)})


def array(node: Json, inside: Inside, counted: bool) -> Node:
    fixed = [inside(item) for item in node.get("prefixItems", ())]
    rest = None if node["items"] is False else inside(node["items"])
    least, most = node.get("minItems", 0), node.get("maxItems")
    least = min(least, _MAX_COUNT if counted else 1)
    most = most if counted and most is not None and most <= _MAX_COUNT else None
    return _bracketed(structure.items(fixed, rest, least, most))


def lean_array(item: Node, may_be_empty: bool) -> Node:
    """The item is written once, so the commas are left to the model."""
    return _bracketed(Repeat(then(_GAP, item), 0 if may_be_empty else 1, None))


def exact_object(node: Json, inside: Inside, unnamed: Node | None) -> Node:
    """Given `unnamed`, it spends little on other keys, and that stands for their free values."""
    required = set(node.get("required", ()))
    members = [
        (then(strings.literal(name), COLON, inside(one)), name in required)
        for name, one in structure.named(node).items()
    ]
    names = list(node.get("properties", ()))
    apart = names if structure.is_open(node) else []
    if unnamed:
        other_key = keys.early_other_key(set(apart) - required, _KEY_DEPTH)
    else:
        other_key = keys.short_other_key(apart, _KEY_DEPTH)
    # Beside properties such keys are rare, and their values are left rough.
    others = [
        then(key, COLON, (unnamed or rough_value()) if names and not one else inside(one))
        for key, one in structure.unnamed(node, other_key)
    ]
    if others:
        members.append((structure.listed(either(others), 1, None), False))
    some = _in_order(members)
    return _braced(some if required or node.get("minProperties") else maybe(some))


def _in_order(members: list[tuple[Node, bool]]) -> Node:
    """One member or more, given with whether each is required. Commas are exact."""
    first = next((place for place, (_, required) in enumerate(members) if required), None)
    if first is not None:
        before = [maybe(then(member, COMMA)) for member, _ in members[:first]]
        return then(*before, members[first][0], *_after_commas(members[first + 1 :]))
    if len(members) < 2:
        return then(*(member for member, _ in members))
    front, back = members[: len(members) // 2], members[len(members) // 2 :]
    return either([then(_in_order(front), *_after_commas(back)), _in_order(back)])


def _after_commas(members: list[tuple[Node, bool]]) -> list[Node]:
    return [then(COMMA, one) if required else maybe(then(COMMA, one)) for one, required in members]


class LeanObject:
    """An object in which each value is written once, so some commas are left to the model.

    If `grouped`, optional properties that stand together share one copy of an equal value, and
    may come in any order. Properties that are not `kept` count as other keys, with any value.
    If all are kept, `unnamed` stands for an other key's free value, and takes no share of the room.
    """

    def __init__(self, node: Json, kept: set[str], grouped: bool, unnamed: Node | None) -> None:
        named = structure.named(node)
        spend(5 + len(named))
        required = kept.intersection(node.get("required", ()))
        optional = [name for name in node.get("properties", ()) if name not in required]
        apart = [name for name in optional if name in kept or name not in named]
        if not structure.is_open(node) and len(kept) == len(named):
            apart = []
        apart = keys.unlike(apart, named.keys() - kept, _KEY_DEPTH)
        sparing = unnamed is not None and len(kept) == len(named)
        other_key = (keys.early_other_key if sparing else keys.short_other_key)(apart, _KEY_DEPTH)
        # Each step is a choice of members, and how often it is taken.
        self._steps: list[tuple[list[tuple[Node, Json]], int, int | None]] = []
        for needed, names in groupby(named, required.__contains__):
            run = list(names)
            members = [(name, named[name]) for name in run if name in kept]
            if needed or not grouped:
                self._steps += [([(strings.literal(k), v)], needed, 1) for k, v in members]
            else:
                dropped: list[tuple[Node, Json]] = [(other_key, {})] * (len(members) < len(run))
                groups = structure.grouped(members)
                alike = [(either(map(strings.literal, k)), value) for k, value in groups]
                self._steps.append((alike + dropped, 0, None))
        others = structure.unnamed(node, other_key)
        self._unnamed = unnamed or rough_value()
        if sparing:
            others = [(key, one or _UNNAMED) for key, one in others]
        if others:
            last = self._steps.pop()[0] if self._steps and self._steps[-1][2] is None else []
            self._steps.append((last + [one for one in others if one not in last], 0, None))

    def values(self) -> list[Json]:
        values = (value for members, _, _ in self._steps for _, value in members)
        return [value for value in values if value is not _UNNAMED]

    def tree(self, inside: Inside) -> Node:
        parts: list[Node] = []
        gap: Node = EMPTY
        for members, least, most in self._steps:
            choice = either(
                then(key, COLON, self._unnamed if value is _UNNAMED else inside(value))
                for key, value in members
            )
            before = _GAP if most is None and gap == EMPTY else gap
            parts.append(structure.repeat(then(before, choice), least, most))
            gap = COMMA if least or gap == COMMA else _GAP
        return _braced(then(*parts))
