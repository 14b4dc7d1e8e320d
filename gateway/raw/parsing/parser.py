"""Reads one turn: its thoughts, its text, and the markers that lead to calls."""

import re
from collections.abc import Collection, Sequence
from functools import cache, partial
from math import inf
from typing import Literal, NamedTuple

from gateway.core.request import Json
from gateway.raw.parsing.calls import FENCE, CallReader, Kind
from gateway.raw.parsing.mentions import Content, Mentions
from gateway.raw.parsing.prompt import Opening, opening
from gateway.raw.parsing.source import MarkerSet, Reading, Source, spellings
from gateway.raw.parsing.syntax import CHANNEL, CONTROL, END, MESSAGE, START, Family
from gateway.raw.parsing.values import Unreadable

Constraint = Literal["json", "text", "call"] | None

_SCALAR_STARTS = (*'"-0123456789', "true", "false", "null")
_RECIPIENTS = ("to=functions.", "to=browser.", "to=python")


class Piece(NamedTuple):
    kind: Kind  # a "call" holds the function's name, and "arguments" belong to the latest call
    text: str


class Parser:
    """Splits one turn into pieces. Once joined, they are the same however the text was split.

    `constraint` says what a grammar may have forced the answer to be. Such an answer can start at
    once, even if the prompt has opened a thought. Unless `forbidden` is None, tools that were not
    offered may be called, except those.
    """

    _passes_content = True  # so a turn's plain start need not be read

    def __init__(
        self,
        family: Family,
        tools: Sequence[Json],
        prompt: str,
        constraint: Constraint = None,
        forbidden: Collection[str] | None = None,
    ) -> None:
        self.thinking = False
        self.problem: str | None = None  # why the calls are unusable; nothing follows it
        # While this is set, text without these characters is plain content. It need not be fed,
        # but must be added to `content`.
        self.idle_unless: frozenset[str] | None = None
        self.content = Content()
        self._family = family
        self._constraint = constraint
        self._verbatim = constraint in ("json", "text")
        self.reads_markers = not self._verbatim  # in the content too
        self._source = Source()
        self._tools, self._forbidden = tools, forbidden
        self._call_reader: CallReader | None = None
        self._mentions: Mentions | None = None
        self._pieces: list[tuple[Kind, list[str]]] = []
        self._settled = 0  # the offset up to which all is decided
        self._prose_until = 0  # text before this offset failed to parse as markup, so it is prose
        self._stops: MarkerSet | None = None  # set while content is passing through
        opened = opening(family, prompt)
        self._may_skip = self._passes_content and not (tools or family.headers or opened.closer)
        self._reading = self._turn(opened)
        if not self._may_skip:
            next(self._reading)

    def skip_if_plain(self, first: str) -> None:
        """If a turn that begins with this text can only begin with content, it becomes idle."""
        if not self._may_skip or self._source.length or not first[:1].strip():
            return
        markers = spellings(*self._family.reserved)
        if markers.initials.isdisjoint(first):
            self._stops = spellings() if self._verbatim else markers
            self.idle_unless = self._stops.initials

    @property
    def mentions(self) -> Mentions:
        """A plain turn needs neither this nor the reader of calls."""
        if self._mentions is None:
            self._mentions = Mentions(self._family, self._source, self.content, bool(self._tools))
        return self._mentions

    @property
    def _calls(self) -> CallReader:
        if self._call_reader is None:
            self._call_reader = CallReader(
                self._family, self._tools, self._source, self._emit, self._forbidden
            )
        return self._call_reader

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
        self._call_reader = None

    def _take_pieces(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return [Piece(kind, "".join(parts)) for kind, parts in pieces]

    def _emit(self, kind: Kind, text: str) -> None:
        self._settled = self._source.offset
        if not text:
            return
        if kind == "content":
            self.content.add(text)
        if kind != "call" and self._pieces and self._pieces[-1][0] == kind:
            self._pieces[-1][1].append(text)
        else:
            self._pieces.append((kind, [text]))

    def _turn(self, opened: Opening) -> Reading[None]:
        source = self._source
        if self._stops and not (yield from self._up_to(self._stops)):  # its start was skipped
            return
        marked = bool(opened.closer) and (yield from self._prompted_thought(opened))
        gap = ""  # the whitespace before the markup that was just read
        while not self.problem:
            self._settled = start = source.offset
            blank = yield from source.blank()
            is_text = not self._verbatim and (yield from self.mentions.comes_next(blank, marked))
            if not is_text and self._family.headers and (yield from self._at_header(start, opened)):
                marked = yield from self._message()
            elif not is_text and (yield from self._markup(blank, marked)):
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
        if not (said := self.content.tail):
            return blank.rpartition("\n")[2] if "\n" in blank and not self._verbatim else ""
        # Without a space, the two texts could join into a marker.
        joins = spellings(*self._family.reserved).open_from(said) < len(said)
        return blank or gap or (" " if joins else "")

    def _content(self) -> Reading[str]:
        """Passes on text up to the next marker. If it begins with one, that is text too.

        If tools are offered, a newline is held back until it is clear that no marker follows it.
        """
        family, tools = self._family, self._calls.tools
        markers = () if self._verbatim else family.reserved
        if tools and family.python and markers:
            markers = (*markers, "[")
        if marker := (yield from self._source.take(*markers)):
            self.mentions.any = self.mentions.any or marker != "["
            self._emit("content", marker)
        waits = tools and not family.headers
        return (yield from self._up_to(_with_newlines(markers) if waits else spellings(*markers)))

    def _up_to(self, stops: MarkerSet) -> Reading[str]:
        self._stops = stops
        stop = yield from self._source.until(stops, partial(self._emit, "content"))
        self._stops = None
        return stop

    def _markup(self, blank: str, after_markup: bool) -> Reading[bool]:
        """Read a thought, some calls or a stray marker, if that is what comes next."""
        source, family, tools = self._source, self._family, self._calls.tools
        start, thoughts = source.offset, dict(family.thoughts)
        unexpected = self._verbatim and not tools and not (family.headers and start)
        marker = yield from source.peek(*(thoughts if unexpected else family.reserved))
        if not marker:
            return bool(tools) and (yield from self._unmarked_calls(blank))
        is_call = marker in family.openers
        mentioned = is_call and (yield from self.mentions.prose_follows(marker))
        yield from source.take(marker)
        is_markup = True
        if marker in thoughts and (after_markup or not self.content.tail):
            is_markup = self._constraint != "text" or bool(
                (yield from source.comes(thoughts[marker]))
            )
            if is_markup:
                yield from self._thought(thoughts[marker])
        elif is_call:
            is_markup = start >= self._prose_until and (
                yield from self._attempt(self._calls.after(marker), mentioned=mentioned)
            )
            is_markup = is_markup or self.mentions.is_control(marker)
        if not is_markup:
            source.seek(start)
        return is_markup

    def _unmarked_calls(self, blank: str) -> Reading[bool]:
        """Those in the family's own syntax are passed on as they come, and others once whole."""
        source, family, calls = self._source, self._family, self._calls
        if self.content.tail:
            if self._verbatim or not family.python or source.offset < self._prose_until:
                return False
            if not (yield from source.peek("[")) or self.content.code_closer(blank):
                return False
            return (yield from self._attempt(calls.rest_of_answer(), bare=True))
        if family.headers and source.offset > len(blank):  # its header has called this an answer
            return False
        if calls.marked:
            return not self._verbatim and (yield from self._attempt(calls.rest_of_answer(), True))
        first = yield from source.peek("{", *(() if self._verbatim else ("[", FENCE)))
        if first == "{" and (self._constraint == "call" or family.bare_calls):
            if (yield from self._attempt(calls.objects(bare=True), bare=True)):
                return True
        elif (
            first == "["
            and family.python
            and (yield from self._attempt(calls.python(bare=True), bare=True))
        ):
            return True
        if not first or self._verbatim:
            return False
        return (yield from self._attempt(calls.rest_of_answer(), bare=True))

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
                self._prose_until = 0 if bare and not self.content.tail else source.offset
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
        if skipped or (doubtful and not (yield from source.comes(opened.closer))):
            source.seek(0)
            return False
        if not (yield from source.take(*repeats)):
            source.seek(0)
        yield from self._thought(opened.closer, trim=not opened.continued)
        return True

    def _thought(self, closer: str, trim: bool = True) -> Reading[None]:
        """Other markers are text here: a model may well think about its own format.

        But if the thought is never closed, it ends where a call begins.
        """
        source, family, tools = self._source, self._family, self._calls.tools
        self.thinking, self.mentions.thought, self._settled = True, True, source.offset
        if trim:
            yield from source.blank()
        ends = (closer, *filter(CONTROL.search, dict(family.wrappers)))
        ends += family.interrupts if tools else ()
        openers = family.openers if tools else ()
        emit = partial(self._emit, "reasoning")
        while stop := (yield from source.until(_with_newlines(ends + openers), emit)):
            if stop.lstrip("\n") not in ends:
                if (yield from self.mentions.prose_follows(stop)):
                    emit((yield from source.take(stop)))
                    continue
                if (yield from source.comes(closer)) or source.cut:
                    openers = ()
                    continue
            yield from source.next(closer)
            self.thinking = False
            return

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
        recipient = match[1] if (match := re.search(r"to=([^\s<]+)", header)) else "assistant"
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
            return bool(self.content.tail)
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
