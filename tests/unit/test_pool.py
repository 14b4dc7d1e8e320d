"""The leading model, the breaker, the waits between retries, and replicas from DNS."""

import asyncio
import socket
from contextlib import asynccontextmanager
from time import monotonic
from types import SimpleNamespace

import orjson
import pytest

from gateway.config.settings import ModelOptions
from gateway.core.errors import BackendFault, backend_error
from gateway.resources.errands import HostName
from gateway.telemetry.metrics import Metrics
from gateway.upstream import breaker, pool
from gateway.upstream import retries as retrying
from gateway.upstream.dialects.base import Facts
from gateway.upstream.dialects.llamacpp import LlamaCpp
from gateway.upstream.replica import Replica, identify
from gateway.upstream.routing.affinity import NO_PREFIX
from gateway.upstream.sending import send
from tests.support.waiting import DEADLINE

OPTIONS = ModelOptions()


def replicas(*models):
    """Healthy replicas, each of the model that is named."""
    made = [Replica(f"http://replica{place}.test", OPTIONS) for place in range(len(models))]
    for replica, model in zip(made, models, strict=True):
        replica.dialect, replica.problem = LlamaCpp(Facts(model)), None
        replica.identity = identify(replica.dialect)
    return made


@pytest.mark.parametrize(
    ("models", "unwell", "leader"),
    [("abb", [], 1), ("ab", [], 0), ("abb", [1], 2), ("aba", [0], 2), ("abb", [1, 2], 0)],
)
def test_the_model_is_the_one_that_most_replicas_serve(models, unwell, leader):
    fleet = pool.Pool(OPTIONS)
    fleet.replicas = replicas(*models)
    for place in unwell:
        fleet.replicas[place].problem = "down"
    assert fleet.leader() is fleet.replicas[leader]


def test_an_open_breaker_lets_one_trial_through_at_a_time(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(breaker, "monotonic", lambda: clock.now)
    one = breaker.Breaker()
    for _ in range(3):
        assert one.closed
        one.failed()
    assert not one.closed
    clock.now += 3
    assert one.closed
    one.chosen()
    assert not one.closed
    one.succeeded()
    one.chosen()
    assert one.closed


@pytest.fixture
def waits(monkeypatch):
    """The waits between retries, which take no time."""
    seen = []

    async def sleep(seconds):
        seen.append(seconds)

    monkeypatch.setattr(retrying, "asyncio", SimpleNamespace(sleep=sleep))
    return seen


def attempts_on(count, seconds=DEADLINE):
    fleet = pool.Pool(OPTIONS)
    fleet.replicas = replicas(*"m" * count)
    backends = retrying.Backends(fleet, fleet.replicas[0].identity, "m", OPTIONS, send, Metrics())
    return retrying.Retries(backends, NO_PREFIX, monotonic() + seconds)


async def test_retries_on_one_replica_wait_a_random_and_growing_time(waits):
    for _ in range(100):
        attempts = attempts_on(1)
        assert [await attempts.retry(backend_error("failed")) for _ in range(3)] == [1, 1, 0]
    first, second = waits[::2], waits[1::2]
    assert len(set(waits)) == 200
    assert max(first) <= 0.2 < max(second) <= 0.4


async def test_moving_to_a_sound_replica_does_not_wait(waits):
    assert await attempts_on(2).retry(backend_error("failed"))
    assert not waits


@pytest.mark.parametrize(("asked", "retried"), [(1, True), (60, False)])
async def test_a_backends_retry_after_is_honoured(waits, asked, retried):
    assert await attempts_on(1).retry(BackendFault("overloaded", "", "", asked)) is retried
    assert [wait >= asked for wait in waits] == [True] * retried


async def test_an_answer_that_outlasts_its_deadline_is_not_the_replicas_fault():
    attempts = attempts_on(2, seconds=0)
    for _ in range(3):
        assert not await attempts.retry(BackendFault("backend_timeout", ""), midway=True)
    assert attempts.replica.available


async def until(condition):
    async with asyncio.timeout(DEADLINE):
        while not condition():
            await asyncio.sleep(0.005)


@asynccontextmanager
async def watched(url):
    fleet = pool.Pool(ModelOptions(backends=[url], dialect="tgi", health_interval=0.02))
    watching = asyncio.create_task(fleet.watch(lambda: None))
    try:
        yield fleet
        assert not watching.done()
    finally:
        watching.cancel()
        await asyncio.wait([watching])


async def test_replicas_come_and_go_with_a_dns_name(monkeypatch):
    release, answer = asyncio.Event(), {"127.0.0.2", "127.0.0.3"}

    async def resolve(name, seconds):
        assert name.name == "pods.test"
        if not answer:
            raise socket.gaierror("no such name")
        return set(answer)

    async def pod(reader, writer):
        body = orjson.dumps({"model_id": "m", "max_total_tokens": 99})
        if (await reader.read(4096)).startswith(b"POST"):
            await release.wait()
            body = writer.get_extra_info("sockname")[0].encode()
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + body)
        writer.close()

    def healthy(fleet):
        return {r.endpoint.url.split(":")[1][2:] for r in fleet.replicas if r.available}

    monkeypatch.setattr(pool, "resolve", resolve)
    try:
        first = await asyncio.start_server(pod, "127.0.0.2", 0)
    except OSError:
        pytest.skip("this system has only one loopback address")
    port = first.sockets[0].getsockname()[1]
    rest = await asyncio.start_server(pod, ["127.0.0.3", "127.0.0.4"], port)
    async with first, rest, watched(f"dns+http://pods.test:{port}") as fleet:
        await until(lambda: healthy(fleet) == answer)
        leaving, staying = fleet.replicas
        call = asyncio.create_task(leaving.endpoint.post("/", b"", b"", monotonic() + DEADLINE))
        answer ^= {"127.0.0.2", "127.0.0.4"}
        await until(lambda: healthy(fleet) == answer and len(fleet.replicas) == 2)
        assert staying in fleet.replicas
        release.set()
        assert await (await call).read_all(monotonic() + DEADLINE) == b"127.0.0.2"
        answer.clear()
        await asyncio.sleep(0.1)
        assert healthy(fleet) == {"127.0.0.3", "127.0.0.4"}


async def test_a_name_that_cannot_be_looked_up_is_a_warning(caplog):
    async with watched("dns+http://empty..label:80") as fleet:
        await until(lambda: "Cannot resolve" in caplog.text)
        assert not fleet.replicas


async def test_a_dual_stack_name_is_one_replica():
    assert await pool.resolve(HostName("localhost"), DEADLINE) == {"127.0.0.1"}
