"""Which replica gets each try at a backend call, and when to give up."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TypeVar

from gateway.config.settings import ModelOptions
from gateway.core.errors import BackendFault, Unreachable
from gateway.telemetry.metrics import Metrics
from gateway.upstream.dialects.base import Dialect, Fetch
from gateway.upstream.pool import Pool
from gateway.upstream.replica import Identity, Replica
from gateway.upstream.sending import CallStage

T = TypeVar("T")

_BACKOFF_SECONDS = 0.1
_LONGEST_WAIT = 2.0  # a longer Retry-After is the caller's to honour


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
        retries = Retries(self, random.randbytes(4), monotonic() + self.options.total_timeout)
        while True:
            try:
                return await retries.replica.side_call(question)
            except BackendFault as fault:
                if not await retries.retry(fault):
                    raise


class Retries:
    """Chooses the replica for each try at one call, and decides when to give up."""

    def __init__(
        self,
        backends: Backends,
        affinity: bytes,
        deadline: float,
        tried: Sequence[Replica] = (),
    ) -> None:
        self._backends = backends
        self._pick = partial(backends.pool.pick, backends.identity, affinity)
        self._deadline = deadline
        self._tried = list(tried)
        self._spent = 0
        self.replica = self._pick(tried)
        backends.pool.retry_budget.earn()

    def blame(self, fault: BackendFault, midway: bool) -> None:
        # An answer that outlasts its deadline may only be long, or slowly read.
        if not (midway and monotonic() >= self._deadline):
            self.replica.note(fault)

    async def retry(self, fault: BackendFault, midway: bool = False) -> bool:
        """Count the fault against its replica. True if `replica` is now the one to try."""
        backends, failed = self._backends, self.replica
        self.blame(fault, midway)
        self._tried.append(failed)
        allowed = max(1, backends.options.retries) if midway else backends.options.retries
        if not allowed or monotonic() >= self._deadline:
            return False
        self.replica = self._pick(self._tried)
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
