"""Two schemas as one that allows at least the values which fit both."""

from typing import Any

from gateway.core.request import Json
from gateway.grammar.work import spend

TYPES = ("string", "number", "boolean", "null", "array", "object")
NEVER: Json = {"not": {}}
# Marks a schema that lost a part in which more properties may be named.
INCOMPLETE = "dependentSchemas"

_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_KINDS = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def as_dict(schema: Any) -> Json:
    return schema if isinstance(schema, dict) else NEVER if schema is False else {}


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value)) or ("integer" if value % 1 == 0 else "number")


def types_of(node: Json) -> list[str]:
    named = node.get("type", TYPES)
    return [named] if isinstance(named, str) else list(named)


def allows(types: list[str], kind: str) -> bool:
    return kind in types or (kind == "integer" and "number" in types)


def among(values: list[Any], others: list[Any], wanted: bool = True) -> list[Any]:
    """The values that are, or are not, in `others`. To Python alone, true is 1."""

    def key(value: Any) -> Any:
        spend(1)
        if isinstance(value, dict):
            return frozenset((name, key(one)) for name, one in value.items())
        return kind_of(value), tuple(map(key, value)) if isinstance(value, list) else value

    known = set(map(key, others))
    return [value for value in values if (key(value) in known) == wanted]


def both(first: Json, second: Json) -> Json:
    """Neither has a $ref or an allOf of its own. Where two keywords clash, one is kept."""
    merged = first | second
    spend(3 + len(merged) // 8)
    for key in first.keys() & second.keys():
        merged[key] = _keyword(key, first[key], second[key])
        if key in ("anyOf", "oneOf"):
            merged[INCOMPLETE] = {}
    for one, other in ((first, second), (second, first)):
        if one.get("additionalProperties") is False and "patternProperties" not in one:
            named = one.get("properties", {})
            banned = [name for name in other.get("properties", ()) if name not in named]
            merged["properties"] = merged.get("properties", {}) | dict.fromkeys(banned, False)
    return merged


def _keyword(key: str, first: Any, second: Any) -> Any:
    if key in ("properties", "patternProperties"):
        twice = {name: {"allOf": [first[name], second[name]]} for name in first if name in second}
        return first | second | twice
    if key == "required":
        return list(dict.fromkeys(first + second))
    if key == "type":
        ours, theirs = types_of({key: first}), types_of({key: second})
        shared = [kind for kind in ours + theirs if allows(ours, kind) and allows(theirs, kind)]
        return list(dict.fromkeys(shared))
    if key == "enum":
        return among(first, second)
    if key == "not":
        return first if first in (True, {}) else second
    if key in ("items", "additionalProperties") and list not in (type(first), type(second)):
        return False if first is False or second is False else {"allOf": [first, second]}
    if key in _LOWER + _UPPER:
        return (max if key in _LOWER else min)(first, second)
    return second
