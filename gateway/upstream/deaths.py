"""Which requests were present when a replica died, and which of them is to blame.

One death does not tell the request that caused it from those beside it. So they all go on, but
start one at a time on each replica. If that one dies too, the last to have started is barred.
"""

import asyncio
import logging
from bisect import insort
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from weakref import WeakValueDictionary

from gateway.core.errors import BackendFault
from gateway.upstream.conduct import MEMORY_SECONDS, Conduct, Record, Visit
from gateway.upstream.faults import OutOfFiles, Refused
from gateway.upstream.replica import Replica

log = logging.getLogger("gateway")
Choose = Callable[[list[Replica]], Replica]

POLL_SECONDS = 0.01
ALONE_SECONDS = 1.0  # a replica that has run a call for this long has probably survived it
SURVIVED_TOKENS = 8  # and so has one that wrote this many
# Replicas often go together, as with their node. Those who moved at once would die twice.
_SETTLE_SECONDS = 0.5
_TRIALS_SECONDS = 2.0  # for all who were present at one death
_LONGEST_WAIT = 2.5
_DYING_SECONDS = 5.0  # an engine's server may outlive its model for a moment
_CROWD_SECONDS = 0.25
_PROBE_SECONDS = 1.0
_MOST_MISHAPS = 4096


def shows_death(fault: BackendFault) -> bool:
    """Of a check or a connection. A replica that is only busy, slow or locked is alive."""
    alive = fault.code in ("backend_timeout", "overloaded")
    return not (alive or isinstance(fault, OutOfFiles | Refused))


@dataclass(slots=True)
class _Mishap:
    visit: Visit
    record: Record
    key: str


@dataclass(slots=True)
class _Case:
    """One death, and the requests for which it was not the first."""

    accused: list[_Mishap] = field(default_factory=list)
    solved: bool = False


@dataclass(order=True, slots=True)
class _Turn:
    rank: float
    is_next: asyncio.Event = field(default_factory=asyncio.Event, compare=False)


