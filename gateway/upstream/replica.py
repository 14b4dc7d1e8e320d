"""One backend server: what it is, whether it is well, and one generation on it."""

import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic, time
from typing import Any, NamedTuple, TypeVar

import orjson

from gateway.config.settings import ModelOptions
from gateway.core.calls import Period
from gateway.core.errors import BackendFault, GatewayError
from gateway.core.events import Steps, TokenShortcut
from gateway.core.garbage import detached
from gateway.core.request import BackendCall, Json
from gateway.core.trace import CallRecord
from gateway.resources.threads import in_thread
from gateway.upstream.bounds import reply_bytes, side_reply_bytes
from gateway.upstream.breaker import Breaker
from gateway.upstream.dialects import DETECTED, NAMED
from gateway.upstream.dialects.base import Dialect, Fetch, Wanted, status_error
from gateway.upstream.dialects.framing import parse_json
from gateway.upstream.dialing import Network
from gateway.upstream.faults import OutOfFiles
from gateway.upstream.fitting import fitted
from gateway.upstream.reading import MALFORMED, Stream, decode_whole, malformed
from gateway.upstream.sleep import Sleep, scales_to_zero
from gateway.upstream.transport import Connection, Endpoint
from gateway.upstream.waits import asked_wait

log = logging.getLogger("gateway")
T = TypeVar("T")
Identity = tuple[str, str, str | None]

_INLINE_BYTES = 128 * 1024  # a longer reply is decoded in a thread
_MOST_PERIODS = 8


def identify(dialect: Dialect) -> Identity:
    """Replicas of one model agree on this."""
    return dialect.name, dialect.facts.model_id, dialect.facts.revision


class LastFault(NamedTuple):
    time: float  # in Unix seconds
    message: str


class Reply(NamedTuple):
    status: int
    headers: Mapping[bytes, bytes]
    body: bytes


