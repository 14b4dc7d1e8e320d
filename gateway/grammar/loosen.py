"""A schema cut down to what every engine compiles. The gateway's check enforces the rest.

An engine that meets anything else may crash (Ollama 0.24) or drop the whole constraint with a
200 (llama.cpp), so keywords are kept by name, never passed along.
"""

import math
import re
from functools import lru_cache
from typing import Any

from gateway.core.request import Json
from gateway.grammar import regex
from gateway.grammar.automaton import Automaton
from gateway.grammar.schema import resolve, split_lookaheads

MAX_COUNT = 500  # llama.cpp b9222 drops a grammar in which one repeat makes 2,000 rules
_MAX_BOUND = 2**31 - 2  # older llama.cpp reads bounds as 32-bit integers
_BUDGET = 1_000_000  # about the characters read and written; past it, parts are left free
_MAX_DEPTH = 24  # llguidance refuses a schema whose JSON nests 128 deep
_NOTES = ("title", "description")
_FORMATS = ("date", "time", "date-time", "uuid")
_NEEDS_ESCAPE = ((0, 31), (34, 34), (92, 92))  # engines put a pattern between quotes as it is
_IMPLIED = {"properties": "object", "required": "object", "additionalProperties": "object"}
_IMPLIED |= {"items": "array", "prefixItems": "array", "pattern": "string"}

# llama.cpp b9222 reads {} as "any object".
ANY: Json = {
    "anyOf": [{"type": t} for t in ("string", "number", "boolean", "null", "array", "object")]
}


class Loosener:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._left = _BUDGET
        self._names: dict[int, str] = {}
        self._targets: list[tuple[str, Any]] = []
        top = root
        while "$ref" in top:
            top = self._merge(top)
        self.schema = dict(self._visit(top, 0))
        if definitions := {name: self._visit(target, 0) for name, target in self._targets}:
            self.schema = {"$defs": definitions, **self.schema}

    def _reference(self, ref: str) -> Json:
        target = resolve(self._root, ref)
        if id(target) not in self._names:
            name = ref.rpartition("/")[2]
            # llama.cpp names a rule by the letters and digits of its $ref.
            if not re.fullmatch("[A-Za-z][A-Za-z0-9]*", name) or name in self._names.values():
                name = str(len(self._names))
            self._names[id(target)] = name
            self._targets.append((name, target))
        return {"$ref": f"#/$defs/{self._names[id(target)]}"}

    def _merge(self, node: Json) -> Json:
        """The node with its $ref and allOf folded in, one level deep."""
        parts = [resolve(self._root, node["$ref"])] if "$ref" in node else []
        merged = {key: value for key, value in node.items() if key not in ("$ref", "allOf")}
        for part in (*parts, *node.get("allOf", ())):
            if isinstance(part, dict) and self._left > 0:
                merged = _both(merged, self._merge(part))
                self._left -= _cost(merged)
        return merged

    def _visit(self, node: Any, depth: int) -> Json:
        self._left -= 50
        if not isinstance(node, dict) or self._left < 0 or depth > _MAX_DEPTH:
            return ANY
        if "properties" not in node:
            if "$ref" in node:
                return self._reference(node["$ref"])
            if len(parts := node.get("allOf", ())) == 1 and "$ref" in _as_dict(parts[0]):
                return self._reference(parts[0]["$ref"])
        node = self._merge(node)
        self._left -= _cost(node)
        kept = self._constraints(node, depth + 1)
        kept = kept | {key: node[key] for key in _NOTES if key in node and kept is not ANY}
        return {key: kept[key] for key in node if key in kept} | kept

    def _constraints(self, node: Json, depth: int) -> Json:
        kind = node.get("type") or next((_IMPLIED[key] for key in node if key in _IMPLIED), None)
        if "const" in node or node.get("enum"):
            key = "const" if "const" in node else "enum"
            # llguidance drops the whole grammar if the type contradicts the values.
            values = [node[key]] if key == "const" else node[key]
            typed = node.get("type") == "string" and all(isinstance(v, str) for v in values)
            return {key: node[key]} | ({"type": kind} if typed else {})
        if union := next((key for key in ("anyOf", "oneOf") if key in node), None):
            shared = {key: value for key, value in node.items() if key not in (union, *_NOTES)}
            options = [
                self._visit(_both(shared, _as_dict(option)), depth)
                for option in node[union]
                if option is not False and self._left > 0
            ]
            return {"anyOf": options} if options and self._left > 0 else ANY
        if isinstance(kind, list):
            return {"anyOf": [self._constraints(node | {"type": one}, depth) for one in kind]}
        if kind == "object":
            return {"type": kind} | self._object(node, depth)
        if kind == "array":
            return {"type": kind} | self._array(node, depth)
        if kind == "string":
            return {"type": kind} | _string(node)
        if kind in ("integer", "number"):
            return {"type": kind} | _bounds(node, kind == "integer")
        return {"type": kind} if kind else ANY

    def _object(self, node: Json, depth: int) -> Json:
        extra = True if "patternProperties" in node else node.get("additionalProperties", True)
        required = list(dict.fromkeys(node.get("required", ())))
        named = node.get("properties", {})
        named = named | {name: extra for name in required if name not in named}
        if "" in named or "$ref" in named:  # llama.cpp b9222 takes these for the root and a $ref
            return {}
        properties = {k: self._visit(v, depth) for k, v in named.items() if v is not False}
        kept: Json = {"properties": properties} if properties or extra is False else {}
        if required := [name for name in required if name in properties]:
            kept["required"] = required
        if extra is False:
            kept["additionalProperties"] = False
        elif extra not in (True, {}) and not properties:
            # Beside `properties`, llama.cpp writes their names into its grammar unescaped.
            kept["additionalProperties"] = self._visit(extra, depth)
        return kept

    def _array(self, node: Json, depth: int) -> Json:
        items = node.get("items", True)
        counts = _counts(node, "minItems", "maxItems")
        if fixed := items if isinstance(items, list) else node.get("prefixItems"):
            fixed = [self._visit(item, depth) for item in fixed[: counts.get("maxItems")]]
            if fixed and counts.get("minItems", 0) <= len(fixed):
                return {"prefixItems": fixed, "minItems": len(fixed), "maxItems": len(fixed)}
            items = True
        return {"items": self._visit(items, depth)} | (
            {"maxItems": 0} if items is False else counts
        )


