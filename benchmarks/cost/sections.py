"""The measurements. Subjects take turns within each round, so drift falls on all alike."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from statistics import quantiles
from time import perf_counter

from benchmarks.answers import expect
from benchmarks.client import Client, Failure, fetch
from benchmarks.cost.agents import agent_session, chat_session
from benchmarks.cost.embeddings import Load, cpu_ms
from benchmarks.cost.subjects import EMBEDDERS, SUBJECTS
from benchmarks.lab import Lab, Process
from benchmarks.load import TOKENS, Question, closed_loop, hold_streams, question, side_by_side

# A row's name, and a value for some of its figures. Each round gives another sample.
Samples = AsyncIterator[tuple[str, dict[str, float]]]

REQUEST_CPU = "CPU per request, µs"
TOKEN_CPU = "CPU per token, µs"
HIT_CPU = "CPU per hit, µs"
AGENT_CPU = "Agent session to 100 KB, ms"
CHAT_CPU = "Chat to 100 KB, ms"
ADDED_LATENCY = "Added latency p50, ms"
LOADED_MEMORY = "Memory under load, MiB"
HELD_MEMORY = "Memory with 2,000 streams, MiB"

EMBEDDING_LOADS = {
    "1 input, ms": Load(1),
    "256 inputs, ms": Load(256),
    "256 inputs as floats, ms": Load(256, "float"),
}
_CALLERS = 32
_SIZES = {"1 KB": 10**3, "10 KB": 10**4, "100 KB": 10**5, "1 MB": 10**6}


@dataclass
class Bench:
    lab: Lab
    backend: Process
    rounds: int
    scale: float  # of each round's length
    subjects: dict[str, Process] = field(default_factory=dict)

    def turns(self, servers: Mapping[str, Process]) -> Iterator[tuple[str, Process]]:
        """Every server once per round, with another going first each time."""
        entries = list(servers.items())
        for round in range(self.rounds):
            first = round % len(entries)
            yield from entries[first:] + entries[:first]

    async def warmed(self, server: Process) -> Process:
        await first_answer(server)
        await closed_loop(server, question, _CALLERS, self.scale)
        await closed_loop(server, partial(question, gap_ms=1, tokens=4), _CALLERS, 0)
        return server


async def first_answer(server: Process) -> None:
    async def answers() -> bool:
        asked = question()
        reply = await fetch(server.port, asked.path, asked.body)
        if reply.status == 200:
            expect(reply, asked.expected)
        return reply.status == 200

    await server.until(answers, "a first answer")


async def requests(bench: Bench) -> Samples:
    """Whole answers: 32 callers, unique 1 KB prompts, 64 tokens"""
    for name, server in bench.turns(bench.subjects):
        round = await closed_loop(server, question, _CALLERS, 1.5 * bench.scale)
        per_core = {"Requests per second per core": 1e6 / round.cpu_us}
        yield name, {REQUEST_CPU: round.cpu_us, **per_core, LOADED_MEMORY: server.memory()}


async def streams(bench: Bench) -> Samples:
    """Streams: 100 at 50 tokens a second, 64 tokens each, their requests' cost included"""
    for name, server in bench.turns(bench.subjects):
        round = await closed_loop(server, partial(question, gap_ms=20), 100, 2 * bench.scale)
        rate = len(round.replies) * TOKENS / round.seconds
        yield name, {TOKEN_CPU: round.cpu_us / TOKENS, "Tokens delivered per second": rate}


async def latency(bench: Bench) -> Samples:
    """One request at a time, less the same percentile of the backend asked directly"""
    for name, server in bench.turns(bench.subjects):
        figures: dict[str, float] = {}
        for label, streamed in (("Added latency", False), ("Added time to first token", True)):
            pairs: list[tuple[float, float]] = []
            end = perf_counter() + 1.2 * bench.scale
            with Client(server.port) as proxied, Client(bench.backend.port) as direct:
                while len(pairs) < 10 or perf_counter() < end:
                    through = await _wait_ms(proxied, streamed)
                    pairs.append((through, await _wait_ms(direct, streamed)))
            ours, bare = (
                quantiles(waits, n=100, method="inclusive") for waits in zip(*pairs, strict=True)
            )
            figures |= {f"{label} p{p}, ms": ours[p - 1] - bare[p - 1] for p in (50, 99)}
        yield name, figures


async def _wait_ms(client: Client, streamed: bool) -> float:
    """Until the whole answer, or a stream's first token."""
    await asyncio.sleep(0.001)
    asked = question(gap_ms=2, tokens=2) if streamed else question()
    firsts = []

    def watch(data: bytes) -> None:
        if b'"#' in data:
            firsts.append(perf_counter())

    reply = await client.send(asked.path, asked.body, watch)
    expect(reply, asked.expected)
    return 1000 * (firsts[0] - reply.started if streamed else reply.seconds)


