"""Response formats: the gateway's own check, and the constraint in each backend's terms.

Each function may be slow, so call it off the event loop. Results are remembered, and callers must
not change them. `compile_check` refuses what no backend can use, so call it first. A grammar is
made only when a backend asks for it. One that would take too long to write says less.
"""

import json
from contextlib import suppress

import jsonschema_rs

from gateway.core.request import Format, Json
from gateway.grammar import cost, gbnf, loosen, regex, tgi
from gateway.grammar.automaton import Automaton
from gateway.grammar.budget import Budget, refusals, text_of
from gateway.grammar.check import Check, JsonCheck, RegexCheck, root_types
from gateway.grammar.coarse import affordable, coarsened
from gateway.grammar.memory import remembered
from gateway.grammar.plain import plain_schema
from gateway.grammar.regex import Node, Refusal
from gateway.grammar.relax import looser_and_looser, loosest
from gateway.grammar.residual import residual
from gateway.grammar.work import Exhausted, Meter, native, spend

__all__ = [
    "Check",
    "backend_schema",
    "compile_check",
    "fresh_outline",
    "json_gbnf",
    "outline",
    "outline_of",
    "portable_regex",
    "regex_after",
    "tgi_regex",
    "tgi_seconds",
    "to_gbnf",
]

_AUTOMATON_STEPS = 400_000
_PARSING_STEPS = 300_000
_REGEX_STEPS = 1_000_000
_OUTLINE_STEPS = 1_000_000
_RESIDUAL_STEPS = 500_000
_HOPELESS_SECONDS = 20  # to reverse a regex; rewording it serves its caller better than loosening


def compile_check(format: Format) -> Check:
    with refusals(format):
        if format.regex is not None:
            return _regex_check(format.regex)
        budget = Budget()
        (text,) = budget.require([(None, format)])
        return JsonCheck(budget.validators[text], root_types(outline_of(text, False)))


def outline(format: Format, arguments: bool = False) -> Json:
    """The part of a schema that can steer a model. `arguments` says that it is a function's."""
    with refusals(format):
        return outline_of(text_of(format), arguments)


def backend_schema(format: Format, detailed: bool = True, levels: int | None = None) -> Json:
    """A JSON format for a backend that takes a schema and no grammar. `levels` makes it coarse."""
    with refusals(format):
        return _plain_schema(text_of(format), detailed, levels)


def to_gbnf(format: Format) -> str:
    """Any format as a llama.cpp grammar."""
    with refusals(format):
        return _json_gbnf(text_of(format), True) if format.regex is None else _dfa(format.regex)


def json_gbnf(format: Format) -> str:
    """A JSON format for xgrammar and llguidance."""
    with refusals(format):
        return _json_gbnf(text_of(format), False)


def portable_regex(format: Format) -> str:
    """A regex format for TGI, vLLM and SGLang."""
    with refusals(format):
        return _portable(format.regex or "")


def tgi_regex(format: Format) -> str:
    """Any format as a regex for TGI."""
    with refusals(format):
        return _for_tgi(format)[1]


def tgi_seconds(format: Format) -> float:
    """About how long TGI takes to compile `tgi_regex`."""
    with refusals(format):
        is_json = format.regex is None
        return _tgi_seconds(text_of(format) if is_json else format.regex or "", is_json)


def regex_after(format: Format, written: str) -> str | None:
    """What `tgi_regex` allows after `written`: empty if nothing, None if that cannot be stated."""
    with suppress(Refusal, RecursionError, Exhausted):
        tree = _for_tgi(format)[0]
        with Meter(_RESIDUAL_STEPS):
            rest = residual(tree, written)
            # It has no more states than the whole, but may take longer to build.
            if rest is not None and cost.building_seconds(rest) <= cost.MAX_SECONDS:
                return tgi.shortened(regex.emit(rest))
    return None


def _for_tgi(format: Format) -> tuple[Node, str]:
    return _tgi_json(text_of(format)) if format.regex is None else _tgi_pattern(format.regex)


@remembered
def _parsed(pattern: str) -> Node:
    try:
        with Meter(_PARSING_STEPS):
            tree = regex.parse(pattern)
    except Exhausted:
        raise Refusal("it ignores case in too many large classes; remove (?i)") from None
    if tree == regex.EMPTY:
        raise Refusal("it is empty, or matches only empty text")
    return tree


@remembered
def _regex_check(pattern: str) -> Check:
    return RegexCheck(_parsed(pattern))


@remembered
def _portable(pattern: str) -> str:
    tree = _parsed(pattern)
    return regex.as_written(pattern) or regex.emit(tree)


@remembered
def _dfa(pattern: str) -> str:
    return Automaton(_parsed(pattern), _AUTOMATON_STEPS).gbnf()


@remembered
def _tgi_pattern(pattern: str) -> tuple[Node, str]:
    """TGI builds the automaton, reverses it and scans from each state, while its shard waits."""
    tree, limit = _parsed(pattern), cost.MAX_SECONDS_FOR_A_REGEX
    with suppress(Exhausted), Meter(_REGEX_STEPS):
        automaton = Automaton(tree, _AUTOMATON_STEPS)
        if cost.Reversal(automaton, _HOPELESS_SECONDS).seconds > _HOPELESS_SECONDS:
            raise Refusal(
                "TGI would stall on it, because read from its end it has too many states. Keep a "
                "counted repeat from overlapping what follows it: [^,]{20},.* rather than .{20},.*"
            )
        if cost.is_quick(tree, limit):
            return tree, _portable(pattern)
    with suppress(Exhausted), Meter(_REGEX_STEPS):
        for looser in looser_and_looser(tree):
            if cost.is_quick(looser, limit):
                return looser, regex.emit(looser)
    looser = loosest(tree)
    return looser, regex.emit(looser)


def fresh_outline(text: str, arguments: bool) -> Json:
    """`outline`, for the text of a schema. It is not remembered."""
    schema = json.loads(text)
    try:
        with (meter := Meter(_OUTLINE_STEPS)):
            kept = loosen.outline(schema, arguments)
        with native(meter.spent // 20):
            jsonschema_rs.meta.validate(kept)
    except Exhausted:
        kept = loosen.outline({key: schema[key] for key in schema.keys() & {"type"}})
    except (TypeError, AttributeError, LookupError, ValueError):
        # The validator reads neither other drafts' keywords nor an old draft's beside a $ref.
        raise Refusal("a keyword has a value of the wrong type") from None
    finally:
        spend(meter.spent)
    return kept


outline_of = remembered(fresh_outline)


@remembered
def _plain_schema(text: str, detailed: bool, levels: int | None) -> Json:
    whole = outline_of(text, False)
    return affordable(
        coarsened(whole, levels) if levels else whole, lambda one: plain_schema(one, detailed)
    )


@remembered
def _json_gbnf(text: str, llamacpp: bool) -> str:
    return affordable(outline_of(text, False), lambda one: gbnf.json_gbnf(one, llamacpp))


@remembered
def _tgi_json(text: str) -> tuple[Node, str]:
    tree = affordable(outline_of(text, False), tgi.json_tree)
    return tree, tgi.shortened(regex.emit(tree))


@remembered
def _tgi_seconds(source: str, is_json: bool) -> float:
    tree, most = (_tgi_json if is_json else _tgi_pattern)(source)[0], cost.MAX_SECONDS_FOR_A_REGEX
    with suppress(Exhausted), Meter(_REGEX_STEPS):
        return min(most, cost.seconds(tree, most))
    return most
