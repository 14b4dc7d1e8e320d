"""Turns what the parser finds beside a chat answer's text into parts: reasoning and tool calls."""

from gateway.core.events import Part, ToolCallPart
from gateway.core.messages import Reasoning
from gateway.raw.parsing import Parser


class Splitter:
    def __init__(self, parser: Parser, parallel: bool) -> None:
        self.parser = parser
        self.calls = 0
        self.reasoned = False
        self._parallel = parallel

    def part(self, kind: str, text: str) -> Part | None:
        """None if this piece opens a call too many, which ends the answer."""
        if kind == "reasoning":
            self.reasoned = True
            return Reasoning(text)
        if kind == "arguments":
            return ToolCallPart(self.calls - 1, None, text)
        if self.calls and not self._parallel:
            return None
        self.calls += 1
        return ToolCallPart(self.calls - 1, text)
