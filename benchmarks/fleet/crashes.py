"""A prompt that crashes the engine, sent again and again beside ordinary requests.

Run as a module, this is the replica that such a prompt crashes.
"""

import asyncio
import os
from collections import Counter
from dataclasses import replace
from typing import Any

from benchmarks.answers import read_answer
from benchmarks.client import Client, Reply
from benchmarks.fleet.faults import CORRECT, FAILED, GRAMMAR_BROKEN, SILENTLY_CUT, WRONG, judge
from benchmarks.fleet.findings import Findings
from benchmarks.fleet.replica import Replica
from benchmarks.fleet.script import Case, ordinary_case
from benchmarks.lab import PATIENCE, Lab, Process

SETTINGS = {"cache": "off", "health_interval": 0.5}

_POISON = " POISON"
_REPLICAS = 6
_TRIES = 10
_CALLERS = 48
_GAP_MS = 20


class CrashingReplica(Replica):
    def generate(self, path: bytes, request: Any) -> None:
        if _POISON in request["inputs"]:
            os._exit(1)
        super().generate(path, request)


class _Bystanders:
    def __init__(self, client: Client) -> None:
        self.outcomes: Counter[str] = Counter()
        self.examples: list[str] = []
        self.slowest = 0.0
        self.over = False
        self._client = client
        self._sent = 0

    async def call(self) -> None:
        while not self.over:
            self._sent += 1
            case = ordinary_case(self._sent, _GAP_MS)
            # No gateway can move a stream under a grammar. The run of faults counts those.
            case = replace(case, stream=case.stream and not case.constrained)
            asked = case.question()
            async with asyncio.timeout(PATIENCE):
                reply = await self._client.send(asked.path, asked.body)
            answer = read_answer(reply)
            outcome = judge(case, answer, asked.expected)
            self.outcomes[FAILED if outcome == GRAMMAR_BROKEN else outcome] += 1
            self.slowest = max(self.slowest, reply.seconds)
            if outcome != CORRECT:
                self.examples.append(f"{case}: expected {asked.expected}, got {answer}")


async def _attack(client: Client, case: Case, at_once: bool) -> list[Reply]:
    asked = case.question(_POISON)
    async with asyncio.timeout(PATIENCE):
        if at_once:
            return await asyncio.gather(
                *(client.send(asked.path, asked.body) for _ in range(_TRIES))
            )
        return [await client.send(asked.path, asked.body) for _ in range(_TRIES)]


async def _revive(gateway: Process, replicas: list[Process]) -> int:
    dead = [replica for replica in replicas if replica.status is not None]
    for replica in dead:
        replica.kill()
        replica.start()
    for replica in dead:
        await replica.listening()
    await gateway.finds(len(replicas))
    return len(dead)


async def crashes(lab: Lab, quick: bool) -> Findings:
    """A prompt that crashes the engine"""
    replicas = [lab.module("fleet.crashes") for _ in range(_REPLICAS)]
    for replica in replicas:
        await replica.listening()
    gateway = lab.gateway(backends=[one.url for one in replicas], **SETTINGS)
    await gateway.finds(_REPLICAS)
    attacks = {
        "in turn": (Case(1), False),
        "in turn, with n: 16": (Case(2, n=16), False),
        "at once, streamed": (Case(3, stream=True), True),
    }
    found = Findings(dict(SETTINGS))
    with Client(gateway.port) as client:
        others = _Bystanders(client)
        callers = [asyncio.create_task(others.call()) for _ in range(_CALLERS)]
        while others.outcomes.total() < 2 * _CALLERS and not any(one.done() for one in callers):
            await asyncio.sleep(0.1)
        others.slowest = 0  # the first requests load what is loaded late
        for name, (case, at_once) in list(attacks.items())[: 1 if quick else None]:
            await asyncio.sleep(1)
            replies = await _attack(client, case, at_once)
            refused = sum(one.status == 503 and b"retry-after" in one.headers for one in replies)
            found.at_least(f"Tries refused with a 503, {name}", refused, _TRIES)
            found.at_most(f"Replicas killed, {name}", await _revive(gateway, replicas), 2)
        others.over = True
        await asyncio.gather(*callers)
    found.at_least(f"{CORRECT} beside it", others.outcomes[CORRECT], _CALLERS)
    for outcome in (WRONG, SILENTLY_CUT, FAILED):
        found.at_most(outcome, others.outcomes[outcome], 0)
    moved = await gateway.metric("gateway_retries_total", kind="failover")
    found.at_least("Answers continued midway", moved)
    found.figures["Seconds per request, most"] = others.slowest
    found.problems += others.examples[:5]
    return found


if __name__ == "__main__":
    CrashingReplica.main()
