"""The same fleets in virtual time, with the gateway's `Router` and no sockets.

A run takes about a second and always gives the same figures, so this is the place to try a policy.
"""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from benchmarks import tgi
from benchmarks.routing.engine import Call, Engine
from benchmarks.routing.plan import REPLICAS, Figures, Layout, Sample, Timetable, figures, round_of
from benchmarks.routing.replica import blocks_with_answer
from benchmarks.routing.workloads import Turn, User, rendered
from gateway.config.settings import ModelOptions
from gateway.core.messages import Message, Text
from gateway.upstream.conduct import Visit
from gateway.upstream.replica import Replica
from gateway.upstream.routing.affinity import NO_PREFIX, Affinity, affinity_of
from gateway.upstream.routing.router import Router


@dataclass
class _Event:
    callback: Callable[[], object] | None

    def cancel(self) -> None:
        self.callback = None


class VirtualClock:
    def __init__(self) -> None:
        self._now, self._order = 0.0, count()
        self._events: list[tuple[float, int, _Event]] = []

    def time(self) -> float:
        return self._now

    def call_at(self, when: float, callback: Callable[[], object], /) -> _Event:
        heapq.heappush(self._events, (when, next(self._order), event := _Event(callback)))
        return event

    def run(self) -> None:
        while self._events:
            self._now, _, event = heapq.heappop(self._events)
            if event.callback:
                event.callback()


class Request(NamedTuple):
    """A turn, with all that is the same wherever it goes."""

    turn: Turn
    affinity: Affinity
    blocks: list[int]


def requests_of(user: User) -> list[Request]:
    requests = []
    for turn in user:
        prompt = rendered(turn.messages)
        ids = tgi.vocabulary().encode(prompt)
        messages = [Message(one["role"], [Text(one["content"])]) for one in turn.messages]
        affinity = affinity_of(prompt, messages, tokens=len(ids))
        requests.append(Request(turn, affinity, blocks_with_answer(ids, turn.answer_tokens)))
    return requests


class Balancer:
    """One gateway's view of the replicas."""

    def __init__(self, replicas: int) -> None:
        self.router = Router()
        self.replicas = [Replica(f"http://r{n}.test", ModelOptions()) for n in range(replicas)]
        self.places = {replica: place for place, replica in enumerate(self.replicas)}


class Simulation:
    """`blind` hides the prompts from the router, which then takes the least connections."""

    def __init__(
        self, layout: Layout, timetable: Timetable, replicas: int = REPLICAS, blind: bool = False
    ) -> None:
        self._timetable, self._blind = timetable, blind
        self._clock = VirtualClock()
        self._balancers = [Balancer(replicas) for _ in range(layout.gateways)]
        self._engines = [Engine(self._clock) for _ in range(replicas)]
        self._first_is_away = False
        self._samples: list[Sample] = []
        self._calls: list[Call] = []
        if layout.has_outage:
            self._clock.call_at(timetable.leaves, self._leave)
            self._clock.call_at(timetable.returns, self._return)

    def measure(self, users: Sequence[Sequence[Request]]) -> Figures:
        for user in users:
            self._play(user)
        self._clock.run()
        return figures(round_of(self._samples, self._calls))

    def _leave(self) -> None:
        """Unlike a killed replica, it finishes its calls."""
        self._first_is_away = True
        for balancer in self._balancers:
            balancer.router.note_death(balancer.replicas[0])

    def _return(self) -> None:
        self._first_is_away, self._engines[0] = False, Engine(self._clock)

    def _play(self, user: Sequence[Request]) -> None:
        if user and (due := self._clock.time() + user[0].turn.pause) < self._timetable.end:
            self._clock.call_at(due, partial(self._send, user))

    def _send(self, user: Sequence[Request]) -> None:
        (turn, affinity, blocks), sample = user[0], Sample(self._clock.time())
        balancer = self._balancers[turn.ticket % len(self._balancers)]
        router, shown = balancer.router, NO_PREFIX if self._blind else affinity
        replica = router.choose(balancer.replicas[self._first_is_away :], shown, sample.sent)
        booking = router.begin(visit := Visit(replica, sample.sent), shown)
        replica.load += 1

        def begin(call: Call) -> None:
            sample.note_token(self._clock.time())
            visit.written, visit.cached_tokens = 1, call.cached_tokens

        def end(call: Call) -> None:
            replica.load -= 1
            visit.ended = self._clock.time()
            router.end(booking)
            self._play(user[1:])

        call = Call(int(affinity.tokens), turn.answer_tokens, blocks, begin, end)
        self._engines[balancer.places[replica]].submit(call)
        if sample.sent >= self._timetable.warm:
            self._samples.append(sample)
            self._calls.append(call)
