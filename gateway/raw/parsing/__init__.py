"""Splits a model's raw text into content, reasoning and tool calls, a piece at a time."""

from gateway.raw.parsing.families import FAMILIES, detect_family
from gateway.raw.parsing.parser import Parser, Piece
from gateway.raw.parsing.syntax import Family
from gateway.raw.parsing.writing import reads_call, write_calls

__all__ = ["FAMILIES", "Family", "Parser", "Piece", "detect_family", "reads_call", "write_calls"]
