"""What a tool's schema says of the types of its arguments."""

from typing import Any

from gateway.core.references import follow

TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
TYPE_NAMES |= {dict: "object", type(None): "null"}
# Without a type, these still show what is meant.
_IMPLIED = {"properties": "object", "items": "array"}
_MOST_BRANCHES = 256


class Shape:
    """One value's schemas: the given ones, and all that they combine or refer to."""

    def __init__(self, schemas: list[Any], root: Any) -> None:
        self._root = root
        self._branches = _branches(schemas, root)
        self._members: dict[str | None, Shape] = {}
        self.types = frozenset(name for one in self._branches for name in _types(one))  # or any

    def declares(self, key: str) -> bool:
        return any(key in _properties(branch) for branch in self._branches)

    @property
    def has_members(self) -> bool:
        return any(map(_properties, self._branches))

    def member(self, key: str) -> "Shape":
        if key not in self._members:
            declared = [own[key] for own in map(_properties, self._branches) if key in own]
            others = [branch.get("additionalProperties") for branch in self._branches]
            self._members[key] = Shape(declared or others, self._root)
        return self._members[key]

    def item(self) -> "Shape":
        if None not in self._members:
            self._members[None] = Shape([one.get("items") for one in self._branches], self._root)
        return self._members[None]


def _properties(branch: dict[str, Any]) -> dict[str, Any]:
    properties = branch.get("properties")
    return properties if isinstance(properties, dict) else {}


def _types(branch: dict[str, Any]) -> set[str]:
    if types := {name for name in _list(branch.get("type")) if isinstance(name, str)}:
        return types | {"null"} if branch.get("nullable") is True else types
    values = [branch["const"]] if "const" in branch else _list(branch.get("enum", []))
    implied = {name for keyword, name in _IMPLIED.items() if keyword in branch}
    return {TYPE_NAMES[kind] for kind in set(map(type, values))} | implied


def _branches(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    pending = [*schemas]
    while pending and len(found) < _MOST_BRANCHES:
        if isinstance(branch := pending.pop(), dict) and id(branch) not in found:
            found[id(branch)] = branch
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += _list(branch.get(keyword))[:_MOST_BRANCHES]
            if isinstance(ref := branch.get("$ref"), str):
                pending.append(follow(root, ref))
    return list(found.values())


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