class Deaths:
    """Of one pool's replicas."""

    def __init__(self) -> None:
        self._records: WeakValueDictionary[bytes, Record] = WeakValueDictionary()
        self._wary_until = 0.0
        self._mishaps: dict[Replica, deque[_Mishap]] = {}
        self._cases: dict[Replica, _Case] = {}
        self._trials: dict[Replica, Visit] = {}
        self._turns: list[_Turn] = []
        self._next_probes: dict[Replica, asyncio.Task[None]] = {}
        self._probes: set[asyncio.Task[None]] = set()
        self._probed_at: dict[Replica, float] = {}

    @property
    def is_wary(self) -> bool:
        """Whether a call has failed lately, so that a request may be the repeat of a suspect."""
        return monotonic() < self._wary_until

    def recall(self, conduct: Conduct) -> Record:
        """Joins a request with its repeats."""
        if conduct.record.deaths:  # perhaps in another pool
            self._records[conduct.fingerprint()] = conduct.record
        else:
            conduct.record = self._records.setdefault(conduct.fingerprint(), conduct.record)
        return conduct.record

    def forget(self, replica: Replica) -> None:
        for table in (self._mishaps, self._cases, self._trials, self._probed_at):
            table.pop(replica, None)

    # Finding out.

    def note_failure(self, visit: Visit, conduct: Conduct) -> None:
        mishap, replica = _Mishap(visit, self.recall(conduct), conduct.key), visit.replica
        self._wary_until = monotonic() + 2 * MEMORY_SECONDS
        if replica.died_at is not None:
            self._note_presence(mishap, replica.died_at)
        elif not replica.endpoint.closed:
            self._recent(replica, _DYING_SECONDS).append(mishap)

    def note_death(self, replica: Replica, since: float | None = None) -> None:
        if replica.died_at is None:
            replica.died_at = died_at = since or monotonic()
            self._cases.pop(replica, None)
            mishaps = self._recent(replica, _DYING_SECONDS)
            del self._mishaps[replica]
            for mishap in mishaps:
                self._note_presence(mishap, died_at)

    def fails_many(self, replica: Replica) -> bool:
        """Whether it has just failed different requests, as a dying engine does."""
        newest = list(self._mishaps.get(replica, ()))[-32:]
        since = monotonic() - _CROWD_SECONDS
        return len({one.record for one in newest if one.visit.ended > since}) > 1

    def _recent(self, replica: Replica, seconds: float) -> deque[_Mishap]:
        mishaps = self._mishaps.setdefault(replica, deque(maxlen=_MOST_MISHAPS))
        while mishaps and mishaps[0].visit.ended < monotonic() - seconds:
            mishaps.popleft()
        return mishaps

    async def examine(self, replica: Replica) -> None:
        """Notes its death, if it is dead now. Calls that fail together share one probe."""
        if replica not in self._next_probes:
            probe = self._next_probes[replica] = asyncio.create_task(self._probe(replica))
            self._probes.add(probe)
            probe.add_done_callback(self._probes.discard)
        await asyncio.wait([self._next_probes[replica]])

    async def _probe(self, replica: Replica) -> None:
        try:
            await asyncio.sleep(2 * POLL_SECONDS)
        finally:
            del self._next_probes[replica]
        with suppress(TimeoutError):
            async with asyncio.timeout(_PROBE_SECONDS):
                found = await replica.probe()
            if not isinstance(found, BackendFault):
                replica.died_at = None
            elif shows_death(found):
                replica.breaker.trip()
                self.note_death(replica)
        if not replica.endpoint.closed:
            self._probed_at[replica] = monotonic()

    # Judging.

    def _note_presence(self, mishap: _Mishap, died_at: float) -> None:
        visit, record, loop = mishap.visit, mishap.record, asyncio.get_running_loop()
        # Deaths at one time count as one: the request was not passed on from one to the other.
        if visit.sent >= died_at or any(_coincide(visit, other) for other in record.deaths):
            return
        if any((one.replica, one.death) == (visit.replica, died_at) for one in record.deaths):
            return  # its repeats failed there too, but it is the same death
        visit.death = died_at
        # A freeze and a crash have different causes.
        record.deaths = (*(one for one in record.deaths if one.hung == visit.hung), visit)
        record.settled_at = monotonic() + _SETTLE_SECONDS
        loop.call_later(MEMORY_SECONDS + 2 * _SETTLE_SECONDS, record.forget_old_deaths)
        if len(record.deaths) > 1:
            case = self._cases.setdefault(visit.replica, _Case())
            case.accused.append(mishap)
            record.doubts += 1
            if len(case.accused) == 1:
                loop.call_later(_SETTLE_SECONDS, _judge, case)

    # Trying again.

    async def wait_for_trial(
        self, record: Record, candidates: Callable[[], list[Replica]], choose: Choose
    ) -> Replica:
        """A live replica on which no other suspect has just started. `begin_trial` must follow."""
        # The last to have arrived is the likeliest cause. It goes last, so nobody starts after it.
        turn = _Turn(record.deaths[-1].sent)
        insort(self._turns, turn)
        try:
            await asyncio.sleep(record.settled_at - monotonic())
            give_up = monotonic() + _TRIALS_SECONDS
            with suppress(TimeoutError):  # as when probes hang, or the gateway is short of CPU
                async with asyncio.timeout(_LONGEST_WAIT):
                    while self._turns[0] is not turn:
                        turn.is_next.clear()
                        await turn.is_next.wait()
                    return await self._free_replica(candidates, choose, give_up)
            return choose(candidates())
        finally:
            self._turns[:] = [one for one in self._turns if one is not turn]
            if self._turns:
                self._turns[0].is_next.set()

    def begin_trial(self, visit: Visit) -> None:
        self._trials[visit.replica] = visit

    async def _free_replica(
        self, candidates: Callable[[], list[Replica]], choose: Choose, give_up: float
    ) -> Replica:
        probed = set()
        while True:
            replicas, now = candidates(), monotonic()
            share = min(ALONE_SECONDS, (give_up - now) * len(replicas) / len(self._turns))
            free = [one for one in replicas if _is_over(self._trials.get(one))]
            free = free or [one for one in replicas if now >= self._trials[one].sent + share]
            if not free:
                await asyncio.sleep(POLL_SECONDS)
                continue
            # A replica that is dead already must not count as this request's second.
            replica = choose(free)
            if replica in probed or now < self._probed_at.get(replica, 0) + _SETTLE_SECONDS:
                return replica
            probed.add(replica)
            await self.examine(replica)


def _coincide(one: Visit, other: Visit) -> bool:
    return one.sent < other.ended and other.sent < one.ended


def _is_over(trial: Visit | None) -> bool:
    if trial is None:
        return True
    # One that has failed keeps others away until it is known whether the replica is dying.
    return trial.written >= SURVIVED_TOKENS or trial.cleared


def _judge(case: _Case) -> None:
    accused, case.accused = case.accused, []
    likeliest = max(accused, key=lambda one: (one.visit.written < SURVIVED_TOKENS, one.visit.sent))
    for one in accused:
        record = one.record
        record.doubts -= 1
        if len(record.deaths) > 2 or (record.deaths and one is likeliest and not case.solved):
            record.barred_until = monotonic() + MEMORY_SECONDS
            log.warning(
                "A request%s was running at the deaths of %s; it is refused for a minute",
                f" of the key {one.key!r}" if one.key else "",
                " and ".join(visit.replica.endpoint.url for visit in record.deaths),
            )
    case.solved = True
