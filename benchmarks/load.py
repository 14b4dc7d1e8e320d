"""Requests for the fast backend, and ways to send many of them. Every answer is checked."""

import asyncio
import itertools
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics
from time import perf_counter

import orjson

from benchmarks import fast_backend
from benchmarks.answers import Answer, expect
from benchmarks.client import CHAT, Client, Failure, Reply, fetch
from benchmarks.lab import Process
from benchmarks.tgi import MODEL

TOKENS = 64

_numbers = itertools.count(1)
_random = random.Random(0)


@dataclass(frozen=True, slots=True)
class Question:
    path: str
    body: bytes
    expected: Answer


@cache
def _manual() -> str:
    return " ".join(re.findall(r"[A-Za-z][a-z]*[,.]?", " ".join(topics.values())))


def prose(size: int) -> str:
    """Real English, from Python's manual: a tokenizer's cost depends on its text."""
    start = _random.randrange(len(_manual()))
    text = _manual()[start : start + size]
    while len(text) < size:
        text += _manual()[: size - len(text)]
    return text


def question(
    size: int = 1000, gap_ms: int | None = None, tokens: int = TOKENS, hold: bool = False
) -> Question:
    """A chat that nobody has asked before. With a gap between tokens, it is streamed."""
    number = next(_numbers)
    order = fast_backend.order(number, gap_ms or 0, hold)
    message = {"role": "user", "content": order + prose(size - len(order))}
    body = {"model": MODEL, "messages": [message], "max_tokens": tokens}
    if gap_ms is not None:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    text = fast_backend.answer_text(number, tokens)
    expected = Answer({0: text}, {0: "length"}, (fast_backend.PROMPT_TOKENS, tokens))
    return Question(CHAT, orjson.dumps(body), expected)


@dataclass(frozen=True, slots=True)
class Round:
    replies: list[Reply]
    seconds: float
    cpu: float

    @property
    def cpu_us(self) -> float:
        """Per request."""
        return self.cpu * 1e6 / len(self.replies)


async def closed_loop(
    server: Process, ask: Callable[[], Question], callers: int, seconds: float
) -> Round:
    """Each caller asks at least once, and again until the time is up."""
    exchanges: list[tuple[Question, Reply]] = []

    async def call(delay: float) -> None:
        await asyncio.sleep(delay)  # or the streams' tokens would all arrive together
        while True:
            asked = ask()
            exchanges.append((asked, await client.send(asked.path, asked.body)))
            if perf_counter() > started + seconds:
                return

    with Client(server.port) as client:
        before, started = server.cpu(), perf_counter()
        await asyncio.gather(*(call(place / 1000) for place in range(callers)))
        elapsed = perf_counter() - started
        cpu = await settled_cpu(server) - before
    for asked, reply in exchanges:
        expect(reply, asked.expected)
    return Round([reply for _, reply in exchanges], elapsed, cpu)


async def settled_cpu(server: Process) -> float:
    """Work that a server puts off until after its reply, such as logging, counts too."""
    earlier, now = -1.0, server.cpu()
    while now - earlier > 0.005:
        await asyncio.sleep(0.06)
        earlier, now = now, server.cpu()
    return now


async def hold_streams(server: Process, backend: Process, questions: Sequence[Question]) -> float:
    """The server's MiB when every stream is open at once, one token short of its end."""

    async def all_held() -> bool:
        for stream in streams:
            if stream.done():
                raise Failure(f"a stream ended early: {bytes(stream.result().body[-300:])!r}")
        await asyncio.sleep(0.1)
        return int((await fetch(backend.port, "/held")).body) == len(streams)

    with Client(server.port) as client:
        streams = []
        for asked in questions:
            streams.append(asyncio.create_task(client.send(asked.path, asked.body)))
            await asyncio.sleep(0.001)
        await server.until(all_held, f"{len(streams)} open streams")
        await settled_cpu(server)
        memory = server.memory()
        await fetch(backend.port, "/release")
        for asked, stream in zip(questions, streams, strict=True):
            expect(await stream, asked.expected)
    return memory
