"""The most work that the validator can need for one value, counted before it is given the value.

It cannot be interrupted, and holds up the whole process. A tick is about 10 ns of it.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from gateway.core.request import Json
from gateway.grammar.memory import Weighed
from gateway.grammar.patterns import estimate, key_patterns
from gateway.grammar.survey import INNER, INNER_MAPS, UNEVALUATED, Survey, count_values, under
from gateway.grammar.work import spend

TICKS_PER_STEP = 100
_KEYWORD, _COMPARISON, _CALL, _DIVISION = 2, 3, 150, 300
_LONG_DIVISION = 15  # times as slow, where a number has hundreds of digits when written out
_LISTS = ("required", "allOf", "anyOf", "oneOf", "dependencies", "dependentRequired")
_FOR_MEMBERS = ("additionalProperties", "unevaluatedProperties")
_FOR_ITEMS = ("items", "additionalItems", "contains", "unevaluatedItems")

Applied = list[tuple[Json, int]]  # subschemas, each with how often it applies


@dataclass(slots=True)
class _Price:
    """Ticks for a value, and for each thing that it holds."""

    value: int = 0
    number: int = 0
    character: int = 0
    key_character: int = 0
    descendant: int = 0

    def add(self, other: "_Price", times: int) -> None:
        self.value += times * other.value
        self.number += times * other.number
        self.character += times * other.character
        self.key_character += times * other.key_character
        self.descendant += times * other.descendant


def _is_extreme(number: Any) -> bool:
    return isinstance(number, int | float) and number != 0 and not 1e-15 < abs(number) < 1e15


def _price(node: Json) -> _Price:
    price = _Price(_KEYWORD * (1 + len(node)))
    for key in node.keys() & _LISTS:
        if isinstance(listed := node[key], dict):
            price.value += _COMPARISON * count_values(listed)
        elif isinstance(listed, list):
            price.value += _COMPARISON * len(listed)
    values = node.get("enum")
    if isinstance(values, list) and not all(isinstance(one, str) for one in values):
        price.value += _COMPARISON * count_values(values)
    if "const" in node:
        price.value += _COMPARISON * count_values(node["const"])
    if "multipleOf" in node:
        price.number = _DIVISION * (_LONG_DIVISION if _is_extreme(node["multipleOf"]) else 1)
    price.character = len(node.keys() & {"minLength", "maxLength", "enum"})
    if node.keys() & {"format", "contentEncoding", "contentMediaType"}:
        price.value += _CALL
        price.character += 10
    if isinstance(node.get("pattern"), str):
        price.value += _CALL
        price.character += estimate(node["pattern"])[1]
    price.key_character = sum(estimate(key)[1] for key in key_patterns(node))
    price.key_character += not node.keys().isdisjoint((*INNER_MAPS, *INNER))
    price.descendant = 20 * bool(node.get("uniqueItems"))
    return price


@dataclass(slots=True)
class _Place:
    """All that applies to some values, and the places of what those hold."""

    applied: Applied
    price: _Price
    names: set[str]
    fixed_items: int
    inner: dict[str | int | None, "_Place"] = field(default_factory=dict)
    keys: "_Place | None" = None


class Effort(Weighed):
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self.held_bytes = survey.held_bytes
        self._prices = {key: _price(node) for key, node in survey.nodes.items()}
        self.per_character = self._ceiling(survey.root, {})  # of any answer's text
        if survey.recursive:
            self.per_character *= 1 + len(survey.recursive)
        if any(price.descendant for price in self._prices.values()) and survey.recursive:
            self.per_character *= 100  # each level of an answer is hashed again

    def _ceiling(self, node: Json, known: dict[int, int]) -> int:
        """As if every subschema applied to every character, but only one of the properties."""
        if id(node) not in known:
            known[id(node)] = 0
            price = self._prices[id(node)]
            ticks = price.value + price.number * _LONG_DIVISION // 4 + price.character
            ticks += price.key_character + price.descendant
            inner = [child for _, child in under(node, INNER, ("patternProperties",))]
            for child in (*self._survey.same_value[id(node)], *inner):
                ticks += self._ceiling(child, known)
            named = [self._ceiling(one, known) for _, one in under(node, (), ("properties",))]
            ticks += sum(named) if self._survey.recursive else max(named, default=0)
            known[id(node)] = ticks * _passes(node)
        return known[id(node)]

    def ticks(self, value: Any) -> int:
        """As if every branch were tried, and every key matched every pattern."""
        return self._ticks(value, self._place([(self._survey.root, 1)]))

    def _ticks(self, value: Any, place: _Place) -> int:
        if not place.applied:
            return 0
        spend(1)
        price = place.price
        ticks = price.value
        if isinstance(value, str):
            ticks += price.character * len(value)
        elif isinstance(value, dict):
            for key, member in value.items():
                ticks += price.key_character * (len(key) + 3) + self._ticks(key, self._keys(place))
                name = key if key in place.names else None
                ticks += self._ticks(member, self._inner(place, name))
        elif isinstance(value, list):
            ticks += price.key_character * len(value)
            ticks += price.descendant and price.descendant * count_values(value)
            for index, item in enumerate(value):
                ticks += self._ticks(item, self._inner(place, min(index, place.fixed_items)))
        elif price.number:
            ticks += price.number * (_LONG_DIVISION if _is_extreme(value) else 1)
        return ticks

    def _keys(self, place: _Place) -> _Place:
        if place.keys is None:
            place.keys = self._place([(one.get("propertyNames"), n) for one, n in place.applied])
        return place.keys

    def _inner(self, place: _Place, step: str | int | None) -> _Place:
        """The place of a named property, of an item, or of any other member."""
        if step not in place.inner:
            spend(2 * len(place.applied))
            held = [(child, n) for one, n in place.applied for child in _children(one, step)]
            place.inner[step] = self._place(held)
        return place.inner[step]

    def _place(self, entered: list[tuple[Any, int]]) -> _Place:
        survey = self._survey
        counts = Counter[int]()
        pending = [(node, times) for node, times in entered if id(node) in survey.nodes]
        while pending:
            spend(2)
            node, times = pending.pop()
            if id(node) in survey.recursive:  # the validator remembers its verdict on a value
                if id(node) in counts:
                    continue
                times = 1
            times *= _passes(node)
            counts[id(node)] += times
            pending += ((child, times) for child in survey.same_value[id(node)])
        place = _Place([(survey.nodes[key], n) for key, n in counts.items()], _Price(), set(), 0)
        for node, times in place.applied:
            names = _members(node, "properties")
            spend(3 + len(names) // 16)
            place.price.add(self._prices[id(node)], times)
            place.names.update(names)
            place.fixed_items = max(place.fixed_items, *map(len, _tuples(node)), 0)
        return place


def _passes(node: Json) -> int:
    return 1 if node.keys().isdisjoint(UNEVALUATED) else 3


def _members(node: Json, keyword: str) -> Json:
    return members if isinstance(members := node.get(keyword), dict) else {}


def _tuples(node: Json) -> list[list[Any]]:
    return [node[key] for key in ("prefixItems", "items") if isinstance(node.get(key), list)]


def _children(node: Json, step: str | int | None) -> list[Any]:
    if isinstance(step, int):
        fixed = [items[step] for items in _tuples(node) if step < len(items)]
        return [*fixed, *map(node.get, _FOR_ITEMS)]
    named = _members(node, "properties")
    own = [named[step]] if step is not None and step in named else map(node.get, _FOR_MEMBERS)
    return [*own, *_members(node, "patternProperties").values()]
