"""Reads the bodies of calls: JSON objects, a name and JSON arguments, or a name and tags."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from gateway.core.request import Json
from gateway.raw.parsing.families import Family, Syntax, Tags
from gateway.raw.parsing.source import Reading, Source, spellings
from gateway.raw.parsing.values import (
    Unreadable,
    copy_json,
    decode,
    property_types,
    quote,
    read_json,
    typed,
)

Kind = Literal["content", "reasoning", "call", "arguments"]

_CALL_KEYS = ('"name"', '"arguments"', '"parameters"', '"type"', '"id"')
_LONGEST_HEAD = 512  # around a name or a key; the patterns for those are not linear


class CallReader:
    """If no tools are offered, it still reads past each call, but emits nothing for it."""

    def __init__(
        self,
        family: Family,
        tools: Sequence[Json],
        source: Source,
        emit: Callable[[Kind, str], None],
    ) -> None:
        self.tools = {tool["name"]: tool.get("parameters") for tool in tools}
        self.named = False  # a name was read, so the text cannot be content after all
        self._family = family
        self._source = source
        self._emit = emit
        self._types: dict[str, dict[str, set[str]]] = {}

    def after(self, opener: str) -> Reading[None]:
        """Read what follows a marker that opens a section or a call."""
        source, family = self._source, self._family
        yield from source.blank()
        syntax = next((syntax for syntax in family.syntaxes if syntax.opens == opener), None)
        if (yield from source.peek("{", "[")):
            yield from self.objects(bare=False)
        elif syntax:
            yield from self._headed(syntax)
        else:
            closer = dict(family.sections)[opener]
            noise = yield from source.before(*family.openers, closer)
            opens = [syntax.opens for syntax in family.syntaxes]
            if not (yield from source.peek(*opens, "" if noise else closer)):
                raise Unreadable

    def begin(self, name: object) -> None:
        self.named = True
        if isinstance(name, str) and name in self.tools:
            self._emit("call", name)
        elif self.tools:
            raise Unreadable(f"the model called {name!r:.80}, which is not among the tools")

    def arguments(self) -> Reading[None]:
        """Pass on an object as it arrives. Anything else has to be whole first."""
        yield from self._source.blank()
        if not (yield from self._source.peek("{")):
            self.write(_as_object((yield from read_json(self._source))))
            return
        parts: list[str] = []

        def write(text: str) -> None:
            parts.append(text)
            self.write(text)

        yield from copy_json(self._source, write)
        decode("".join(parts))

    def objects(self, bare: bool) -> Reading[None]:
        """Read {"name": ..., "arguments": ...}, or several in a list or a row."""
        source = self._source
        listed = yield from source.take("[")
        yield from self._object(bare)
        while listed and (yield from source.next(",")):
            yield from self._object(bare=False)
        if listed:
            yield from self._expect("]")
        while (yield from source.take(";")) or not bare:
            start = source.offset
            more = (yield from source.next("{")) and (yield from source.next(*_CALL_KEYS[:3]))
            source.seek(start)
            if not more:
                return
            yield from self._object(bare=False)

    def _object(self, bare: bool) -> Reading[None]:
        """Reads one call object.

        A `bare` one had no marker before it, so it might be content. It counts as a call only once
        it has named an offered tool, and has then reached its arguments or its end.
        """
        source = self._source
        members: dict[str, str] = {}
        begun = streamed = False
        mark = yield from self._expect("{")
        while mark != "}":
            key = (yield from self._expect(*_CALL_KEYS))[1:-1].replace("parameters", "arguments")
            yield from self._expect(":")
            if key in members:
                raise Unreadable
            if key == "arguments" and "name" in members:
                if not begun:
                    self.begin(decode(members["name"]))
                yield from self.arguments()
                members[key], begun, streamed = "", True, True
            else:
                members[key] = yield from read_json(source)
            if key == "name" and not bare:
                self.begin(decode(members[key]))
                begun = True
            elif key == "name" and str(decode(members[key])) not in self.tools:
                raise Unreadable
            mark = yield from self._expect(",", "}")
        if "name" not in members:
            raise Unreadable("a tool call has no name")
        if not streamed:
            arguments = _as_object(members.get("arguments", "{}"))
            if not begun:
                self.begin(decode(members["name"]))
            self.write(arguments)

    def _headed(self, syntax: Syntax) -> Reading[None]:
        source, tags = self._source, syntax.tags
        closers = (syntax.closes, syntax.closes_empty)
        values = ("{", '"{', tags.opens if tags else "")
        head = yield from source.before(*values, *closers, *self._family.openers)
        match = _fullmatch(syntax.head + r'\s*(?:null|"")?', head.rstrip())
        if not match or (source.cut and source.exhausted):
            raise Unreadable
        self.begin(match["name"])
        if (yield from source.peek("{", '"{')):
            yield from self.arguments()
            if "```" in head:
                yield from source.next("```")
            yield from source.next(*closers)
        elif tags:
            yield from self._tagged(syntax, tags, dict(self._types_of(match["name"])))
        else:
            if syntax.closes:
                yield from self._expect(*closers)
            self.write("{}")

    def _types_of(self, name: str) -> dict[str, set[str]]:
        if name not in self._types:
            self._types[name] = property_types(self.tools.get(name))
        return self._types[name]

    def _tagged(self, syntax: Syntax, tags: Tags, unseen: dict[str, set[str]]) -> Reading[None]:
        source, separator = self._source, "{"
        while (yield from source.next(tags.opens)):
            match = _fullmatch(tags.key, (yield from source.before(tags.splits)))
            if not match or not (yield from source.take(tags.splits)):
                raise Unreadable
            types = unseen.pop(match["key"], set())
            if string := match.groupdict().get("string"):
                types = {"string"} if string == "true" else set()
            self.write(f"{separator}{quote(match['key'])}: ")
            separator = ", "
            value = _Value(types, self.write)
            yield from source.take(tags.padding)
            yield from self._raw_value(syntax, tags, unseen, value)
            value.close()
        yield from self._expect(syntax.closes, syntax.closes_empty)
        self.write("{}" if separator == "{" else "}")

    def _raw_value(
        self, syntax: Syntax, tags: Tags, unseen: dict[str, set[str]], value: "_Value"
    ) -> Reading[None]:
        """Values are not escaped, so a tag ends one only if more of the call's markup follows."""
        source, padding = self._source, tags.padding
        closers = (tags.closes, padding + tags.closes)
        stops = spellings(*closers, padding + syntax.closes, padding and padding + tags.opens)
        while stop := (yield from source.until(stops, value.add)):
            start = source.offset
            yield from source.take(stop)
            end = source.offset
            if stop in closers:
                ends = bool((yield from source.next(tags.opens, syntax.closes)))
            elif stop.endswith(tags.opens):  # here and below, the model forgot the closing tag
                ends = bool((yield from source.peek(*[key + tags.splits for key in unseen])))
            else:
                yield from source.next(*dict(self._family.sections).values())
                yield from source.blank()
                ends = bool((yield from source.peek(*self._family.openers))) or source.exhausted
            source.seek(start if ends and stop not in closers else end)
            if ends:
                return
            value.add(stop)
        raise Unreadable

    def _expect(self, *options: str) -> Reading[str]:
        if not (option := (yield from self._source.next(*options))):
            raise Unreadable
        return option

    def write(self, text: str) -> None:
        self._emit("arguments", text if self.tools else "")


class _Value:
    """Writes a raw value as JSON: a string as it arrives, other types once they are whole."""

    def __init__(self, types: set[str], write: Callable[[str], None]) -> None:
        self._types, self._write = types, write
        self._parts: list[str] = []
        self._streaming = False

    def add(self, text: str) -> None:
        if self._streaming:
            self._write(quote(text)[1:-1])
            return
        self._parts.append(text)
        if self._types - {"null"} == {"string"}:
            text = "".join(self._parts)
            if "null" not in self._types or not "null".startswith(text):
                self._streaming = True
                self._write(quote(text)[:-1])

    def close(self) -> None:
        self._write('"' if self._streaming else typed("".join(self._parts), self._types))


def _fullmatch(pattern: str, text: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, text) if len(text) <= _LONGEST_HEAD else None


def _as_object(text: str) -> str:
    """Arguments as the text of an object, also when they are null or encoded twice."""
    value = decode(text)
    if isinstance(value, str):
        text = value.strip() or "null"
        value = decode(text)
    if value is None:
        return "{}"
    if not isinstance(value, dict):
        raise Unreadable("a tool call's arguments are not a JSON object")
    return text
