"""Reads values in Python's spelling or Gemma's, and raw text, and writes them as JSON."""

import math
import re
from collections.abc import Set
from contextlib import suppress

from gateway.raw.parsing.shapes import TYPE_NAMES, Shape
from gateway.raw.parsing.source import Reading, Sink, Source, spellings
from gateway.raw.parsing.values import Unreadable, decode, expect, quote

DEEPEST = 48
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_QUOTES = tuple(prefix + mark for prefix in ("", "r", "u") for mark in ('"""', "'''", '"', "'"))
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_HEX_ESCAPES = {"x": 2, "u": 4, "U": 8}
_NUMBER = re.compile(r"[-+]?\.?\d[\w.+-]{0,64}")
PYTHON_KEY = re.compile(r"""[^\s=(),'"<\[\]{}]*""")


class Literals:
    """With `raw_quote`, keys are bare and that marker stands around a string, as in Gemma's."""

    def __init__(
        self, source: Source, sink: Sink, raw_quote: str = "", quotes_all: bool = False
    ) -> None:
        self._source, self._sink = source, sink
        self._raw_quote, self._quotes_all = raw_quote, quotes_all

    def arguments(self, shape: Shape) -> Reading[None]:
        """Reads `a=1, b=2)` or `a:1, b:2}`. Each value gets the type that the schema gives it."""
        source, separator = self._source, "{"
        closer = "}" if self._raw_quote else ")"
        while not (yield from source.next(closer)):
            key = yield from (self._key() if self._raw_quote else self._keyword())
            self._sink(f"{separator}{quote(key)}: ")
            separator = ", "
            yield from self._argument(shape.member(key).types, closer)
            if (yield from expect(source, ",", closer)) == closer:
                break
        self._sink("{}" if separator == "{" else "}")

    def _keyword(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._source.blank()
        yield from self._source.run(PYTHON_KEY, parts.append)
        if not (parts and (yield from self._source.next("="))):
            raise Unreadable
        return "".join(parts)

    def _argument(self, types: Set[str], closer: str) -> Reading[None]:
        source = self._source
        if mark := (yield from source.next(self._raw_quote, *_QUOTES)):
            if types - {"null"} == {"string"} or not (
                self._quotes_all or (types and "string" not in types)
            ):
                yield from self._string(mark, self._sink, closer)
            else:
                text = yield from self._text(mark, closer)
                self._sink((yield from typed(source, text, types)))
        elif (yield from source.follows(*_CLOSERS)):
            yield from self.value()
        elif word := (yield from source.before(",", closer)).strip():
            is_null = word in ("None", "null")
            word = word if "string" in types else _scalar(word) or word
            self._sink("null" if is_null else (yield from typed(source, word, types)))
        else:
            raise Unreadable

    def value(self, depth: int = 0) -> Reading[None]:
        source = self._source
        if mark := (yield from source.next(self._raw_quote, *_QUOTES)):
            yield from self._string(mark, self._sink)
        elif opener := (yield from source.next(*_CLOSERS)):
            yield from self._container(opener, depth + 1)
        else:
            word = (yield from source.before(",", *_CLOSERS.values())).strip()
            if not (spelled := _scalar(word) or (self._raw_quote and word and quote(word))):
                raise Unreadable
            self._sink(spelled)

    def _container(self, opener: str, depth: int) -> Reading[None]:
        if depth > DEEPEST:
            raise Unreadable
        source, closer, separator = self._source, _CLOSERS[opener], ""
        is_object = opener == "{" and (self._raw_quote or not (yield from self._at_a_set()))
        self._sink("{" if is_object else "[")
        while not (yield from source.next(closer)):
            key = f"{quote((yield from self._key()))}: " if is_object else ""
            self._sink(separator + key)
            separator = ", "
            yield from self.value(depth)
            if (yield from expect(source, ",", closer)) == closer:
                break
        self._sink("}" if is_object else "]")

    def _at_a_set(self) -> Reading[bool]:
        source, start = self._source, self._source.offset
        if mark := (yield from source.next(*_QUOTES)):
            yield from self._string(mark, lambda _: None)
        first = mark or (yield from source.before(":", ",", "}")).strip()
        is_set = bool(first and (yield from source.next(",", "}")))
        source.seek(start)
        return is_set

    def _key(self) -> Reading[str]:
        source = self._source
        if mark := (yield from source.next(self._raw_quote, *_QUOTES)):
            key = yield from self._text(mark)
        else:
            key = (yield from source.before(":", "}")).strip()
            if not (key and (self._raw_quote or _scalar(key))):
                raise Unreadable
        yield from expect(source, ":")
        return key

    def _text(self, mark: str, closer: str = "") -> Reading[str]:
        parts: list[str] = []
        yield from self._string(mark, parts.append, closer)
        return str(decode("".join(parts)))

    def _string(self, opener: str, sink: Sink, closer: str = "") -> Reading[None]:
        """`closer` ends the arguments, if this string is one of them."""
        source, is_raw = self._source, opener == self._raw_quote
        mark = opener if is_raw else opener.lstrip("ru")
        stops = spellings(mark, "" if is_raw else "\\")
        sink('"')
        while stop := (yield from source.until(stops, lambda text: sink(quote(text)[1:-1]))):
            yield from source.take(stop)
            if stop == "\\" and opener[0] == "r":
                sink(quote(stop + (yield from source.take("\\", mark)))[1:-1])
            elif stop == "\\":
                sink((yield from self._escape()))
            elif is_raw or (yield from self._string_ends(closer)):
                sink('"')
                return
            else:
                sink(quote(mark)[1:-1])
        raise Unreadable

    def _string_ends(self, closer: str) -> Reading[bool]:
        """Some templates escape nothing. So a quote ends a string only where one could end."""
        source, start = self._source, self._source.offset
        if not closer:
            return bool((yield from source.follows(*",:)]}"))) or (yield from source.ends_here())
        comma = yield from source.next(",")
        if (yield from source.next(closer)):
            blank = yield from source.blank()
            ends = "\n" in blank or source.exhausted or (yield from source.peek(*",]<"))
        else:
            yield from source.blank()
            yield from source.run(PYTHON_KEY, lambda _: None)
            ends = comma and (self._raw_quote or (yield from source.next("=")))
        source.seek(start)
        return bool(ends)

    def _escape(self) -> Reading[str]:
        """What follows a backslash, as JSON. An unknown escape keeps its backslash."""
        source, start = self._source, self._source.offset
        if letter := (yield from source.take(*_ESCAPES)):
            return quote(_ESCAPES[letter])[1:-1]
        letter = yield from source.take(*_HEX_ESCAPES)
        digits, allowed = "", "0123456789abcdefABCDEF" if letter else "01234567"
        for _ in range(_HEX_ESCAPES.get(letter, 3)):
            digits += yield from source.take(*allowed)
        if digits and len(digits) >= _HEX_ESCAPES.get(letter, 1):
            code = int(digits, 16 if letter else 8)
            if code <= 0x10FFFF:  # half of a surrogate pair stays an escape, and joins the other
                return f"\\u{code:04x}" if 0xD800 <= code < 0xE000 else quote(chr(code))[1:-1]
        source.seek(start)
        return "\\\\"


def _scalar(word: str) -> str:
    """A number, a boolean or null as JSON, or nothing."""
    if not _NUMBER.fullmatch(word):
        return _WORDS.get(word[:6].lower(), "")
    with suppress(Unreadable):
        decode(word)
        return word
    with suppress(ValueError):
        return str(int(word, 10 if word.lstrip("+-").isdigit() else 0))
    with suppress(ValueError):
        return repr(float(word)) if math.isfinite(float(word)) else ""
    return ""


def typed(source: Source, text: str, types: Set[str]) -> Reading[str]:
    """Raw text as JSON. It stays a string unless it spells a value that fits `types` better."""
    if types == {"string", "null"} and text != "null":
        return quote(text)
    literal = text.strip()
    if types or literal in ("True", "False", "None"):  # else "007" or "none" may well be text
        literal = _scalar(literal) or literal
    try:
        kind = TYPE_NAMES[type(value := decode(literal))]
    except Unreadable:
        wanted = "string" not in types and types & {"object", "array"}
        return (wanted and (yield from _from_python(source, literal))) or quote(text)
    if kind == "number" and types - {"null"} == {"integer"} and value.is_integer():
        return str(int(value)) if abs(value) < 2**53 else literal
    if "string" not in types:
        return literal
    fits = kind in types or (kind == "integer" and "number" in types)
    is_respelled = kind in ("integer", "number") and literal != text.strip()
    return literal if fits and kind != "string" and not is_respelled else quote(text)


def _from_python(source: Source, text: str) -> Reading[str]:
    """A dict or list as JSON, or nothing. Some templates teach models Python's spelling."""
    parts: list[str] = []

    def read(apart: Source) -> Reading[None]:
        yield from Literals(apart, parts.append).value()
        if not (yield from apart.ends_here()):
            raise Unreadable

    if not text.startswith(("{", "[")):
        return ""
    try:
        yield from source.read_apart(text, read)
        decode(spelled := "".join(parts))
    except Unreadable:
        return ""
    return spelled
