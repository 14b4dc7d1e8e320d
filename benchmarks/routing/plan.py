"""What one measurement is: a fleet's layout, its timetable, and the figures that come of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.routing.engine import Call

REPLICAS = 8


class Layout(NamedTuple):
    gateways: int
    has_outage: bool = False  # one replica is killed, and later returns with an empty cache


ONE, FOUR, OUTAGE = "1 gateway", "4 gateways", "A replica comes and goes"
LAYOUTS = {ONE: Layout(1), FOUR: Layout(4), OUTAGE: Layout(1, has_outage=True)}


class Timetable(NamedTuple):
    """Seconds from the start."""

    warm: float = 25  # requests that are sent earlier do not count
    leaves: float = 45
    returns: float = 65
    end: float = 100

    def scaled(self, factor: float) -> "Timetable":
        return Timetable(*(factor * moment for moment in self))


@dataclass
class Sample:
    """One request."""

    sent: float
    first_token: float = math.inf  # seconds after it was sent
    failed: bool = False

    def note_token(self, now: float) -> None:
        self.first_token = min(self.first_token, now - self.sent)


class Figures(NamedTuple):
    requests: int
    failed: int
    p50: float  # of the time to the first token, in milliseconds
    p90: float
    p99: float
    hits: float  # the percentage of prompt tokens that the replicas had cached


class Round(NamedTuple):
    """What one fleet did with one seed's traffic, once it was warm."""

    samples: Sequence[Sample]
    prompt_tokens: int
    cached_tokens: int


def round_of(samples: Sequence[Sample], calls: Sequence[Call]) -> Round:
    prompt_tokens = sum(call.prompt_tokens for call in calls)
    return Round(samples, prompt_tokens, sum(call.cached_tokens for call in calls))


def figures(*rounds: Round) -> Figures:
    """Of all their requests together."""
    samples = [sample for one in rounds for sample in one.samples]
    times = sorted(1000 * sample.first_token for sample in samples)
    p50, p90, p99 = (times[len(times) * percent // 100] for percent in (50, 90, 99))
    failed = sum(sample.failed for sample in samples)
    hits = sum(one.cached_tokens for one in rounds) / sum(one.prompt_tokens for one in rounds)
    return Figures(len(samples), failed, p50, p90, p99, 100 * hits)
