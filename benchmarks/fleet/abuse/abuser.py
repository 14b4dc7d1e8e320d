"""Sends the abusive inputs. It has a process of its own, so that it cannot delay the stopwatch."""

import asyncio
import os
from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter

import uvloop

from benchmarks.fleet.abuse.inputs import ABUSES

_PAUSE_SECONDS = 0.05


@dataclass
class Outcome:
    statuses: Counter[int] = field(default_factory=Counter)
    slowest_refusal: float = 0


def step_back() -> None:
    """A real caller has a machine of its own, and takes no CPU from the gateway."""
    os.nice(5)


def send(port: int, names: list[str], seconds: float) -> dict[str, Outcome]:
    """Each input again and again, all side by side."""

    async def repeat(name: str, until: float) -> Outcome:
        outcome = Outcome()
        while True:
            for reply in await ABUSES[name].play(port):
                outcome.statuses[reply.status] += 1
                if 400 <= reply.status < 500:
                    outcome.slowest_refusal = max(outcome.slowest_refusal, reply.seconds)
            if perf_counter() > until:
                return outcome
            await asyncio.sleep(_PAUSE_SECONDS)

    async def repeat_all() -> list[Outcome]:
        until = perf_counter() + seconds
        return await asyncio.gather(*(repeat(name, until) for name in names))

    return dict(zip(names, uvloop.run(repeat_all()), strict=True))
