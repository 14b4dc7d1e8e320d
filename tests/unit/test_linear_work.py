"""Cleaning is linear in an answer's length, and no turn of it is long. Work is counted in lines."""

import json
import sys
from contextlib import contextmanager

import pytest

from gateway.core.events import Delta, Step, Token, compact, fold
from gateway.core.messages import Text
from gateway.raw.continuation import Transcript
from gateway.raw.output.cleaner import Cleaner
from gateway.raw.output.markers import Markers
from gateway.raw.output.splitter import Splitter
from gateway.raw.parsing import FAMILIES, Parser

LONGEST_TURN = 80_000  # lines, which take a few milliseconds
SHORT, TIMES = 300, 4
TOOLS = [{"name": "f", "parameters": {"properties": {"data": {"type": "array"}}}}]
TURN = "<|turn|>"
OVERLAPPING = ["a" * 100 + f"{number}a" for number in range(64)]

# Each is a start, a token that repeats, an end, and the cleaner's settings.
ANSWERS = {
    "argument": ('<tool_call>{"name":"f","arguments":{"a":"', '\\"x', '"}}</tool_call>', {}),
    "arguments first": ('<tool_call>{"arguments":{"a":[', "[],", '1]},"name":"f"}</tool_call>', {}),
    "held value": (
        *("<function=f><parameter=data>[", '"a",', "1]</parameter></function>"),
        {"family": "qwen-xml"},
    ),
    "not a call after all": ('{"arguments":[', '"<",', "1]}", {"family": "llama3"}),
    "python": ("[f(data=[", "'a',", "1])]", {"family": "llama4"}),
    "python in a tag": (
        *("<function=f><parameter=data>[", "'a',", "1]</parameter></function>"),
        {"family": "qwen-xml"},
    ),
    "fenced call": ('```json\n{"name":"f","arguments":{"a":"', '\\"x', '"}}\n```', {}),
    "calls in code": ("a\n```\n", "<tool_call>", "\n```", {}),
    "thought": ("<think>", "a<\n", "</think>b", {}),
    "unclosed thought": ("<think>", "a<", "", {"constraint": "text"}),
    "blanks": ("<think></think>", " \n", "a", {}),
    "stops": ("", "aaa", "b", {"stops": OVERLAPPING}),
    "empty tokens": ("a", "", "é", {}),
    "empty tokens in a thought": ("<think>", "", "é</think>a", {}),
    "markers": ("a", TURN, "b", {}),
    "brackets": ("a", "<", "b", {}),
}


class Lines:
    def __init__(self):
        self.total = self.longest = 0

    @contextmanager
    def turn(self):
        before, tracer = self.total, sys.gettrace()
        sys.settrace(self._count)
        try:
            yield
        finally:
            sys.settrace(tracer)
            self.longest = max(self.longest, self.total - before)

    def _count(self, frame, event, argument):
        self.total += 1
        return self._count


def clean(steps, lines=None, family="hermes", constraint=None, stops=()):
    """The answer's parts and tokens, read in turns as a choice is."""
    markers = Markers(stripped=[TURN], parsed=FAMILIES[family].markers)
    splitter = Splitter(Parser(FAMILIES[family], TOOLS, "", constraint), parallel=True)
    cleaner, transcript = Cleaner(markers, stops, None, True, splitter), Transcript()
    deltas, lines = [], lines or Lines()
    for step in steps:
        more = first = True
        while more or cleaner.behind:
            with lines.turn():
                if first:
                    transcript.add(step)
                    parts = cleaner.feed(step)
                else:
                    parts = cleaner.resume() if cleaner.behind else ()
                tokens, more = cleaner.take_tokens(most=256)
            deltas.append(Delta(0, parts, tokens))
            first = False
    assert cleaner.cause == "eos" and not cleaner.problem
    return fold(deltas)[0]


def steps_of(pieces, delivery):
    if delivery == "streamed":
        return [*[Step([Token(piece)]) for piece in pieces], Step([], "eos")]
    if delivery == "one token":  # as an engine sends an answer without logprobs
        return [Step([Token("".join(pieces), span=len(pieces))], "eos")]
    return [Step([Token(piece) for piece in pieces], "eos")]


@pytest.mark.parametrize("name", ANSWERS)
def test_work_is_linear_and_comes_in_short_turns(name):
    start, repeated, end, settings = ANSWERS[name]
    parts = []
    for delivery in ("streamed", "whole", "one token"):
        short, long = Lines(), Lines()
        for lines, count in ((short, SHORT), (long, SHORT * TIMES)):
            pieces = [one for one in (start,) if one] + [repeated] * count + [end]
            answer = clean(steps_of(pieces, delivery), lines, **settings)
        assert long.total < short.total * TIMES * 1.2, delivery
        assert long.longest < LONGEST_TURN, delivery
        assert sum(token.span for token in answer.tokens) == len(pieces)
        assert "".join(token.visible_text for token in answer.tokens) == answer.text
        parts.append(answer.parts)
    assert parts[0] == parts[1] == parts[2]


def test_a_long_argument_arrives_whole():
    text = 'a "line"\n' * 3000
    call = json.dumps({"name": "f", "arguments": {"a": text}})
    (part,) = clean(steps_of([f"<tool_call>{call}</tool_call>"], "one token")).parts
    assert json.loads(part.arguments) == {"a": text}


def test_a_stop_is_found_among_thousands_of_markers():
    specials = {id: f"<|reserved_{id}|>" for id in range(5000)} | {5000: "[A]", 5001: "\x00x"}
    markers, lines = Markers(stripped=specials.values(), specials=specials), Lines()
    with lines.turn():
        inside = markers.inside("[<|reserved_7|>]<[A]><|reserved_x|>\x00x")
    assert inside == {"<|reserved_7|>", "[A]", "\x00x"}
    cleaner = Cleaner(markers, (), None, False)
    with lines.turn():
        parts = cleaner.feed(Step([Token("a<b><|reserved_4999|>c")], "eos"))
    assert (parts, lines.longest < 1000) == ([Text("a<b>c")], True)


def test_compacting_copies_no_full_delta_again():
    deltas = [Delta(at % 2, [Text(str(at))], [Token(str(at))]) for at in range(5000)]
    once = compact(deltas)
    twice = compact([*once, Delta(0, [Text("!")])])
    assert 2 < len(once) < 20
    assert all(one is other for one, other in zip(once[:-2], twice, strict=False))
    assert fold(once) == fold(deltas)