def _cost(node: Json) -> int:
    copied = [node.get(key) for key in ("const", "enum", "required", *_NOTES)]
    compiled = 4000 + 10 * len(node["pattern"]) if "pattern" in node else 0
    return len(str([copied, *node, *node.get("properties", ())])) + compiled


def _as_dict(schema: Any) -> Json:
    return schema if isinstance(schema, dict) else {}


def _both(first: Json, second: Json) -> Json:
    merged = first | second
    if "properties" in first and "properties" in second:
        ours, theirs = first["properties"], second["properties"]
        twice = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        merged["properties"] = ours | theirs | twice
    if "required" in first and "required" in second:
        merged["required"] = list(dict.fromkeys(first["required"] + second["required"]))
    return merged


def _counts(node: Json, low: str, high: str) -> Json:
    if node.get(low, 0) > node.get(high, math.inf):  # llama.cpp would allocate without end
        return {}
    kept = {low: min(int(node[low]), MAX_COUNT)} if low in node else {}
    return kept | ({high: int(node[high])} if node.get(high, math.inf) <= MAX_COUNT else {})


def _bounds(node: Json, whole: bool) -> Json:
    kept: Json = {}
    limits = []
    for sign, key in ((1, "minimum"), (-1, "maximum")):
        limit = -math.inf  # mirrored by `sign`, so that both are lower bounds
        for name in (key, f"exclusive{key.title()}"):
            value = node.get(name)
            if value is None or isinstance(value, bool) or abs(value) > _MAX_BOUND:
                continue
            strict = name != key or node.get(f"exclusive{key.title()}") is True
            if whole:
                step = math.floor(sign * value) + 1 if strict else math.ceil(sign * value)
                limit = max(limit, step)
                kept[key] = sign * limit
            else:
                limit = max(limit, sign * value)
                kept[name] = value
        limits.append(sign * limit)
    return kept if limits[0] < limits[1] or (whole and limits[0] == limits[1]) else {}


def _string(node: Json) -> Json:
    counts = _counts(node, "minLength", "maxLength")
    if node.get("format") in _FORMATS:
        return {"format": node["format"]}
    least, most = counts.get("minLength", 0), counts.get("maxLength")
    pattern = _pattern(node["pattern"], least, most) if "pattern" in node else None
    return {"pattern": pattern} if pattern else counts


@lru_cache(maxsize=256)
def _pattern(pattern: str, least: int, most: int | None) -> str | None:
    """The pattern anchored and in plain syntax, or None if an engine might not survive it."""
    pattern = split_lookaheads(pattern)[1]
    before, after = "" if pattern[:1] == "^" else ".*", "" if pattern[-1:] == "$" else ".*"
    try:
        body = regex.parse(pattern, _NEEDS_ESCAPE)
        if isinstance(body, regex.Repeat) and isinstance(body.part, regex.Chars):
            # llama.cpp ignores lengths beside a pattern.
            tops = [count for count in (body.most, most) if count is not None]
            body = regex.Repeat(body.part, max(body.least, least), min(tops, default=None))
        ends = [regex.parse(end, _NEEDS_ESCAPE) for end in (before, after)]
        tree = regex.Sequence((ends[0], body, ends[1]))
        if _measure(tree)[1] > MAX_COUNT or Automaton(tree, 15_000).ambiguity > 16:
            return None
    except regex.Refusal:
        return None
    return f"^{regex.emit(tree)}$" if regex.emit(tree) else None


def _measure(node: regex.Node) -> tuple[int, float]:
    """Its shortest match, and its size with counts written out."""
    if isinstance(node, regex.Chars):
        return 1, 1
    if isinstance(node, regex.Repeat):
        shortest, size = _measure(node.part)
        count = node.least + 1 if node.most is None else node.most
        # To llama.cpp a repeat of something that may be empty is left recursion.
        unsafe = count < node.least or (shortest == 0 and node.most != 1)
        return shortest * node.least, math.inf if unsafe else size * count
    parts = [_measure(part) for part in node.parts]
    lengths = [shortest for shortest, _ in parts]
    shortest = min(lengths) if isinstance(node, regex.Choice) else sum(lengths)
    return shortest, sum(size for _, size in parts)
