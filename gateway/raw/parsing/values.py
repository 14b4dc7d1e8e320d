"""Reads JSON values, and gives raw text the type that a schema asks for."""

import ast
import json
import re
import warnings
from typing import Any

import orjson

from gateway.core.references import follow
from gateway.raw.parsing.source import Reading, Sink, Source

_SCALAR = re.compile(r"[-+.0-9Eaeflnrstu]*")
_BETWEEN = re.compile(r"[-+.0-9Eaeflnrstu,: \t\r\n]*")
_IN_STRING = re.compile(r'[^"\\]*')
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_LONGEST_PYTHON = 64 * 1024  # its parser is slow, and runs on the event loop
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_TYPES |= {dict: "object", type(None): "null"}


class Unreadable(Exception):
    """The text is not the call that it began as."""

    def __init__(self, reason: str = "a tool call is malformed or unfinished") -> None:
        super().__init__(reason)


def decode(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        raise Unreadable("a tool call is not valid JSON") from None


def copy_json(source: Source, sink: Sink) -> Reading[None]:
    """Pass on one value. This only finds its end: `decode` says whether it is valid."""
    depth = 0
    while True:
        yield from source.run(_BETWEEN if depth else _SCALAR, sink)
        mark = yield from source.take('"', "{", "[", *("}]" if depth else ""))
        if depth and not mark:
            raise Unreadable
        sink(mark)
        if mark == '"':
            yield from _copy_string(source, sink)
        depth += _DEPTHS.get(mark, 0)
        if not depth:
            return


def _copy_string(source: Source, sink: Sink) -> Reading[None]:
    while True:
        # Models write raw newlines in strings. JSON forbids that, so they are escaped here.
        yield from source.run(_IN_STRING, lambda text: sink(text.translate(_CONTROLS)))
        if not (mark := (yield from source.take('"', '\\"', "\\\\", "\\"))):
            raise Unreadable
        sink(mark)
        if mark == '"':
            return


def read_json(source: Source) -> Reading[str]:
    parts: list[str] = []
    yield from source.blank()
    yield from copy_json(source, parts.append)
    return "".join(parts)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def typed(text: str, types: set[str]) -> str:
    """Raw text as JSON. It stays a string unless it spells a value that fits `types` better."""
    literal = _PYTHON.get(text.strip(), text.strip())
    if types == {"string", "null"} and text != "null":
        return quote(text)
    try:
        kind = _TYPES[type(decode(literal))]
    except Unreadable:
        wanted = "string" not in types and types & {"object", "array"}
        return (wanted and _from_python(literal)) or quote(text)
    fits = kind in types or (kind == "integer" and "number" in types)
    return literal if "string" not in types or (fits and kind != "string") else quote(text)


def _from_python(text: str) -> str:
    """A dict or list as JSON, or nothing. Some templates teach models Python's spelling."""
    if not text.startswith(("{", "[")) or len(text) > _LONGEST_PYTHON:
        return ""
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            spelled = json.dumps(ast.literal_eval(text), ensure_ascii=False)
        decode(spelled)
    except (
        SyntaxError,
        ValueError,
        TypeError,
        MemoryError,
        OverflowError,
        RecursionError,
        Unreadable,
    ):
        return ""
    return spelled


def property_types(parameters: Any) -> dict[str, set[str]]:
    """The JSON types that each declared parameter may have. An empty set allows any."""
    return {
        key: _types(schema, parameters)
        for branch in _branches(parameters, parameters)
        if isinstance(branch.get("properties"), dict)
        for key, schema in branch["properties"].items()
    }


def _types(schema: Any, root: Any) -> set[str]:
    types: set[str] = set()
    for branch in _branches(schema, root):
        types.update(name for name in _list(branch.get("type", [])) if isinstance(name, str))
        values = [branch["const"]] if "const" in branch else _list(branch.get("enum", []))
        types.update(_TYPES[type(value)] for value in values)
    return types


def _branches(schema: Any, root: Any) -> list[dict[str, Any]]:
    """A schema, and all that it combines or refers to."""
    found: dict[int, dict[str, Any]] = {}
    pending = [schema]
    while pending:
        if isinstance(branch := pending.pop(), dict) and id(branch) not in found:
            found[id(branch)] = branch
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += _list(branch.get(keyword))
            if isinstance(ref := branch.get("$ref"), str):
                pending.append(follow(root, ref))
    return list(found.values())


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
