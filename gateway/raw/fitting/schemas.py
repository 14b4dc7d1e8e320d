"""Fits tools to a template that spells out their schemas itself, and so fails on or omits parts."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count
from typing import Any

from gateway.core import large_json
from gateway.core.checkpoint import checkpoint
from gateway.core.memo import NO_MEMO, Memo, Topic
from gateway.core.references import follow
from gateway.core.request import Json
from gateway.raw.fitting.turns import say
from gateway.raw.model.sandbox import json_text
from gateway.raw.model.template import ChatTemplate, TemplateInput

_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_DEFINITIONS = ("$defs", "definitions")
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_BRANCHES = ("anyOf", "oneOf", "allOf", "prefixItems")
_VALUES = ("enum", "const", "default", "examples")
# These tell the model nothing, or cannot be traced without changing how the template reads them.
_UNTRACED = frozenset(
    {"type", "required", "title", "$schema", "$id", "$comment", "propertyOrdering"}
)
_FIRST_NUMBER = 730_000_000
_NUMBER = re.compile(r"73\d{7}")
_GROWTH, _LEAST_GROWTH = 4, 4096  # characters that references may add: a factor, and at least
_DEEPEST = 64

_QUESTION = TemplateInput([say("user", "?")])
_LEAF = {"type": "string", "description": "a", "enum": ["b"], "default": "b", "pattern": "c"}
_NESTED = {"type": "object", "description": "d", "properties": {"e": _LEAF}, "required": ["e"]}
_PROPERTIES = {
    "nested": {"type": "array", "items": _NESTED, "minItems": 1},
    "either": {"anyOf": [_NESTED, {"type": "null"}], "default": None},
    "several": {"type": ["integer", "null"], "enum": [1, None], "default": 1},
    "referred": {"$ref": "#/$defs/f"},
    "anything": True,
}
_AWKWARD_TOOLS: list[Json] = [
    {"name": "bare"},
    {"name": "rich", "parameters": {"properties": _PROPERTIES, "$defs": {"f": _NESTED}}},
]


class SchemaFitter:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._fitted = Topic[bytes]()

    def fit(self, tools: Sequence[Json], memo: Memo = NO_MEMO) -> Sequence[Json]:
        """The same tools, unless the template would fail on one or leave part of it out."""
        if self._is_faithful:
            return tools
        given = large_json.dumps(tools)
        written = memo.recall(self._fitted, given, lambda: large_json.dumps(self._fit(tools)))
        fitted: Sequence[Json] = tools if written == given else large_json.loads(written)
        return fitted

    def _fit(self, tools: Sequence[Json]) -> Sequence[Json]:
        for adapt in (_unchanged, _completed, flattened):
            adapted = [*map(adapt, tools)]
            if (lost := self._lost(adapted)) is not None:
                break
        else:
            return tools
        if not any(lost):
            return adapted
        inlined = [
            adapt(_inlined(tool) if part else tool) for tool, part in zip(tools, lost, strict=True)
        ]
        if inlined != adapted and (still_lost := self._lost(inlined)) is not None:
            adapted, lost = inlined, still_lost
        return [*map(_described if self._shows_descriptions else _described_whole, adapted, lost)]

    @cached_property
    def _shows_descriptions(self) -> bool:
        """Those of parameters."""
        parameters = {"properties": {"a": {"type": "string", "description": "b"}}}
        return self._lost([_completed({"name": "f", "parameters": parameters})]) == [{}]

    @cached_property
    def _is_faithful(self) -> bool:
        """Most templates write each tool as JSON, and need no trial for each request."""
        return self._lost(_AWKWARD_TOOLS) == [{}, {}]

    def _lost(self, tools: Sequence[Json]) -> list[Json] | None:
        """The part of each tool's schema that the prompt lacks. None if the template fails."""
        numbers = count(_FIRST_NUMBER).__next__
        traced = [
            tool | {"parameters": _traced(tool["parameters"], numbers)}
            if "parameters" in tool
            else tool
            for tool in tools
        ]
        if not (prompt := self._template.attempt(_QUESTION, traced)):
            return None
        shown = set(_NUMBER.findall(prompt))
        return [
            _missing(tool.get("parameters", {}), twin.get("parameters", {}), shown)
            for tool, twin in zip(tools, traced, strict=True)
        ]


def _traced(schema: Any, number: Callable[[], int]) -> Any:
    """The schema with a new number in each name and value, each of the type that it had."""
    if isinstance(schema, list):
        return [_traced(one, number) for one in schema]
    if not isinstance(schema, dict):
        return _traced_value(schema, number)
    checkpoint()
    traced: Json = {}
    for keyword, value in schema.items():
        if keyword in _UNTRACED:
            traced[keyword] = value
        elif keyword in _VALUES:
            traced[keyword] = _traced_value(value, number)
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            traced[keyword] = {f"p{number()}": _traced(one, number) for one in value.values()}
        elif keyword in _BRANCHES and isinstance(value, list):
            # A branch that has only a type would leave no trace.
            branches = [
                {"description": "x"} | one if isinstance(one, dict) else one for one in value
            ]
            traced[keyword] = _traced(branches, number)
        else:
            traced[keyword] = _traced(value, number)
    return traced


