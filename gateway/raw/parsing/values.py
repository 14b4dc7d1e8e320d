"""Reads JSON values."""

import json
import re
from typing import Any

import orjson

from gateway.raw.parsing.source import Reading, Sink, Source

_SCALAR = re.compile(r"[-+.0-9Eaeflnrstu]*")
_BETWEEN = re.compile(r"[-+.0-9Eaeflnrstu,: \t\r\n]*")
_IN_STRING = re.compile(r'[^"\\]*')
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}
_LONGEST_HEAD = 512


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


def expect(source: Source, *options: str) -> Reading[str]:
    if not (option := (yield from source.next(*options))):
        raise Unreadable
    return option


def fullmatch(pattern: str, text: str) -> re.Match[str]:
    """For the text around a name or a key. Its patterns are not linear, so it must be short."""
    if len(text) > _LONGEST_HEAD or not (match := re.fullmatch(pattern, text)):
        raise Unreadable
    return match
