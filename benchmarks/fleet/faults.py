"""Two gateways, three replicas and Redis, each killed, frozen or restarted under load."""

import asyncio
import random
import signal
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from benchmarks.answers import CUT, Answer, read_answer
from benchmarks.client import Failure
from benchmarks.fleet.balancer import Balancer
from benchmarks.fleet.findings import Findings
from benchmarks.fleet.script import Case, ordinary_case
from benchmarks.lab import PATIENCE, Lab, Process

SETTINGS = {"drain_delay": 2, "health_interval": 0.5, "health_timeout": 2}

_CALLERS = 48
_GAP_MS = 5
_FREEZE_SECONDS = 4  # longer than a health check takes to fail
_DOWN_SECONDS = 1

CORRECT, GRAMMAR_BROKEN = "Correct answers", "Grammar streams ended by an error event"
WRONG, SILENTLY_CUT, FAILED = "Wrong answers", "Silently cut answers", "Failed requests"

Fault = Callable[[], Awaitable[None]]


def judge(case: Case, answer: Answer, expected: Answer) -> str:
    if answer == expected:
        return CORRECT
    if answer.error == CUT:
        return SILENTLY_CUT
    begun = all(expected.texts.get(i, "").startswith(text) for i, text in answer.texts.items())
    if not (answer.error and begun):
        return WRONG
    excused = case.constrained and case.stream and answer.error.startswith("backend_")
    return GRAMMAR_BROKEN if excused and answer.texts else FAILED


class _Run:
    def __init__(self, gateways: Sequence[Process], least_requests: int) -> None:
        self.balancer = Balancer(gateways)
        self.outcomes: Counter[str] = Counter()
        self.events: Counter[str] = Counter()
        self.examples: list[str] = []
        self.seconds: list[float] = []
        self._least_requests = least_requests
        self._chance = random.Random(0)
        self._sent = self._tracks_left = 0

    @property
    def _over(self) -> bool:
        return self._sent >= self._least_requests and not self._tracks_left

    async def call(self) -> None:
        while not self._over:
            self._sent += 1
            case = ordinary_case(self._sent, _GAP_MS)
            if self._chance.random() < 0.15:  # a repeat: cached, or still in flight
                case = ordinary_case(max(1, self._sent - self._chance.randrange(200)), _GAP_MS)
                case = replace(case, stream=self._chance.random() < 0.5)
            asked = case.question()
            async with asyncio.timeout(PATIENCE):
                reply = await self.balancer.send(asked)
            answer = read_answer(reply)
            outcome = judge(case, answer, asked.expected)
            self.outcomes[outcome] += 1
            self.events["Cache hits"] += reply.headers.get(b"x-cache") == b"hit"
            self.seconds.append(reply.seconds)
            if outcome not in (CORRECT, GRAMMAR_BROKEN):
                self.examples.append(f"{case}: expected {asked.expected}, got {answer}")

    async def inflict(self, pause: float, faults: Sequence[Fault]) -> None:
        """Every fault at least once, and round again while requests are left."""
        self._tracks_left += 1
        done = 0
        while not self._over:
            await asyncio.sleep(pause)
            await faults[done % len(faults)]()
            done += 1
            self._tracks_left -= done == len(faults)

    async def kill(self, kind: str, *servers: Process) -> None:
        self.events[f"{kind} kills"] += len(servers)
        for server in servers:
            server.kill()
        await asyncio.sleep(_DOWN_SECONDS)
        for server in servers:
            server.start()
        for server in servers:
            await server.listening()

    async def freeze(self, kind: str, server: Process) -> None:
        self.events[f"{kind} freezes"] += 1
        server.signal(signal.SIGSTOP)
        await asyncio.sleep(_FREEZE_SECONDS)
        server.signal(signal.SIGCONT)

    async def restart(self, gateway: Process) -> None:
        async def ended() -> None:
            while gateway.status is None:
                await asyncio.sleep(0.05)

        await self.count_failovers(gateway)
        gateway.signal(signal.SIGTERM)
        await asyncio.wait_for(ended(), PATIENCE)
        if gateway.status not in (0, -signal.SIGTERM):
            raise Failure(f"a draining gateway ended with status {gateway.status}")
        gateway.start()
        await gateway.serving("/readyz")
        self.events["Gateway restarts"] += 1

    async def count_failovers(self, gateway: Process) -> None:
        for kind, label in (("failover", "Answers continued midway"), ("retry", "Calls retried")):
            self.events[label] += int(await gateway.metric("gateway_retries_total", kind=kind))


async def faults(lab: Lab, quick: bool) -> Findings:
    """Faults under load"""
    redis, replicas = lab.redis(), [lab.module("fleet.replica") for _ in range(3)]
    for server in (redis, *replicas):
        await server.listening()
    shared = {"backends": [one.url for one in replicas], "redis": f"127.0.0.1:{redis.port}"}
    gateways = [lab.gateway(**shared, **SETTINGS) for _ in range(2)]
    for gateway in gateways:
        await gateway.finds(len(replicas))
    least = 500 if quick else 12_000
    run = _Run(gateways, least)
    replica_faults: list[Fault] = []
    for place in range(1 if quick else 3):
        first, second, third = replicas[place:] + replicas[:place]
        replica_faults.append(partial(run.kill, "Replica", first))
        replica_faults.append(partial(run.freeze, "Replica", second))
        replica_faults.append(partial(run.kill, "Replica", third, first))
    tracks = [
        run.inflict(1.5, replica_faults),
        run.inflict(3, [partial(run.kill, "Redis", redis), partial(run.freeze, "Redis", redis)]),
        run.inflict(2, [partial(run.restart, gateway) for gateway in gateways]),
    ]
    followers = [asyncio.create_task(run.balancer.follow(gateway)) for gateway in gateways]
    await asyncio.gather(*tracks, *(run.call() for _ in range(_CALLERS)))
    for gateway, follower in zip(gateways, followers, strict=True):
        follower.cancel()
        await run.count_failovers(gateway)
    return _findings(run, least)


def _findings(run: _Run, least: int) -> Findings:
    found = Findings(dict(SETTINGS))
    found.at_least("Requests", run.outcomes.total(), least)
    found.figures |= {outcome: run.outcomes[outcome] for outcome in (CORRECT, GRAMMAR_BROKEN)}
    for outcome in (WRONG, SILENTLY_CUT, FAILED):
        found.at_most(outcome, run.outcomes[outcome], 0)
    found.figures |= run.balancer.resent
    found.figures["Calls retried"] = run.events.pop("Calls retried")
    for event, count in sorted(run.events.items()):
        found.at_least(event, count)
    seconds = sorted(run.seconds)
    for label, share in (("p50", 0.5), ("p99", 0.99), ("most", 1)):
        found.figures[f"Seconds per request, {label}"] = seconds[int(share * (len(seconds) - 1))]
    found.problems += run.examples[:5]
    return found
