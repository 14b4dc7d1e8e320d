"""An outline as a regex that TGI compiles in good time, since its whole shard waits for that.

TGI's own schema compilers are never used: each forbids values that fit, or raises. A regex cannot
recurse and costs by its size, so each part gets a share of the room and says what it can in it.
A part that is short of room allows more, except in keys that the schema does not name.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate

from gateway.core.request import Json
from gateway.grammar import cost, regex, shapes, strings, structure
from gateway.grammar.merge import kind_of, types_of
from gateway.grammar.prune import target
from gateway.grammar.regex import EMPTY, Chars, Node, Repeat, either
from gateway.grammar.work import spend

_ROOM = 2600  # characters to match, with each count written out
_LEAST_ROOM = 150
_SHRINK = 0.85
_MAX_DEPTH = 12  # of what the schema describes; following a $ref into itself counts as three
_UNNAMED_DEPTH = 5  # of the brackets under an inner object's other keys, where room is short
_WIDE = 3  # the cost of a class that most of a vocabulary matches
_HOPELESS = 8 * _ROOM
_TOO_LARGE = Repeat(regex.ANY_CHAR, _HOPELESS, _HOPELESS)  # stands for what no room can hold


def json_tree(outline: Json) -> Node:
    """The first try that TGI compiles in time. Size alone cannot tell, since branches overlap."""
    for tree in _tries(outline):
        if cost.is_quick(tree):
            break
    return tree


def _tries(outline: Json) -> Iterator[Node]:
    definitions = outline.get("$defs", {})
    yield _RegexWriter(definitions, thrifty=False).fitted(outline, _ROOM, 0)
    writer, room = _RegexWriter(definitions, thrifty=True), _ROOM
    while room > _LEAST_ROOM:
        tree = writer.fitted(outline, room, 0)
        yield shapes.rough_escapes(tree)
        room = int(min(room, writer.size(tree)) * _SHRINK)
    yield writer.fitted(outline, 0, 0)


def shortened(pattern: str) -> str:
    """Punctuation outside a class, which only TGI needs to be able to read."""
    return re.sub(r"\[\\x([2-7].)\]", lambda one: _plain(chr(int(one[1], 16))), pattern)


def _plain(char: str) -> str:
    return f"\\{char}" if char in "\\.+*?()[]{}|^$" else char


class _RegexWriter:
    """A `thrifty` one gives up what costs many states and rules out little: the count of a
    number's digits, exact JSON in inner free values, some other keys, and, in an object that is
    short of room, the order of optional properties.
    """

    def __init__(self, definitions: Json, thrifty: bool) -> None:
        self._definitions = definitions
        self._thrifty = thrifty
        # These hold their nodes, so that no id is used again.
        self._wholes: dict[tuple[int, int], tuple[Json, Node]] = {}
        self._sizes: dict[int, tuple[Node, int]] = {}
        self._heights: dict[int, tuple[Json, int]] = {}
        self._entered: list[str] = []

    def size(self, tree: Node) -> int:
        if isinstance(tree, Chars):
            return _WIDE if tree.ranges[-1][1] == regex.LAST else 1
        if id(tree) not in self._sizes:
            if isinstance(tree, Repeat):
                size = self.size(tree.part) * (tree.most or tree.least or 1)
            else:
                size = sum(map(self.size, tree.parts))
            self._sizes[id(tree)] = tree, size
        return self._sizes[id(tree)][1]

    def _kinds(self, node: Json) -> frozenset[str]:
        spend(2 + len(node.get("enum", ())) // 2)
        if "$ref" in node:
            return self._kinds(self._definitions[target(node["$ref"])])
        if "anyOf" in node:
            return frozenset().union(*map(self._kinds, node["anyOf"]))
        return frozenset(map(kind_of, node["enum"]) if "enum" in node else types_of(node))

    def _least(self, node: Json) -> Node:
        return shapes.of_types(self._kinds(node), min(self._height(node), _MAX_DEPTH))

    def _height(self, node: Json) -> int:
        """How deep the brackets of its values go."""
        if id(node) not in self._heights:
            self._heights[id(node)] = node, _MAX_DEPTH  # what recursion finds
            if "$ref" in node:
                height = self._height(self._definitions[target(node["$ref"])])
            elif "anyOf" in node or "enum" in node:
                options = node.get("anyOf") or structure.split_enum(node)[1]
                height = max(map(self._height, options), default=0)
            elif node.get("type") in ("array", "object"):
                height = 1 + max(map(self._height, structure.contents(node)), default=0)
            else:
                height = 0 if "type" in node else shapes.FREE_DEPTH
            self._heights[id(node)] = node, height
        return self._heights[id(node)][1]

    def _followed(self, ref: str, depth: int, write: Callable[[Json, int], Node]) -> Node:
        self._entered.append(ref)
        tree = write(self._definitions[target(ref)], depth + 2 * (self._entered.count(ref) > 1))
        self._entered.pop()
        return tree

    def whole(self, node: Json, depth: int) -> Node:
        """All that a regex can say of the node, unless that is far more than any room."""
        spend(1)
        if (id(node), depth) not in self._wholes:
            self._wholes[id(node), depth] = node, self._whole(node, depth)
        return self._wholes[id(node), depth][1]

    def _whole(self, node: Json, depth: int) -> Node:
        if "$ref" in node:
            return self._followed(node["$ref"], depth, self.whole)
        if self._is_hopeless(node, depth):
            return _TOO_LARGE
        if "enum" in node:
            scalars, others = structure.split_enum(node)
            inner = [self.whole(other, depth) for other in others]
            return either([*map(strings.literal, scalars), *inner])
        if "anyOf" in node:
            return either(self.whole(option, depth) for option in node["anyOf"])
        kind = node.get("type")
        if kind in ("string", "integer", "number"):
            return next(shapes.scalars(node, not self._thrifty))
        if kind in structure.WORDS or depth > _MAX_DEPTH:
            return self._least(node)
        rough = self._thrifty and depth > 0
        if kind is None:
            return shapes.rough_value() if rough else shapes.anything()
        if node in (structure.FREE_ARRAY, structure.FREE_OBJECT):
            return self._least(node) if rough else shapes.free(kind, 1 if depth else 2)
        inside = partial(self.whole, depth=depth + 1)
        if kind == "array":
            return shapes.array(node, inside, True)
        return shapes.exact_object(node, inside, self._unnamed(depth))

    def _is_hopeless(self, node: Json, depth: int) -> bool:
        """Stops at the first part that shows it."""
        if "enum" in node:
            sizes: Iterable[int] = (len(str(value)) + 2 for value in node["enum"])
        elif "anyOf" in node:
            sizes = (self.size(self.whole(option, depth)) for option in node["anyOf"])
        elif depth <= _MAX_DEPTH:
            members = structure.named(node).items()
            sizes = (len(name) + self.size(self.whole(one, depth + 1)) for name, one in members)
        else:
            return False
        return any(total > _HOPELESS for total in accumulate(sizes))

    def _unnamed(self, depth: int) -> Node | None:
        """The free value of a key beside an object's properties, where little is spent on those."""
        if not self._thrifty:
            return None
        return shapes.rough_value(_UNNAMED_DEPTH if depth else shapes.FREE_DEPTH)

    def fitted(self, node: Json, room: int, depth: int) -> Node:
        """As much as fits the room, and at least the node's type."""
        least = self._least(node)
        room = max(room, self.size(least))
        if self.size(whole := self.whole(node, depth)) <= room:
            return whole
        if "$ref" in node:
            return self._followed(node["$ref"], depth, lambda one, at: self.fitted(one, room, at))
        if "anyOf" in node:
            tries: Iterable[Node] = self._unions(node, room, depth)
        elif node.get("type") in ("string", "integer", "number"):
            tries = shapes.scalars(node, not self._thrifty)
        elif node in (structure.FREE_ARRAY, structure.FREE_OBJECT):
            tries = [shapes.free(node["type"], 1)]
        elif node.get("type") in ("array", "object") and depth <= _MAX_DEPTH:
            tries = (self._arrays if node["type"] == "array" else self._objects)(node, room, depth)
        else:
            tries = []
        return next((tree for tree in tries if self.size(tree) <= room), least)

    def _arrays(self, node: Json, room: int, depth: int) -> Iterator[Node]:
        yield shapes.array(node, partial(self.whole, depth=depth + 1), False)
        if "prefixItems" in node:
            share = room // (len(node["prefixItems"]) + 2) - 5
            yield shapes.array(node, lambda item: self.fitted(item, share, depth + 1), False)
        elif node["items"] is not False:
            item = self.fitted(node["items"], room - 5, depth + 1)
            yield shapes.array(node, lambda _: item, True)
            yield shapes.array(node, lambda _: item, False)
            yield shapes.lean_array(item, not node.get("minItems"))

    def _objects(self, node: Json, room: int, depth: int) -> Iterator[Node]:
        for layout in self._layouts(node, room, depth):
            left = room - self.size(layout.tree(lambda _: EMPTY))
            if (inside := self._shared(layout.values(), left, depth + 1)) is not None:
                yield layout.tree(inside)
        yield shapes.free("object", 1)

    def _layouts(self, node: Json, room: int, depth: int) -> Iterator[shapes.LeanObject]:
        """With all its names, and then with fewer and fewer. Required ones are the last to go."""
        required = set(node.get("required", ()))
        names = sorted(structure.named(node), key=lambda name: name not in required)
        count = min(len(names), room // 8)
        if count == len(names) and not (self._thrifty and names):
            yield shapes.LeanObject(node, set(names), grouped=False, unnamed=None)
        unnamed = self._unnamed(depth)
        while count:
            yield shapes.LeanObject(node, set(names[:count]), grouped=True, unnamed=unnamed)
            count = count * 3 // 4

    def _unions(self, node: Json, room: int, depth: int) -> Iterator[Node]:
        options = [self._resolved(one) for one in node["anyOf"]]
        objects = [one for one in options if one.get("type") == "object"]
        if (inside := self._shared(node["anyOf"], room, depth)) is not None:
            branches = list(map(inside, node["anyOf"]))
            bare = {id(tree) for tree in (shapes.free("object", 1), *map(self._least, objects))}
            if len(objects) < 2 or bare.isdisjoint(map(id, branches)):
                yield either(branches)
        # Too many branches. One object that has the properties of all still binds names and types.
        if len(objects) > 1:
            others = [one for one in options if one.get("type") != "object"]
            yield self.fitted({"anyOf": [structure.united(objects), *others]}, room, depth)

    def _resolved(self, node: Json) -> Json:
        return self._resolved(self._definitions[target(node["$ref"])]) if "$ref" in node else node

    def _shared(self, values: list[Json], room: int, depth: int) -> shapes.Inside | None:
        """Divides the room evenly, but none gets more than it needs or less than its type."""
        wants = [self.size(self.whole(one, depth)) for one in values]
        floors = [self.size(self._least(one)) for one in values]

        def taken(share: int) -> int:
            spend(1 + len(values) // 3)
            return sum(min(want, max(share, low)) for want, low in zip(wants, floors, strict=True))

        if taken(0) > room:
            return None
        share = bisect_right(range(room + 1), room, key=taken) - 1
        return lambda one: self.fitted(one, share, depth)
