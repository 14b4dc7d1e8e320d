"""A schema without the parts that cannot be enforced, for a tool that is not strict.

Leaving a part out must only ever allow more.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gateway.core.references import follow
from gateway.core.request import Json
from gateway.grammar import patterns
from gateway.grammar.regex import Refusal
from gateway.grammar.schema import MAX_PATTERNS, Blueprint, Malformed, linear
from gateway.grammar.survey import (
    HOLDER_MAPS,
    HOLDERS,
    SAME_VALUE,
    SAME_VALUE_MAPS,
    UNEVALUATED,
    under,
)
from gateway.grammar.work import spend

ANY_OBJECT = '{"type":"object","additionalProperties":true}'
_NOTES = ("description", "title", "examples", "default", "$comment")
_BYTES_PER_STEP = 50  # of a schema that is surveyed and compiled once more


def enforceable(text: str, pattern_bytes: int) -> str:
    """Its patterns take at most `pattern_bytes`. Raises if too much else is wrong with it."""
    schema = _Schema(json.loads(text))
    schema.drop_references()
    schema.drop_patterns(pattern_bytes)
    while True:
        text = schema.text()
        blueprint = Blueprint(text)
        spend(blueprint.held_bytes // _BYTES_PER_STEP)
        try:
            blueprint.compile()
        except Malformed as error:
            if not schema.drop_at(error.path):
                raise
        else:
            return text


class _Schema:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._nodes: dict[int, Json] = {}
        self._users: defaultdict[int, list[Json]] = defaultdict(list)
        self._loosened: set[int] = set()
        pending = [root]
        while pending:
            if id(node := pending.pop()) not in self._nodes:
                spend(10 + len(node))
                self._nodes[id(node)] = node
                for key in _NOTES:
                    node.pop(key, None)
                for child in self._children(node, HOLDERS, HOLDER_MAPS):
                    self._users[id(child)].append(node)
                    pending.append(child)

    def _target(self, node: Json) -> Any:
        return follow(self._root, node["$ref"]) if isinstance(node["$ref"], str) else None

    def _children(self, node: Json, keys: tuple[str, ...], maps: tuple[str, ...]) -> Iterator[Json]:
        yield from (child for _, child in under(node, keys, maps))
        if "$ref" in node and isinstance(target := self._target(node), dict):
            yield target

    def text(self) -> str:
        while self._drop_dangling():
            spend(3 * len(self._nodes))
        return json.dumps({"type": "object"} | self._root, separators=(",", ":"))

    def _drop(self, node: Json, key: str) -> None:
        node.pop(key, None)
        if key in ("properties", "patternProperties"):
            node["additionalProperties"] = True
        elif key == "$ref" and node is self._root:
            node.setdefault("additionalProperties", True)  # or a forced call would have none
        elif key == "prefixItems":
            node.pop("items", None)
        pending = [node]
        while pending:
            user = pending.pop()
            if id(user) not in self._loosened:
                self._loosened.add(id(user))
                pending += self._users[id(user)]
            self._soften(user)

    def _soften(self, node: Json) -> None:
        """Above a part that allows more, these keywords could allow less."""

        def is_loosened(*keys: str) -> bool:
            return any(id(child) in self._loosened for _, child in under(node, keys, ()))

        spend(10)
        for key in UNEVALUATED:
            node.pop(key, None)
        for key in ("not", "if"):
            if is_loosened(key):
                del node[key]
        if is_loosened("contains"):
            node.pop("maxContains", None)
        if is_loosened("oneOf"):
            node.setdefault("anyOf", node.pop("oneOf"))

    def _drop_dangling(self) -> bool:
        refs = [node for node in self._nodes.values() if "$ref" in node]
        dangling = [node for node in refs if self._target(node) is None]
        for node in dangling:
            self._drop(node, "$ref")
        return bool(dangling)

    def drop_references(self) -> None:
        """Dynamic ones, and those that lead back to themselves."""
        finished: dict[int, bool] = {}
        for node in self._nodes.values():
            for key in node.keys() & {"$dynamicRef", "$recursiveRef"}:
                self._drop(node, key)
            self._break_loops(node, finished)

    def _break_loops(self, node: Json, finished: dict[int, bool]) -> bool:
        """Whether the node is one of those that led here."""
        if id(node) in finished:
            return not finished[id(node)]
        finished[id(node)] = False
        target = self._target(node) if "$ref" in node else None
        if isinstance(target, dict) and self._break_loops(target, finished):
            self._drop(node, "$ref")
        for _, child in list(under(node, SAME_VALUE, SAME_VALUE_MAPS)):
            self._break_loops(child, finished)
        finished[id(node)] = True
        return False

    def drop_patterns(self, room: int) -> None:
        """Those that the validator refuses, and those for which there is no room."""
        kept: dict[str, patterns.Pattern] = {}

        def fits(pattern: str) -> bool:
            nonlocal room
            if pattern not in kept:
                spend(50 + len(pattern))
                size = patterns.estimate(pattern)[0]
                if size > room or len(kept) == MAX_PATTERNS:
                    return False
                room -= size
                spend(size // patterns.BYTES_PER_STEP)
                kept[pattern] = patterns.compiled(pattern)
            return True

        def is_usable(pattern: str, is_key: bool) -> bool:
            if not room:
                return False
            try:
                rules, rest = ([], pattern) if is_key else linear(pattern)
                return all(map(fits, [rest, *(one.get("not", one)["pattern"] for one in rules)]))
            except Refusal:
                return False

        for node in self._nodes.values():
            if isinstance(node.get("pattern"), str) and not is_usable(node["pattern"], False):
                self._drop(node, "pattern")
            if not all(is_usable(key, True) for key in patterns.key_patterns(node)):
                self._drop(node, "patternProperties")

    def drop_at(self, path: list[str | int]) -> bool:
        """Drops the innermost keyword on the path. False if there is none."""
        found, part = None, self._root
        for step in path:
            try:
                holder, part = part, part[str(step) if isinstance(part, dict) else step]
            except (LookupError, TypeError):
                break
            if id(holder) in self._nodes:
                found = holder, str(step)
            elif found and found[1] in HOLDER_MAPS and not isinstance(part, dict | bool | list):
                holder[str(step)] = True  # its neighbours are sound
                self._drop(found[0], "")
                return True
        if found:
            self._drop(*found)
        return bool(found)
