"""What a regex still allows after some text: its derivative, as another regex tree."""

from collections import defaultdict

from gateway.grammar.regex import (
    EMPTY,
    Chars,
    Choice,
    Node,
    Repeat,
    Sequence,
    either,
    then,
)
from gateway.grammar.work import spend

_DONE = 0

State = frozenset[int]


def residual(tree: Node, written: str) -> Node | None:
    """None if no match starts with `written`. EMPTY if nothing can follow it."""
    stacks = _Stacks()
    state = frozenset({stacks.push(tree, 0, _DONE)})
    moves: dict[tuple[State, str], State] = {}
    for char in written:
        if (state, char) not in moves:
            moves[state, char] = stacks.read(state, ord(char))
        if not (state := moves[state, char]):
            return None
    return stacks.joined(state)


class _Stacks:
    """Numbered stacks of what is left to match. A frame is a node and how much of it is done."""

    def __init__(self) -> None:
        self._frames: list[tuple[Node, int, int]] = [(EMPTY, 0, _DONE)]
        self._numbers: dict[tuple[int, int, int], int] = {}
        self._readers: dict[State, list[tuple[Chars, int]]] = {}

    def push(self, node: Node, done: int, below: int) -> int:
        if isinstance(node, Sequence) and done == len(node.parts):
            return below
        if isinstance(node, Repeat):
            if done == node.most:
                return below
            done = min(done, node.least) if node.most is None else done
        number = self._numbers.setdefault((id(node), done, below), len(self._frames))
        if number == len(self._frames):
            self._frames.append((node, done, below))
        return number

    def read(self, state: State, code: int) -> State:
        if state not in self._readers:
            self._readers[state] = self._unfold(state)
        spend(sum(1 + len(chars.ranges) // 16 for chars, _ in self._readers[state]))
        return frozenset(
            below
            for chars, below in self._readers[state]
            if any(low <= code <= high for low, high in chars.ranges)
        )

    def _unfold(self, state: State) -> list[tuple[Chars, int]]:
        """Each class that can read the next character, with the stack that then remains."""
        readers, pending, seen = [], list(state), {_DONE}
        while pending:
            if (stack := pending.pop()) in seen:
                continue
            spend(2)
            seen.add(stack)
            node, done, below = self._frames[stack]
            match node:
                case Chars():
                    readers.append((node, below))
                case Choice(parts):
                    pending += (self.push(part, 0, below) for part in parts)
                case Sequence(parts):
                    pending.append(self.push(parts[done], 0, self.push(node, done + 1, below)))
                case Repeat(part, least, _):
                    pending.append(self.push(part, 0, self.push(node, done + 1, below)))
                    pending += [below] if done >= least else []
        return readers

    def joined(self, state: State) -> Node:
        """The stacks as one tree, in which what they share at the bottom is written once."""
        above: defaultdict[int, set[int]] = defaultdict(set)
        for stack in state:
            while stack != _DONE:
                spend(1)
                below = self._frames[stack][2]
                above[below].add(stack)
                stack = below

        def before(stack: int) -> Node:
            ways = [then(before(upper), self._rest(upper)) for upper in sorted(above[stack])]
            return either([*ways, EMPTY] if stack in state else ways)

        return before(_DONE)

    def _rest(self, stack: int) -> Node:
        node, done, _ = self._frames[stack]
        if isinstance(node, Sequence):
            return Sequence(node.parts[done:])
        if isinstance(node, Repeat):
            most = None if node.most is None else node.most - done
            return Repeat(node.part, max(node.least - done, 0), most)
        return node
