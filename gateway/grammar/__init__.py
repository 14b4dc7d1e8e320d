"""Response formats: the gateway's own check, and the constraint in each backend's terms.

`compile_check` does all the work and raises every refusal, so call it first and off the event
loop. The other functions then read its memoised result, which callers must not change.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import jsonschema_rs

from gateway.core.errors import invalid
from gateway.core.request import Format, Json
from gateway.grammar import regex, tgi
from gateway.grammar.automaton import Automaton
from gateway.grammar.check import Check, JsonCheck, RegexCheck, root_types
from gateway.grammar.loosen import Loosener
from gateway.grammar.regex import Refusal
from gateway.grammar.residual import residual
from gateway.grammar.schema import build_validator

__all__ = [
    "Check",
    "backend_schema",
    "compile_check",
    "json_regex",
    "portable_regex",
    "regex_after",
    "tgi_grammar",
    "to_gbnf",
]

MAX_SCHEMA_LENGTH = 256 * 1024
_AUTOMATON_STEPS = 400_000
_REMEMBERED = 32

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Regex:
    check: Check
    portable: str
    gbnf: str


@dataclass(frozen=True, slots=True)
class _Schema:
    check: Check
    loose: Json
    regex: str
    tgi_takes: bool


def compile_check(format: Format) -> Check:
    return _schema(format).check if format.regex is None else _regex(format).check


def to_gbnf(format: Format) -> str:
    """A regex format as a llama.cpp grammar."""
    return _regex(format).gbnf


def portable_regex(format: Format) -> str:
    """A regex format for TGI, vLLM and SGLang."""
    return _regex(format).portable


def backend_schema(format: Format) -> Json:
    """A JSON format for llama.cpp, Ollama, vLLM and SGLang."""
    return _schema(format).loose


def json_regex(format: Format) -> str:
    """A JSON format as a regex of bounded depth."""
    return _schema(format).regex


def tgi_grammar(format: Format) -> Json:
    """Any format as TGI's `grammar` parameter."""
    if format.regex is not None:
        return {"type": "regex", "value": portable_regex(format)}
    schema = _schema(format)
    if schema.tgi_takes:
        return {"type": "json", "value": schema.loose}
    return {"type": "regex", "value": schema.regex}


def regex_after(format: Format, written: str) -> str | None:
    """A regex for what may follow `written`: empty if nothing may, None if it cannot be stated."""
    try:
        tree = regex.parse(json_regex(format) if format.regex is None else format.regex)
        rest = residual(tree, written)
        return None if rest is None else regex.emit(rest)
    except (Refusal, RecursionError):
        return None


def _regex(format: Format) -> _Regex:
    return _compiled(format, "regex", lambda: _compile_regex(format.regex or ""))


def _schema(format: Format) -> _Schema:
    return _compiled(format, "JSON schema", lambda: _compile_schema(json.dumps(format.schema)))


def _compiled(format: Format, kind: str, compile: Callable[[], T]) -> T:
    try:
        return compile()
    except (Refusal, RecursionError) as error:
        reason = str(error) if isinstance(error, Refusal) else "it nests too deep"
        reason = reason.encode(errors="replace").decode()
        raise invalid(format.param, f"The {kind} cannot be used: {reason}.") from None


@lru_cache(maxsize=_REMEMBERED)
def _compile_regex(pattern: str) -> _Regex:
    tree = regex.parse(pattern)
    if tree == regex.EMPTY:
        raise Refusal("it is empty, or matches only empty text")
    gbnf = Automaton(tree, _AUTOMATON_STEPS).gbnf()
    plain = regex.emit(tree)
    return _Regex(RegexCheck(plain), regex.as_written(pattern) or plain, gbnf)


@lru_cache(maxsize=_REMEMBERED)
def _compile_schema(text: str) -> _Schema:
    if len(text) > MAX_SCHEMA_LENGTH:
        raise Refusal(f"it is longer than {MAX_SCHEMA_LENGTH} characters")
    schema = json.loads(text)
    if not isinstance(schema, dict):
        raise Refusal("it must be a JSON object")
    validator, survey = build_validator(schema)
    try:
        loose = Loosener(schema).schema
        jsonschema_rs.meta.validate(loose)
    except (TypeError, AttributeError, LookupError, ValueError):
        # The validator reads neither other drafts' keywords nor an old draft's beside a $ref.
        raise Refusal("a keyword has a value of the wrong type") from None
    types = root_types(loose)
    # TGI's router follows a $ref without a limit, so recursion would overflow its stack.
    takes = not survey.recursive and tgi.takes(loose)
    return _Schema(JsonCheck(validator, survey, types), loose, tgi.json_regex(loose, types), takes)
