"""Response formats: the gateway's own check, and the constraint in each backend's terms.

Each function may be slow, so call it off the event loop. Results are remembered, and callers must
not change them. `compile_check` refuses what no backend can use, so call it first. A grammar is
made only when a backend asks for it, and what is too large for one backend is refused there alone.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import jsonschema_rs

from gateway.core.errors import invalid
from gateway.core.request import Format, Json
from gateway.grammar import cost, gbnf, loosen, regex, tgi
from gateway.grammar.automaton import Automaton
from gateway.grammar.check import Check, JsonCheck, RegexCheck, root_types
from gateway.grammar.plain import plain_schema
from gateway.grammar.regex import Node, Refusal
from gateway.grammar.residual import residual
from gateway.grammar.schema import build_validator

__all__ = [
    "Check",
    "backend_schema",
    "compile_check",
    "json_gbnf",
    "outline",
    "portable_regex",
    "regex_after",
    "tgi_regex",
    "to_gbnf",
]

MAX_SCHEMA_LENGTH = 256 * 1024
_AUTOMATON_STEPS = 400_000
_REMEMBERED = 32


def compile_check(format: Format) -> Check:
    with _refusals(format):
        return _json_check(_text(format)) if format.regex is None else _regex_check(format.regex)


def outline(format: Format, arguments: bool = False) -> Json:
    """The part of a schema that can steer a model. `arguments` says that it is a function's."""
    with _refusals(format):
        return _outline(_text(format), arguments)


def backend_schema(format: Format, detailed: bool = True) -> Json:
    """A JSON format for a backend that takes a schema and no grammar."""
    with _refusals(format):
        return plain_schema(outline(format), detailed)


def to_gbnf(format: Format) -> str:
    """Any format as a llama.cpp grammar."""
    with _refusals(format):
        return _json_gbnf(_text(format), True) if format.regex is None else _dfa(format.regex)


def json_gbnf(format: Format) -> str:
    """A JSON format for xgrammar and llguidance."""
    with _refusals(format):
        return _json_gbnf(_text(format), False)


def portable_regex(format: Format) -> str:
    """A regex format for TGI, vLLM and SGLang."""
    pattern = format.regex or ""
    with _refusals(format):
        tree = _parsed(pattern)
        return regex.as_written(pattern) or regex.emit(tree)


def tgi_regex(format: Format) -> str:
    """Any format as a regex for TGI."""
    with _refusals(format):
        if format.regex is None:
            return tgi.shortened(regex.emit(_json_tree(_text(format))))
        if not _reverses_quickly(format.regex):
            raise Refusal(
                "TGI would stall on it, because read from its end it has too many states. Keep a "
                "counted repeat from overlapping what follows it: [^,]{20},.* rather than .{20},.*"
            )
        return portable_regex(format)


def regex_after(format: Format, written: str) -> str | None:
    """What `tgi_regex` allows after `written`: empty if nothing, None if that cannot be stated."""
    try:
        tree = _json_tree(_text(format)) if format.regex is None else _parsed(format.regex)
        rest = residual(tree, written)
        return None if rest is None else tgi.shortened(regex.emit(rest))
    except (Refusal, RecursionError):
        return None


@contextmanager
def _refusals(format: Format) -> Iterator[None]:
    try:
        yield
    except (Refusal, RecursionError) as error:
        kind = "JSON schema" if format.regex is None else "regex"
        reason = str(error) if isinstance(error, Refusal) else "it nests too deep"
        reason = reason.encode(errors="replace").decode()
        raise invalid(format.param, f"The {kind} cannot be used: {reason}.") from None


def _text(format: Format) -> str:
    return json.dumps(format.schema)


@lru_cache(maxsize=_REMEMBERED)
def _parsed(pattern: str) -> Node:
    tree = regex.parse(pattern)
    if tree == regex.EMPTY:
        raise Refusal("it is empty, or matches only empty text")
    return tree


@lru_cache(maxsize=_REMEMBERED)
def _regex_check(pattern: str) -> Check:
    return RegexCheck(regex.emit(_parsed(pattern)))


@lru_cache(maxsize=_REMEMBERED)
def _dfa(pattern: str) -> str:
    return Automaton(_parsed(pattern), _AUTOMATON_STEPS).gbnf()


@lru_cache(maxsize=_REMEMBERED)
def _reverses_quickly(pattern: str) -> bool:
    """TGI builds the automaton and then reverses it, while its whole shard waits."""
    automaton = Automaton(_parsed(pattern), _AUTOMATON_STEPS)
    return cost.Reversal(automaton, cost.MAX_SECONDS).seconds <= cost.MAX_SECONDS


@lru_cache(maxsize=_REMEMBERED)
def _json_check(text: str) -> Check:
    if len(text) > MAX_SCHEMA_LENGTH:
        raise Refusal(f"it is longer than {MAX_SCHEMA_LENGTH} characters")
    schema = json.loads(text)
    if not isinstance(schema, dict):
        raise Refusal("it must be a JSON object")
    validator, survey = build_validator(schema)
    return JsonCheck(validator, survey, root_types(_outline(text, False)))


@lru_cache(maxsize=2 * _REMEMBERED)
def _outline(text: str, arguments: bool) -> Json:
    try:
        kept = loosen.outline(json.loads(text), arguments)
        jsonschema_rs.meta.validate(kept)
    except (TypeError, AttributeError, LookupError, ValueError):
        # The validator reads neither other drafts' keywords nor an old draft's beside a $ref.
        raise Refusal("a keyword has a value of the wrong type") from None
    return kept


@lru_cache(maxsize=_REMEMBERED)
def _json_gbnf(text: str, llamacpp: bool) -> str:
    return gbnf.json_gbnf(_outline(text, False), llamacpp)


@lru_cache(maxsize=_REMEMBERED)
def _json_tree(text: str) -> Node:
    return tgi.json_tree(_outline(text, False))
