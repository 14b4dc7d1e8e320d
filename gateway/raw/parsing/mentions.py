"""Tells a marker that gives an answer its structure from one that the answer only speaks of."""

import re

from gateway.raw.parsing.calls import FENCE
from gateway.raw.parsing.source import Reading, Source
from gateway.raw.parsing.syntax import CONTROL, Family

_JSON_AFTER = (' {"', " [{")
_PROSE_AFTER = " `'\",.)"  # after a marker, these show that a sentence only mentions it
_PROSE_BEFORE = tuple(" '\"(")
_BACKTICKS = re.compile("`+")
_ONLY_A_FENCE = re.compile(r"\s*```\w*\s*")
_TAIL, _UNREAD = 40, 512


class Content:
    """What the answer has said: its last characters, and whether they are inside Markdown code."""

    def __init__(self) -> None:
        self._tail = self._unread = ""
        self._fence = self._inline = 0  # how many backticks opened each
        self._line_is_blank = True

    def add(self, text: str) -> None:
        self._unread += text
        if len(self._unread) > _UNREAD:
            self._read(len(self._unread.rstrip("`")) or len(self._unread))

    @property
    def tail(self) -> str:
        return (self._tail + self._unread[-_TAIL:])[-_TAIL:]

    def code_closer(self, blank: str) -> str:
        """What would close the code that is open after the content and this whitespace, if any."""
        self._read(len(self._unread))
        return "\n" + FENCE if self._fence else "`" if self._inline and "\n" not in blank else ""

    def _read(self, length: int) -> None:
        text, self._unread = self._unread[:length], self._unread[length:]
        self._tail, at = (self._tail + text[-_TAIL:])[-_TAIL:], 0
        for run in _BACKTICKS.finditer(text):
            self._pass(text[at : run.start()])
            count, at = len(run[0]), run.end()
            if self._line_is_blank and count >= max(len(FENCE), self._fence):
                self._fence, self._inline = 0 if self._fence else count, 0
            elif not self._fence and self._inline in (0, count):
                self._inline = count - self._inline
            self._line_is_blank = False
        self._pass(text[at:])

    def _pass(self, text: str) -> None:
        _, newline, line = text.rpartition("\n")
        self._line_is_blank = (self._line_is_blank or bool(newline)) and not line.strip()
        self._inline = 0 if newline else self._inline


class Mentions:
    def __init__(self, family: Family, source: Source, content: Content, has_tools: bool) -> None:
        self.specials: set[str] = set()  # the markers that have come as special tokens
        self.any = False  # one has been kept as text, so its partner should be too
        self.thought = False  # one has been read
        self._family, self._source, self._content = family, source, content
        self._has_tools = has_tools
        self._wrapped = False
        self._searched, self._closes = 0, False  # how far a code's end was sought, and the result

    def is_control(self, marker: str) -> bool:
        """Whether it is no text, outside code."""
        return bool(CONTROL.search(marker)) or self._is_special(marker)

    def _is_special(self, marker: str) -> bool:
        return any(special in marker for special in self.specials)

    def comes_next(self, blank: str, after_markup: bool) -> Reading[bool]:
        """Whether a marker comes next that is text. A call's marker may still fail to be one."""
        family, tail = self._family, self._content.tail
        if not (marker := (yield from self._source.peek(*family.reserved))):
            return False
        if not self.is_control(marker) and any(marker in pair for pair in family.wrappers):
            return not (yield from self._wraps(marker))
        if after_markup:
            return False
        if tail and (yield from self._in_code(marker, blank)):
            return True
        if self.is_control(marker):
            return False
        if marker in dict(family.thoughts):
            return bool(tail)
        if marker in family.openers:
            return marker[0].isalpha() and not self._has_tools
        if self.any or marker[0].isalpha():
            return True
        in_a_sentence = bool(tail) and (tail + blank).endswith(_PROSE_BEFORE)
        return in_a_sentence and (yield from self.prose_follows(marker))

    def prose_follows(self, marker: str) -> Reading[bool]:
        if not marker.endswith((">", "]")):  # a tag that is still open goes on with a space
            return False
        after = yield from self._source.peek(
            *[marker + one for one in (*_JSON_AFTER, *_PROSE_AFTER)]
        )
        return bool(after) and not after.endswith(_JSON_AFTER)

    def _wraps(self, marker: str) -> Reading[bool]:
        """A tag as ordinary as <response> counts only around all the text after a thought."""
        if marker in dict(self._family.wrappers):
            opens = self.thought and not (self._content.tail or self._wrapped)
            self._wrapped = self._wrapped or opens
            return opens
        start = self._source.offset
        yield from self._source.take(marker)
        closes = self._wrapped and (yield from self._source.ends_here())
        self._source.seek(start)
        return closes

    def _in_code(self, marker: str, blank: str) -> Reading[bool]:
        family, source = self._family, self._source
        closer = self._content.code_closer(blank)
        if not closer or (self._is_special(marker) and marker not in family.thought_markers):
            return False
        is_call = self._has_tools and marker in family.openers
        if is_call and _ONLY_A_FENCE.fullmatch(self._content.tail):
            return False  # some models fence their real calls
        if not (is_call or self.is_control(marker)):
            return True
        # Code that is never closed must not hide what really follows it.
        if (start := source.offset) >= self._searched:
            yield from source.before(*(("`", "\n") if closer == "`" else (closer,)))
            self._searched, self._closes = source.offset, bool((yield from source.peek(closer)))
            source.seek(start)
        return self._closes
