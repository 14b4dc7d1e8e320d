"""A caller's JSON schema as a validator, once it is known to be safe to compile and to run."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, pairwise
from typing import Any

import jsonschema_rs

from gateway.core.references import follow
from gateway.core.request import Json
from gateway.grammar.regex import MAX_LENGTH, Refusal

MAX_NESTING = 100  # subschemas, through $refs too
MAX_EXPANDED = 50_000  # subschemas, with each $ref written out
MAX_PATTERNS = 100
_PATTERN_WEIGHT = 50
_PATTERN_BYTES = 16 << 20  # for all of a schema's compiled patterns

_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_SAME_VALUE_MAPS = ("dependentSchemas", "dependencies")
_UNEVALUATED = ("unevaluatedItems", "unevaluatedProperties")
_ITEMS = ("items", "prefixItems", "additionalItems", "contains")
_INNER = (*_ITEMS, "additionalProperties", "propertyNames", *_UNEVALUATED)
_INNER_MAPS = ("properties", "patternProperties")
_DRAFTS = ("draft-04", "draft-06", "draft-07", "2019-09")
_NEWER_FORMATS = (
    *("uri-reference", "uri-template", "json-pointer", "relative-json-pointer", "regex"),
    *("date", "time", "duration", "uuid", "iri", "iri-reference", "idn-email", "idn-hostname"),
)
_TOKEN = re.compile(r"\{(?:[0-9]+,)?([0-9]{1,9}),?\}|\\.|\[(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)


def resolve(root: Json, ref: str) -> Any:
    if ref != "#" and not ref.startswith("#/"):
        raise Refusal(f"$ref {ref[:80]!a} is never fetched; use a local one such as #/$defs/Name")
    if (node := follow(root, ref)) is None:
        raise Refusal(f"$ref {ref[:80]!a} points to no schema")
    return node


def _under(node: Json, keys: tuple[str, ...], maps: tuple[str, ...]) -> Iterator[Json]:
    for key, value in node.items():
        if key in maps and isinstance(value, dict):
            yield from (child for child in value.values() if isinstance(child, dict))
        elif key in keys:
            children = value if isinstance(value, list) else [value]
            yield from (child for child in children if isinstance(child, dict))


class Survey:
    """Every subschema that can apply. Refuses loops and blow-ups.

    Recursion into an object or array is safe: the validator remembers those results.
    """

    def __init__(self, root: Json) -> None:
        self._root = root
        self.nodes: dict[int, Json] = {}
        self._sizes: dict[int, int] = {}
        self._fans: dict[int, int] = {}
        self._efforts: dict[int, int] = {}
        self.recursive = False
        self.size = self._size(root, 0)
        self.effort = self._efforts[id(root)]  # the most steps for one character of an answer
        for node in self.nodes.values():
            self._fan(node, 0)

    def _same_value(self, node: Json) -> Iterator[Json]:
        yield from _under(node, _SAME_VALUE, _SAME_VALUE_MAPS)
        ref = node.get("$ref")
        if isinstance(ref, str) and isinstance(target := resolve(self._root, ref), dict):
            yield target

    def _size(self, node: Json, depth: int) -> int:
        if id(node) in self.nodes:
            self.recursive |= id(node) not in self._sizes
            return self._sizes.get(id(node), 1)
        if depth > MAX_NESTING:
            raise Refusal(f"subschemas and $refs nest more than {MAX_NESTING} deep")
        if "$dynamicRef" in node or "$recursiveRef" in node:
            raise Refusal("$dynamicRef and $recursiveRef are not supported; use $ref")
        self.nodes[id(node)] = node
        inner = _under(node, _INNER, _INNER_MAPS)
        size = 1 + _PATTERN_WEIGHT * len(patterns(node))
        size += sum(self._size(child, depth + 1) for child in (*self._same_value(node), *inner))
        size *= 3 if any(key in node for key in _UNEVALUATED) else 1  # these walk it all again
        self._sizes[id(node)] = _bounded(size)
        self._efforts[id(node)] = self._effort(node)
        return size

    def _effort(self, node: Json) -> int:
        def efforts(children: Iterable[Json]) -> list[int]:
            return [self._efforts.get(id(child), 1) for child in children]

        shared = chain(self._same_value(node), _under(node, _INNER, ("patternProperties",)))
        named = max(efforts(_under(node, (), ("properties",))), default=0)
        return 1 + named + sum(efforts(shared)) + sum(map(_width, patterns(node)))

    def _fan(self, node: Json, depth: int) -> int:
        """How many subschemas apply to one value."""
        if depth > MAX_NESTING:
            raise Refusal("a $ref leads back to itself without entering an object or array")
        if id(node) not in self._fans:
            children = self._same_value(node)
            self._fans[id(node)] = _bounded(1 + sum(self._fan(c, depth + 1) for c in children))
        return self._fans[id(node)]


def _bounded(size: int) -> int:
    if size > MAX_EXPANDED:
        raise Refusal(f"with each $ref written out it has more than {MAX_EXPANDED} parts")
    return size


def patterns(node: Json) -> list[str]:
    keyed = node.get("patternProperties")
    found = [node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]
    return [pattern for pattern in found if isinstance(pattern, str)]


def _width(pattern: str) -> int:
    """About how many atoms it has with its counts written out."""
    groups, last = [0], 0
    for token in _TOKEN.finditer(pattern[:MAX_LENGTH]):
        if token[0] == "(":
            groups.append(0)
        elif token[1]:
            groups[-1] += min(last * int(token[1]), MAX_EXPANDED)
        else:
            last = groups.pop() if token[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


def split_lookaheads(pattern: str) -> tuple[list[str], str]:
    """`^(?=a)(?!b)c` as `["(?=a)", "(?!b)"]` and `^c`. Zod and pydantic write such patterns."""
    ends, depth = [1], 0
    for token in _TOKEN.finditer(pattern, 1) if pattern.startswith("^(?") else ():
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 0 and token[0] == "|":
            return [], pattern
        leading = pattern.startswith(("(?=", "(?!"), ends[-1])
        if depth == 0 and token[0] == ")" and leading:
            ends.append(token.end())
    looks = [pattern[start:end] for start, end in pairwise(ends)]
    return looks, pattern[:1] + pattern[ends[-1] :]


def _linearise(node: Json) -> None:
    """Restate leading lookaheads as patterns of their own, which match in linear time."""
    if not isinstance(node.get("pattern"), str) or not isinstance(node.get("allOf", []), list):
        return
    looks, node["pattern"] = split_lookaheads(node["pattern"])
    for look in looks:
        test = {"pattern": f"^(?:{look[3:]}"}
        rule = test if look[2] == "=" else {"not": {"type": "string", **test}}
        node.setdefault("allOf", []).append(rule)


def _drop_ids(node: Json) -> None:
    """An id would make a $ref point elsewhere than the survey saw."""
    for key in ("$schema", "$id", "id"):
        node.pop(key, None)
    maps = (*_SAME_VALUE_MAPS, *_INNER_MAPS, "$defs", "definitions")
    for child in _under(node, (*_SAME_VALUE, *_INNER, "contentSchema"), maps):
        _drop_ids(child)


@cache
def _newer_formats() -> dict[str, Callable[[str], bool]]:
    """Checks for the formats that the validator skips under a draft which predates them."""
    return {
        name: jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True).is_valid
        for name in _NEWER_FORMATS
    }


def build_validator(schema: Json) -> tuple[jsonschema_rs.Validator, Survey]:
    root = copy.deepcopy(schema)
    draft = next((name for name in _DRAFTS if name in str(root.get("$schema"))), None)
    nodes = Survey(root).nodes.values()
    if any(len(pattern) > MAX_LENGTH for node in nodes for pattern in patterns(node)):
        raise Refusal(f"a pattern is longer than {MAX_LENGTH} characters")
    if draft is None and any(isinstance(node.get("items"), list) for node in nodes):
        draft = "draft-07"
    for node in nodes:
        _linearise(node)
    _drop_ids(root)
    survey = Survey(root)
    distinct = len({p for node in survey.nodes.values() for p in patterns(node)})
    if distinct > MAX_PATTERNS:
        raise Refusal(f"it has more than {MAX_PATTERNS} different patterns")
    if draft == "2019-09":
        root["$schema"] = "https://json-schema.org/draft/2019-09/schema"
    elif draft:
        root["$schema"] = f"http://json-schema.org/{draft}/schema#"
    share = _PATTERN_BYTES // max(distinct, 8)
    options = jsonschema_rs.RegexOptions(size_limit=share, dfa_size_limit=share // 8)
    try:
        validator = jsonschema_rs.validator_for(
            root,
            formats=_newer_formats() if draft else None,
            validate_formats=True,
            pattern_options=options,
            offline=True,
            mask="the value",
        )
    except jsonschema_rs.ValidationError as error:
        where = "/".join(map(str, error.instance_path))[-80:]
        reason = error.message[:160]
        if reason.endswith('"regex"'):
            reason = "the pattern is malformed or too large, or has a lookaround or backreference"
        elif where.rpartition("/")[2] == "type":
            reason = "expected object, array, string, number, integer, boolean or null"
        raise Refusal(f"at /{where}, {reason}") from None
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise Refusal(str(error)[:160]) from None
    return validator, survey
