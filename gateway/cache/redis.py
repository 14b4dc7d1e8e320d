"""The connection to Redis: one server, Sentinel or Cluster. No answer ever depends on it."""

import asyncio
import logging
import re
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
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
    NoPermissionError,
    OutOfMemoryError,
    ReadOnlyError,
    RedisClusterException,
    RedisError,
    ResponseError,
)

from gateway.core.errors import SetupError
from gateway.resources.errands import HostName
from gateway.telemetry.metrics import Metrics

log = logging.getLogger("gateway")

Command = tuple[str | bytes | float, ...]

_CONNECTIONS = 32
_CHECK_SECONDS = 1.0
_EVERY_SHARD = {"target_nodes": RedisCluster.PRIMARIES}
_LINES_PER_MINUTE = 6
_PROBE_KEY = "gateway:1:probe"  # never exists, so setting it "only if it exists" writes nothing
_WITHOUT = "nothing is cached and limits are local"
_BACK = "Redis is back"
# Refusals of every write, such as with a full disk. Older servers wrap them in a script's error.
_REFUSAL = re.compile(r"\b(OOM|READONLY|MISCONF|NOREPLICAS|BUSY|unknown command|can't run)\b")
_FORMS = (
    "the URL has a wrong port, database or option. Write redis://host:6379/0, "
    "redis+sentinel://host1:26379,host2:26379/service/0 or redis+cluster://host1:6379,host2:6379, "
    "and percent-encode the password"
)
_FAILURES = (RedisError, RedisClusterException, OSError)


