"""Takes reasoning and tool calls out of a chat answer's text, and collects them."""

from collections.abc import Sequence

from gateway.core.events import CallPart, join_calls
from gateway.raw.parsing import Parser


class Splitter:
    def __init__(self, parser: Parser, parallel: bool) -> None:
        self.parser = parser
        self.calls = 0
        self.reasoned = False
        self.has_news = False
        self._parallel = parallel
        self._reasoning = ""
        self._parts: list[CallPart] = []

    def add(self, kind: str, text: str) -> bool:
        """False if this piece opens a call too many, which ends the answer."""
        if kind == "reasoning":
            self._reasoning += text
            self.reasoned = True
        elif kind == "arguments":
            self._parts.append(CallPart(self.calls - 1, None, text))
        elif self._parallel or not self.calls:
            self._parts.append(CallPart(self.calls, text))
            self.calls += 1
        else:
            return False
        self.has_news = True
        return True

    def take(self) -> tuple[str, Sequence[CallPart]]:
        news = self._reasoning, join_calls(self._parts)
        self._reasoning, self._parts, self.has_news = "", [], False
        return news