async def cache(bench: Bench) -> Samples:
    """The gateway's cache hits: 32 callers, 256 prompts; Redis's own CPU is left out"""
    redis = bench.lab.redis()
    shared = bench.lab.gateway(backends=bench.backend.url, redis=f"127.0.0.1:{redis.port}")
    servers = {"memory": bench.subjects["gateway"], "Redis": await bench.warmed(shared)}
    await shared.until(partial(shared.metric, "gateway_redis_up"), "Redis")
    known = [question() for _ in range(256)]
    for server in servers.values():
        await server.until(partial(_all_cached, server, known), "the cache to fill")
    for name, server in bench.turns(servers):
        round = await closed_loop(server, itertools.cycle(known).__next__, _CALLERS, bench.scale)
        hits = sum(reply.headers[b"x-cache"] == b"hit" for reply in round.replies)
        if hits < len(round.replies):
            raise Failure(f"only {hits} of {len(round.replies)} requests were hits from {name}")
        yield name, {HIT_CPU: round.cpu_us, "Hits per second per core": 1e6 / round.cpu_us}
    shared.kill()
    redis.kill()


async def _all_cached(server: Process, known: list[Question]) -> bool:
    with Client(server.port) as client:
        replies = [await client.send(asked.path, asked.body) for asked in known]
    return all(reply.headers[b"x-cache"] == b"hit" for reply in replies)


async def prompts(bench: Bench) -> Samples:
    """CPU per request by size of prompt: 4 callers; only the gateway templates and tokenizes"""
    for name, server in bench.turns(bench.subjects):
        for label, size in _SIZES.items():
            round = await closed_loop(server, partial(question, size), 4, 0.25 * bench.scale)
            yield name, {f"{label}, ms": round.cpu_us / 1000}


async def agents(bench: Bench) -> Samples:
    """CPU per request of an agent's size: 4 callers; sessions grow by 2 KB a turn"""
    loads: dict[str, tuple[Callable[[], list[Question]], int]] = {
        AGENT_CPU: (partial(agent_session, 10**5), 2),
        CHAT_CPU: (partial(chat_session, 10**5), 2),
        "New 50 KB with 20 tools, ms": (lambda: agent_session(50_000)[-1:], 30),
    }
    for server in bench.subjects.values():  # the gateway learns its template's habits once
        await side_by_side(server, [agent_session(10**5)[::10]])
    for name, server in bench.turns(bench.subjects):
        for figure, (session, count) in loads.items():
            each = range(ceil(count * bench.scale))
            callers = [[asked for _ in each for asked in session()] for _ in range(4)]
            yield name, {figure: (await side_by_side(server, callers)).cpu_us / 1000}


async def embeddings(bench: Bench) -> Samples:
    """CPU per embedding request: one caller, new texts, vectors of 1,024 dimensions"""
    backend = await bench.lab.module("vector_backend").serving("/health")
    servers = {
        name: start(bench.lab, backend)
        for name, start in EMBEDDERS.items()
        if name in bench.subjects
    }
    for name, server in servers.items():
        await server.serving("/readyz" if name == "gateway" else "/health/liveliness")
        await cpu_ms(server, Load(1), bench.scale)
    for name, server in bench.turns(servers):
        for figure, load in EMBEDDING_LOADS.items():
            yield name, {figure: await cpu_ms(server, load, 0.5 * bench.scale)}
    for process in (backend, *servers.values()):
        process.kill()


async def workers(bench: Bench) -> Samples:
    """The gateway's workers: 32 callers, who share the machine's cores with them"""
    servers = {
        name: await bench.warmed(bench.lab.gateway(backends=bench.backend.url, workers=count))
        for name, count in (("1 worker", 1), ("2 workers", 2))
    }
    await asyncio.sleep(2)  # the first answer proves only one worker ready
    for name, server in bench.turns(servers):
        round = await closed_loop(server, question, _CALLERS, 1.5 * bench.scale)
        rate = len(round.replies) / round.seconds
        yield name, {"Requests per second": rate, "CPU per answer, µs": round.cpu_us}
        yield name, {"Memory of all processes, MiB": server.memory()}
    for server in servers.values():
        server.kill()


async def footprint(bench: Bench) -> Samples:
    """A fresh process: up to three starts, then once with its streams all open, 7 tokens in"""
    starts, count = min(3, bench.rounds), int(2000 * bench.scale)
    for round, name in itertools.product(range(starts), bench.subjects):
        started = perf_counter()
        server = SUBJECTS[name](bench.lab, bench.backend)
        await first_answer(server)
        yield name, {"Start to first answer, s": perf_counter() - started}
        yield name, {"Memory idle, MiB": server.memory()}
        if round == starts - 1:
            held = [question(gap_ms=20, tokens=8, hold=True) for _ in range(count)]
            memory = await hold_streams(server, bench.backend, held)
            yield name, {f"Memory with {count:,} streams, MiB": memory}
        server.kill()


SECTIONS: dict[str, Callable[[Bench], Samples]] = {
    section.__name__: section
    for section in (
        *(requests, streams, latency, cache, prompts),
        *(agents, embeddings, workers, footprint),
    )
}
GATEWAY_ONLY = ("cache", "embeddings", "workers")