class RedisLink:
    """A failure costs one short timeout. Redis is then skipped until a check finds it well."""

    def __init__(self, url: str, timeout: float, metrics: Metrics) -> None:
        self.problem: str | None = None  # why it is away, or what it refuses
        self._answers = True  # a Redis that is full can still be read
        self._metrics = metrics
        self._url = url
        self._timeout = timeout
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        self._probe: Command = ("SET", _PROBE_KEY, "", "XX")
        self._announced_well = True
        self._announced_at: deque[float] = deque(maxlen=_LINES_PER_MINUTE)
        self._complain_at = 0.0
        try:
            self._client = connect(url, timeout)
            self._hosts = _host_names(url)
        except (ValueError, TypeError, RedisError, RedisClusterException):
            # The error's own text may quote the password.
            raise SetupError(f"redis: {_FORMS}") from None

    @property
    def up(self) -> bool:
        return self.problem is None

    @property
    def address(self) -> str:
        """The URL without its secrets."""
        parts = urlsplit(self._url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    async def run(self, *command: str | bytes | float) -> Any:
        """The command's result, or None if Redis is away or refuses it."""
        return await self._attempt(lambda client: client.execute_command(*command), command)

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None] | None:
        def read(client: Any) -> Any:
            return (client.mget_nonatomic if isinstance(client, RedisCluster) else client.mget)(
                keys
            )

        values: list[bytes | None] | None = await self._attempt(read, ("GET", keys[0]))
        return values

    async def run_many(self, commands: Sequence[Command]) -> None:
        """In one exchange with each shard."""

        async def send(client: Any) -> None:
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            # If the client raised it, the error would quote the command's value.
            for result in await pipeline.execute(raise_on_error=False):
                if isinstance(result, _FAILURES):
                    return self._note(result, commands[0])
            return None

        await self._attempt(send, commands[0])

    async def _attempt(self, work: Callable[[Any], Awaitable[Any]], command: Command) -> Any:
        """`command` stands for the work, if Redis refuses it."""
        if not (self._answers and await self._take_turn()):
            return None
        try:
            if self._answers:
                async with asyncio.timeout(self._timeout):
                    return await work(self._client)
        except _FAILURES as error:
            self._note(error, command)
        finally:
            self._turns.release()
        return None

    async def _take_turn(self) -> bool:
        """Behind a Redis that is slow but never too slow, the line would have no end."""
        if not self._turns.locked():
            return await self._turns.acquire()
        with suppress(TimeoutError):
            async with asyncio.timeout(max(_CHECK_SECONDS, self._timeout)):
                return await self._turns.acquire()
        return False

    def _note(self, error: Exception, command: Command) -> None:
        reason = str(error) or type(error).__name__
        if isinstance(error, ReadOnlyError):  # a failover is under way, or the URL is a replica's
            self._fail(f"Redis is read-only, so {_WITHOUT}: {reason}", answers=False)
        elif isinstance(error, ClusterDownError) or not isinstance(error, ResponseError):
            self._fail(f"Redis is away, so {_WITHOUT}: {reason}", answers=False)
        elif isinstance(error, OutOfMemoryError | NoPermissionError) or _REFUSAL.search(reason):
            self._probe = _harmless(command)
            what = "is full" if isinstance(error, OutOfMemoryError) else f"refuses {command[0]!s}"
            self._fail(f"Redis {what}, so caching and shared limits may fail: {reason}", True)
        elif monotonic() > self._complain_at:  # about one key, such as its type
            self._complain_at = monotonic() + 60
            log.warning("Redis refused %s: %s", command[0], reason)

    def _fail(self, problem: str, answers: bool) -> None:
        self.problem, self._answers = problem, self._answers and answers
        self._publish()

    def _publish(self) -> None:
        """One line for each change, but few a minute: a Redis at its limit changes all the time."""
        self._metrics.redis_up.set(self.up)
        times = self._announced_at
        quiet = len(times) == _LINES_PER_MINUTE and monotonic() < times[0] + 60
        if self.up != self._announced_well and not quiet:
            self._announced_well = self.up
            times.append(monotonic())
            log.log(logging.INFO if self.up else logging.WARNING, "%s", self.problem or _BACK)

    async def watch(self) -> NoReturn:
        """Run until cancelled."""
        try:
            while True:
                await self._check()
                await asyncio.sleep(_CHECK_SECONDS)
        finally:
            # A client belongs to one event loop, and the next watch may run on another.
            stale, self._client = self._client, connect(self._url, self._timeout)
            await close(stale, self._timeout)

    async def _check(self) -> None:
        patience, probe = max(2.0, self._timeout), self._probe
        try:
            if not self._answers:
                await self._reconnect(patience)
            async with asyncio.timeout(patience):
                every_shard = _EVERY_SHARD if isinstance(self._client, RedisCluster) else {}
                await self._client.ping(**every_shard)
                await self._client.execute_command(*probe)  # it answers a ping even when full
        except _FAILURES as error:
            if isinstance(error, ResponseError):
                self._answers = True  # unless `_note` finds otherwise
            self._note(error, probe)
        else:
            self.problem, self._answers = None, True
        self._publish()

    async def _reconnect(self, patience: float) -> None:
        """A new client finds a new primary or cluster layout, and holds no dead connection."""
        # The client looks names up in the loop's few threads, which a DNS that hangs would fill.
        found = await asyncio.gather(
            *(host.look_up(patience) for host in self._hosts), return_exceptions=True
        )
        if found and all(isinstance(one, OSError) for one in found):
            raise OSError(f"cannot resolve {self._hosts[0].name}: {found[0]}")
        stale, self._client = self._client, connect(self._url, self._timeout)
        await close(stale, self._timeout)


def _harmless(command: Command) -> Command:
    """One that is refused for as long as this is, on the same shard, and that changes nothing."""
    scripted = command[0] in ("EVAL", "EVALSHA")
    key = command[3 if scripted else 1]
    key = key.decode(errors="replace") if isinstance(key, bytes) else str(key)
    if not key.endswith(":probe"):  # the same prefix for access rules, the same hash for a cluster
        key += ":probe" if "{" in key else f"{{{key}}}:probe"
    if scripted:
        return "EVAL", "return redis.call('SET', KEYS[1], '', 'XX')", 1, key
    return ("GET", key) if command[0] == "GET" else ("SET", key, "", "XX")


def _host_names(url: str) -> list[HostName]:
    hosts = urlsplit(url).netloc.rpartition("@")[2].split(",")
    return [HostName(name) for host in hosts if (name := urlsplit(f"//{host}").hostname)]


async def close(client: Any, timeout: float) -> None:
    sentinel = getattr(getattr(client, "connection_pool", None), "sentinel_manager", None)
    for one in (client, *(sentinel.sentinels if sentinel else ())):
        with suppress(*_FAILURES):
            async with asyncio.timeout(timeout):
                await one.aclose()


def connect(url: str, timeout: float) -> Any:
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
