"""Keys compete for 4 places and answers of one second, behind one gateway and behind two."""

import asyncio
import random
from collections import Counter
from collections.abc import Sequence
from time import perf_counter
from typing import Any, ClassVar

import orjson

from benchmarks import fast_backend
from benchmarks.answers import expect
from benchmarks.client import Client, Reply, fetch
from benchmarks.fleet.findings import Findings
from benchmarks.lab import Lab, Process
from benchmarks.load import question

PLACES = 4
_MARGIN = 1.1  # of an answer's time, for the machine


class Slots(fast_backend.FastBackend):
    """Like llama.cpp, it runs so many calls at once, and has the others wait in order.

    GET /busy gives the seconds for which its slots have been in use.
    """

    _slots: ClassVar[asyncio.Semaphore] = asyncio.Semaphore(PLACES)
    _running: ClassVar[dict["Slots", float]] = {}
    _busy: ClassVar[float] = 0

    def generate(self, path: bytes, request: Any) -> None:
        self._task = asyncio.create_task(self._in_a_slot(path, request))

    async def _in_a_slot(self, path: bytes, request: Any) -> None:
        async with self._slots:
            self._running[self] = perf_counter()
            await asyncio.sleep(request["parameters"]["max_new_tokens"] / fast_backend.LONGEST)
            Slots._busy += perf_counter() - self._running.pop(self)
        super().generate(path, request)

    def other_route(self, path: bytes) -> None:
        if path != b"/busy":
            return super().other_route(path)
        running = sum(perf_counter() - since for since in self._running.values())
        return self.reply(orjson.dumps(self._busy + running))


class _Contest:
    """Callers that each send one request after another, to a gateway picked at random."""

    def __init__(self, gateways: Sequence[Process], tokens: int) -> None:
        self.answer_seconds = tokens / fast_backend.LONGEST
        self.replies: dict[str, list[Reply]] = {}
        self._gateways, self._tokens = gateways, tokens
        self._chance = random.Random(0)

    async def _call(self, key: str, pause: float) -> None:
        while True:
            await asyncio.sleep(self._chance.uniform(0, pause))
            asked = question(tokens=self._tokens)
            with Client(self._chance.choice(self._gateways).port, key) as client:
                reply = await client.send(asked.path, asked.body)
            expect(reply, asked.expected)  # so a 429 fails the run
            self.replies.setdefault(key, []).append(reply)

    async def run(self, backend: Process, answers: int, **callers: int) -> float:
        """The share of the time for which the backend's slots were busy."""
        pause = {key: self.answer_seconds if count == 1 else 0.01 for key, count in callers.items()}
        keys = Counter(callers).elements()
        running = [asyncio.create_task(self._call(key, pause[key])) for key in keys]
        await asyncio.sleep(2 * self.answer_seconds)
        self.replies.clear()
        before, started = await _busy(backend), perf_counter()
        await asyncio.sleep(answers * self.answer_seconds)
        share = (await _busy(backend) - before) / (perf_counter() - started) / PLACES
        for task in running:
            if not task.cancel():
                task.result()
        await asyncio.sleep(3 * self.answer_seconds)  # the backend finishes what it has
        return share


async def _busy(backend: Process) -> float:
    return float((await fetch(backend.port, "/busy")).body)


async def fairness(lab: Lab, quick: bool) -> Findings:
    """Fair shares of 4 places"""
    found, backend = Findings({"replica_concurrency": PLACES}), lab.module("fleet.fairness")
    keys = [{"name": name, "key": name} for name in ("batch", "equal", "few", "many")]
    keys.append({"name": "urgent", "key": "urgent", "priority": 1})
    tokens, answers = (8, 20) if quick else (fast_backend.LONGEST, 30)
    # Places are counted per process, so two gateways each take all of them, or are given half.
    for label, count, places in (
        ("One gateway", 1, PLACES),
        ("Two, with 2 places each", 2, PLACES // 2),
        ("Two, with 4 places each", 2, PLACES),
    )[: 1 if quick else None]:
        settings = {"backends": backend.url, "keys": keys, "replica_concurrency": places}
        gateways = [await lab.gateway(**settings).finds(1) for _ in range(count)]
        contest, row = _Contest(gateways, tokens), found.inputs.setdefault(label, {})
        busy = []
        for key, name in (("urgent", "higher"), ("equal", "equal")):
            busy.append(await contest.run(backend, answers, batch=64, **{key: 1}))
            slowest = max(reply.seconds for reply in contest.replies[key]) / contest.answer_seconds
            row[f"Longest wait at {name} priority, in answers"] = slowest - 1
        busy.append(await contest.run(backend, answers, few=8, many=80))
        served = [len(contest.replies[key]) for key in ("few", "many")]
        row["Tokens of one key above the other's, %"] = 100 * (max(served) / min(served) - 1)
        row["Places busy, %"] = 100 * min(busy)
        for gateway in gateways:
            gateway.kill()
    alone = found.inputs["One gateway"]
    uneven = "Tokens of one key above the other's, %"
    found.at_most(uneven, alone[uneven], 20)
    if not quick:
        found.at_least("Places busy, %", alone["Places busy, %"], 95)
        waits = [value for figure, value in alone.items() if figure.startswith("Longest")]
        found.at_most("Longest wait of the interactive key, in answers", max(waits), _MARGIN)
    return found


if __name__ == "__main__":
    Slots.main()