def _traced_value(value: Any, number: Callable[[], int]) -> Any:
    if isinstance(value, dict):
        return {name: _traced_value(one, number) for name, one in value.items()}
    if isinstance(value, list):
        return [_traced_value(one, number) for one in value]
    if value is None or isinstance(value, bool) or value == "":
        return value
    return f"v{number()}" if isinstance(value, str) else number()


def _missing(schema: Json, traced: Json, shown: set[str]) -> Json:
    """The keywords of the schema whose numbers are not all shown."""
    checkpoint()
    missing: Json = {}
    for keyword, value in schema.items():
        twin = traced[keyword]
        if keyword == "properties" and isinstance(value, dict):
            value = {
                name: part
                for (name, one), (label, other) in zip(value.items(), twin.items(), strict=True)
                if (part := _missing_property(one, other, label[1:] in shown, shown)) is not None
            }
        elif keyword == "items" and isinstance(value, dict):
            inner = _missing(value, twin, shown)
            value = value if "properties" in inner and _is_unseen(twin, shown) else inner
        elif keyword in _UNTRACED or shown.issuperset(_NUMBER.findall(json_text(twin))):
            continue
        if value != {}:
            missing[keyword] = value
    if "properties" in missing and "required" in schema and _is_unseen(traced["properties"], shown):
        missing["required"] = schema["required"]
    return missing


def _missing_property(schema: Any, traced: Any, is_named: bool, shown: set[str]) -> Any:
    if not is_named:
        return schema
    return (_missing(schema, traced, shown) or None) if isinstance(schema, dict) else None


def _is_unseen(traced: Json, shown: set[str]) -> bool:
    return shown.isdisjoint(_NUMBER.findall(json_text(traced)))


def _described(tool: Json, lost: Json) -> Json:
    """What is lost goes into its parameter's description if that is shown, or else the tool's."""
    parts = lost.get("properties")
    if not isinstance(parts, dict):
        return _described_whole(tool, lost)
    properties, rest = dict(tool["parameters"]["properties"]), {}
    for name, part in parts.items():
        if part is properties[name] or "description" in part:
            rest[name] = part
        else:
            properties[name] = _with_note(properties[name], part)
    tool = tool | {"parameters": tool["parameters"] | {"properties": properties}}
    others = {name: one for name, one in lost.items() if name != "properties"}
    others |= {"properties": rest} if rest else {}
    return _described_whole(tool, others)


def _described_whole(tool: Json, lost: Json) -> Json:
    return _with_note(tool, {"parameters": lost}) if lost else tool


def _with_note(described: Json, note: Json) -> Json:
    text = f"{described.get('description', '')} {json_text(note) if note else ''}"
    return described | {"description": text.strip()}


def _inlined(tool: Json) -> Json:
    """Each `$ref` is replaced by what it points to, unless that is endless or far larger."""
    root = tool["parameters"]
    used = {name: one for name, one in root.items() if name not in _DEFINITIONS}
    try:
        return tool | {"parameters": _Resolver(root).resolved(used, 0)}
    except OverflowError:
        return tool


class _Resolver:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._room = _LEAST_GROWTH + _GROWTH * len(json_text(root))

    def resolved(self, node: Any, depth: int) -> Any:
        if isinstance(node, list):
            return [self.resolved(one, depth + 1) for one in node]
        if not isinstance(node, dict):
            return node
        checkpoint()
        if self._room < 0 or depth > _DEEPEST:
            raise OverflowError
        ref = node.get("$ref")
        if isinstance(ref, str) and isinstance(target := follow(self._root, ref), dict):
            self._room -= len(json_text(target))
            beside = {name: one for name, one in node.items() if name != "$ref"}
            return self.resolved(target | beside, depth + 1)
        return {name: self.resolved(one, depth + 1) for name, one in node.items()}


def _unchanged(tool: Json) -> Json:
    return tool


def _completed(tool: Json) -> Json:
    """The tool, with defaults for the fields that OpenAI lets a caller leave out."""
    parameters = {"type": "object", "properties": {}} | tool.get("parameters", {})
    return tool | {"description": tool.get("description", ""), "parameters": parameters}


def flattened(tool: Json) -> Json:
    """The tool, with only a type and a description for each parameter.

    The rest of a parameter's schema goes into its description, as JSON.
    """
    tool = _completed(tool)
    if not isinstance(properties := tool["parameters"]["properties"], dict):
        return tool
    flat = {name: _flat(schema) for name, schema in properties.items()}
    return tool | {"parameters": tool["parameters"] | {"properties": flat}}


def _flat(schema: object) -> Json:
    rest = dict(schema) if isinstance(schema, dict) else {}
    kind = {"type": rest.pop("type")} if rest.get("type") in _TYPES else {}
    return _with_note(kind | {"description": rest.pop("description", "")}, rest)
