"""A loosened schema for TGI: as it is where TGI compiles it, else as a depth-bounded regex."""

import json
import re
from collections.abc import Iterator

from gateway.core.request import Json
from gateway.grammar.loosen import ANY
from gateway.grammar.regex import Refusal, quantifier

MAX_DEPTH = 3  # of free-form values, and of a definition inside itself
_MAX_LENGTH = 16_000
_MAX_STEPS = 5_000
_MAX_COUNT = 64  # TGI scans the vocabulary once for each counted character or item

_CHAR = r'([^"\\\x00-\x1F]|\\["\\/bfnrt])'
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "uuid": _UUID}
_SCALARS = {
    "integer": "(0|[1-9][0-9]*)",
    "number": r"(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "(true|false)",
    "null": "null",
}


def takes(schema: Json) -> bool:
    """Whether TGI compiles this schema, which must not be recursive, truly and in good time."""
    if not schema.get("properties") or not all(map(_plain, _walk(schema))):
        return False
    return bool(_written(schema, 1))  # TGI's own regex grows as this one does


def _walk(node: Json) -> Iterator[Json]:
    yield node
    children = [*node.get("$defs", {}).values(), *node.get("properties", {}).values()]
    children += [*node.get("anyOf", ()), *node.get("prefixItems", ())]
    for child in children + ([node["items"]] if "items" in node else []):
        yield from _walk(child)


def _plain(node: Json) -> bool:
    values = [node["const"]] if "const" in node else node.get("enum", ())
    counts = [node.get(key, 0) for key in ("minLength", "maxLength", "minItems", "maxItems")]
    return not (
        (node.get("type") in ("object", "array") and not {"properties", "items"} & node.keys())
        or node.get("format") in ("time", "date-time")  # TGI's own allow a time with no zone
        or max(counts) > _MAX_COUNT
        or any(isinstance(value, dict | list) for value in values)
        or any(re.search(r'["\\\0-\x1f]', name) for name in node.get("properties", ()))
    )


def json_regex(schema: Json, root_types: frozenset[str]) -> str:
    """The deepest regex that is small enough. At worst it binds only the root's type."""
    for depth in range(MAX_DEPTH, 0, -1):
        if text := _written(schema, depth):
            return text
    loose = {"anyOf": [{"type": kind} for kind in sorted(root_types)]}
    return _written(loose, MAX_DEPTH) or _written(ANY, MAX_DEPTH)


def _written(schema: Json, depth: int) -> str:
    try:
        return _Writer(schema, depth).value(schema, depth, ())
    except (Refusal, RecursionError):
        return ""


def _literal(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return re.sub(r"[\\.+*?()\[\]{}|^$]", r"\\\g<0>", text)


def _either(options: list[str]) -> str:
    options = list(dict.fromkeys(filter(None, options)))
    return f"({'|'.join(options)})" if len(options) > 1 else "".join(options)


def _count(node: Json, low: str, high: str) -> tuple[int, int | None]:
    most = node.get(high)
    return min(node.get(low, 0), _MAX_COUNT), most if most is None or most <= _MAX_COUNT else None


def _listed(item: str, least: int, most: int | None) -> str:
    if not item or most == 0:
        return ""
    more = quantifier(max(least - 1, 0), None if most is None else most - 1)
    text = item if most == 1 else f"{item}(, ?{item}){more}"
    return text if least else f"({text})?"


def _braced(members: str, optional: bool) -> str:
    inside = members and f" ?{members} ?"
    return rf"\{{({inside})?\}}" if inside and optional else rf"\{{{inside}\}}"


class _Writer:
    """Each method returns "" where the depth leaves no value."""

    def __init__(self, schema: Json, visits: int) -> None:
        self._definitions = schema.get("$defs", {})
        self._visits = visits
        self._steps = 0

    def value(self, node: Json, free: int, refs: tuple[str, ...]) -> str:
        self._steps += 1
        if self._steps > _MAX_STEPS or len(text := self._value(node, free, refs)) > _MAX_LENGTH:
            raise Refusal("too large")
        return text

    def _value(self, node: Json, free: int, refs: tuple[str, ...]) -> str:
        if ref := node.get("$ref"):
            target = self._definitions[ref.rpartition("/")[2]]
            return self.value(target, free, (*refs, ref)) if refs.count(ref) < self._visits else ""
        if "const" in node or "enum" in node:
            return _either([_literal(value) for value in node.get("enum") or [node["const"]]])
        if "anyOf" in node:
            return _either([self.value(option, free, refs) for option in node["anyOf"]])
        if node["type"] == "object":
            return self._object(node, free, refs)
        if node["type"] == "array":
            return self._array(node, free, refs)
        if node["type"] == "string":
            least, most = _count(node, "minLength", "maxLength")
            text = node.get("pattern", "")[1:-1] or _FORMATS.get(node.get("format", ""))
            return '""' if most == 0 else f'"{text or _CHAR + quantifier(least, most)}"'
        signed = node["type"] in ("integer", "number") and node.get("minimum", -1) < 0
        return "-?" * signed + _SCALARS[node["type"]]

    def _array(self, node: Json, free: int, refs: tuple[str, ...]) -> str:
        if "prefixItems" in node:
            items = [self.value(item, free, refs) for item in node["prefixItems"]]
            return rf"\[{', ?'.join(items)}\]" if all(items) else ""
        loose = node.get("items", ANY) == ANY
        if loose and not free:
            return ""
        item = self.value(node.get("items", ANY), free - loose, refs)
        least, most = _count(node, "minItems", "maxItems")
        return rf"\[{_listed(item, least, most)}\]" if item or not least else ""

    def _object(self, node: Json, free: int, refs: tuple[str, ...]) -> str:
        if "properties" not in node:
            if not free:
                return ""
            value = self.value(node.get("additionalProperties", ANY), free - 1, refs)
            members = _listed(value and f'"{_CHAR}*": ?{value}', 1, None)
            return _braced(members, optional=True)
        some, optional = "", True  # `some` matches one member or more, of those seen so far
        for name, child in node["properties"].items():
            value = self.value(child, free, refs)
            member = f"{_literal(name)}: ?{value}"
            if name in node.get("required", ()):
                if not value:
                    return ""
                some = (some and (f"({some}, ?)?" if optional else f"{some}, ?")) + member
                optional = False
            elif value:
                some = _either([some and f"{some}(, ?{member})?", member if optional else ""])
            if len(some) > _MAX_LENGTH:
                raise Refusal("too large")
        return _braced(some, optional)
