"""Which replica gets each attempt at a backend call, and when to give up."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import monotonic
from typing import TypeVar

from gateway import telemetry
from gateway.core.errors import BackendFault, Unreachable
from gateway.upstream.dialects.base import Dialect, Fetch
from gateway.raw.generator import Model
from gateway.raw.model.profile import Profile
from gateway.upstream.replica import Replica, identify

T = TypeVar("T")

_BACKOFF_SECONDS = 0.1
_LONGEST_WAIT = 2.0  # a longer Retry-After is the caller's to honour


class Attempts:
    """Chooses the replica for each attempt at one call, and decides when to give up."""

    def __init__(
        self,
        model: Model,
        profile: Profile,
        affinity: bytes,
        deadline: float,
        tried: Sequence[Replica] = (),
    ) -> None:
        self._model = model
        self._pick = partial(model.pool.pick, identify(profile.dialect), affinity)
        self._deadline = deadline
        self._tried = list(tried)
        self._spent = 0
        self.replica = self._pick(tried)
        model.retry_budget.earn()

    def blame(self, fault: BackendFault, midway: bool) -> None:
        # An answer that outlasts its deadline may only be long, or slowly read.
        if not (midway and monotonic() >= self._deadline):
            self.replica.note(fault)

    async def retry(self, fault: BackendFault, midway: bool = False) -> bool:
        """Count the fault against its replica. True if `replica` is now the one to try."""
        model, failed = self._model, self.replica
        self.blame(fault, midway)
        self._tried.append(failed)
        allowed = max(1, model.options.retries) if midway else model.options.retries
        if not allowed or monotonic() >= self._deadline:
            return False
        self.replica = self._pick(self._tried)
        fresh = self.replica.problem is None and self.replica not in self._tried
        # A request that reached no replica cannot be what broke it, so it may try them all.
        self._spent += not (fresh and isinstance(fault, Unreachable))
        if self._spent > allowed:
            return False
        if self.replica is failed and (midway or fault.code == "backend_timeout"):
            return False
        # Leaving a dead replica for a live one adds no load. Every other retry does.
        if not (fresh and self.replica.available) or fault.code == "overloaded":
            asked = 0 if fresh else fault.retry_after or 0
            if asked > _LONGEST_WAIT or not model.retry_budget.spend():
                return False
            backoff = min(_LONGEST_WAIT, _BACKOFF_SECONDS * 2**self._spent)
            await asyncio.sleep(asked + random.uniform(0, backoff))
        telemetry.retries(model.name, "failover" if midway else "retry").inc()
        return True


async def consult(model: Model, question: Callable[[Dialect, Fetch], Awaitable[T]]) -> T:
    """A side call, such as tokenizing, with the same retries as a generation."""
    deadline = monotonic() + model.options.total_timeout
    attempts = Attempts(model, model.ready(), random.randbytes(4), deadline)
    while True:
        try:
            return await attempts.replica.consult(question)
        except BackendFault as fault:
            if not await attempts.retry(fault):
                raise
