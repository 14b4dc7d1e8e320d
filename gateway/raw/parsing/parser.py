"""Reads one turn: its thoughts, its text, and the markers that lead to calls."""

import re
from collections.abc import Sequence
from functools import cache, partial
from math import inf
from typing import Literal, NamedTuple

from gateway.core.request import Json
from gateway.raw.parsing.calls import CallReader, Kind
from gateway.raw.parsing.families import CHANNEL, END, MESSAGE, START, Family
from gateway.raw.parsing.prompt import Opening, opening
from gateway.raw.parsing.source import MarkerSet, Reading, Source, spellings
from gateway.raw.parsing.values import Unreadable

Constraint = Literal["json", "text", "call"] | None

_SCALAR_STARTS = (*'"-0123456789', "true", "false", "null")
_PROSE_STARTS = " `'\",.)"  # after a marker, these show that a sentence only mentions it
_RECIPIENTS = ("to=functions.", "to=browser.", "to=python")


class Piece(NamedTuple):
    kind: Kind  # a "call" holds the function's name, and "arguments" belong to the latest call
    text: str


class Parser:
    """Splits one turn into pieces. Once joined, they are the same however the text was split.

    `constraint` says what a grammar may have forced the answer to be. Such an answer can start at
    once, even if the prompt has opened a thought.
    """

    def __init__(
        self, family: Family, tools: Sequence[Json], prompt: str, constraint: Constraint = None
    ) -> None:
        self.thinking = False
        self.problem: str | None = None  # why the calls are unusable; nothing follows it
        # While this is set, text without these characters is plain content and need not be fed.
        self.idle_unless: frozenset[str] | None = None
        self._family = family
        self._constraint = constraint
        self._verbatim = constraint in ("json", "text")
        self._source = Source()
        self._calls = CallReader(family, tools, self._source, self._emit)
        self._pieces: list[tuple[Kind, list[str]]] = []
        self._settled = 0  # the offset up to which all is decided
        self._prose_until = 0  # text before this offset failed to parse as markup, so it is prose
        self._said = ""  # the last characters of the content
        self._stops: MarkerSet | None = None  # set while content is passing through
        self._reading = self._turn(opening(family, prompt))
        next(self._reading)

    @property
    def held(self) -> int:
        """How many trailing characters are undecided."""
        return self._source.length - self._settled

    @property
    def behind(self) -> bool:
        """Whether some text is still unread. The last call must then be made again, with none."""
        return bool(self._source.later)

    def feed(self, text: str, most: float = inf) -> list[Piece]:
        """Reads about `most` characters at the most."""
        self._source.add(text)
        self._read(most)
        self.idle_unless = self._stops.initials if self._stops and not self.held else None
        return self._take_pieces()

    def finish(self, cut: bool, most: float = inf) -> list[Piece]:
        """End the text. A call that the token limit `cut` stays just as it is."""
        source = self._source
        self._read(most)
        if not (source.later or source.closed):
            source.close(cut)
            if not (cut and self._calls.named):
                next(self._reading, None)
                self._read(most)
        if not source.later:
            self._reading.close()
            self._settled = source.length
        self.idle_unless = None
        return self._take_pieces()

    def _read(self, most: float) -> None:
        source = self._source
        while source.later and most > 0:
            most -= source.advance()
            next(self._reading, None)

    def close(self) -> None:
        """Breaks two reference cycles: the reading and the call reader refer back to the parser."""
        self._reading.close()
        del self._calls

    def _take_pieces(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return [Piece(kind, "".join(parts)) for kind, parts in pieces]

    def _emit(self, kind: Kind, text: str) -> None:
        self._settled = self._source.offset
        if not text:
            return
        if kind == "content":
            self._said = (self._said + text)[-40:]
        if kind != "call" and self._pieces and self._pieces[-1][0] == kind:
            self._pieces[-1][1].append(text)
        else:
            self._pieces.append((kind, [text]))

    def _turn(self, opened: Opening) -> Reading[None]:
        source = self._source
        marked = bool(opened.closer) and (yield from self._prompted_thought(opened))
        gap = ""  # the whitespace before the markup that was just read
        while not self.problem:
            self._settled = start = source.offset
            blank = yield from source.blank()
            if self._family.headers and (yield from self._at_header(start, opened)):
                marked = yield from self._message()
            elif (yield from self._markup()):
                marked, gap = True, gap or blank
            elif marked and source.exhausted:
                return
            else:
                self._emit("content", self._lead(gap, blank) if marked else blank)
                if not (yield from self._content()):
                    return
                marked, gap = False, ""
        yield from source.until(spellings(), lambda _: self._emit("content", ""))

    def _lead(self, gap: str, blank: str) -> str:
        """The whitespace to keep after markup: an indent, or the gap between two texts."""
        if not self._said:
            return blank.rpartition("\n")[2] if "\n" in blank and not self._verbatim else ""
        # Without a space, the two texts could join into a marker.
        joins = spellings(*self._family.reserved).open_from(self._said) < len(self._said)
        return blank or gap or (" " if joins else "")

    def _content(self) -> Reading[str]:
        """Passes on text up to the next marker.

        If tools are offered, a newline is held back until it is clear that no marker follows it.
        """
        markers = () if self._verbatim else self._family.reserved
        framed = self._calls.tools and not self._family.headers
        self._stops = _with_newlines(markers) if framed else spellings(*markers)
        stop = yield from self._source.until(self._stops, partial(self._emit, "content"))
        self._stops = None
        return stop

    def _markup(self) -> Reading[bool]:
        """Read a thought, some calls or a stray marker, if that is what comes next."""
        source, family, tools = self._source, self._family, self._calls.tools
        start, thoughts = source.offset, dict(family.thoughts)
        bare = self._constraint == "call" or family.bare_calls
        if tools and bare and not self._said and (yield from source.peek("{")):
            return (yield from self._attempt(self._calls.objects(bare=True), bare=True))
        unexpected = self._verbatim and not tools and not (family.headers and start)
        marker = yield from source.take(*(thoughts if unexpected else family.reserved))
        if marker in thoughts and not self._said:
            if self._constraint == "text" and not (yield from self._comes(thoughts[marker])):
                source.seek(start)
                return False
            yield from self._thought(thoughts[marker])
        elif marker in family.openers and start >= self._prose_until:
            mentioned = bool((yield from source.peek(*_PROSE_STARTS)))
            yield from self._attempt(self._calls.after(marker), mentioned=mentioned)
        return bool(marker)

    def _attempt(
        self, reading: Reading[None], bare: bool = False, mentioned: bool = False
    ) -> Reading[bool]:
        """Read calls. Return False, and go back, if the text is content after all."""
        source, calls = self._source, self._calls
        start = source.offset
        try:
            yield from reading
        except Unreadable as error:
            expected = self._constraint == "call" or not (bare or mentioned)
            if source.cut and expected:
                yield from source.skip_rest()
            elif not calls.named and (bare or mentioned or not calls.tools):
                self._prose_until = 0 if bare else source.offset
                source.seek(start)
                return False
            elif calls.tools:
                self.problem = str(error)
        finally:
            calls.named = False
        return True

    def _prompted_thought(self, opened: Opening) -> Reading[bool]:
        """Read the thought that the prompt opened, unless a grammar made the model skip it."""
        source, constraint = self._source, self._constraint
        self.thinking = constraint is None
        yield from source.blank()
        repeats = [opener for opener, closer in self._family.thoughts if closer == opened.closer]
        doubtful = constraint == "text"
        if constraint == "call":
            skipped = bool((yield from source.peek("{", *self._family.openers)))
        elif constraint == "json":
            skipped = (yield from source.peek(opened.closer, *repeats, "{", "[")) in ("{", "[")
            doubtful = bool((yield from source.peek(*_SCALAR_STARTS)))
        else:
            skipped = False
        if skipped or (doubtful and not (yield from self._comes(opened.closer))):
            source.seek(0)
            return False
        if not (yield from source.take(*repeats)):
            source.seek(0)
        yield from self._thought(opened.closer, trim=not opened.continued)
        return True

    def _comes(self, marker: str) -> Reading[bool]:
        start = self._source.offset
        found = yield from self._source.until(spellings(marker), lambda _: None)
        self._source.seek(start)
        return bool(found)

    def _thought(self, closer: str, trim: bool = True) -> Reading[None]:
        """Other markers are text here: a model may well think about its own format."""
        source = self._source
        self.thinking, self._settled = True, source.offset
        if trim:
            yield from source.blank()
        interrupts = self._family.interrupts if self._calls.tools else ()
        stops = _with_newlines((closer, *interrupts))
        if (yield from source.until(stops, partial(self._emit, "reasoning"))):
            yield from source.next(closer)
            self.thinking = False

    def _at_header(self, start: int, opened: Opening) -> Reading[bool]:
        if self._source.offset < self._prose_until:
            return False
        recipients = () if start or opened.continued else _RECIPIENTS
        return bool((yield from self._source.peek(START, CHANNEL, *recipients)))

    def _message(self) -> Reading[bool]:
        """Read a Harmony header and its message. A message that is content is left for `_turn`."""
        source, calls = self._source, self._calls
        header = yield from source.before(MESSAGE, END)
        whole = yield from source.take(MESSAGE)
        recipient = match[1] if (match := re.search(r"to=([\w.-]+)", header)) else "assistant"
        if recipient.startswith("functions.") or recipient in calls.tools:
            yield from self._attempt(self._addressed(recipient, bool(whole)))
        elif recipient != "assistant":  # a built-in tool, which nobody here can run
            yield from source.before(END)
        elif not whole:  # the answer may follow a header that lacks its last marker
            text = "" if source.cut else header.partition(CHANNEL + "final")[2]
            self._prose_until = source.offset
            source.seek(source.offset - len(text))
        elif CHANNEL + "analysis" in header:
            yield from self._thought(END)
        else:
            return bool(self._said)
        return True

    def _addressed(self, recipient: str, whole: bool) -> Reading[None]:
        if not whole:
            raise Unreadable
        self._calls.begin(recipient.removeprefix("functions."))
        yield from self._source.blank()
        if self._source.exhausted or (yield from self._source.peek(END)):
            self._calls.write("{}")
        else:
            yield from self._calls.arguments()


@cache
def _with_newlines(markers: tuple[str, ...]) -> MarkerSet:
    return spellings(*["\n" * count + marker for marker in markers for count in range(5)])
