"""An outline that says less, for when a grammar of the whole would take too long to write."""

from collections.abc import Callable
from typing import TypeVar

from gateway.core.request import Json
from gateway.grammar import structure
from gateway.grammar.check import root_types
from gateway.grammar.merge import kind_of
from gateway.grammar.prune import Part
from gateway.grammar.work import Exhausted, Meter, spend

T = TypeVar("T")

_STEPS = 1_000_000
_LEVELS = (3, 2, 1)
_STEPS_FOR_A_LEVEL = 250_000
_MAX_VALUES = 512  # of an enum; a forced call has one with each tool's name
_FREE = {"object": structure.FREE_OBJECT, "array": structure.FREE_ARRAY}


def affordable(outline: Json, write: Callable[[Json], T]) -> T:
    """What `write` makes of the most detailed outline that it finishes within its steps."""
    for levels in (None, *_LEVELS):
        try:
            with Meter(_STEPS if levels is None else _STEPS_FOR_A_LEVEL):
                return write(outline if levels is None else coarsened(outline, levels))
        except (Exhausted, RecursionError):
            continue
    return write(_either([_bare(kind) for kind in sorted(root_types(outline))]))


def coarsened(outline: Json, levels: int) -> Json:
    """Names, types and short enums for so many levels of objects and arrays, and then types."""
    definitions = outline.get("$defs", {})
    kept = {name: _cut(one, levels - 1) for name, one in definitions.items()}
    return ({"$defs": kept} if kept else {}) | _cut(outline, levels)


def _cut(node: Json, levels: int) -> Json:
    spend(5)
    if "$ref" in node:
        return {"$ref": node["$ref"]}
    if "anyOf" in node:
        return _either([_cut(one, levels) for one in node["anyOf"]])
    if values := node.get("enum"):
        spend(len(values))
        kinds = sorted(set(map(kind_of, values)))
        is_short = len(values) <= _MAX_VALUES and len(str(values)) <= 32 * _MAX_VALUES
        is_plain = is_short and _FREE.keys().isdisjoint(kinds)
        return {"enum": values} if is_plain else _either(list(map(_bare, kinds)))
    if "type" not in node:
        return {}
    if not levels or node["type"] not in _FREE or "prefixItems" in node:
        return _bare(node["type"])

    def inner(part: Part) -> Part:
        return False if part is False else _cut(part, levels - 1)

    if node["type"] == "array":
        return {"type": "array", "items": inner(node["items"])}
    others = {} if "patternProperties" in node else inner(node["additionalProperties"])
    kept: Json = {"type": "object", "additionalProperties": others}
    if "properties" in node:
        kept["properties"] = {name: inner(one) for name, one in node["properties"].items()}
    return kept | ({"required": node["required"]} if "required" in node else {})


def _bare(kind: str) -> Json:
    return _FREE.get(kind) or {"type": kind}


def _either(options: list[Json]) -> Json:
    branches = (one for part in options for one in part.get("anyOf", [part]))
    flat = list({structure.spelling(one): one for one in branches}.values())
    return {} if {} in flat else {"anyOf": flat} if len(flat) > 1 else flat[0]
