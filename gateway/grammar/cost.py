"""About how many seconds of CPU TGI takes to compile a regex, while its whole shard waits.

It builds an automaton, minimises that by reversing it twice, and scans the vocabulary from each
state that is left. The reversed automaton can be exponentially larger than the other two:
`[ab]{20}a[ab]*` has 22 states when read forwards, and two million when read backwards.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import chain

from gateway.grammar.automaton import Automaton
from gateway.grammar.regex import LAST, Chars, Choice, Node, Ranges, Refusal, Repeat
from gateway.grammar.work import spend

MAX_SECONDS = 10
MAX_SECONDS_FOR_A_REGEX = 15  # a caller's own has less that it can do without

# Seconds, fitted to outlines-core 0.1.26 with 49,152 tokens. docs/formats.md has measured times.
_TO_COPY = 130e-6  # a state, into the automaton of the group around it
_TO_FOLLOW = 525e-9  # a state backwards, by one letter
_TO_COMPARE = 21e-9  # two reversed states: interegular looks them up in a list
_TO_SCAN = 0.012  # the vocabulary, from one state
_TO_SCAN_WIDE = 0.038  # from a state that most tokens can follow

_FORWARD_STEPS = 250_000
_LEAST_LETTERS = 32  # a smaller alphabet is quick for TGI, but counting its states is not for us

Letters = frozenset[int]  # a letter stands for characters that the automaton treats alike


def is_quick(tree: Node, limit: float = MAX_SECONDS) -> bool:
    return seconds(tree, limit) <= limit


def seconds(tree: Node, limit: float) -> float:
    """All three stages, or infinity as soon as they seem to pass the limit."""
    building = building_seconds(tree)
    if building > limit:
        return math.inf
    try:
        automaton = Automaton(tree, _FORWARD_STEPS)
    except Refusal:
        return math.inf
    wide = {source for source, ranges, _ in automaton.edges() if ranges[-1][1] == LAST}

    def scans(states: Iterable[int]) -> float:
        return sum(_TO_SCAN_WIDE if state in wide else _TO_SCAN for state in states)

    # Minimising seldom saves over half, so most trees that are too slow need no reversing.
    reversal = Reversal(automaton, limit - building - 0.5 * scans(range(automaton.states)))
    if reversal.seconds == math.inf:
        return math.inf
    return building + reversal.seconds + scans(reversal.distinct())


def building_seconds(tree: Node) -> float:
    return _TO_COPY * _copies(tree)[1]


def _copies(tree: Node) -> tuple[int, int]:
    """Its length with each repeat written out, and how many states are copied to build it."""
    spend(1)
    if isinstance(tree, Chars):
        return 1, 1
    if isinstance(tree, Repeat):
        length, copies = _copies(tree.part)
        length *= tree.most or tree.least + 1
        return length, copies + 3 * length
    parts = list(map(_copies, tree.parts))
    length = sum(length for length, _ in parts)
    return length, sum(copies for _, copies in parts) + length * (1 + isinstance(tree, Choice))


class Reversal:
    """The automaton that reads backwards. Its `seconds` are infinite if they pass the limit."""

    def __init__(self, automaton: Automaton, limit: float) -> None:
        edges = list(automaton.edges())
        letters = _letters({ranges for _, ranges, _ in edges})
        self._alphabet = max(len(set().union(*letters.values())), _LEAST_LETTERS)
        self._arrivals: list[list[tuple[Letters, int]]] = [[] for _ in range(automaton.states)]
        for source, ranges, target in edges:
            self._arrivals[target].append((letters[ranges], source))
        # Each state is the set of forward states from which the text read so far ends a match.
        self._states = [automaton.finals]
        self.seconds = self._explore(limit)

    def distinct(self) -> Iterable[int]:
        """One of each group of forward states that minimising makes one."""
        endings = defaultdict(list)
        for place, state in enumerate(self._states):
            for member in state:
                endings[member].append(place)
        return {tuple(places): member for member, places in endings.items()}.values()

    def _explore(self, limit: float) -> float:
        overlaps = cache(_overlaps)
        places = {self._states[0]: 0}
        seconds = _TO_FOLLOW * self._alphabet * len(self._states[0])
        for state in self._states:  # grows as it is read
            if seconds > limit:
                return math.inf
            sources = defaultdict(list)
            for label, source in chain.from_iterable(map(self._arrivals.__getitem__, state)):
                sources[label].append(source)
            spend(3 + sum(map(len, sources.values())) // 5)
            for labels, width in overlaps(frozenset(sources)):
                earlier = frozenset().union(*map(sources.__getitem__, labels))
                spend(1 + len(earlier) // 16)
                if (place := places.setdefault(earlier, len(places))) == len(self._states):
                    self._states.append(earlier)
                    seconds += _TO_FOLLOW * self._alphabet * len(earlier)
                seconds += _TO_COMPARE * width * place
        return seconds


def _letters(classes: set[Ranges]) -> dict[Ranges, Letters]:
    """Each class of characters, in the smallest alphabet that can spell them all."""
    listed = list(classes)
    edges = defaultdict(list)
    for place, ranges in enumerate(listed):
        for low, high in ranges:
            edges[low].append(place)
            edges[high + 1].append(place)
    inside: set[int] = set()
    alphabet = set()
    for code in sorted(edges):
        for place in edges[code]:
            inside ^= {place}
        spend(1 + len(edges[code]) // 4 + len(inside) // 8)
        alphabet.add(frozenset(inside))
    spellings = defaultdict(list)
    for letter, owners in enumerate(alphabet):
        for place in owners:
            spellings[place].append(letter)
    return {listed[place]: frozenset(letters) for place, letters in spellings.items()}


def _overlaps(labels: frozenset[Letters]) -> list[tuple[tuple[Letters, ...], int]]:
    """Each group of labels that share some letters, and how many they share."""
    owners = defaultdict(list)
    for label in labels:
        spend(1 + len(label) // 8)
        for letter in label:
            owners[letter].append(label)
    return list(Counter(map(tuple, owners.values())).items())
