"""The replicas of one model: finding them, watching them, and picking one."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from time import monotonic
from typing import NoReturn
from urllib.parse import urlsplit

from gateway.config.settings import ModelOptions
from gateway.core.errors import BackendFault, SetupError
from gateway.resources.errands import Errand, HostName
from gateway.upstream.breaker import RetryBudget
from gateway.upstream.deaths import Deaths, shows_death
from gateway.upstream.dialing import Network
from gateway.upstream.faults import OutOfFiles
from gateway.upstream.replica import Identity, Replica
from gateway.upstream.routing.affinity import Affinity
from gateway.upstream.routing.router import Router

log = logging.getLogger("gateway")

_DNS = "dns+"
_FIRST_CONTACT_INTERVAL = 0.25
_CERTIFICATE_INTERVAL = 0.5
_COMPLAINT_SECONDS = 60
# The settings that a replica is made with. A change to one needs new replicas.
_CONNECTING = (
    *("backend_token", "connect_timeout", "scale_to_zero", "wake_timeout"),
    *("backend_ca", "backend_cert", "backend_key", "backend_proxy"),
    *("dialect", "backend_model", "context_length"),
)


class Pool:
    def __init__(self, options: ModelOptions) -> None:
        self.replicas: list[Replica] = []
        self.identity: Identity | None = None  # only replicas that serve this model get requests
        self.settled = False  # all is known of the model, so its replicas may sleep
        self.places: int | None = None  # as of the last `count_places`
        self.retry_budget = RetryBudget()
        self.deaths = Deaths()
        self.router = Router()
        self._options = options
        self._network = Network(options)
        self._strangers: set[Replica] = set()
        self._complain_at = 0.0

    @property
    def is_large(self) -> bool:
        """Whether one request could kill more than two replicas, if nothing prevented it."""
        return len(self.replicas) > 2

    @property
    def knows_requests(self) -> bool:
        """Whether it tells a request's repeats from others, which costs a hash of the body."""
        return self.is_large or self.deaths.is_wary

    @property
    def has_healthy(self) -> bool:
        return any(replica.problem is None for replica in self.replicas)

    def serving(self) -> list[Replica]:
        return [r for r in self.replicas if r.dialect and r.identity == self.identity]

    def healthy(self, identity: Identity | None) -> list[Replica]:
        return [r for r in self.replicas if r.problem is None and r.identity == identity]

    def count_places(self) -> None:
        """While every replica is away, requests still try them, so they keep their places."""
        each = [replica.places for replica in self.healthy(self.identity) or self.serving()]
        if not each:
            self.places = self._options.replica_concurrency
        else:
            self.places = sum(filter(None, each)) if all(each) else None

    def pick(
        self, identity: Identity, affinity: Affinity, tried: Sequence[Replica] = (), key: str = ""
    ) -> Replica:
        replica = self.router.choose(self.candidates(identity, tried, key), affinity)
        replica.breaker.chosen()
        if own := replica.key_breakers.get(key):
            own.chosen()
        return replica

    def candidates(self, identity: Identity, tried: Sequence[Replica], key: str) -> list[Replica]:
        """The available replicas that have not been tried, or else the next best thing.

        A request stays with the model that it was prepared for, even if the pool has moved on.
        """
        serving = [replica for replica in self.replicas if replica.identity == identity]
        if not serving:
            raise BackendFault("backend_unavailable", "The model has no backend. Try again.")
        if len(serving) > 1:

            def rank(replica: Replica) -> tuple[bool, ...]:
                just_failed = bool(tried) and replica is tried[-1]
                checked = replica.problem is None
                well = checked and not just_failed, replica.available_to(key), checked
                return *well, replica not in tried, not replica.is_full

            best = max(map(rank, serving))
            serving = [replica for replica in serving if rank(replica) == best]
        return serving

    def leader(self) -> Replica | None:
        """The first healthy replica of the model that most replicas serve."""
        healthy = [replica for replica in self.replicas if replica.problem is None]
        if not healthy:
            return None
        identities = [replica.identity for replica in self.replicas]
        leader = max(
            healthy, key=lambda r: (identities.count(r.identity), -identities.index(r.identity))
        )
        strangers = {replica for replica in healthy if replica.identity != leader.identity}
        for replica in strangers - self._strangers:
            log.warning(
                "%s gets no requests: it serves %s, not %s",
                *(replica.endpoint.url, replica.identity, leader.identity),
            )
        self._strangers = strangers
        return leader

    def suits(self, options: ModelOptions) -> bool:
        """Whether a model with these settings can go on with some of these replicas.

        `configure` drops the others at once. So if any work, one that works has to stay.
        """
        same = all(getattr(options, name) == getattr(self._options, name) for name in _CONNECTING)
        kept = {url.removeprefix(_DNS) for url in {*options.backends} & {*self._options.backends}}
        working = {replica.url for replica in self.healthy(self.identity)}
        return same and bool(kept & working if working else kept)

    def configure(self, options: ModelOptions) -> None:
        """Replicas that are still listed keep their connections and breakers."""
        self._options = options
        for replica in self.replicas:
            replica.endpoint.closed = False  # an embedded gateway may be started again
        listed = {url.removeprefix(_DNS) for url in options.backends}
        for replica in list(self.replicas):
            replica.options = options
            if replica.url not in listed:
                self._remove(replica)
        self.count_places()

    def close(self) -> None:
        for replica in self.replicas:
            replica.endpoint.close()

    async def watch(self, checked: Callable[[], None]) -> None:
        """Run until cancelled, calling `checked` after every health check. The replicas stay."""
        async with asyncio.TaskGroup() as tasks:
            if self._network.tls.files:
                tasks.create_task(self._renew_certificates())
            for url in dict.fromkeys(self._options.backends):
                if url.startswith(_DNS):
                    tasks.create_task(self._follow(url.removeprefix(_DNS), tasks, checked))
                else:
                    tasks.create_task(self._tend(self._replica(url), checked))

    def _replica(self, url: str, address: str | None = None) -> Replica:
        for replica in self.replicas:
            if (replica.url, replica.address) == (url, address):
                return replica
        self.replicas.append(Replica(url, self._options, address, self._network))
        return self.replicas[-1]

    def _remove(self, replica: Replica) -> None:
        """Calls on it run to their end."""
        self.replicas.remove(replica)
        self.count_places()
        self.deaths.forget(replica)
        self.router.forget(replica)
        replica.endpoint.close()

    async def _tend(self, replica: Replica, checked: Callable[[], None]) -> NoReturn:
        while True:
            replica.endpoint.heard = False
            began = monotonic()
            fault = await replica.check()
            if fault:
                self._after_failed_check(replica, fault, began)
            self.count_places()
            checked()
            interval = self._options.health_interval
            if replica.dialect is None and not (fault and fault.detail.startswith("HTTP 4")):
                interval = min(interval, _FIRST_CONTACT_INTERVAL)
            elif replica.dialect and not fault:
                interval *= replica.dialect.quiet_checks
            await asyncio.sleep(interval)
            if replica.sleep and self.settled:
                await replica.sleep.rest(busy=replica.load > 0)

    def _after_failed_check(self, replica: Replica, fault: BackendFault, began: float) -> None:
        if isinstance(fault, OutOfFiles):
            if monotonic() >= self._complain_at:
                self._complain_at = monotonic() + _COMPLAINT_SECONDS
                log.warning("Backends cannot be checked: %s", fault.message)
        elif shows_death(fault):
            self.router.note_death(replica)
            self.deaths.note_death(replica)
        elif self._should_abandon(replica, fault):
            self.deaths.note_death(replica, since=began)
            replica.endpoint.fail_calls(fault)

    def _should_abandon(self, replica: Replica, fault: BackendFault) -> bool:
        """A busy replica may miss a check too, but a frozen one also sends nothing on any call."""
        frozen = fault.code == "backend_timeout" and not replica.endpoint.heard
        return frozen and bool(self._options.fallback or any(r.available for r in self.serving()))

    async def _renew_certificates(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CERTIFICATE_INTERVAL)
            renewal = Errand(self._network.tls.renew)
            await renewal.wait(None)
            try:
                if renewal.result():
                    log.info("New certificates are in use for %s", self._options.name or "backends")
                    for replica in self.replicas:
                        replica.endpoint.drop_idle()
            except SetupError as error:
                log.warning("The earlier certificates stay in use: %s", error)

    async def _follow(
        self, url: str, tasks: asyncio.TaskGroup, checked: Callable[[], None]
    ) -> NoReturn:
        """Keep one replica per address of a DNS name."""
        name = HostName(urlsplit(url).hostname or "")
        tended = {
            replica.address: tasks.create_task(self._tend(replica, checked))
            for replica in self.replicas
            if replica.url == url and replica.address
        }
        failing = False
        while True:
            try:
                addresses = await resolve(name, self._options.health_timeout)
            except OSError as error:  # the last answer stands
                if not failing:
                    log.warning("Cannot resolve %s: %s", name.name, error)
                failing = True
            else:
                failing = False
                for address in tended.keys() - addresses:
                    tended.pop(address).cancel()
                    self._remove(self._replica(url, address))
                    checked()
                for address in sorted(addresses - tended.keys()):
                    replica = self._replica(url, address)
                    tended[address] = tasks.create_task(self._tend(replica, checked))
            await asyncio.sleep(self._options.health_interval)


async def resolve(name: HostName, seconds: float) -> set[str]:
    found = set(await name.look_up(seconds))
    return {one for one in found if ":" not in one} or found  # a dual-stack server counts once
