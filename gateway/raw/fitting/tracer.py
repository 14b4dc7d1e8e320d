"""A history with a number in place of each text, so that a prompt shows what became of them."""

import re
from collections import Counter
from itertools import pairwise

from gateway.core.request import Json
from gateway.raw.fitting.turns import THOUGHT_FIELDS, Turns, exchanges, leading_systems

_NUMBER = re.compile(r"zq(\d{1,9})qz")
_KEPT_ROUNDS = 4  # at each end of an abridged history


class Tracer:
    def __init__(self, turns: Turns) -> None:
        self._count = 0
        self._sequence: list[tuple[int, int]] = []  # the first of each pair must come first
        start = leading_systems(turns)
        self.turns = [self._traced(turn) for turn in turns[:start]]
        # A template may move the opening instructions, as Mistral's do, so the order starts anew.
        self._sequence += pairwise(range(self._count))
        last: list[int] = []
        for turn, results in exchanges(turns[start:]):
            last = self._add(turn, results, last)

    def is_whole_in(self, prompt: str) -> bool:
        """Whether each text and call is there once and in order, and a result after its call."""
        found = [int(number) for number in _NUMBER.findall(prompt)]
        if Counter(found) != Counter(range(self._count)):
            return False
        places = {number: place for place, number in enumerate(found)}
        return all(places[first] < places[second] for first, second in self._sequence)

    def _add(self, turn: Json, results: Turns, before: list[int]) -> list[int]:
        """Takes the number of the last text so far, if there is one, and gives the new one."""
        texts = [*before]
        calls: list[int] = []
        for place, one in enumerate([turn, *results]):
            number = self._count
            self.turns.append(traced := self._traced(one))
            if self._count > number:
                texts.append(number)
                if place:
                    self._sequence.append((calls[place - 1], number))
            if not place and "tool_calls" in one:
                calls = [*range(self._count, self._count + len(one["tool_calls"]))]
                traced["tool_calls"] = [*map(self._call, one["tool_calls"])]
        self._sequence += pairwise(texts)
        self._sequence += pairwise(before + calls)
        return texts[-1:]

    def _traced(self, turn: Json) -> Json:
        text = turn["content"]
        traced = turn | {"content": self._next() if text.strip() else text[:1]}
        for name in THOUGHT_FIELDS:  # the template decides which thoughts stay
            if traced.get(name):
                traced[name] = "thought"
        return traced

    def _call(self, call: Json) -> Json:
        function, number = call["function"], self._next()
        arguments = f'{{"a": "{number}' if isinstance(function["arguments"], str) else {"a": number}
        return call | {"function": function | {"arguments": arguments}}

    def _next(self) -> str:
        self._count += 1
        return f"zq{self._count - 1}qz"


def abridged(turns: Turns) -> Turns:
    """Leaves out the rounds of a paired history that only repeat the shape of earlier ones.

    A round runs from the assistant's turn to its next. One stays if it is near either end, or if no
    round like it has yet followed one like the round before it.
    """
    rounds: list[Turns] = [[]]
    for turn in turns:
        if turn["role"] == "assistant" and rounds[-1] and rounds[-1][-1]["role"] != "assistant":
            rounds.append([])
        rounds[-1].append(turn)
    shapes = [tuple(map(_shape, one)) for one in rounds]
    kept, seen = [*rounds[0]], set()
    for place, pair in enumerate(pairwise(shapes), 1):
        if pair not in seen or not _KEPT_ROUNDS <= place < len(rounds) - _KEPT_ROUNDS:
            kept += rounds[place]
        seen.add(pair)
    return kept


def _shape(turn: Json) -> tuple[object, ...]:
    calls = turn.get("tool_calls", ())
    kinds = [(len(call["id"]), type(call["function"]["arguments"])) for call in calls]
    return turn["role"], bool(turn["content"].strip()), *turn, *kinds
