"""Reads the bodies of calls: JSON objects, Python's calls, or a name and then its arguments."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from gateway.core.request import Json
from gateway.raw.parsing.literals import PYTHON_KEY, Literals
from gateway.raw.parsing.shapes import Shape
from gateway.raw.parsing.source import Reading, Sink, Source
from gateway.raw.parsing.syntax import NAME, Family, Syntax
from gateway.raw.parsing.tags import ElementReader, TagReader, without_entities
from gateway.raw.parsing.values import Unreadable, copy_json, decode, expect, fullmatch, read_json

Kind = Literal["content", "reasoning", "call", "arguments"]

FENCE = "```"
_MEANINGS = {'"name"': "name", '"tool_name"': "name"}
_MEANINGS |= {'"arguments"': "arguments", '"parameters"': "arguments"}
_LEADING_KEYS = tuple(_MEANINGS)
_MEANINGS |= {'"type"': "type", '"id"': "id", '"tool_call_id"': "id", '"function"': "function"}
_LANGUAGES = ("json", "JSON", "tool_call", "tool_code")
_ENDS_A_HEAD = re.compile(r"[{(,\]]")


class CallReader:
    """If no tools are offered, it still reads past each call, but emits nothing for it.

    Unless `forbidden` is None, a tool that was not offered may be called, except those.
    """

    def __init__(
        self,
        family: Family,
        tools: Sequence[Json],
        source: Source,
        emit: Callable[[Kind, str], None],
        forbidden: Collection[str] | None = None,
    ) -> None:
        self.tools = {tool["name"]: tool.get("parameters") for tool in tools}
        self.named = False  # a name was read, so the text cannot be content after all
        self.marked = False  # a call has followed a marker
        self._family = family
        self._source = source
        self._emit = emit
        self._forbidden = forbidden
        self._shapes: dict[str, Shape] = {}
        self._withheld: list[tuple[str, list[str]]] | None = None  # while they may be content
        self._odd_names: list[str] | None = None

    def after(self, opener: str) -> Reading[None]:
        """Read what follows a marker that opens a section or a call."""
        source, family = self._source, self._family
        yield from source.blank()
        syntax = next((syntax for syntax in family.syntaxes if syntax.opens == opener), None)
        if (yield from self._at_json()):
            yield from self.objects(bare=False)
            yield from source.next(FENCE if FENCE in opener else "")
        elif syntax:
            yield from self._headed(syntax)
        elif family.python and not (yield from source.peek("<")):
            yield from self.python(bare=False)
        else:
            closer = dict(family.sections)[opener]
            noise = yield from source.before(*family.openers, closer)
            opens = [syntax.opens for syntax in family.syntaxes]
            if not (yield from source.peek(*opens, "" if noise else closer)):
                raise Unreadable
        self.marked = self.marked or self.named

    def _at_json(self) -> Reading[bool]:
        start = self._source.offset
        yield from self._source.take("[")
        found = yield from self._source.next("{", "]" if self._source.offset > start else "")
        self._source.seek(start)
        return bool(found)

    def rest_of_answer(self) -> Reading[None]:
        """Read calls that have no marker. They count only if nothing follows them."""
        source = self._source
        withheld = self._withheld = []
        try:
            while not withheld or not (yield from source.ends_here()):
                fenced = yield from source.next(FENCE)
                yield from source.take(*(_LANGUAGES if fenced else ()))
                yield from source.blank()
                if (yield from self._at_json()):
                    yield from self.objects(bare=True)
                elif self._family.python and not fenced and (yield from source.peek("[")):
                    yield from self.python(bare=True)
                else:
                    raise Unreadable
                if fenced and not (yield from source.ends_here()):
                    yield from expect(source, FENCE)
                if self.marked and (yield from source.next(*dict(self._family.sections).values())):
                    return  # LFM2 may write its calls once more, without their opening marker
        finally:
            self._withheld = None
        for name, arguments in withheld:
            self._emit("call", name)
            self._emit("arguments", "".join(arguments))

    def begin(self, name: object) -> None:
        self.named = self._withheld is None
        if not self.tools:
            return
        if not (isinstance(name, str) and (name in self.tools or self._passes(name))):
            raise Unreadable(f"the model called {name!r:.80}, which is not among the tools")
        if self._withheld is None:
            self._emit("call", name)
        else:
            self._withheld.append((name, []))

    def write(self, text: str) -> None:
        if self._withheld is None:
            self._emit("arguments", text if self.tools else "")
        else:
            self._withheld[-1][1].append(text)

    def _passes(self, name: str) -> bool:
        forbidden = self._forbidden
        return forbidden is not None and name not in forbidden and bool(re.fullmatch(NAME, name))

    def _may_be_bare(self, name: object, native: bool) -> bool:
        """An unknown name makes a call only of a whole answer in the family's own syntax."""
        if not isinstance(name, str):
            return False
        return name in self.tools or (native and self._withheld is not None and self._passes(name))

    def _shape(self, name: str) -> Shape:
        if name not in self._shapes:
            self._shapes[name] = Shape([self.tools.get(name)], self.tools.get(name))
        return self._shapes[name]

    def _checked(self, read: Callable[[Sink], Reading[None]]) -> Reading[None]:
        """Passes on what a reader writes, and then makes sure that it is JSON."""
        parts: list[str] = []

        def write(text: str) -> None:
            parts.append(text)
            self.write(text)

        yield from read(write)
        decode("".join(parts))

    def arguments(self) -> Reading[None]:
        """Pass on an object as it arrives. Anything else has to be whole first."""
        source = self._source
        yield from source.blank()
        if (yield from source.peek("{")):
            yield from self._checked(lambda sink: copy_json(source, sink))
        else:
            self.write(_as_object((yield from read_json(source))))

    def objects(self, bare: bool) -> Reading[None]:
        """Read {"name": ..., "arguments": ...}, or several in a list or a row."""
        source = self._source
        listed = yield from source.take("[")
        if listed and not bare and (yield from source.next("]")):
            return
        yield from self._object(bare)
        while listed and (yield from source.next(",")):
            yield from self._object(bare=False)
        if listed:
            yield from expect(source, "]")
        while (yield from source.next(";")) or not bare:
            start = source.offset
            more = (yield from source.next("{")) and (yield from source.next(*_LEADING_KEYS))
            source.seek(start)
            if not more:
                return
            yield from self._object(bare=False)

    def _object(self, bare: bool, nested: bool = False) -> Reading[None]:
        """Reads one call object.

        A `bare` one had no marker before it, so it might be content. It counts as a call only once
        it has named an offered tool, and has then reached its arguments or its end.
        """
        source = self._source
        members: dict[str, str] = {}
        begun = streamed = False
        mark = yield from expect(source, "{")
        while mark != "}":
            key = _MEANINGS[(yield from expect(source, *_MEANINGS))]
            yield from expect(source, ":")
            if key in members or (key == "function" and (nested or "name" in members)):
                raise Unreadable
            if key == "function":  # as OpenAI's own replies have it
                yield from self._object(bare, nested=True)
                members |= dict.fromkeys(("function", "name", "arguments"), "")
                streamed = True
            elif key == "arguments" and "name" in members:
                if not begun:
                    self.begin(decode(members["name"]))
                yield from self.arguments()
                members[key], begun, streamed = "", True, True
            else:
                members[key] = yield from read_json(source)
            if key == "name" and not bare:
                self.begin(decode(members[key]))
                begun = True
            elif key == "name" and not self._may_be_bare(
                decode(members[key]), self._family.bare_calls
            ):
                raise Unreadable
            mark = yield from expect(source, ",", "}")
        if not streamed:
            self._whole_object(members, begun)

    def _whole_object(self, members: dict[str, str], begun: bool) -> None:
        if "name" not in members:
            raise Unreadable("a tool call has no name")
        name, arguments = decode(members["name"]), _as_object(members.get("arguments", "{}"))
        if not begun:
            doubtful = self._withheld is not None and "arguments" not in members
            if doubtful and (name not in self.tools or self._shape(name).has_members):
                raise Unreadable  # it is only some JSON with a name
            self.begin(name)
        self.write(arguments)

    def python(self, bare: bool) -> Reading[None]:
        """Read f(a=1), or several in a list or on lines of their own."""
        source = self._source
        closers = dict(self._family.sections).values()
        listed = yield from source.take("[")
        while True:
            yield from self._python_call(bare)
            bare = False
            yield from source.next(",")
            if listed and (yield from source.next("]")):
                return
            if (yield from source.follows(*closers)) or (yield from source.ends_here()):
                return

    def _python_call(self, bare: bool) -> Reading[None]:
        source = self._source
        yield from source.blank()
        name = fullmatch(NAME, (yield from self._head(*"(,]<` \n")))["name"]
        if bare and not self._may_be_bare(name, native=True):
            raise Unreadable
        yield from expect(source, "(")
        start = source.offset
        if not (yield from source.next(")")):  # else it may be a Markdown link, or the like
            yield from source.blank()
            yield from source.run(PYTHON_KEY, lambda _: None)
            yield from expect(source, "=")
        source.seek(start)
        self.begin(name)
        yield from self._checked(lambda sink: Literals(source, sink).arguments(self._shape(name)))

    def _head(self, *stops: str) -> Reading[str]:
        """The text before a stop. One inside a tool's name, such as "get_{id}", is passed over."""
        head = yield from self._source.before(*stops)
        if self._odd_names is None:
            self._odd_names = sorted(filter(_ENDS_A_HEAD.search, self.tools), key=len, reverse=True)
        for name in self._odd_names:
            for stop in _ENDS_A_HEAD.finditer(name):
                stem, rest = name[: stop.start()], name[stop.start() :]
                if head.endswith(stem) and (yield from self._source.take(rest)):
                    return head + rest + (yield from self._source.before(*stops))
        return head

    def _headed(self, syntax: Syntax) -> Reading[None]:
        source, tags = self._source, syntax.tags
        closers = (syntax.closes, syntax.closes_empty)
        values = ("{", '"{', tags.opens if tags else syntax.elements)
        head = yield from self._head(*values, *closers, *self._family.openers)
        name = fullmatch(syntax.head + r'(?:\s+null|(?<=[>\]])null|\s*"")?', head.rstrip())["name"]
        if source.cut and source.exhausted:
            raise Unreadable
        self.begin(name := without_entities(name) if syntax.entities else name)
        if syntax.quote and (yield from source.take("{")):
            options, shape = (syntax.quote, syntax.quotes_all), self._shape(name)
            yield from self._checked(lambda sink: Literals(source, sink, *options).arguments(shape))
            yield from source.next(*closers)
        elif (yield from source.peek("{", '"{')):
            yield from self.arguments()
            yield from source.next(FENCE if FENCE in head else "")
            yield from source.next(*closers)
        elif tags:
            reader = TagReader(source, self.write, self._family, syntax, tags)
            yield from reader.arguments(self._shape(name))
        elif syntax.elements:
            yield from ElementReader(source, self.write, syntax.elements).arguments(
                self._shape(name)
            )
            yield from expect(source, *closers)
        else:
            if syntax.closes:
                yield from expect(source, *closers)
            self.write("{}")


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
