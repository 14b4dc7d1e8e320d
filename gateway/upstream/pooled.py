"""What every generator on a pool of replicas does: it watches them, and says how they are."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn, Protocol

from gateway.config.settings import ModelOptions
from gateway.core.errors import BackendFault, SetupError, not_ready
from gateway.core.generator import Generator
from gateway.telemetry.metrics import Metrics
from gateway.upstream.dialects.base import notices
from gateway.upstream.faults import OutOfFiles, Refused
from gateway.upstream.pool import Pool
from gateway.upstream.reading import MALFORMED
from gateway.upstream.replica import Replica, identify
from gateway.upstream.retries import Backends
from gateway.upstream.sending import CallStage

log = logging.getLogger("gateway")


class Found(Protocol):
    """What is known of a model once one of its replicas has answered."""

    @property
    def backends(self) -> Backends: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def context(self) -> int | None: ...


class PooledGenerator(ABC):
    def __init__(
        self, options: ModelOptions, previous: Generator | None, send: CallStage, metrics: Metrics
    ) -> None:
        self.options = options
        self.pool: Pool = Pool(options)
        self._took_over = False
        if isinstance(previous, PooledGenerator) and previous.pool.suits(options):
            self.pool = previous.pool
        self._send = send
        self._metrics = metrics
        self._problem = ""
        self._notices: set[str] = set()

    @property
    @abstractmethod
    def found(self) -> Found | None: ...

    @abstractmethod
    async def discover(self, replica: Replica) -> None:
        """Learns the model from one of its healthy replicas."""

    @abstractmethod
    async def _is_outdated(self, leader: Replica) -> bool:
        """Asked after every health check."""

    @property
    def name(self) -> str:
        found = self.found
        return found.backends.model_name if found else self.options.name or ""

    @property
    def is_ready(self) -> bool:
        """An outage does not change this, but replicas that have all become another model do."""
        if self.found is None:
            return False
        pool, identity = self.pool, self.found.backends.identity
        return any(one.identity == identity for one in pool.replicas) or not pool.has_healthy

    @property
    def is_connecting(self) -> bool:
        replicas = self.pool.replicas
        if self._took_over and not all(replica.checked for replica in replicas):
            return True  # the next settings may keep only the replicas that these have added
        away = replicas and all(replica.checked and replica.problem for replica in replicas)
        return not (self.found or away)

    @property
    def places(self) -> int | None:
        return self.pool.places

    def close(self, successor: Generator | None = None) -> None:
        if not (isinstance(successor, PooledGenerator) and successor.pool is self.pool):
            self.pool.close()

    async def watch(self, found: Callable[[], None]) -> NoReturn:
        checked = asyncio.Event()
        self.pool.configure(self.options)
        for replica in self.pool.replicas:  # what an earlier watch found may be long past
            replica.checked = False
        self._publish_health()  # a DNS name that never resolves leads to no check
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.pool.watch(checked.set))
            while True:
                await checked.wait()
                checked.clear()
                before, old_name = self.found, self.name
                await self._refresh()
                if self.name != old_name:
                    self._metrics.withdraw_replicas(old_name)
                if (now := self.found) and now is not before:
                    self._metrics.announce_model(self.name)
                    if not before or before.fingerprint != now.fingerprint:
                        found()
                self._publish_health()

    def _backends_like(self, replica: Replica) -> Backends:
        assert replica.dialect is not None
        name, identity = (
            self.options.name or replica.dialect.facts.model_id,
            identify(replica.dialect),
        )
        return Backends(self.pool, identity, name, self.options, self._send, self._metrics)

    def _not_ready(self) -> BackendFault:
        fault = not_ready()
        for replica in self.pool.replicas:
            if isinstance(replica.failed_check, Refused | OutOfFiles):
                fault.message = replica.failed_check.message
            fault.detail = fault.detail or replica.problem or ""
        return fault

    def _publish_health(self) -> None:
        # Until its name is known the model has the empty label, which alerts must see too.
        healthy = sum(replica.available for replica in self.pool.serving())
        self._metrics.count_replicas(self.name, healthy, len(self.pool.replicas) - healthy)
        self._metrics.count_places(self.name, self.places)

    async def _refresh(self) -> None:
        leader = self.pool.leader()
        if leader is None:
            return
        self._warn(leader)
        try:
            if await self._is_outdated(leader):
                await self.discover(leader)
        except (BackendFault, SetupError, *MALFORMED) as error:
            if str(error) != self._problem:
                log.warning("Cannot use the model at %s yet: %s", leader.endpoint.url, error)
            self._problem = str(error)

    def _warn(self, leader: Replica) -> None:
        """Each notice once, for as long as it applies to some replica."""
        urls = {
            line: replica.endpoint.url
            for replica in reversed(self.pool.replicas)
            if replica.dialect and replica.identity == leader.identity
            for line in notices(replica.dialect)
        }
        for line, url in urls.items():
            if line not in self._notices:
                log.warning("%s: %s", url, line)
        self._notices = set(urls)
