"""The texts of one value that differ only in blanks and key order."""

import json
from typing import Any

from gateway.core.request import Json
from gateway.grammar.merge import allows, kind_of, types_of
from gateway.grammar.prune import target


def spellings(value: Any, outline: Json) -> list[str]:
    """With its keys in the schema's order, with the required ones first, as given, and compact."""
    definitions = outline.get("$defs", {})
    orders = [_Sorter(definitions, first).sorted(value, outline) for first in (False, True)]
    texts = [json.dumps(one, ensure_ascii=False) for one in [*orders, value]]
    texts.append(json.dumps(orders[1], ensure_ascii=False, separators=(",", ":")))
    return list(dict.fromkeys(text.encode(errors="backslashreplace").decode() for text in texts))


class _Sorter:
    def __init__(self, definitions: Json, required_first: bool) -> None:
        self._definitions = definitions
        self._required_first = required_first

    def sorted(self, value: Any, schema: Any) -> Any:
        if not isinstance(value, dict | list):
            return value
        node = min(self._branches(schema), key=lambda one: self._misfits(value, one))
        if "enum" in node:
            return next((one for one in node["enum"] if one == value), value)
        if isinstance(value, list):
            return [self.sorted(one, _item(node, place)) for place, one in enumerate(value)]
        names = list(node.get("properties", ()))
        if self._required_first:
            names.sort(key=lambda name: name not in node.get("required", ()))
        order = dict.fromkeys([name for name in names if name in value] + list(value))
        return {name: self.sorted(value[name], _member(node, name)) for name in order}

    def _branches(self, node: Any) -> list[Json]:
        if not node:
            return [{"enum": []} if node is False else {}]
        if "$ref" in node:
            return self._branches(self._definitions[target(node["$ref"])])
        if "anyOf" in node:
            return [branch for option in node["anyOf"] for branch in self._branches(option)]
        return [node]

    def _misfits(self, value: Any, node: Json, depth: int = 4) -> int:
        """Roughly how badly the value fits a branch, to choose whose order to follow."""
        if "enum" in node:
            return 100 * (value not in node["enum"])
        if not allows(types_of(node), kind_of(value)):
            return 100_000
        inner, count = [], 0
        if isinstance(value, dict):
            count = 100 * sum(name not in value for name in node.get("required", ()))
            inner = [(one, _member(node, name)) for name, one in value.items()]
        elif isinstance(value, list):
            inner = [(one, _item(node, place)) for place, one in enumerate(value)]
        for one, schema in inner if depth else ():
            fits = (self._misfits(one, branch, depth - 1) for branch in self._branches(schema))
            count += min(*fits, 1000)
        return count


def _item(node: Json, place: int) -> Any:
    fixed = node.get("prefixItems", ())
    return fixed[place] if place < len(fixed) else node.get("items", {})


def _member(node: Json, name: str) -> Any:
    others = [*node.get("patternProperties", {}).values(), node.get("additionalProperties", {})]
    return node.get("properties", {}).get(name, {"anyOf": others})
