"""Another key's chats, streams and probes, and how they fared."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from time import perf_counter

from benchmarks.answers import read_answer
from benchmarks.client import Client, Reply, Watcher, fetch
from benchmarks.load import Question, question

_STREAMS, _GAP_MS = 4, 20


@dataclass
class Experience:
    requests: int = 0
    failures: list[str] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)  # between tokens; all in seconds
    chats: list[float] = field(default_factory=list)
    probes: list[float] = field(default_factory=list)


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]


@asynccontextmanager
async def bystander(port: int) -> AsyncIterator[Experience]:
    seen, over = Experience(), False

    async def ask(client: Client, asked: Question, watch: Watcher | None = None) -> Reply:
        reply = await client.send(asked.path, asked.body, watch)
        seen.requests += 1
        # An answer that moves to another replica starts its script again, so only its end is sure.
        answer = read_answer(reply)
        moved = answer.texts.get(0, "").count("#") > 1
        if answer != asked.expected and not (moved and answer.finishes == {0: "length"}):
            seen.failures.append(f"HTTP {reply.status}, {answer}"[:300])
        return reply

    async def stream(client: Client) -> None:
        arrivals: list[float] = []
        await ask(client, question(gap_ms=_GAP_MS), lambda _: arrivals.append(perf_counter()))
        seen.gaps += [later - earlier for earlier, later in pairwise(arrivals)]

    async def chat(client: Client) -> None:
        seen.chats.append((await ask(client, question())).seconds)
        await asyncio.sleep(0.05)

    async def probe(client: Client) -> None:
        started = perf_counter()
        if (await fetch(port, "/healthz")).status != 200:  # on a new connection, as the kubelet's
            seen.failures.append("a probe failed")
        seen.probes.append(perf_counter() - started)
        await asyncio.sleep(0.05)

    async def repeat(act: Callable[[Client], Awaitable[None]]) -> None:
        with Client(port) as client:
            await act(client)
            while not over:
                await act(client)

    running = asyncio.gather(*map(repeat, [chat, probe, *[stream] * _STREAMS]))
    try:
        yield seen
    finally:
        over = True
        await running
