"""One subject in one layout, with simulated replicas of its own, under real HTTP traffic."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack

from benchmarks.answers import read_answer
from benchmarks.client import CHAT, Client, Failure
from benchmarks.lab import Lab
from benchmarks.routing.plan import REPLICAS, Layout, Round, Sample, Timetable, round_of
from benchmarks.routing.replica import Replica
from benchmarks.routing.subjects import SUBJECTS
from benchmarks.routing.workloads import Turn, User, answer


class Fleet:
    def __init__(self, subject: str, layout: Layout, timetable: Timetable) -> None:
        self._subject, self._layout, self._timetable = subject, layout, timetable
        self._replicas: list[Replica] = []
        self._clients: list[Client] = []
        self._samples: list[Sample] = []
        self._loop = asyncio.get_running_loop()
        self._began = 0.0

    async def start(self, lab: Lab, cleanup: ExitStack) -> None:
        for _ in range(REPLICAS):
            self._replicas.append(replica := Replica())
            await replica.start()
            cleanup.callback(replica.kill)
        start = SUBJECTS[self._subject]
        starting = [start(lab, self._replicas) for _ in range(self._layout.gateways)]
        for gateway in await asyncio.gather(*starting):
            self._clients.append(cleanup.enter_context(Client(gateway.port)))

    async def measure(self, users: Sequence[User], delay: float) -> Round:
        self._began = self._loop.time() + delay
        await asyncio.gather(self._outage(), *map(self._play, users))
        warm = self._began + self._timetable.warm
        calls = [call for replica in self._replicas for came, call in replica.calls if came >= warm]
        return round_of([sample for sample in self._samples if sample.sent >= warm], calls)

    async def _until(self, moment: float) -> None:
        await asyncio.sleep(self._began + moment - self._loop.time())

    async def _outage(self) -> None:
        if self._layout.has_outage:
            await self._until(self._timetable.leaves)
            self._replicas[0].kill()
            await self._until(self._timetable.returns)
            await self._replicas[0].start()

    async def _play(self, user: User) -> None:
        now = 0.0
        for turn in user:
            if now + turn.pause >= self._timetable.end:
                return
            await self._until(now + turn.pause)
            await self._ask(turn)
            now = self._loop.time() - self._began

    async def _ask(self, turn: Turn) -> None:
        sample, expected = Sample(self._loop.time()), answer(turn.answer_tokens)
        self._samples.append(sample)
        first = b'"content":"' + expected[0].encode()

        def watch(data: bytes) -> None:
            if first in data:
                sample.note_token(self._loop.time())

        client = self._clients[turn.ticket % len(self._clients)]
        got = read_answer(await client.send(CHAT, turn.body, watch))
        sample.failed = got.error is not None or got.texts != {0: "".join(expected)}
        if sample.failed and not self._layout.has_outage:
            raise Failure(f"{self._subject} gave {got}")