class Replica:
    def __init__(
        self,
        url: str,
        options: ModelOptions,
        address: str | None = None,
        network: Network | None = None,
    ) -> None:
        self.url, self.address = url, address
        self.endpoint = Endpoint(
            url, options.backend_token, options.connect_timeout, address, network
        )
        self.dialect: Dialect | None = None
        self.identity: Identity | None = None  # as of the last check that it passed
        self.checked = False
        self.problem: str | None = "not checked yet"  # None while it passes its checks
        self.failed_check: BackendFault | None = None  # the cause of `problem`
        self.last_fault: LastFault | None = None  # of a check or a call; it stays after recovery
        self.died_at: float | None = None  # as a `monotonic` time, until it shows life again
        self.breaker = Breaker()
        self.key_breakers: dict[str, Breaker] = {}  # for failures that only one key has had
        self.periods = [Period()]  # those that no check has confirmed yet; the last is now
        self.sleep = Sleep(options) if scales_to_zero(url, options) else None
        self.load = 0
        self.options = options

    @property
    def available(self) -> bool:
        return self.problem is None and self.breaker.closed

    def available_to(self, key: str) -> bool:
        own = self.key_breakers.get(key)
        return self.available and (own is None or own.closed)

    @property
    def places(self) -> int | None:
        """How many calls it runs at once. None if nothing says."""
        reported = self.dialect.facts.places if self.dialect else None
        return self.options.replica_concurrency or reported

    @property
    def is_full(self) -> bool:
        places = self.places
        return places is not None and self.load >= places

    async def check(self) -> BackendFault | None:
        """Ask the server what it is. That proves it alive, and shows a change of model."""
        if len(self.periods) < _MOST_PERIODS:
            self.periods.append(Period())
        found = await self.probe()
        if isinstance(found, OutOfFiles) and self.problem is None:
            return found  # nothing was learned of the replica
        fault = found if isinstance(found, BackendFault) else None
        if isinstance(found, Dialect):
            self._recognise(found)
            self.died_at = None
        problem = fault and self.note(fault)
        if problem and problem != self.problem:
            log.warning("Waiting for %s: %s", self.endpoint.url, problem)
        elif not problem and self.problem and self.checked:
            log.info("%s is up", self.endpoint.url)
            self.breaker.succeeded()  # the outage explains its failures, and is over
            self.key_breakers.clear()
        self.problem, self.failed_check, self.checked = problem or None, fault, True
        if self.sleep:
            self.sleep.note_check(fault)
        return fault

    async def probe(self) -> Dialect | BackendFault:
        """What a check would find. It changes nothing."""
        try:
            return await self._detect()
        except BackendFault as error:
            return detached(error)
        except MALFORMED as error:
            return malformed(error)

    def note(self, fault: BackendFault) -> str:
        message = f"{fault.message} {fault.detail}".strip()
        self.last_fault = LastFault(time(), message)
        return message

    def _recognise(self, dialect: Dialect) -> None:
        before, self.dialect, self.identity = self.identity, dialect, identify(dialect)
        if before in (None, self.identity):
            while len(self.periods) > 1:
                self.periods.pop(0).confirm()
        else:
            doubtful, self.periods = self.periods, [Period()]
            for period in doubtful:
                period.overturn()

    async def _detect(self) -> Dialect:
        named = self.options.dialect
        candidates = [NAMED[named]] if named else list(DETECTED.values())
        candidates.sort(key=lambda candidate: not isinstance(self.dialect, candidate))
        options = self.options
        for candidate in candidates:
            same = isinstance(self.dialect, candidate) and self.problem is None
            known = self.dialect.facts if self.dialect and same else None
            wanted = Wanted(options.backend_model, options.name, options.context_length, known)
            if dialect := await candidate.detect(self.ask, wanted):
                return dialect
        names = " or ".join(candidate.name for candidate in candidates)
        advice = "" if named else " If it has only OpenAI's chat route, set dialect: openai."
        raise BackendFault("backend_unavailable", f"It does not answer like {names}.{advice}")

    async def ask(self, path: str, body: Json | None) -> Any:
        """A dialect's `Fetch` for discovery and health checks."""
        data = None if body is None else orjson.dumps(body)
        return _fetched(*await self.endpoint.ask(path, data, self.options.health_timeout))

    async def side_call(
        self,
        question: Callable[[Dialect, Fetch], Awaitable[T]],
        vet: Callable[[str, Json | None], None],
    ) -> T:
        """Let the dialect make side calls, such as tokenizing. `vet` sees each of them first."""

        def fetch(path: str, body: Json | None) -> Awaitable[Any]:
            vet(path, body)
            return self._post(path, body)

        if self.sleep:
            await self._wake(self.sleep, math.inf)
        assert self.dialect is not None
        try:
            return await question(self.dialect, fetch)
        except MALFORMED as error:
            raise malformed(error) from None

    async def _wake(self, sleep: Sleep, deadline: float) -> None:
        before = self.identity
        await sleep.wake(deadline)
        if self.identity != before:
            message = "The backend woke with another model. Try again."
            raise BackendFault("backend_unavailable", message, retry_after=1)

    async def _post(self, path: str, body: Json | None) -> Any:
        deadline = monotonic() + self.options.idle_timeout
        data = orjson.dumps(body)
        connection = await self.endpoint.post(path, data, b"", deadline)
        try:
            reply = await connection.read_all(deadline, side_reply_bytes(data))
            return _fetched(connection.status, reply)
        finally:
            self.endpoint.release(connection, finished=False)

    async def call(
        self, path: str, body: bytes, headers: bytes, deadline: float, most_bytes: int
    ) -> Reply:
        """Work that has one whole reply, such as embedding. It counts as load."""
        if self.sleep:
            await self._wake(self.sleep, deadline)
            headers += self.sleep.header
        connection = None
        self.load += 1
        try:
            connection = await self.endpoint.post(path, body, headers, deadline)
            reply = await connection.read_all(deadline, most_bytes)
            return Reply(connection.status, connection.headers, reply)
        finally:
            self.load -= 1
            if connection is not None:
                self.endpoint.release(connection, finished=False)

    async def generate(
        self,
        call: BackendCall,
        headers: bytes,
        deadline: float,
        record: CallRecord | None = None,
        waited: float = 0,
        shortcut: TokenShortcut | None = None,
    ) -> Steps:
        """Yields until a step that ends or pauses the answer. Closing it cancels the call."""
        if self.sleep:
            await self._wake(self.sleep, deadline)
            headers += self.sleep.header
        dialect, options = self.dialect, self.options
        assert dialect is not None
        call = await fitted(call, dialect)
        path, body = dialect.encode(call)
        data = orjson.dumps(body)
        if record is not None:
            record.path, record.payload = path, orjson.loads(data)
        due = deadline
        if call.stream:
            due = min(deadline, monotonic() + options.first_token_timeout - waited)
        connection = stream = None
        self.load += 1
        try:
            connection = await self.endpoint.post(path, data, headers, due)
            del body, data
            if connection.status != 200:
                raise _refusal(
                    dialect, connection, await connection.read_all(due, reply_bytes(call))
                )
            decoder = dialect.decoder(call)
            if not call.stream:
                reply = await connection.read_all(due, reply_bytes(call))
                if len(reply) > _INLINE_BYTES:
                    step = await in_thread(decode_whole, decoder, reply, connection.headers)
                else:
                    step = decode_whole(decoder, reply, connection.headers)
                del reply
                yield step
                return
            stream = Stream(connection, decoder, due, deadline, options.idle_timeout, shortcut)
            while not stream.finished:
                if arrived := await stream.read():
                    yield arrived
                await stream.go_on()
        except MALFORMED as error:
            raise malformed(error) from None
        finally:
            self.load -= 1
            if connection is not None:
                self.endpoint.release(connection, stream is not None and stream.finished)


def _fetched(status: int, body: bytes) -> Any:
    if status == 200:
        try:
            return parse_json(body)
        except BackendFault:
            return None  # a web page that answers every path
    error = status_error(status, "")
    if isinstance(error, BackendFault) and (status in (401, 403, 429) or status > 501):
        raise error
    return None


def _refusal(dialect: Dialect, connection: Connection, body: bytes) -> GatewayError:
    try:
        reply = parse_json(body)
    except BackendFault:
        reply = body.decode(errors="replace")
    error = dialect.error(connection.status, reply)
    if isinstance(error, BackendFault) and (wait := asked_wait(connection.headers)) is not None:
        error.retry_after = wait
    return error
