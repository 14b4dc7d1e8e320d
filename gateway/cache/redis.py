"""The connection to Redis: one server, Sentinel or Cluster. No answer ever depends on it."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic
from typing import Any, NoReturn
from urllib.parse import urlsplit

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import (
    ClusterDownError,
    ReadOnlyError,
    RedisClusterException,
    RedisError,
    ResponseError,
)

from gateway.core.errors import SetupError
from gateway.telemetry.metrics import Metrics

log = logging.getLogger("gateway")

_CONNECTIONS = 32
_CHECK_SECONDS = 1.0
_EVERY_SHARD = {"target_nodes": RedisCluster.PRIMARIES}
_COMPLAINT_SECONDS = 60.0
_FORMS = (
    "the URL has a wrong port, database or option. Write redis://host:6379/0, "
    "redis+sentinel://host1:26379,host2:26379/service/0 or redis+cluster://host1:6379,host2:6379, "
    "and percent-encode the password"
)
_FAILURES = (RedisError, RedisClusterException, OSError)


class RedisLink:
    """A failure costs one short timeout. Redis is then skipped until a check finds it well."""

    def __init__(self, url: str, timeout: float, metrics: Metrics) -> None:
        self.up = True
        self._metrics = metrics
        self._url = url
        self._timeout = timeout
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        self._complain_at = 0.0
        try:
            self._client = _connect(url, timeout)
        except (ValueError, TypeError, RedisError, RedisClusterException):
            # The error's own text may quote the password.
            raise SetupError(f"redis: {_FORMS}") from None

    @property
    def address(self) -> str:
        """The URL without its secrets."""
        parts = urlsplit(self._url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    async def run(self, *command: str | bytes | float) -> Any:
        """The command's result, or None if Redis is away or refuses it."""
        async with self._turns:
            if not self.up:
                return None
            try:
                async with asyncio.timeout(self._timeout):
                    return await self._client.execute_command(*command)
            except (ReadOnlyError, ClusterDownError) as error:  # a failover is under way
                self._lost(error)
            except ResponseError as error:  # full, for one: reads still work and cost no wait
                if monotonic() > self._complain_at:
                    self._complain_at = monotonic() + _COMPLAINT_SECONDS
                    log.warning("Redis refused %s: %s", command[0], error)
            except _FAILURES as error:
                self._lost(error)
        return None

    def _lost(self, error: Exception) -> None:
        if self.up and monotonic() > self._complain_at:
            self._complain_at = monotonic() + _COMPLAINT_SECONDS
            reason = str(error) or type(error).__name__
            log.warning("Redis is away, so nothing is cached and limits are local: %s", reason)
        self.up = False
        self._metrics.redis_up.set(0)

    async def watch(self) -> NoReturn:
        """Run until cancelled."""
        try:
            while True:
                await self._check()
                await asyncio.sleep(_CHECK_SECONDS)
        finally:
            # A client belongs to one event loop, and the next watch may run on another.
            stale, self._client = self._client, _connect(self._url, self._timeout)
            await self._close(stale)

    async def _check(self) -> None:
        # A new client finds a new primary or cluster layout, and holds no dead connection.
        client = self._client if self.up else _connect(self._url, self._timeout)
        try:
            async with asyncio.timeout(max(2.0, self._timeout)):
                await client.ping(**_EVERY_SHARD if isinstance(client, RedisCluster) else {})
        except _FAILURES as error:
            self._lost(error)
            stale = client
        else:
            if client is self._client:
                self._metrics.redis_up.set(self.up)
                return
            stale, self._client, self.up = self._client, client, True
            self._metrics.redis_up.set(1)
            log.info("Redis is back")
        await self._close(stale)

    async def _close(self, client: Any) -> None:
        sentinel = getattr(getattr(client, "connection_pool", None), "sentinel_manager", None)
        for one in (client, *(sentinel.sentinels if sentinel else ())):
            with suppress(*_FAILURES):
                async with asyncio.timeout(self._timeout):
                    await one.aclose()


def _connect(url: str, timeout: float) -> Any:
    """Makes no connection yet. The client's own retries and long timeouts would stall requests."""
    parts = urlsplit(url)
    scheme, _, mode = parts.scheme.partition("+")
    patience: dict[str, Any] = {
        "socket_connect_timeout": timeout,
        "socket_timeout": max(1.0, timeout),
        # One more try, at once, gets past a pooled connection that the server has closed.
        "retry": Retry(NoBackoff(), 1),
        "protocol": 2,
    }
    if not mode:
        return _checked(Redis.from_url(url, **patience))
    login, at, hosts = parts.netloc.rpartition("@")
    default_port = 26379 if mode == "sentinel" else 6379
    nodes = [urlsplit(f"//{host}") for host in hosts.split(",")]
    addresses = [(node.hostname or "localhost", node.port or default_port) for node in nodes]
    options: dict[str, Any] = dict(parse_url(f"{scheme}://{login}{at}?{parts.query}"))
    options.pop("connection_class", None)
    tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
    common: dict[str, Any] = patience | tls | ({"ssl": True} if scheme == "rediss" else {})
    path = parts.path.strip("/")
    if mode == "cluster":
        startup = [ClusterNode(*one) for one in addresses]
        options.setdefault("db", int(path or 0))
        return RedisCluster(startup_nodes=startup, **options | common)
    service, _, database = path.partition("/")
    login_to_sentinels = {
        name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")
    }
    watching = common | login_to_sentinels | {"socket_timeout": timeout}
    options.setdefault("db", int(database or 0))
    sentinel = Sentinel(addresses, sentinel_kwargs=watching)
    return _checked(sentinel.master_for(service or "mymaster", **options | common))


def _checked(client: Any) -> Any:
    client.connection_pool.make_connection()  # refuses unknown options in the URL
    return client
