"""The terms in which a family of models is described."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Pairs = tuple[tuple[str, str], ...]  # markers that open and close something

NAME = r'(?P<name>[^\s<>"\\]{1,128}?)'  # any that a request may give a tool
THINK = (("<think>", "</think>"),)

# Harmony (gpt-oss) puts a header before each message, to say what kind of message it is.
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"

# No ordinary text is spelled so, unlike "<think>".
CONTROL = re.compile(r"[|｜]|\]<\]|^\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class Tags:
    """An argument written as `opens`, a key, `splits`, a raw value, `closes`."""

    opens: str
    splits: str
    closes: str
    key: str = r"(?P<key>.+)"  # groups named `string` and `other` match a type that the tag gives
    padding: str = ""  # what the template puts on both sides of a value


@dataclass(frozen=True)
class Syntax:
    """A call written as `opens`, a head with its name, its arguments, `closes`.

    Without `tags`, `quote` or `elements`, the arguments are a JSON object.
    """

    opens: str
    head: str
    closes: str = ""
    tags: Tags | None = None
    closes_empty: str = ""  # a shorter way to close a call that has no arguments
    entities: bool = False  # names and keys spell & and " as in XML
    quote: str = ""  # arguments are {key:value}, with this on both sides of a raw string
    quotes_all: bool = False  # and of any other value
    elements: str = ""  # arguments are nested XML elements, with this before each tag


@dataclass(frozen=True)
class Family:
    """The markers and call syntaxes of one family.

    Whatever its syntaxes, a JSON call object is accepted after any marker that opens a section or
    a call.
    """

    name: str
    signs: tuple[str, ...]  # a chat template that holds one of these is of this family
    thoughts: Pairs = THINK
    wrappers: Pairs = ()  # what surrounds the answer's text
    sections: Pairs = ()  # what surrounds one call or several
    syntaxes: tuple[Syntax, ...] = ()
    inner: tuple[str, ...] = ()  # other markers, which mean nothing outside a call
    pieces: tuple[str, ...] = ()  # tokens that are only a part of a marker
    ends: frozenset[str] = frozenset()  # markers that end the answer
    interrupts: tuple[str, ...] = ()  # starts of calls that end a thought at once
    bare_calls: bool = False  # an answer may begin with a JSON call object and no marker
    python: bool = False  # calls may be written as in Python: [f(a=1), g()]
    thinks_unasked: bool = False  # its models think, though their templates show no thought
    headers: bool = False  # each message starts with a Harmony header
    named_ids: bool = False  # a call's id is functions.NAME:NUMBER, counted through the chat
    past_calls: Literal["json", "python"] | None = None  # the list to write if its template cannot

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The markers that calls follow."""
        return (*dict(self.sections), *[syntax.opens for syntax in self.syntaxes])

    @cached_property
    def thought_markers(self) -> frozenset[str]:
        return frozenset(marker for pair in self.thoughts for marker in pair)

    @cached_property
    def reserved(self) -> tuple[str, ...]:
        """The markers that are looked for in content, longest first. </parameter> is not one."""
        pairs = self.thoughts + self.wrappers + self.sections
        paired = [marker for pair in pairs for marker in pair if marker]
        markers = {*paired, *self.openers, *self.inner, *self.pieces, *self.ends}
        return tuple(sorted(markers, key=lambda marker: (-len(marker), marker)))

    @cached_property
    def markers(self) -> frozenset[str]:
        """Every marker that the parser consumes."""
        tags = [syntax.tags for syntax in self.syntaxes if syntax.tags]
        return frozenset(self.reserved).union(
            [syntax.closes for syntax in self.syntaxes if syntax.closes],
            *[(tag.opens, tag.closes) for tag in tags],
        )
