"""Regex trees that match all that a caller's regex does and more, with fewer states."""

from collections.abc import Iterator

from gateway.grammar.regex import Chars, Choice, Node, Repeat, Sequence, either, invert, then
from gateway.grammar.work import spend

_COUNTS_KEPT = (200, 64, 16, 1)
_CHARACTERS_KEPT = (8, 4, 2, 1)


def looser_and_looser(tree: Node) -> Iterator[Node]:
    """First it loses its counts, and then all but the start of each alternative."""
    for most in _COUNTS_KEPT:
        if (looser := _uncounted(tree, most)) != tree:
            yield (tree := looser)
    rest = Repeat(_alphabet(tree), 0, None)
    for length in _CHARACTERS_KEPT:
        yield then(_start(tree, length), rest)


def loosest(tree: Node) -> Node:
    return Repeat(_alphabet(tree), 0, None)


def _uncounted(tree: Node, most: int) -> Node:
    """A repeat that counts past `most` may go on for ever, and may end after `most`."""
    spend(2)
    if isinstance(tree, Chars):
        return tree
    if not isinstance(tree, Repeat):
        return type(tree)(tuple(_uncounted(part, most) for part in tree.parts))
    is_low = tree.most is not None and tree.most <= most
    return Repeat(_uncounted(tree.part, most), min(tree.least, most), tree.most if is_low else None)


def _start(tree: Node, length: int) -> Node:
    """What each match begins with, up to `length` characters or the first repeat."""
    kept: list[Node] = []
    for part in (tree.parts if isinstance(tree, Sequence) else (tree,))[:length]:
        if isinstance(part, Choice):
            kept.append(either(_start(option, length - len(kept)) for option in part.parts))
        elif isinstance(part, Sequence):
            kept.append(_start(part, length - len(kept)))
        if not isinstance(part, Chars):
            break
        kept.append(part)
    return then(*kept)


def _alphabet(tree: Node) -> Chars:
    ranges: set[tuple[int, int]] = set()
    pending = [tree]
    while pending:
        if isinstance(node := pending.pop(), Chars):
            ranges.update(node.ranges)
        else:
            pending += [node.part] if isinstance(node, Repeat) else node.parts
    return Chars(invert(invert(ranges)))
