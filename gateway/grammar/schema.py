"""A caller's JSON schema as a validator, once it is known to be safe to compile and to run."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import jsonschema_rs

from gateway.core.request import Json
from gateway.grammar import patterns
from gateway.grammar.regex import MAX_LENGTH, Refusal
from gateway.grammar.survey import HOLDER_MAPS, HOLDERS, UNEVALUATED, Survey, require_small, under
from gateway.grammar.work import native, spend

MAX_SCHEMA_LENGTH = 256 * 1024
MAX_PATTERNS = 100
_KEY_PATTERN_WEIGHT = 3  # a byte of a pattern takes so much longer than any other
_BYTES_PER_STEP = 300

_DRAFTS = ("draft-04", "draft-06", "draft-07", "2019-09")
_NEWER_FORMATS = (
    *("uri-reference", "uri-template", "json-pointer", "relative-json-pointer", "regex"),
    *("date", "time", "duration", "uuid", "iri", "iri-reference", "idn-email", "idn-hostname"),
)


class Malformed(Refusal):
    """The validator refuses the part of the schema that `path` leads to."""

    def __init__(self, message: str, path: list[str | int]) -> None:
        super().__init__(message)
        self.path = path


def load(text: str) -> Json:
    if len(text) > MAX_SCHEMA_LENGTH:
        raise Refusal(f"it is longer than {MAX_SCHEMA_LENGTH} characters")
    schema = json.loads(text)
    if not isinstance(schema, dict):
        raise Refusal("it must be a JSON object")
    return schema


def linear(pattern: str) -> tuple[list[Json], str]:
    """Its leading lookaheads as rules of their own, which match in linear time, and the rest."""
    if len(pattern) > MAX_LENGTH:
        raise Refusal(f"a pattern is longer than {MAX_LENGTH} characters")
    spend(len(pattern) // 2)
    looks, rest = patterns.split_lookaheads(pattern)
    tests = [(look[2] == "=", {"pattern": f"^(?:{look[3:]}"}) for look in looks]
    return [test if wanted else {"not": {"type": "string", **test}} for wanted, test in tests], rest


def _linearise(node: Json) -> bool:
    if not isinstance(node.get("pattern"), str) or not isinstance(node.get("allOf", []), list):
        return False
    rules, node["pattern"] = linear(node["pattern"])
    if rules:
        node.setdefault("allOf", []).extend(rules)
    return bool(rules)


def _drop_ids(node: Json) -> None:
    """An id would make a $ref point elsewhere than the survey saw."""
    for key in ("$schema", "$id", "id"):
        node.pop(key, None)
    for _, child in under(node, HOLDERS, HOLDER_MAPS):
        _drop_ids(child)


@cache
def _newer_formats() -> dict[str, Callable[[str], bool]]:
    """Checks for the formats that the validator skips under a draft which predates them."""
    return {
        name: jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True).is_valid
        for name in _NEWER_FORMATS
    }


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise Refusal(f"at {where}, {error}") from None


class Blueprint:
    """A schema that is within the limits, and what compiling it will take. Nothing is compiled."""

    def __init__(self, text: str) -> None:
        root = load(text)
        draft = next((name for name in _DRAFTS if name in str(root.get("$schema"))), None)
        _drop_ids(root)
        survey = Survey(root)
        nodes = survey.nodes.values()
        if draft is None and any(isinstance(node.get("items"), list) for node in nodes):
            draft = "draft-07"
        self.survey = Survey(root) if sum(map(_linearise, nodes)) else survey
        if draft == "2019-09":
            root["$schema"] = "https://json-schema.org/draft/2019-09/schema"
        elif draft:
            root["$schema"] = f"http://json-schema.org/{draft}/schema#"
        self.pattern_bytes = self._estimate_patterns()
        keys = {key for node in nodes for key in patterns.key_patterns(node)}
        # What follows an unevaluated keyword is compiled a second time.
        copies = 2 if any(key in node for node in nodes for key in UNEVALUATED) else 1
        self.held_bytes = copies * self.survey.held_bytes + 2 * len(text)
        self.held_bytes += _KEY_PATTERN_WEIGHT * sum(self.pattern_bytes[key] for key in keys)
        require_small(self.held_bytes)

    def _estimate_patterns(self) -> dict[str, int]:
        if len(self.survey.patterns) > MAX_PATTERNS:
            raise Refusal(f"it has more than {MAX_PATTERNS} different patterns")
        sizes = {}
        for pattern, where in self.survey.patterns.items():
            with _at(where):
                sizes[pattern] = patterns.estimate(pattern)[0]
        return sizes

    def compile(self) -> tuple[jsonschema_rs.Validator, list[patterns.Pattern]]:
        """The validator, and the patterns that it shares with others."""
        compiled = []
        for pattern, where in self.survey.patterns.items():
            with _at(where):
                compiled.append(patterns.compiled(pattern))
        root = self.survey.root
        try:
            with native(self.held_bytes // _BYTES_PER_STEP):
                validator = jsonschema_rs.validator_for(
                    root,
                    formats=_newer_formats() if "$schema" in root else None,
                    keywords={"pattern": patterns.PatternKeyword} if compiled else None,
                    validate_formats=True,
                    pattern_options=patterns.options(patterns.MAX_BYTES),
                    offline=True,
                    mask="the value",
                )
        except jsonschema_rs.ValidationError as error:
            where = "/".join(map(str, error.instance_path))[-80:]
            reason = error.message[:160]
            if reason.endswith('"regex"'):
                reason = patterns.UNUSABLE
            elif where.rpartition("/")[2] == "type":
                reason = "expected object, array, string, number, integer, boolean or null"
            raise Malformed(f"at /{where}, {reason}", error.instance_path) from None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise Refusal(str(error)[:160]) from None
        return validator, compiled
