"""Splits a model's raw text into content, reasoning and tool calls, a piece at a time."""

from gateway.raw.parsing.families import FAMILIES, Family, detect_family
from gateway.raw.parsing.parser import Parser, Piece

__all__ = ["FAMILIES", "Family", "Parser", "Piece", "detect_family"]
