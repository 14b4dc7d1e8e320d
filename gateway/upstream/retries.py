"""Which replica gets each try at a backend call, and when to give up."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

from gateway.config.settings import ModelOptions
from gateway.core.caller import Caller
from gateway.core.calls import OVERTURNED, CallNote, Calls
from gateway.core.errors import BackendFault, GatewayError, Unreachable
from gateway.core.events import MOST, Step
from gateway.core.garbage import detached
from gateway.core.request import BackendCall, Json
from gateway.resources.threads import in_thread
from gateway.telemetry.metrics import Metrics
from gateway.upstream.conduct import Conduct, Visit
from gateway.upstream.confinement import Confinement
from gateway.upstream.deaths import POLL_SECONDS, shows_death
from gateway.upstream.dialects.base import Dialect, Fetch
from gateway.upstream.faults import Dropped, OutOfFiles
from gateway.upstream.pool import Pool
from gateway.upstream.replica import Identity, Replica
from gateway.upstream.routing.affinity import NO_PREFIX, Affinity
from gateway.upstream.routing.ledger import Booking
from gateway.upstream.sending import CallStage

T = TypeVar("T")
E = TypeVar("E", bound=GatewayError)

_BACKOFF_SECONDS = 0.1
_LONGEST_WAIT = 2.0  # a longer Retry-After is the caller's to honour
_SECOND_LOOK_SECONDS = 0.2
_BEFORE_A_THIRD_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Backends:
    """The replicas that serve one model, and all that is needed to call them."""

    pool: Pool
    identity: Identity
    model_name: str
    options: ModelOptions
    send: CallStage
    metrics: Metrics

    async def ask(self, question: Callable[[Dialect, Fetch], Awaitable[T]]) -> T:
        """A side call, such as tokenizing, with the same retries as a generation."""
        deadline, conduct = monotonic() + self.options.total_timeout, Conduct()
        retries, deaths = Retries(self, NO_PREFIX, deadline, (), conduct), self.pool.deaths

        def vet(path: str, body: Json | None) -> None:
            """A tokenizer can crash too. Only here is it known what it is asked."""
            if conduct.body is None:
                conduct.body = {path: body}
                if deaths.is_wary:
                    deaths.recall(conduct).refuse_if_barred()

        while True:
            if conduct.record.deaths:
                await retries.place()
            replica = retries.begin(Calls()).replica
            try:
                answer = await replica.side_call(question, vet)
            except BackendFault as error:
                fault = detached(error)
            else:
                conduct.note_answer()
                return answer
            finally:
                retries.end()
            await retries.look_into(fault)
            if not await retries.retry(fault):
                raise detached(fault)


async def conduct_of(caller: Caller, body: Json, answers: int, pool: Pool) -> Conduct:
    """One for all of a request's calls, its fallback's too."""
    if not isinstance(caller.conduct, Conduct):
        caller.conduct = Conduct(caller.name, body, answers)
    conduct = caller.conduct
    if caller.large_body and pool.knows_requests:
        await in_thread(conduct.fingerprint)
    return conduct


class Retries:
    """Chooses the replica for each try at one call, and decides when to give up.

    A try is `place` if it `needs_placing`, `begin`, the `note_` methods and `end`. After a fault
    come `look_into`, and then `retry` or `blame`.
    """

    def __init__(
        self,
        backends: Backends,
        affinity: Affinity,
        deadline: float,
        tried: Sequence[Replica] = (),
        conduct: Conduct | None = None,
    ) -> None:
        self._backends = backends
        self._affinity = affinity
        self._deadline = deadline
        self._tried = list(tried)
        self._conduct = conduct or Conduct()
        self._booking: Booking | None = None
        self._spent = 0
        self._resent = False
        self._blamed: tuple[tuple[Replica, int], ...] = ()  # each with its successes at the time
        self.replica = self._pick()
        backends.pool.retry_budget.earn()

    def _pick(self) -> Replica:
        backends = self._backends
        return backends.pool.pick(backends.identity, self._affinity, self._tried, self._conduct.key)

    @property
    def is_suspect(self) -> bool:
        return bool(self._conduct.record.deaths)

    @property
    def needs_placing(self) -> bool:
        return self._backends.pool.knows_requests or bool(self._conduct.record.deaths)

    async def place(self) -> None:
        """May wait, and may choose another replica. Raises if the request kills replicas."""
        pool, identity = self._backends.pool, self._backends.identity
        confinement = Confinement(pool, identity, self._affinity, self._tried, self._conduct)
        self.replica = await confinement.replica(self.replica, self._deadline)

    def begin(self, calls: Calls, choice: int = 0) -> Visit:
        """The try is noted in `calls`."""
        conduct = self._conduct
        record = self._record = conduct.record
        visit = self._visit = Visit(self.replica, monotonic())
        self._calls, self._note = calls, CallNote(self.replica.endpoint.url, choice, visit.sent)
        calls.add(self._note)
        conduct.home = self.replica
        conduct.running += 1
        record.running[visit] = None
        pool = self._backends.pool
        if len(pool.replicas) > 1:
            self._booking = pool.router.begin(visit, self._affinity)
        if record.deaths:
            pool.deaths.begin_trial(visit)
        return visit

    def end(self) -> None:
        self._note.ended = self._visit.ended = monotonic()
        self._visit.cleared = True
        self._conduct.running -= 1
        del self._record.running[self._visit]
        if self._booking is not None:
            self._backends.pool.router.end(self._booking)
            self._booking = None

    def note_call(self, call: BackendCall) -> None:
        if not call.stream:
            self._note.most_unseen = call.max_tokens or MOST

    def note_step(self, step: Step) -> None:
        """What the engine says of this try's prompt corrects the router's guesses."""
        self._visit.written += len(step.tokens)
        if step.cached_tokens is not None:
            self._visit.cached_tokens = step.cached_tokens

    def note_failure(self, error: E) -> E:
        """Gives the error in a form that can be kept."""
        if self._note.outcome != "ok":
            self._note.outcome = error.code
        return detached(error)

    def note_success(self, is_answer: bool) -> None:
        replica, conduct, calls = self.replica, self._conduct, self._calls
        if self._note.outcome == "ok":
            return
        self._note.outcome = "ok"
        period = replica.periods[-1] if replica.identity == self._backends.identity else OVERTURNED
        if period not in calls.periods:
            calls.periods += (period,)
        replica.breaker.succeeded()
        replica.died_at = None
        if replica.key_breakers:
            replica.key_breakers.pop(conduct.key, None)
        if is_answer:
            conduct.note_answer()
            for failed, successes in self._blamed:
                if failed.breaker.successes == successes:
                    conduct.confirm_blame(failed)

    async def look_into(self, fault: BackendFault) -> None:
        """Finds out if the replica has died. Raises if this request is held to have killed it."""
        deaths, conduct, replica = self._backends.pool.deaths, self._conduct, self.replica
        if isinstance(fault, OutOfFiles):
            return
        replica.note(fault)
        if isinstance(fault, Unreachable) and shows_death(fault):
            deaths.note_death(replica)
        if fault.code in ("overloaded", "backend_unavailable") or isinstance(fault, Unreachable):
            return  # it did not run the call
        self._visit.hung = fault.code == "backend_timeout"
        deaths.note_failure(self._visit, conduct)
        record, self._visit.cleared = conduct.record, False
        record.doubts += 1
        try:
            if not self._visit.hung:  # a frozen one is found by its checks
                await self._examine(fault)
        finally:
            record.doubts -= 1
            self._visit.cleared = True
            if self._visit.sent < (replica.died_at or 0) and fault.code == "backend_error":
                self._note.outcome = "died"
        if len(record.deaths) > 1:
            await asyncio.sleep(record.settled_at + POLL_SECONDS - monotonic())
            record.refuse_if_barred()
            self._spent = min(self._spent, self._backends.options.retries - 1)  # it stood beside

    async def _examine(self, fault: BackendFault) -> None:
        """A dying engine may fail its calls first. Where that is likely, it is asked again."""
        pool, replica = self._backends.pool, self.replica
        if replica.died_at is None:
            await pool.deaths.examine(replica)
        if replica.died_at is not None or self._may_resend(fault):
            return
        failed = {replica, *self._tried}
        if len(failed) == 2 and (pool.is_large or self._backends.options.fallback):
            await asyncio.sleep(_BEFORE_A_THIRD_SECONDS)
        elif isinstance(fault, Dropped) or pool.deaths.fails_many(replica):
            await asyncio.sleep(_SECOND_LOOK_SECONDS)
        else:
            return
        await asyncio.gather(*(pool.deaths.examine(one) for one in failed if one.died_at is None))

    def _may_resend(self, fault: BackendFault) -> bool:
        """The server is alive, and may have closed an idle connection just as it was taken."""
        stale = isinstance(fault, Dropped) and fault.stale
        return stale and not self._resent and self.replica.died_at is None

    def blame(self, fault: BackendFault, midway: bool) -> None:
        replica = self.replica
        if isinstance(fault, Unreachable):
            if monotonic() < self._deadline:
                replica.breaker.trip()
        elif fault.code == "overloaded" or isinstance(fault, OutOfFiles):
            return  # a busy replica is not a broken one
        # An answer that outlasts its deadline may only be long, or slowly read.
        elif replica.died_at is None and not (midway and monotonic() >= self._deadline):
            self._conduct.blame(replica)
            self._blamed += ((replica, replica.breaker.successes),)

    async def retry(self, fault: BackendFault, midway: bool = False, excused: bool = False) -> bool:
        """Count the fault against its replica. True if `replica` is now the one to try."""
        backends, failed = self._backends, self.replica
        if self._may_resend(fault):
            self._resent = True
            failed.endpoint.drop_idle()
            return True
        if not excused:
            self.blame(fault, midway)
        self._tried.append(failed)
        allowed = max(1, backends.options.retries) if midway else backends.options.retries
        if not allowed or monotonic() >= self._deadline:
            return False
        self.replica = self._pick()
        fresh = self.replica.problem is None and self.replica not in self._tried
        # A request that reached no replica cannot be what broke it, so it may try them all.
        self._spent += not (fresh and isinstance(fault, Unreachable))
        pointless = self.replica is failed and (midway or fault.code == "backend_timeout")
        if self._spent > allowed or pointless or not await self._back_off(fault, fresh):
            return False
        backends.metrics.retries(backends.model_name, "failover" if midway else "retry").inc()
        return True

    async def _back_off(self, fault: BackendFault, fresh: bool) -> bool:
        """Leaving a dead replica for a live one adds no load. Every other retry has to wait."""
        if fresh and self.replica.available and fault.code != "overloaded":
            return True
        asked = 0 if fresh else fault.retry_after or 0
        if asked > _LONGEST_WAIT or not self._backends.pool.retry_budget.spend():
            return False
        backoff = min(_LONGEST_WAIT, _BACKOFF_SECONDS * 2**self._spent)
        await asyncio.sleep(asked + random.uniform(0, backoff))
        return True
