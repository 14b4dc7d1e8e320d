"""A regex tree as a deterministic automaton, and that automaton as GBNF.

TGI builds the same automaton inside its model server, so one that is too large here would stall
every request there. As GBNF it has no repeat operator, empty loop or ambiguity: llama.cpp drops
a grammar past 2,000 repeats or with left recursion, and slows exponentially on an ambiguous one.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from gateway.grammar.regex import Chars, Choice, Node, Ranges, Refusal, Repeat, Sequence, invert
from gateway.grammar.work import spend

_END = 0


class Automaton:
    def __init__(self, tree: Node, budget: int) -> None:
        self._budget = budget
        # A position reads a character and goes on, or (without ranges) only branches.
        self._positions: list[tuple[Ranges, list[int]]] = [((), [])]
        self._states = [self._reach([self._build(tree, _END)])]
        self._numbers = {self._states[0]: 0}
        self.ambiguity = 1  # the most places in the pattern that one character can match
        self._moves = [self._leave(state) for state in self._states]  # grows as it is read

    @property
    def states(self) -> int:
        return len(self._states)

    @property
    def finals(self) -> frozenset[int]:
        return frozenset(number for number, state in enumerate(self._states) if _END in state)

    def edges(self) -> Iterator[tuple[int, Ranges, int]]:
        """Each state, some characters, and the state that they lead to."""
        for source, moves in enumerate(self._moves):
            yield from ((source, tuple(ranges), target) for target, ranges in moves.items())

    def gbnf(self) -> str:
        rules = ["root ::= s0"]
        for number, moves in enumerate(self._moves):
            options = [f"[{_members(ranges)}] s{target}" for target, ranges in moves.items()]
            if _END in self._states[number]:
                options.append('""')
            rules.append(f"s{number} ::= {' | '.join(options)}")
        return "\n".join(rules) + "\n"

    def _spend(self, steps: int) -> None:
        spend(steps)
        self._budget -= steps
        if self._budget < 0:
            raise Refusal(
                "its repeats expand too far. Lower the counts, and keep a counted repeat from "
                "overlapping what precedes it: [^,]{1,99},.{1,99} rather than .{1,99},.{1,99}"
            )

    def _add(self, ranges: Ranges, targets: list[int]) -> int:
        self._spend(2)
        self._positions.append((ranges, targets))
        return len(self._positions) - 1

    def _build(self, node: Node, then: int) -> int:
        """The position from which `node` is matched and `then` follows."""
        match node:
            case Chars(ranges):
                return self._add(ranges, [then])
            case Choice(parts):
                return self._add((), [self._build(part, then) for part in parts])
            case Sequence(parts):
                for part in reversed(parts):
                    then = self._build(part, then)
                return then
            case Repeat(part, least, most):
                start = then
                if most is None:
                    loop = self._add((), [then])
                    body = self._build(part, loop)
                    self._positions[loop][1].append(body)
                    start, least = (body, least - 1) if least else (loop, 0)
                for _ in range(0 if most is None else most - least):
                    start = self._add((), [self._build(part, start), then])
                for _ in range(least):
                    start = self._build(part, start)
                return start

    def _reach(self, pending: list[int]) -> frozenset[int]:
        seen = set()
        while pending:
            if (position := pending.pop()) not in seen:
                seen.add(position)
                ranges, targets = self._positions[position]
                pending += () if ranges else targets
        self._spend(len(seen))
        return frozenset(p for p in seen if p == _END or self._positions[p][0])

    def _leave(self, state: frozenset[int]) -> dict[int, list[tuple[int, int]]]:
        """The characters that lead to each next state."""
        edges = defaultdict(set)
        for position in state:
            self._spend(len(self._positions[position][0]))
            for low, high in self._positions[position][0]:
                edges[low].add(position)
                edges[high + 1].add(position)
        readers: frozenset[int] = frozenset()
        spans = defaultdict(list)
        for low, end in pairwise(sorted(edges)):
            readers ^= edges[low]
            self._spend(1 + len(readers) // 4)
            if readers:
                spans[readers].append((low, end - 1))
        moves: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for readers, ranges in spans.items():
            self._spend(5)
            self.ambiguity = max(self.ambiguity, len(readers))
            target = self._reach([self._positions[p][1][0] for p in readers])
            if self._numbers.setdefault(target, len(self._states)) == len(self._states):
                self._states.append(target)
            moves[self._numbers[target]] += ranges
        return moves


def _members(ranges: list[tuple[int, int]]) -> str:
    merged = invert(invert(ranges))
    spend(2 * len(merged))
    return "".join(_char(a) if a == b else f"{_char(a)}-{_char(b)}" for a, b in merged)


def _char(code: int) -> str:
    if code > 127:
        return f"\\U{code:08X}"
    return chr(code) if chr(code).isalnum() else f"\\x{code:02X}"
