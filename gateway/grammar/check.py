"""Whether a finished answer obeys its format."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any, Protocol

import jsonschema_rs
import orjson
import re2

from gateway.core.request import Json
from gateway.grammar import patterns, regex
from gateway.grammar.effort import TICKS_PER_STEP, Effort
from gateway.grammar.memory import Weighed, remembered
from gateway.grammar.merge import kind_of, types_of
from gateway.grammar.regex import MAX_COUNT, Chars, Node, Refusal, Repeat
from gateway.grammar.schema import Blueprint
from gateway.grammar.survey import count_values
from gateway.grammar.work import Exhausted, Meter, native, spend

TOO_LONG = "it is too long to check against so many patterns or branches"
_MAX_TICKS = 5_000_000  # for the validator, during which no other thread runs
_MAX_REGEX_TICKS = 100_000_000  # RE2 lets them run
_QUICK_TICKS = 100_000
_UNCOUNTED_TICKS, _UNCOUNTED_PER_CHARACTER = 500_000, 2000
_QUICK_DESCRIPTION, _MAX_DESCRIPTION = 4000, 30_000  # steps
_REGEX_BYTES = 2 << 20
_MAX_ATOMS, _MAX_OPTIONAL = 20_000, 5000  # RE2's time to compile grows as the square of the second
_BLANKS = " \t\r\n"
_OPENERS = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_STRING = r'"(?:[^"\\\0-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_INTEGER = r"-?(?:0|[1-9][0-9]*+)"
_CUT_SCALAR = (
    rf"{_STRING}(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?|-|{_INTEGER}(?:\.|(?:\.[0-9]++)?[eE][+-]?)"
    "|t|tr|tru|f|fa|fal|fals|n|nu|nul"
)
_SCALAR = rf'{_STRING}"|{_INTEGER}(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?|true|false|null'
_TOKEN = re.compile(rf"[{_BLANKS}]*+((?:{_CUT_SCALAR})\Z|{_SCALAR}|[\[\]{{}}:,]|\Z)")


class Check(Protocol):
    def problem(self, text: str, cut: bool) -> str | None:
        """Why `text` is not acceptable, or None. `cut` says that the token limit ended it."""

    def complete(self, text: str) -> bool:
        """Whether `text` is a whole answer that obeys the format."""
        return self.problem(text, cut=False) is None

    def is_quick(self, characters: int) -> bool:
        """Whether a text so long takes a millisecond or so at most."""


class RegexCheck(Check, Weighed):
    held_bytes = _REGEX_BYTES

    def __init__(self, tree: Node) -> None:
        too_large = f"it is too large, or nested repeats multiply past {MAX_COUNT}"
        optional = Counter[Node]()
        atoms = _written_out(tree, 1, optional)
        longest = max(optional.values(), default=0)
        if atoms > _MAX_ATOMS or longest > _MAX_OPTIONAL:
            raise Refusal(too_large)
        pattern = regex.emit(tree)
        self._width = patterns.width(pattern, anchored=True)
        options = re2.Options()
        options.log_errors = False
        options.never_capture = True
        options.max_mem = _REGEX_BYTES
        try:
            with native(2 * atoms + len(pattern) + longest**2 // 500):
                self._regex = re2.compile(pattern.encode(), options)
        except re2.error:
            raise Refusal(too_large) from None
        re2.purge()  # its own cache counts entries, not bytes

    def is_quick(self, characters: int) -> bool:
        return self._width * characters <= _QUICK_TICKS

    def problem(self, text: str, cut: bool) -> str | None:
        if (ticks := self._width * len(text)) > _MAX_REGEX_TICKS:
            return TOO_LONG
        spend(ticks // (2 * TICKS_PER_STEP))
        if self._regex.fullmatch(text.encode(errors="surrogatepass")):
            return None
        return "the token limit came before the regex matched" if cut else "it breaks the regex"


def _written_out(node: Node, times: int, optional: Counter[Node]) -> int:
    """Its classes with each count written out. Adds up how often each is optional."""
    spend(1)
    if isinstance(node, Chars):
        return times
    if not isinstance(node, Repeat):
        return sum(_written_out(part, times, optional) for part in node.parts)
    optional[node.part] += (node.most or node.least) - node.least
    return _written_out(node.part, times * (node.most or node.least or 1), optional)


class Validator(Weighed):
    """A schema, compiled. It takes no value that would keep it for long."""

    def __init__(self, text: str) -> None:
        blueprint = Blueprint(text)
        survey = blueprint.survey
        self._text = text
        self._validator, self.shared = blueprint.compile()
        self.held_bytes = blueprint.held_bytes
        self._per_character = Effort(survey).per_character
        # Describing a failure copies the value and the keyword for each branch.
        self._describe_below = 0 if survey.recursive else 2_000_000 // survey.size
        copied = ("enum", "const", "not")
        keywords = (node[key] for node in survey.nodes.values() for key in copied if key in node)
        self._copies = 1 + max(map(count_values, keywords), default=0) // 10
        self._branches = any("anyOf" in one or "oneOf" in one for one in survey.nodes.values())

    def is_quick(self, characters: int) -> bool:
        ticks = self._per_character * characters
        return self._is_uncounted(characters) and self._to_describe(ticks) <= _QUICK_DESCRIPTION

    def _is_uncounted(self, characters: int) -> bool:
        rate = self._per_character
        return rate <= _UNCOUNTED_PER_CHARACTER and rate * characters <= _UNCOUNTED_TICKS

    def _to_describe(self, ticks: int) -> int:
        """Steps. The validator stops at the first error, unless that is in a branch."""
        return self._copies * (ticks if self._branches else 1) + ticks // TICKS_PER_STEP * 2

    def problem(self, value: Any, characters: int) -> str | None:
        if self._is_uncounted(characters):
            ticks = self._per_character * characters
        elif (ticks := _effort(self._text).ticks(value)) > _MAX_TICKS:
            return TOO_LONG
        else:
            spend(ticks // TICKS_PER_STEP)
        with native(ticks // (2 * TICKS_PER_STEP)):
            if self._validator.is_valid(value):
                return None
        with suppress(Exhausted):
            if characters < self._describe_below and (reason := self._describe(value, ticks)):
                return reason
        return "it breaks the schema"

    def _describe(self, value: Any, ticks: int) -> str | None:
        if self._to_describe(ticks) > _QUICK_DESCRIPTION:
            ticks = _effort(self._text).ticks(value)
        if (steps := self._to_describe(ticks)) > _MAX_DESCRIPTION:
            return None
        spend(steps // 2)
        try:
            with native(steps):
                self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            keyword = "".join(map(str, error.schema_path[-1:]))[:40]
            where = "/" + "/".join(map(str, error.instance_path))[:80]
            return f"it breaks the schema's {keyword!a} at {where!a}"
        return None


@remembered
def _effort(text: str) -> Effort:
    """Few answers need it, so a validator does not keep it."""
    with Meter():  # this is not the answer's fault
        return Effort(Blueprint(text).survey)


class JsonCheck(Check):
    def __init__(self, validator: Validator, types: frozenset[str]) -> None:
        self._validator = validator
        self._types = types

    def is_quick(self, characters: int) -> bool:
        return self._validator.is_quick(characters)

    def problem(self, text: str, cut: bool) -> str | None:
        try:
            value = orjson.loads(text)
        except orjson.JSONDecodeError:
            return self._prefix_problem(text) if cut else "it is not valid JSON"
        if cut and text[-1].isdigit() and "number" in self._types:
            return None  # more digits may have followed
        try:
            orjson.dumps(value)  # refuses deep nesting, which the validator follows on the stack
        except orjson.JSONEncodeError:
            return "its JSON nests too deep"
        return self._validator.problem(value, len(text))

    def _prefix_problem(self, text: str) -> str | None:
        if not _begins_json(text):
            return "it is not the start of valid JSON"
        first = text.lstrip(_BLANKS)[:1]
        if first and _OPENERS.get(first, "number") not in self._types:
            return f"it is not a JSON {' or '.join(sorted(self._types))}"
        return None


def root_types(schema: Json) -> frozenset[str]:
    """The types that an outline allows at its root. Integers count as numbers."""
    types, pending, seen = set(), [schema], set()
    while pending:
        node = pending.pop()
        if (ref := node.get("$ref")) and ref not in seen:
            seen.add(ref)
            pending.append(schema["$defs"][ref.rpartition("/")[2]])
        pending += node.get("anyOf", ())
        types |= set(map(kind_of, node.get("enum", ())))
        if not node.keys() & {"$ref", "anyOf", "enum"}:
            types |= set(types_of(node))
    return frozenset(kind.replace("integer", "number") for kind in types)


def _begins_json(text: str) -> bool:
    closers: list[str] = []
    wanted, may_close, position = "value", False, 0
    while token := _TOKEN.match(text, position):
        spend(1)
        position, first = token.end(), token[1][:1]
        if not first:  # a closed document gets here only if the parser refused it
            return bool(closers) or not text.lstrip(_BLANKS).startswith(("{", "["))
        if may_close and closers[-1:] == [first]:
            closers.pop()
            wanted = ","
        elif wanted == "value" and first in "{[":
            closers.append("}" if first == "{" else "]")
            wanted = "key" if first == "{" else "value"
        elif wanted == "value" and first not in "}]:,":
            wanted = ","
        elif wanted == "key" and first == '"':
            wanted = ":"
        elif wanted == first and closers:
            wanted = "key" if first + closers[-1] == ",}" else "value"
        else:
            return False
        may_close = wanted == "," or first in "{["
    return False
