"""Many streams at once, and then many requests that end in every way. Nothing may stay behind."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic

import psutil

from benchmarks.answers import Answer, expect, read_answer
from benchmarks.client import CHAT, Client, Failure, fetch
from benchmarks.fleet.findings import Findings
from benchmarks.fleet.script import Case, Quirk, ordinary_case
from benchmarks.lab import MIB, PATIENCE, Lab, Process
from benchmarks.load import hold_streams, prose

# The cache is small, so that it is full before memory is first read.
SETTINGS = {"cache_memory_bytes": MIB // 8, "max_body_bytes": 2**16, "upload_timeout": 5}
MODELS = {
    "main": {},
    "impatient": {"total_timeout": 0.05},
    "narrow": {"max_in_flight": 1, "max_queue": 1, "queue_timeout": 0.02},
}

_CALLERS = 64
_GROWTH_MIB = 8
_QUIRK_ERRORS: dict[Quirk, str] = {
    "cut": "backend_error",
    "error": "backend_error",
    "nan": "nan_output",
    "empty": "empty_output",
    "prose": "format_violation",
    "hang": "backend_timeout",
}
_BAD_BODIES = {
    "invalid_request": b'{"messages": [',
    "request_too_large": b" " * (2**16 + 1),
    "model_not_found": Case(0, model="absent").question().body,
}
_DEPARTURES = ("left during the upload", "left before the answer", "left in mid-stream")
_ENDINGS = (*["answered"] * 6, "repeated", "crowded", *_QUIRK_ERRORS, *_BAD_BODIES, *_DEPARTURES)
_STALLED_UPLOADS = 20


async def _end(client: Client, number: int) -> str:
    """Send one request, check how it ends, and name that."""
    ending = _ENDINGS[number % len(_ENDINGS)]
    if ending in _DEPARTURES:
        return await _leave(client, number, ending)
    if ending in _BAD_BODIES:
        expect(await client.send(CHAT, _BAD_BODIES[ending]), Answer(error=ending))
        return ending
    for quirk, code in _QUIRK_ERRORS.items():
        if ending == quirk:
            return await _fail(client, number, quirk, code)
    case = ordinary_case(number - number % 1000 if ending == "repeated" else number, 0)
    if ending == "crowded":
        case = replace(case, model="narrow", gap_ms=2)
    asked = case.question()
    reply = await client.send(asked.path, asked.body)
    if ending == "crowded" and reply.status == 429:
        return "overloaded"
    expect(reply, asked.expected)
    return "answered from the cache" if reply.headers[b"x-cache"] == b"hit" else "answered"


async def _fail(client: Client, number: int, quirk: Quirk, code: str) -> str:
    model = "impatient" if quirk == "hang" else "main"
    stream = number // len(_ENDINGS) % 2 == 0
    asked = Case(number, 0, quirk, model, stream=stream, constrained=quirk == "prose").question()
    if (answer := read_answer(await client.send(asked.path, asked.body))).error != code:
        raise Failure(f"a replica's {quirk} should end in {code}, and gave {answer}")
    return code


async def _leave(client: Client, number: int, when: str) -> str:
    midway, begun = when == "left in mid-stream", asyncio.Event()
    asked = Case(number, quirk="hold" if midway else "hang", stream=midway).question()
    unsent = 100 if when == "left during the upload" else 0
    call = asyncio.create_task(client.send(asked.path, asked.body, lambda _: begun.set(), unsent))
    await (begun.wait() if midway else asyncio.sleep(0.03))
    if not call.cancel():
        raise Failure(f"a request ended before its client {when}: {read_answer(call.result())}")
    return when


async def _stall_upload(gateway: Process) -> str:
    with Client(gateway.port) as client:
        expect(await client.send(CHAT, b"{", unsent=100), Answer(error="request_timeout"))
    return "request_timeout"


async def _batch(gateway: Process, numbers: Iterator[int], endings: Counter[str]) -> None:
    async def call() -> None:
        for number in numbers:
            async with asyncio.timeout(PATIENCE):
                endings.update([await _end(client, number)])

    with Client(gateway.port) as client:
        await asyncio.gather(*(call() for _ in range(_CALLERS)))


async def _open_files(gateway: Process) -> int:
    """The least of several counts, because health checks come and go."""
    counts = []
    for _ in range(10):
        await asyncio.sleep(0.05)
        counts.append(psutil.Process(gateway.pid).num_fds())
    return min(counts)


async def _leftovers(gateway: Process, files: int) -> dict[str, float]:
    """Waits out the idle connections to the backend, which the gateway keeps for a while."""
    give_up = monotonic() + 60
    while True:
        left = {
            "Sockets and files left open": await _open_files(gateway) - files,
            "In-flight gauge at rest": abs(await gateway.metric("gateway_requests_in_flight")),
            "Queue gauge at rest": abs(await gateway.metric("gateway_requests_queued")),
        }
        if max(left.values()) <= 0 or monotonic() > give_up:
            return left


async def _at_once(lab: Lab, replica: Process, count: int, found: Findings) -> None:
    gateway = await lab.gateway(backends=replica.url).serving("/readyz")
    found.figures["Memory before the streams, MiB"] = gateway.memory()
    cases = [Case(number, 100, "hold", stream=True) for number in range(count)]
    await hold_streams(gateway, replica, [case.question(prose(1000)) for case in cases])
    found.figures["Streams open at once, all correct"] = count
    found.at_most("Peak memory with them, MiB", gateway.peak_memory(), 400)
    gateway.kill()


async def leaks(lab: Lab, quick: bool) -> Findings:
    """Memory and leaks (the streams run with default settings)"""
    found = Findings({**SETTINGS, "models": MODELS})
    replica = await lab.module("fleet.replica").serving("/health")
    gateway = await lab.gateway(backends=replica.url, **found.settings).finds(len(MODELS))
    files = await _open_files(gateway)
    warm_up, total = (1000, 2500) if quick else (10_000, 50_000)
    endings: Counter[str] = Counter()
    stalled = [asyncio.create_task(_stall_upload(gateway)) for _ in range(_STALLED_UPLOADS)]
    await _batch(gateway, iter(range(warm_up)), endings)
    warm = gateway.memory()
    await _batch(gateway, iter(range(warm_up, total)), endings)
    endings.update(await asyncio.gather(*stalled))
    await _at_once(lab, replica, 300 if quick else 2000, found)
    found.at_least("Requests", endings.total(), total)
    for ending in sorted({*endings, "overloaded", "answered from the cache"}):
        found.at_least(f"Ended: {ending}", endings[ending])
    for figure, left in (await _leftovers(gateway, files)).items():
        found.at_most(figure, left, 0)
    found.at_most("Backend calls left running", int((await fetch(replica.port, "/held")).body), 0)
    found.figures[f"Memory after {warm_up:,} requests, MiB"] = warm
    found.at_most("Growth from then until rest, MiB", gateway.memory() - warm, _GROWTH_MIB)
    return found
