"""Reads only the thought that may open an answer, so that a grammar can take over after it."""

from gateway.raw.parsing.parser import Parser
from gateway.raw.parsing.prompt import Opening
from gateway.raw.parsing.source import Reading
from gateway.raw.parsing.syntax import CHANNEL, END, MESSAGE

_ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"


class ThoughtParser(Parser):
    _passes_content = False
    opener = ""  # the marker with which the model opened a thought, unless the prompt did
    closer = ""  # the marker that closes the thought, if there is one
    is_over = False  # the thought has ended, or the answer has begun without one

    def _turn(self, opened: Opening) -> Reading[None]:
        source, family = self._source, self._family
        thoughts = {_ANALYSIS: END} if family.headers else dict(family.thoughts)
        self.closer = opened.closer
        self.opener = yield from source.next(*thoughts)
        self.closer = thoughts.get(self.opener, opened.closer)
        answers = not self.opener and (yield from source.follows("{", *family.openers))
        if self.closer and not answers:
            yield from self._thought(self.closer, trim=bool(self.opener) or not opened.continued)
        self.is_over = True
        yield from source.skip_rest()
