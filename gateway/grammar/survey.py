"""Every subschema of a schema that can apply, and what compiling them will take."""

from collections.abc import Iterator
from typing import Any

from gateway.core.references import follow
from gateway.core.request import Json
from gateway.grammar.patterns import patterns
from gateway.grammar.regex import Refusal
from gateway.grammar.work import spend

MAX_NESTING = 100  # subschemas, through $refs too
MAX_EXPANDED = 50_000  # subschemas, with each $ref written out
MAX_BYTES = 16 << 20  # of what is compiled in one call, which holds up the whole process
_PATTERN_WEIGHT = 50
# What the validator holds, measured on jsonschema-rs 0.66.
_BYTES_PER_VALUE, _BYTES_PER_KEYWORD, _BYTES_PER_NODE = 180, 150, 350

SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
SAME_VALUE_MAPS = ("dependentSchemas", "dependencies")
UNEVALUATED = ("unevaluatedItems", "unevaluatedProperties")
ITEMS = ("items", "prefixItems", "additionalItems", "contains")
INNER = (*ITEMS, "additionalProperties", "propertyNames", *UNEVALUATED)
INNER_MAPS = ("properties", "patternProperties")
HOLDERS = (*SAME_VALUE, *INNER, "contentSchema")
HOLDER_MAPS = (*SAME_VALUE_MAPS, *INNER_MAPS, "$defs", "definitions")
_WITH_PATHS = frozenset({*HOLDERS, *HOLDER_MAPS, "dependentRequired"})


def resolve(root: Json, ref: str) -> Any:
    if ref != "#" and not ref.startswith("#/"):
        raise Refusal(f"$ref {ref[:80]!a} is never fetched; use a local one such as #/$defs/Name")
    if (node := follow(root, ref)) is None:
        raise Refusal(f"$ref {ref[:80]!a} points to no schema")
    return node


def under(node: Json, keys: tuple[str, ...], maps: tuple[str, ...]) -> Iterator[tuple[str, Json]]:
    """The subschemas under these keywords, each with the path to it."""
    for key, value in node.items():
        if key in maps and isinstance(value, dict):
            yield from ((f"/{key}/{k}", one) for k, one in value.items() if isinstance(one, dict))
        elif key in keys and isinstance(value, list):
            yield from ((f"/{key}/{k}", v) for k, v in enumerate(value) if isinstance(v, dict))
        elif key in keys and isinstance(value, dict):
            yield f"/{key}", value


def count_values(part: Any) -> int:
    """How many values some JSON holds, itself included. A long string counts as several."""
    total, pending = 0, [part]
    while pending:
        one = pending.pop()
        total += 1 + len(one) // 64 if isinstance(one, str) else 1
        if isinstance(one, dict):
            pending += one.values()
            total += sum(map(len, one)) // 64
        elif isinstance(one, list):
            pending += one
    spend(total // 2)
    return total


class Survey:
    """Refuses loops and blow-ups.

    Recursion into an object or array is safe: the validator remembers those results.
    """

    def __init__(self, root: Json) -> None:
        self.root = root
        self.nodes: dict[int, Json] = {}
        self.same_value: dict[int, list[Json]] = {}  # what else applies where a node does
        self.recursive: set[int] = set()  # the nodes that a $ref within them leads back to
        self.patterns: dict[str, str] = {}  # each with the end of the path to its first use
        self.held_bytes = _BYTES_PER_VALUE * count_values(root)
        self._sizes: dict[int, int] = {}
        self.size = self._size(root, 0, "", 0)
        fans: dict[int, int] = {}
        for node in self.nodes.values():
            self._fan(node, 0, fans)

    def _size(self, node: Json, depth: int, where: str, path_length: int) -> int:
        if id(node) in self.nodes:
            if id(node) not in self._sizes:
                self.recursive.add(id(node))
            return self._sizes.get(id(node), 1)
        if depth > MAX_NESTING:
            raise Refusal(f"subschemas and $refs nest more than {MAX_NESTING} deep")
        if "$dynamicRef" in node or "$recursiveRef" in node:
            raise Refusal("$dynamicRef and $recursiveRef are not supported; use $ref")
        spend(15 + len(node))
        self.nodes[id(node)] = node
        self._weigh(node, path_length)
        size = 1
        for pattern in patterns(node):
            size += _PATTERN_WEIGHT
            keyword = "pattern" if pattern == node.get("pattern") else "patternProperties"
            self.patterns.setdefault(pattern, f"{where}/{keyword}")
        alike = self.same_value[id(node)] = []
        for step, child in under(node, SAME_VALUE, SAME_VALUE_MAPS):
            alike.append(child)
            size += self._size(child, depth + 1, (where + step)[-80:], path_length + len(step))
        ref = node.get("$ref")
        if isinstance(ref, str) and isinstance(target := resolve(self.root, ref), dict):
            alike.append(target)
            size += self._size(target, depth + 1, ref[1:][-80:], len(ref))
        for step, child in under(node, INNER, INNER_MAPS):
            size += self._size(child, depth + 1, (where + step)[-80:], path_length + len(step))
        size *= 3 if any(key in node for key in UNEVALUATED) else 1  # these walk it all again
        self._sizes[id(node)] = _bounded(size)
        return size

    def _weigh(self, node: Json, path_length: int) -> None:
        """Each keyword and each subschema holds its own path, and a `not` a copy of its schema."""
        held = [node[key] for key in _WITH_PATHS.intersection(node)]
        paths = len(node) + sum(len(one) for one in held if isinstance(one, list | dict))
        self.held_bytes += _BYTES_PER_NODE + _BYTES_PER_KEYWORD * len(node)
        self.held_bytes += path_length * (1 + paths)
        if "not" in node:
            self.held_bytes += _BYTES_PER_VALUE // 2 * count_values(node["not"])
        require_small(self.held_bytes)

    def _fan(self, node: Json, depth: int, fans: dict[int, int]) -> int:
        """How many subschemas apply to one value."""
        if depth > MAX_NESTING:
            raise Refusal("a $ref leads back to itself without entering an object or array")
        if id(node) not in fans:
            children = self.same_value[id(node)]
            fans[id(node)] = _bounded(1 + sum(self._fan(c, depth + 1, fans) for c in children))
        return fans[id(node)]


def require_small(held_bytes: int) -> None:
    if held_bytes > MAX_BYTES:
        raise Refusal(
            f"it would take more than {MAX_BYTES >> 20} MiB once compiled; use fewer "
            "subschemas, shorter names, or simpler patternProperties"
        )


def _bounded(size: int) -> int:
    if size > MAX_EXPANDED:
        raise Refusal(f"with each $ref written out it has more than {MAX_EXPANDED} parts")
    return size
