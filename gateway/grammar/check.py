"""Whether a finished answer obeys its format."""

import re
from typing import Any, Protocol

import jsonschema_rs
import orjson
import re2

from gateway.core.request import Json
from gateway.grammar.merge import kind_of, types_of
from gateway.grammar.regex import MAX_COUNT, Refusal
from gateway.grammar.schema import Survey

_MAX_STEPS = 200_000_000  # linear time can still be long, and a check cannot be interrupted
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


class RegexCheck(Check):
    def __init__(self, pattern: str) -> None:
        options = re2.Options()
        options.log_errors = False
        options.never_capture = True
        options.max_mem = 2 << 20
        try:
            self._regex = re2.compile(pattern.encode(), options)
        except re2.error:
            raise Refusal(f"it is too large, or nested repeats multiply past {MAX_COUNT}") from None

    def problem(self, text: str, cut: bool) -> str | None:
        if self._regex.fullmatch(text.encode(errors="surrogatepass")):
            return None
        return "the token limit came before the regex matched" if cut else "it breaks the regex"


class JsonCheck(Check):
    def __init__(self, validator: jsonschema_rs.Validator, survey: Survey, types: frozenset[str]):
        self._validator = validator
        self._types = types
        self._longest = _MAX_STEPS // survey.effort
        # Describing a failure copies the value for each branch, which only small cases afford.
        self._describe_below = 0 if survey.recursive else 2_000_000 // survey.size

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
        if len(text) > self._longest:
            return "it is too long to check against so many patterns or branches"
        if self._validator.is_valid(value):
            return None
        return self._describe(value) if len(text) < self._describe_below else "it breaks the schema"

    def _describe(self, value: Any) -> str:
        error = next(self._validator.iter_errors(value))
        keyword = "".join(map(str, error.schema_path[-1:]))[:40]
        where = "/" + "/".join(map(str, error.instance_path))[:80]
        return f"it breaks the schema's {keyword!a} at {where!a}"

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
