"""Reads arguments that are written as tags around raw text, and writes them as JSON."""

import re
from collections.abc import Set

from gateway.raw.parsing.literals import DEEPEST, typed
from gateway.raw.parsing.shapes import Shape
from gateway.raw.parsing.source import Reading, Sink, Source, spellings
from gateway.raw.parsing.syntax import Family, Syntax, Tags
from gateway.raw.parsing.values import Unreadable, expect, fullmatch, quote

_STRING, _NULL = frozenset({"string"}), frozenset({"null"})
_WRAPPERS = ("arguments", "input", "parameters")
_EMPTY = {"string": '""', "array": "[]", "object": "{}"}


def without_entities(text: str) -> str:
    return text.replace("&quot;", '"').replace("&amp;", "&")


class TagReader:
    """One call's arguments, each in a tag of its own."""

    def __init__(
        self, source: Source, sink: Sink, family: Family, syntax: Syntax, tags: Tags
    ) -> None:
        self._source, self._sink = source, sink
        self._family, self._syntax, self._tags = family, syntax, tags
        self._seen: set[str] = set()

    def arguments(self, shape: Shape) -> Reading[None]:
        source, syntax, tags = self._source, self._syntax, self._tags
        while (yield from source.next(tags.opens)):
            match = fullmatch(tags.key, (yield from source.before(tags.splits)))
            yield from expect(source, tags.splits)
            key = without_entities(match["key"]) if syntax.entities else match["key"]
            is_wrapper = key in _WRAPPERS and shape.has_members and not shape.declares(key)
            if is_wrapper and not self._seen and (yield from self._wrapped(shape)):
                return
            self._sink(f"{', ' if self._seen else '{'}{quote(key)}: ")
            self._seen.add(key)
            value = _Value(_types(shape.member(key).types, match), self._sink)
            yield from source.take(tags.padding)
            yield from self._raw_value(shape, value)
            yield from value.close(source)
        yield from expect(source, syntax.closes, syntax.closes_empty)
        self._sink("}" if self._seen else "{}")

    def _wrapped(self, shape: Shape) -> Reading[bool]:
        """Reads the arguments if one tag holds them all as JSON, as DeepSeek's may."""
        source, start, parts = self._source, self._source.offset, list[str]()
        value = _Value({"object"}, parts.append)
        yield from self._raw_value(shape, value)
        yield from value.close(source)
        if parts[0].startswith("{") and (yield from source.next(self._syntax.closes)):
            self._sink(parts[0])
            return True
        source.seek(start)
        return False

    def _raw_value(self, shape: Shape, value: "_Value") -> Reading[None]:
        """Values are not escaped, so a tag ends one only if more of the call's markup follows."""
        source, syntax, tags, padding = self._source, self._syntax, self._tags, self._tags.padding
        closers = (tags.closes, padding + tags.closes)
        stops = spellings(*closers, padding + syntax.closes, padding and padding + tags.opens)
        while stop := (yield from source.until(stops, value.add)):
            start = source.offset
            yield from source.take(stop)
            end = source.offset
            if stop in closers:
                ends = bool((yield from source.next(tags.opens, syntax.closes)))
            elif stop.endswith(tags.opens):  # here and below, the model forgot the closing tag
                key = yield from source.before(tags.splits, "\n")
                ends = key not in self._seen and shape.declares(key)
            else:
                yield from source.next(*dict(self._family.sections).values())
                yield from source.blank()
                ends = bool((yield from source.peek(*self._family.openers))) or source.exhausted
            source.seek(start if ends and stop not in closers else end)
            if ends:
                return
            value.add(stop)
        raise Unreadable


def _types(declared: Set[str], tag: re.Match[str]) -> Set[str]:
    """A tag that gives a type only chooses among those that the schema allows."""
    said = tag.groupdict()
    if said.get("string") and (not declared or "string" in declared):
        return _STRING
    if said.get("other") and "string" in declared:
        return declared - _STRING if declared - _STRING - _NULL else declared
    return declared


class ElementReader:
    """Arguments as nested elements, each named after its key. A list's are named `item`."""

    def __init__(self, source: Source, sink: Sink, prefix: str) -> None:
        self._source, self._sink = source, sink
        self._opens, self._closes = prefix + "<", prefix + "</"

    def arguments(self, shape: Shape) -> Reading[None]:
        seen: set[str] = set()
        while key := (yield from self._next_key(0)):
            if key in seen:  # a client would keep only one of them
                raise Unreadable(f"a tool call gives {key!r:.80} twice")
            self._sink(f"{', ' if seen else '{'}{quote(key)}: ")
            seen.add(key)
            yield from self._content(key, shape.member(key), 0)
        self._sink("}" if seen else "{}")

    def _list(self, shape: Shape, depth: int) -> Reading[None]:
        separator = "["
        while key := (yield from self._next_key(depth)):
            self._sink(separator)
            separator = ", "
            yield from self._content(key, shape.item(), depth)
        self._sink("]")

    def _object(self, shape: Shape, depth: int) -> Reading[None]:
        """It is written once it is whole, since a name that repeats makes a list."""
        members: dict[str, list[str]] = {}
        sink = self._sink
        while key := (yield from self._next_key(depth)):
            parts: list[str] = []
            self._sink = parts.append
            yield from self._content(key, shape.member(key), depth)
            members.setdefault(key, []).append("".join(parts))
        self._sink = sink
        written = [
            f"{quote(key)}: " + (f"[{', '.join(values)}]" if len(values) > 1 else values[0])
            for key, values in members.items()
        ]
        sink(f"{{{', '.join(written)}}}")

    def _next_key(self, depth: int) -> Reading[str]:
        source = self._source
        if depth > DEEPEST:
            raise Unreadable
        if (yield from source.follows(self._closes, self._opens)) != self._opens:
            return ""
        yield from source.next(self._opens)
        key = fullmatch(".+", (yield from source.before(">")))[0]
        yield from expect(source, ">")
        return key

    def _content(self, key: str, shape: Shape, depth: int) -> Reading[None]:
        source, types, closer = self._source, shape.types, f"{self._closes}{key}>"
        item = self._opens + "item>"
        first = yield from source.follows(self._closes, item, self._opens)
        if first in (item, self._opens):
            says_list = "array" in types and "object" not in types
            is_list = says_list or (first == item and ("array" in types or "object" not in types))
            yield from (self._list if is_list else self._object)(shape, depth + 1)
        elif first and types and "string" not in types:  # as null or an empty list is written
            self._sink(next((_EMPTY[name] for name in _EMPTY if name in types), "null"))
        else:
            value = _Value(types or _STRING, self._sink)
            yield from source.until(spellings(self._closes), value.add)
            yield from value.close(source)
        yield from expect(source, closer)


class _Value:
    """Writes a raw value as JSON: a string as it arrives, other types once they are whole."""

    def __init__(self, types: Set[str], sink: Sink) -> None:
        self._types, self._sink = types, sink
        self._is_text = types - _NULL == _STRING
        self._parts: list[str] = []
        self._streaming = False

    def add(self, text: str) -> None:
        if self._streaming:
            self._sink(quote(text)[1:-1])
            return
        self._parts.append(text)
        if self._is_text:
            text = "".join(self._parts)
            if "null" not in self._types or not "null".startswith(text):
                self._streaming = True
                self._sink(quote(text)[:-1])

    def close(self, source: Source) -> Reading[None]:
        if self._streaming:
            self._sink('"')
        else:
            self._sink((yield from typed(source, "".join(self._parts), self._types)))
