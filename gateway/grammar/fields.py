"""The request fields that make each engine follow a format. Each function may be slow."""

import json
from typing import Any, overload

from gateway import grammar
from gateway.core.errors import unsupported
from gateway.core.request import Format, Json

# Builds with llguidance allow endless blanks in JSON, in which a small model gets stuck.
_FEW_BLANKS = {
    "x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
}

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
        return {"grammar": grammar.tgi_grammar(format)}
    rest = grammar.regex_after(format, written)
    if rest is None:
        return None
    return {"grammar": {"type": "regex", "value": rest}} if rest else {}


def for_vllm(format: Format) -> Json:
    if format.regex is not None:
        return {"structured_outputs": {"regex": grammar.portable_regex(format)}}
    return {"structured_outputs": {"json": grammar.backend_schema(format)}}


def for_sglang(format: Format) -> Json:
    if format.regex is not None:
        return {"regex": grammar.portable_regex(format)}
    return {"json_schema": json.dumps(grammar.backend_schema(format))}


def for_llamacpp(format: Format) -> Json:
    if format.regex is not None:  # a `%llguidance` regex would abort builds without it
        return {"grammar": grammar.to_gbnf(format)}
    return {"json_schema": grammar.backend_schema(format) | _FEW_BLANKS}


def for_ollama(format: Format) -> Json:
    """It cuts a grammar at four times its schema's length, and its runner dies of that."""
    schema = grammar.backend_schema(format)
    size = _grammar_size(schema)
    if size > _MOST_GRAMMAR_BYTES:
        raise unsupported(format.param, "The schema is too large for Ollama. Simplify it.")
    padding = {"$comment": " " * (size // 4)} if size > _LEAST_GRAMMAR_BYTES else {}
    return {"format": schema | padding}


def _grammar_size(node: Any, path: int = 0) -> int:
    """A generous estimate. Rules are named after their path, and a bound becomes many."""
    if isinstance(node, list):
        return sum(_grammar_size(one, path + 4) for one in node)
    if not isinstance(node, dict):
        return 16 + 4 * len(str(node).encode())
    size = 2048 * len(node.keys() & _BOUNDS)
    for key, value in node.items():
        deeper = path + len(key.encode()) + 1
        size += 8 * deeper + _grammar_size(value, deeper)
    return size
