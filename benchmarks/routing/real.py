"""The direction, on two real llama.cpp servers: `python -m benchmarks.routing.real`."""

import asyncio
from collections.abc import Iterator
from random import Random
from statistics import mean, median
from time import perf_counter

import orjson

from benchmarks import peers
from benchmarks.client import CHAT, KEY, Client, Failure
from benchmarks.fleet.engines import start_engine
from benchmarks.lab import Process, open_lab, run
from benchmarks.routing.workloads import Writer
from benchmarks.tables import print_table
from benchmarks.tgi import MODEL
from gateway.core.request import Json

_SYSTEMS, _QUESTIONS, _CALLERS = 6, 4, 2
_SYSTEM_TOKENS = 500


def _chats() -> list[list[Json]]:
    writer = Writer(0)
    systems = [writer.message("system", _SYSTEM_TOKENS, _SYSTEM_TOKENS) for _ in range(_SYSTEMS)]
    chats = [[system, writer.message("user", 10, 30)] for system in systems * _QUESTIONS]
    Random(0).shuffle(chats)
    return chats


async def _ask(client: Client, messages: list[Json]) -> tuple[float, int, int]:
    """Seconds for an answer of one token, the prompt's tokens, and those that were cached."""
    body = {"model": MODEL, "messages": messages, "max_tokens": 1, "temperature": 0}
    reply = await client.send(CHAT, orjson.dumps(body))
    if reply.status != 200:
        raise Failure(f"HTTP {reply.status}: {bytes(reply.body[:300])!r}")
    usage = orjson.loads(reply.body)["usage"]
    return reply.seconds, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


async def _figures(router: Process) -> list[str]:
    async def call(chats: Iterator[list[Json]]) -> list[tuple[float, int, int]]:
        with Client(router.port) as client:
            return [await _ask(client, messages) for messages in chats]

    chats, started = iter(_chats()), perf_counter()
    results = await asyncio.gather(*(call(chats) for _ in range(_CALLERS)))
    seconds, prompts, cached = zip(*(one for some in results for one in some), strict=True)
    hits = 100 * sum(cached) / sum(prompts)
    waits = [f"{1000 * average(seconds):,.0f}" for average in (median, mean)]
    return [*waits, f"{perf_counter() - started:.1f}", f"{hits:.0f}"]


async def _measure(name: str) -> list[str]:
    with open_lab() as lab:
        servers = [start_engine(lab, 1024) for _ in range(2)]
        for server in servers:
            await server.serving("/health")
        if name == "gateway":
            settings = {"backend_token": KEY, "tokenizer": MODEL, "on_empty": "allow"}
            gateway = lab.gateway(backends=[server.url for server in servers], **settings)
            return [name, *await _figures(await gateway.finds(len(servers)))]
        nginx = peers.nginx(lab, *servers, method="least_conn;" * (name == "nginx-least"))
        return [name, *await _figures(await nginx.serving("/health"))]


if __name__ == "__main__":
    peers.install("nginx")
    rows = [run(_measure(name)) for name in ("gateway", "nginx-rr", "nginx-least")]
    head = ["", "Median wait, ms", "Mean wait, ms", "All requests, s", "Hits, %"]
    print_table("Two real llama.cpp servers", head, rows)
