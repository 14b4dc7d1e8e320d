"""A schema as an outline: the keywords that can steer a model. The check enforces the rest.

An outline is itself a schema. Each node is ANY, a $ref, an enum, an anyOf, or has one type.
An object always states `additionalProperties` and an array `items`; these and a property may be
false. Keywords are kept by name, never passed along.
"""

import math
import re
from typing import Any, TypeGuard

from gateway.core.request import Json
from gateway.grammar import merge, strings
from gateway.grammar.merge import as_dict
from gateway.grammar.patterns import patterns
from gateway.grammar.prune import Part, pruned
from gateway.grammar.survey import resolve
from gateway.grammar.work import Exhausted, Meter, spend

ANY: Json = {}
MAX_COUNT = strings.MAX_COUNT
_MAX_BOUND = 1e19  # a number has at most 20 digits in any case
_BUDGET = 2_000_000  # about the characters read and written; past it, parts are left free
_PATTERN_STEPS = 300_000  # past them, patterns are left to the check
_MAX_DEPTH = 24
_FEW_PROPERTIES = 8
_SHORT = 800  # characters
_IMPLIED = {"properties": "object", "required": "object", "additionalProperties": "object"}
_IMPLIED |= {"patternProperties": "object"}
_IMPLIED |= {"items": "array", "prefixItems": "array", "pattern": "string"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LIMITS = (*_BOUNDS, "minLength", "maxLength", "minItems", "maxItems", "format", "not")
_STEERING = frozenset({*_IMPLIED, *_LIMITS, "type", "enum", "const", "anyOf", "oneOf", "allOf"})
_EVERY_KEY = re.compile(r"\^?(\.(\*|\+|\{1,\})|\(\.[*+]\))\$?")  # such as .* and ^.+$
_CONDITIONS = ("if", "dependencies", "dependentRequired", merge.INCOMPLETE)


def outline(root: Json, arguments: bool = False) -> Json:
    """`arguments` says that it describes a function's, which takes no names but those given."""
    return _Loosener(root, arguments).outline()


class _Loosener:
    def __init__(self, root: Json, arguments: bool) -> None:
        self._root = root
        self._arguments = arguments
        self._old_draft = bool(re.search("draft-0[467]", str(root.get("$schema"))))
        self._small = _count_properties(root) <= _FEW_PROPERTIES and len(str(root)) <= _SHORT
        self._published = bool(root.keys() & {"$schema", "$id", "id"})
        self._left = _BUDGET
        self._patterns = Meter(_PATTERN_STEPS)
        self._names: dict[int, str] = {}
        self._targets: list[tuple[str, Any]] = []

    def outline(self) -> Json:
        top = self._merge(self._root)
        named = top.keys() & {"properties", "required", "anyOf", "oneOf"}
        if self._arguments and not any(top[key] for key in named) and not _needs_more(top, 0):
            top = {"additionalProperties": "patternProperties" in top} | top
        root = self._visit(top, 0)
        # The list grows as it is read.
        definitions = {name: self._visit(target, 0) for name, target in self._targets}
        spend(self._patterns.spent)
        return pruned(root, definitions)

    def _steers(self, pattern: str) -> bool:
        try:
            with self._patterns:
                spend(1)
                return strings.searched(pattern) is not None
        except Exhausted:
            return False

    def _reference(self, ref: str) -> Json:
        spend(3 + len(ref) // 8)
        target = resolve(self._root, ref)
        if id(target) not in self._names:
            self._names[id(target)] = f"d{len(self._names)}"
            self._targets.append((self._names[id(target)], target))
        return {"$ref": f"#/$defs/{self._names[id(target)]}"}

    def _only_ref(self, node: Json) -> str | None:
        """The $ref that says all there is to say of the node."""
        beside = node.keys() & _STEERING
        if "$ref" in node:
            return str(node["$ref"]) if self._old_draft or beside <= {"type"} else None
        if beside == {"allOf"} and len(node["allOf"]) == 1:
            return self._only_ref(as_dict(node["allOf"][0]))
        return None

    def _merge(self, node: Json) -> Json:
        """The node with its $ref and allOf folded in."""
        parts = [resolve(self._root, node["$ref"])] if "$ref" in node else []
        if parts and self._old_draft:  # these drafts ignore whatever stands beside a $ref
            node = {}
        merged = {key: value for key, value in node.items() if key not in ("$ref", "allOf")}
        if "const" in merged:
            merged["enum"] = [merged.pop("const")]
        for part in (*parts, *node.get("allOf", ())):
            if self._left > 0:
                merged = merge.both(merged, self._merge(as_dict(part)))
                self._left -= _cost(merged)
        return merged

    def _visit(self, schema: Any, depth: int) -> Part:
        spend(10)
        self._left -= 50
        node = as_dict(schema)
        if self._left < 0 or depth > _MAX_DEPTH:
            return ANY
        if ref := self._only_ref(node):
            return self._reference(ref)
        node = self._merge(node)
        self._left -= _cost(node)
        if self._left < 0 or not node.keys() & _STEERING:
            return ANY
        types = _types(node)
        if "enum" in node:
            values = _values(node, types)
            return {"enum": values} if values else False
        if types and (union := next((key for key in ("anyOf", "oneOf") if key in node), None)):
            return self._union(node, union, depth + 1)
        implied = [_IMPLIED[key] for key in node if key in _IMPLIED and "type" not in node]
        if implied and implied[0] in types:
            types = implied[:1]
        return _either([self._typed(node, kind, depth + 1) for kind in types])

    def _union(self, node: Json, key: str, depth: int) -> Part:
        spend(len(node) * len(node[key]) // 8)
        shared = {name: value for name, value in node.items() if name != key}
        options = []
        for option in node[key]:
            plain = shared.keys() & _STEERING <= {"type"} and self._only_ref(as_dict(option))
            options.append(self._visit(option if plain else shared | {"allOf": [option]}, depth))
            if self._left < 0:
                return ANY
        return _either(options)

    def _typed(self, node: Json, kind: str, depth: int) -> Part:
        if kind == "object":
            kept = self._object(node, depth)
        elif kind == "array":
            kept = self._array(node, depth)
        elif kind == "string":
            kept = _string(node, "pattern" in node and self._steers(node["pattern"]))
        else:
            kept = _bounds(node, kind == "integer") if kind in ("integer", "number") else {}
        return False if kept is None else {"type": kind} | kept

    def _object(self, node: Json, depth: int) -> Json | None:
        required = list(dict.fromkeys(node.get("required", ())))
        named = node.get("properties", {})
        keyed = node.get("patternProperties", {})
        extra = node.get("additionalProperties", True)
        undeclared = {name: True if keyed else extra for name in required if name not in named}
        if "additionalProperties" not in node and self._is_closed(node):
            extra = False
        if every := next((key for key in keyed if _EVERY_KEY.fullmatch(key)), None):
            extra, keyed = keyed[every], {}
        if not all(map(self._steers, keyed)):
            extra, keyed = {"anyOf": [extra, *keyed.values()]}, {}
        properties = {name: self._visit(one, depth) for name, one in (named | undeclared).items()}
        kept: Json = {"properties": properties} if properties else {}
        kept |= {"required": required} if required else {}
        kept["additionalProperties"] = self._visit(extra, depth)
        if keyed and kept["additionalProperties"] != ANY:
            kept["patternProperties"] = {k: self._visit(one, depth) for k, one in keyed.items()}
        counts = _counts(node, "minProperties", "maxProperties")
        return None if counts is None else kept | counts

    def _is_closed(self, node: Json) -> bool:
        """Whether to allow only the named properties, though the schema does not say so.

        A small model that may add keys often adds them until the token limit. A schema that was
        written for one request seldom means to allow them; one that describes a file format does.
        """
        named = node.get("properties", {})
        usable = sum(one not in (False, merge.NEVER) for one in named.values())
        if not usable or "patternProperties" in node or _needs_more(node, usable):
            return False
        if "unevaluatedProperties" in node:
            return node["unevaluatedProperties"] is False
        all_required = named.keys() == set(node.get("required", ()))
        # Any two signs of the first kind will do.
        return self._arguments or all_required + self._small + (not self._published) >= 2

    def _array(self, node: Json, depth: int) -> Json | None:
        counts = _counts(node, "minItems", "maxItems")
        if counts is None:
            return None
        fixed, rest = node.get("prefixItems", []), node.get("items", True)
        if isinstance(rest, list):
            fixed, rest = rest, node.get("additionalItems", True)
        fixed = [self._visit(item, depth) for item in fixed[: counts.get("maxItems")]]
        if len(fixed) > _MAX_DEPTH * 2:  # each one nests the grammar further
            return {"items": _either([*fixed, self._visit(rest, depth)])} | counts
        rest = False if len(fixed) == counts.get("maxItems") else self._visit(rest, depth)
        return ({"prefixItems": fixed} if fixed else {}) | {"items": rest} | counts


def _count_properties(part: Any) -> int:
    if isinstance(part, list):
        return sum(map(_count_properties, part))
    if not isinstance(part, dict):
        return 0
    return len(as_dict(part.get("properties"))) + sum(map(_count_properties, part.values()))


def _needs_more(node: Json, named: int) -> bool:
    return node.get("minProperties", 0) > named or any(key in node for key in _CONDITIONS)


def _cost(node: Json) -> int:
    copied = [node.get(key) for key in ("enum", "required")]
    length = len(str([copied, *node, *node.get("properties", ())]))
    spend(3 + length // 20)
    return length + sum(100 + 5 * len(pattern) for pattern in patterns(node))


def _either(options: list[Part]) -> Part:
    flat = [one for part in options if part is not False for one in part.get("anyOf", [part])]
    if ANY in flat:
        return ANY
    return {"anyOf": flat} if len(flat) > 1 else flat[0] if flat else False


def _types(node: Json) -> list[str]:
    """Its types, less those that a `not` rules out whole."""
    banned = as_dict(node.get("not", False))
    if banned.keys() - {"type", "title", "description", "$comment"}:
        return merge.types_of(node)
    return [kind for kind in merge.types_of(node) if not merge.allows(merge.types_of(banned), kind)]


def _values(node: Json, types: list[str]) -> list[Any]:
    spend(len(node["enum"]))
    values = [value for value in node["enum"] if merge.allows(types, merge.kind_of(value))]
    banned = as_dict(node.get("not"))
    if banned.keys() in ({"enum"}, {"const"}):
        return merge.among(values, banned.get("enum", [banned.get("const")]), wanted=False)
    return values


def _counts(node: Json, low: str, high: str) -> Json | None:
    if node.get(low, 0) > node.get(high, math.inf):
        return None
    kept = {low: min(int(node[low]), MAX_COUNT)} if node.get(low) else {}
    return kept | ({high: int(node[high])} if node.get(high, math.inf) <= MAX_COUNT else {})


def _bounds(node: Json, whole: bool) -> Json | None:
    """At most one bound on each side, and for an integer an inclusive one."""
    kept: Json = {}
    ends = []
    for sign, key in ((1, "minimum"), (-1, "maximum")):
        exclusive = f"exclusive{key.title()}"
        # Mirrored by `sign`, so that both are lower bounds.
        given = [(node.get(key), node.get(exclusive) is True), (node.get(exclusive), True)]
        usable = [(sign * n, strict) for n, strict in given if _is_number(n)]
        limit, strict = max(usable, default=(-math.inf, False))
        if abs(limit) > _MAX_BOUND:
            limit, strict = -math.inf, False
        else:
            if whole:
                limit, strict = math.floor(limit) + 1 if strict else math.ceil(limit), False
            kept[exclusive if strict else key] = sign * limit
        ends.append((sign * limit, strict))
    (low, above), (high, below) = ends
    return kept if low < high or (low == high and not above and not below) else None


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def _string(node: Json, with_pattern: bool) -> Json | None:
    counts = _counts(node, "minLength", "maxLength")
    if counts is None:
        return None
    if with_pattern:
        counts["pattern"] = node["pattern"]
    return counts | ({"format": node["format"]} if node.get("format") in strings.FORMATS else {})
