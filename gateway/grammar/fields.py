"""The request fields that make each engine follow a format. Each function may be slow."""

import json
from typing import Any, overload

from gateway import grammar
from gateway.core.checkpoint import checkpoint
from gateway.core.errors import unsupported
from gateway.core.request import Format, Json

_LEAST_GRAMMAR_BYTES, _MOST_GRAMMAR_BYTES = 2**15, 2**20  # the room that it makes for one
_BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})


@overload
def for_tgi(format: Format) -> Json: ...
@overload
def for_tgi(format: Format, written: str) -> Json | None: ...
def for_tgi(format: Format, written: str = "") -> Json | None:
    """The grammar for what follows `written`, since each call starts its grammar anew.

    It is {} if nothing can follow, and None if the rest cannot be stated.
    """
    if not written:
        return {"grammar": {"type": "regex", "value": grammar.tgi_regex(format)}}
    rest = grammar.regex_after(format, written)
    if rest is None:
        return None
    return {"grammar": {"type": "regex", "value": rest}} if rest else {}


def for_vllm(format: Format, gbnf: bool = True) -> Json:
    """Under a schema it allows endless blanks, so one goes only where GBNF cannot: to outlines."""
    if format.regex is not None:
        return {"structured_outputs": {"regex": grammar.portable_regex(format)}}
    if gbnf:
        return {"structured_outputs": {"grammar": grammar.json_gbnf(format)}}
    return {"structured_outputs": {"json": grammar.backend_schema(format, detailed=False)}}


def for_sglang(format: Format, gbnf: bool = True) -> Json:
    if format.regex is not None:
        return {"regex": grammar.portable_regex(format)}
    if gbnf:
        return {"ebnf": grammar.json_gbnf(format)}
    return {"json_schema": json.dumps(grammar.backend_schema(format, detailed=False))}


def for_llamacpp(format: Format) -> Json:
    """Every build reads GBNF alike. A `%llguidance` grammar would abort those without it."""
    return {"grammar": grammar.to_gbnf(format)}


def for_ollama(format: Format) -> Json:
    """It cuts a grammar at four times its schema's length, and its runner dies of that."""
    for detailed, levels in ((True, None), (False, None), (False, 3), (False, 1)):
        schema = grammar.backend_schema(format, detailed, levels)
        if (size := _grammar_size(schema)) <= _MOST_GRAMMAR_BYTES:
            padding = {"$comment": " " * (size // 4)} if size > _LEAST_GRAMMAR_BYTES else {}
            return {"format": schema | padding}
    raise unsupported(format.param, "The schema is too large for Ollama. Simplify it.")


def _grammar_size(node: Any, path: int = 0) -> int:
    """A generous estimate. Rules are named after their path, and a bound becomes many."""
    if isinstance(node, list):
        return sum(_grammar_size(one, path + 4) for one in node)
    if not isinstance(node, dict):
        return 16 + 4 * len(str(node).encode())
    checkpoint()
    size = 2048 * len(node.keys() & _BOUNDS)
    if node.get("additionalProperties") and isinstance(node.get("properties"), dict):
        size += 32 * sum(map(len, node["properties"]))  # the rule for keys that are none of these
    for key, value in node.items():
        deeper = path + len(key.encode()) + 1
        size += 8 * deeper + _grammar_size(value, deeper)
    return size
