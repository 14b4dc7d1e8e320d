"""Requests for the fast backend, and ways to send many of them. Every answer is checked."""

import asyncio
import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any

import orjson

from benchmarks import fast_backend
from benchmarks.answers import Answer, expect
from benchmarks.client import CHAT, Client, Failure, Reply, fetch
from benchmarks.lab import Process
from benchmarks.tgi import MODEL
from gateway.core.request import Json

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
    return " ".join(topics.values())


@cache
def _words() -> str:
    return " ".join(re.findall(r"[A-Za-z][a-z]*[,.]?", _manual()))


def prose(size: int) -> str:
    """Real English, from Python's manual: a tokenizer's cost depends on its text."""
    return _some_of(_words(), size)


def passage(size: int) -> str:
    """The manual as it is written, with its code, tables, line breaks and curly quotes."""
    return _some_of(_manual(), size)


def _some_of(source: str, size: int) -> str:
    start = _random.randrange(len(source))
    text = source[start : start + size]
    while len(text) < size:
        text += source[: size - len(text)]
    return text


def new_order(gap_ms: int = 0, hold: bool = False) -> tuple[int, str]:
    """A number that no chat has had, and the words with which its first message must begin."""
    number = next(_numbers)
    return number, fast_backend.order(number, gap_ms, hold)


def chat(number: int, messages: list[Json], /, **fields: Any) -> Question:
    body = {"model": MODEL, "messages": messages, "max_tokens": TOKENS} | fields
    tokens = fields.get("max_tokens", TOKENS)
    text = fast_backend.answer_text(number, tokens)
    expected = Answer({0: text}, {0: "length"}, (fast_backend.PROMPT_TOKENS, tokens))
    return Question(CHAT, orjson.dumps(body), expected)


def question(
    size: int = 1000, gap_ms: int | None = None, tokens: int = TOKENS, hold: bool = False
) -> Question:
    """A chat that nobody has asked before. With a gap between tokens, it is streamed."""
    number, order = new_order(gap_ms or 0, hold)
    message = {"role": "user", "content": order + prose(size - len(order))}
    streamed = {} if gap_ms is None else {"stream": True, "stream_options": {"include_usage": True}}
    return chat(number, [message], max_tokens=tokens, **streamed)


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
    end = perf_counter() + seconds

    def questions() -> Iterator[Question]:
        yield ask()
        while perf_counter() <= end:
            yield ask()

    return await side_by_side(server, [questions() for _ in range(callers)])


async def side_by_side(server: Process, callers: Sequence[Iterable[Question]]) -> Round:
    """Each caller asks its questions one after another."""
    exchanges: list[tuple[Question, Reply]] = []

    async def call(questions: Iterable[Question], delay: float) -> None:
        await asyncio.sleep(delay)  # or the streams' tokens would all arrive together
        for asked in questions:
            exchanges.append((asked, await client.send(asked.path, asked.body)))

    with Client(server.port) as client:
        before, started = server.cpu(), perf_counter()
        await asyncio.gather(*(call(one, place / 1000) for place, one in enumerate(callers)))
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
