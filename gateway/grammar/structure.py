"""The pieces of JSON's objects and arrays, which GBNF and regexes share."""

from typing import Any

from gateway.core.request import Json
from gateway.grammar import strings
from gateway.grammar.regex import EMPTY, Node, Repeat, maybe, text, then
from gateway.grammar.work import spend

# The only blanks are one after a comma and one after a colon, so a model cannot get stuck in them.
BLANK = maybe(text(" "))
COMMA = then(text(","), BLANK)
COLON = then(text(":"), BLANK)


def repeat(part: Node, least: int, most: int | None) -> Node:
    return EMPTY if most == 0 else part if least == most == 1 else Repeat(part, least, most)


def listed(item: Node, least: int, most: int | None) -> Node:
    """Items with commas between them."""
    if most == 0:
        return EMPTY
    some = then(item, repeat(then(COMMA, item), max(least - 1, 0), most and most - 1))
    return some if least else maybe(some)


def items(fixed: list[Node], rest: Node | None, least: int, most: int | None) -> Node:
    """What stands between an array's brackets."""
    if not fixed:
        return EMPTY if rest is None else listed(rest, least, most)
    after: Node = EMPTY
    if rest is not None:
        after = repeat(then(COMMA, rest), max(least - len(fixed), 0), most and most - len(fixed))
    for place in reversed(range(len(fixed))):
        after = then(COMMA if place else EMPTY, fixed[place], after)
        after = after if place < least else maybe(after)
    return after


def named(node: Json) -> dict[str, Json]:
    """The properties that an object may have."""
    spend(1 + len(node.get("properties", ())) // 8)
    return {name: one for name, one in node.get("properties", {}).items() if one is not False}


def unnamed(node: Json, other_key: Node) -> list[tuple[Node, Json]]:
    """The key and the schema of each other kind of member."""
    keyed = node.get("patternProperties", {}).items()
    kinds = [(strings.string({"pattern": key}), one) for key, one in keyed if one is not False]
    if is_open(node):
        kinds.append((other_key, node["additionalProperties"]))
    return kinds


def spelling(node: Json) -> str:
    """The same for equal nodes."""
    written = str(node)
    spend(1 + len(written) // 40)
    return written


def grouped(members: list[tuple[str, Json]]) -> list[tuple[list[str], Json]]:
    """The names that go with each different value."""
    groups: dict[str, tuple[list[str], Json]] = {}
    for name, value in members:
        groups.setdefault(spelling(value), ([], value))[0].append(name)
    return list(groups.values())


def contents(node: Json) -> list[Json]:
    """The schemas of all that an object or array may hold."""
    keyed = [*node.get("properties", {}).values(), *node.get("patternProperties", {}).values()]
    rest = node["items" if node["type"] == "array" else "additionalProperties"]
    return [one for one in (*keyed, *node.get("prefixItems", ()), rest) if one is not False]


def is_open(node: Json) -> bool:
    return node["additionalProperties"] is not False


def united(objects: list[Json]) -> Json:
    """One object that allows what any of these does."""
    options: dict[str, list[Json]] = {}
    for one in objects:
        for name, value in named(one).items():
            options.setdefault(name, []).append(value)
    properties = {name: _any_of(values) for name, values in options.items()}
    spend(sum(map(len, options.values())))
    always = set(options).intersection(*(one.get("required", ()) for one in objects))
    required = [name for name in options if name in always]
    closed = not any(is_open(one) or "patternProperties" in one for one in objects)
    extra: Json = {"additionalProperties": False if closed else {}}
    return {"type": "object", "properties": properties, "required": required} | extra


def _any_of(options: list[Json]) -> Json:
    flat = list(
        {spelling(one): one for part in options for one in part.get("anyOf", [part])}.values()
    )
    if all("enum" in one for one in flat):
        return {"enum": [value for one in flat for value in one["enum"]]}
    return {} if {} in flat else {"anyOf": flat} if len(flat) > 1 else flat[0]


def exactly(value: Any) -> Json:
    """The outline of one value, which lets blanks into an array or an object."""
    spend(2)
    if isinstance(value, list):
        fixed = [exactly(one) for one in value]
        return {"type": "array", "prefixItems": fixed, "items": False, "minItems": len(fixed)}
    if isinstance(value, dict):
        properties = {name: exactly(one) for name, one in value.items()}
        shape = {"properties": properties, "required": list(value), "additionalProperties": False}
        return {"type": "object"} | shape
    return {"enum": [value]}


def split_enum(node: Json) -> tuple[list[Any], list[Json]]:
    """Its scalars, and the outlines of its other values."""
    spend(len(node["enum"]) // 2)
    scalars = [value for value in node["enum"] if not isinstance(value, dict | list)]
    return scalars, [exactly(value) for value in node["enum"] if isinstance(value, dict | list)]


FREE_OBJECT: Json = {"type": "object", "additionalProperties": {}}
FREE_ARRAY: Json = {"type": "array", "items": {}}
SCALARS: list[Json] = [{"type": kind} for kind in ("string", "number", "boolean", "null")]
WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
