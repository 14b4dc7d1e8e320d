"""The traffic. A seed fixes every text, size and pause, so all subjects get the same."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from random import Random

import orjson

from benchmarks import tgi
from gateway.core.request import Json

_ANSWER_TOKENS = (50, 150)
_SESSION_CHARACTERS = 100_000


@cache
def words() -> dict[str, int]:
    """Short words that are one token each, with their ids."""
    vocabulary = tgi.vocabulary()
    spelled = {vocabulary.decode([id]): id for id in range(vocabulary.size)}
    short = {word: id for word, id in spelled.items() if re.fullmatch(" [a-z]{2,4}", word)}
    return {word: id for word, id in short.items() if vocabulary.encode(word) == [id]}


@cache
def answer(tokens: int) -> list[str]:
    """What every replica writes."""
    return list(words())[:tokens]


def rendered(messages: Sequence[Json]) -> str:
    """As the model's template does it, for a chat that has a system prompt."""
    turns = [f"<|im_start|>{one['role']}\n{one['content']}<|im_end|>\n" for one in messages]
    return "".join([*turns, "<|im_start|>assistant\n"])


@dataclass
class Turn:
    pause: float  # seconds since the user's previous answer ended, or since the start
    messages: list[Json]
    answer_tokens: int
    ticket: int  # picks the gateway, as a load balancer that knows nothing would

    @cached_property
    def body(self) -> bytes:
        request = {"model": tgi.MODEL, "messages": self.messages, "stream": True}
        return orjson.dumps(request | {"max_tokens": self.answer_tokens})


User = list[Turn]


class Writer(Random):
    def message(self, role: str, least: int, most: int) -> Json:
        """Of so many tokens."""
        text = "".join(self.choices(answer(len(words())), k=self.randint(least, most)))
        return {"role": role, "content": text}

    def turn(self, pause: float, *messages: Json) -> Turn:
        return Turn(pause, list(messages), self.randint(*_ANSWER_TOKENS), self.getrandbits(16))

    def arrivals(self, rate: float, seconds: float) -> Iterator[float]:
        now = 0.0
        while (now := now + self.expovariate(rate)) < seconds:
            yield now


def shared(writer: Writer, seconds: float) -> list[User]:
    """Many long shared system prompts"""
    systems = [writer.message("system", 4000, 8000) for _ in range(64)]
    return [
        [writer.turn(at, writer.choice(systems), writer.message("user", 100, 1000))]
        for at in writer.arrivals(8, seconds)
    ]


def agents(writer: Writer, seconds: float) -> list[User]:
    """Agent sessions that grow to 100 KB"""
    systems = [writer.message("system", 2000, 4000) for _ in range(4)]
    users = []
    for _ in range(32):
        # Each begins in the middle of a session, so that all sizes are there from the start.
        turns = _session(writer, writer.choice(systems))
        del turns[: writer.randrange(len(turns))]
        turns[0].pause = writer.uniform(0, seconds / 8)
        while len(turns) < seconds / 2:  # no turn is quicker, on average
            turns += _session(writer, writer.choice(systems))
        users.append(turns)
    return users


def _session(writer: Writer, system: Json) -> User:
    turns, messages = [], [system, writer.message("user", 50, 500)]
    while sum(len(one["content"]) for one in messages) <= _SESSION_CHARACTERS:
        turns.append(turn := writer.turn(writer.uniform(0.2, 1), *messages))
        messages.append({"role": "assistant", "content": "".join(answer(turn.answer_tokens))})
        messages.append(writer.message("user", 200, 2000))  # a tool's output
    return turns


def hot(writer: Writer, seconds: float) -> list[User]:
    """One hot prefix"""
    system = writer.message("system", 6000, 6000)
    return [
        [writer.turn(at, system, writer.message("user", 200, 3000))]
        for at in writer.arrivals(16, seconds)
    ]


def unshared(writer: Writer, seconds: float) -> list[User]:
    """Nothing shared"""
    return [
        [writer.turn(at, writer.message("system", 100, 1000), writer.message("user", 200, 3000))]
        for at in writer.arrivals(14, seconds)
    ]


WORKLOADS: dict[str, Callable[[Writer, float], list[User]]] = {
    workload.__name__: workload for workload in (shared, agents, hot, unshared)
}
