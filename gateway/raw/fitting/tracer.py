"""A history with a number in place of each text, so that a prompt shows what became of them."""

import re
from collections import Counter
from itertools import pairwise

from gateway.core.request import Json
from gateway.raw.fitting.turns import THOUGHT_FIELDS, Turns, exchanges, is_blank, leading_systems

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
        traced = turn | {"content": text[:1] if is_blank(text) else self._next()}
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
    starts, shapes = _rounds(turns)
    kept, seen, last = turns[: starts[1]], set(), len(shapes) - _KEPT_ROUNDS
    for place, pair in enumerate(pairwise(map(tuple, shapes)), 1):
        if pair not in seen or not _KEPT_ROUNDS <= place < last:
            kept += turns[starts[place] : starts[place + 1]]
            seen.add(pair)
    return kept


def _rounds(turns: Turns) -> tuple[list[int], list[list[object]]]:
    """Where each round starts, with the end of the last, and the shape of each."""
    shape: list[object] = []
    starts, shapes, before = [0], [shape], "assistant"
    for place, turn in enumerate(turns):
        role = turn["role"]
        if role == "assistant" != before:
            starts.append(place)
            shapes.append(shape := [])
        shape += role, is_blank(turn["content"]), *turn
        for call in turn.get("tool_calls", ()):
            shape += len(call["id"]), type(call["function"]["arguments"])
        before = role
    return [*starts, len(turns)], shapes
