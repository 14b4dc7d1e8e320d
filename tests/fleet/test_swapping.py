"""Settings are a value that can be swapped. Connections, queues and counters outlive it."""

import asyncio
import socket
import weakref
from contextlib import asynccontextmanager

import httpx
import pytest

from gateway.app import Gateway, NotAnswering
from gateway.config.sources import settings_from
from gateway.core.errors import SetupError
from tests.support.backends.script import Gate
from tests.support.backends.tgi import Tgi
from tests.support.served import CHAT, user
from tests.support.waiting import eventually


class Running:
    def __init__(self, gateway, client):
        self.gateway, self.client = gateway, client

    async def apply(self, **config):
        await self.gateway.apply(settings_from(config, {}))

    async def chat(self, text="Hi", model="a", key="none"):
        body, headers = (
            {"model": model, "messages": [user(text)]},
            {"authorization": f"Bearer {key}"},
        )
        return await self.client.post(CHAT, json=body, headers=headers)


@asynccontextmanager
async def running(**config):
    gateway = Gateway(settings_from(config, {}))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(gateway), base_url="http://gateway")
    async with gateway.running(), client:
        await gateway.first_contact()
        yield Running(gateway, client)


@pytest.fixture
def first():
    with Tgi() as backend:
        yield backend


@pytest.fixture
def second():
    with Tgi() as backend:
        yield backend


async def test_a_changed_model_keeps_its_connection_its_cache_and_its_metrics(first):
    async with running(backend=first.url, health_interval=60) as app:
        await app.chat()
        (replica,) = app.gateway.service.catalog.models[0].generator.pool.replicas
        (connection,) = replica.endpoint.idle
        await app.apply(backend=first.url, health_interval=60, retries=0)
        assert (await app.chat()).headers["x-cache"] == "hit"
        await app.apply(backend=first.url, health_interval=60, defaults={"max_tokens": 1})
        assert (await app.chat()).json()["choices"][0]["message"]["content"] == "Hello"
        assert list(replica.endpoint.idle) == [connection]
        assert 'status="200"} 3.0' in (await app.client.get("/metrics")).text


async def test_a_running_request_outlives_its_model(first, second):
    first.play("Hello", gate := Gate(), " world")
    models = {"a": {"backend": first.url}, "b": {"backend": second.url}}
    async with running(models=models) as app:
        pending = asyncio.create_task(app.chat())
        await asyncio.to_thread(gate.wait_until_reached)
        await app.apply(models={"b": models["b"], "c": models["b"]})
        assert [(await app.chat(model=name)).status_code for name in "abc"] == [404, 200, 200]
        gate.open()
        assert (await pending).json()["choices"][0]["message"]["content"] == "Hello world"
        assert 'gateway_replicas{model="a"' not in (await app.client.get("/metrics")).text


async def test_a_removed_model_is_freed_and_equal_tokenizers_are_loaded_once(first):
    def models(names):
        return {name: {"backend": first.url} for name in names}

    async with running(models=models("ab")) as app:
        assert (await app.chat()).status_code == 200
        profiles = [model.generator.profile for model in app.gateway.service.catalog.models]
        assert profiles[0].tokenizing.vocabulary is profiles[1].tokenizing.vocabulary is not None
        removed = weakref.ref(profiles[0])
        del profiles
        await app.apply(models=models("bc"))
        await asyncio.to_thread(eventually, lambda: removed() is None, "its end")


async def test_replicas_come_and_go(first, second):
    async with running(backend=first.url, cache="off") as app:
        for backends in ([first.url, second.url], [second.url]):
            await app.apply(backends=backends, cache="off")
        assert {(await app.chat(str(number))).status_code for number in range(8)} == {200}
        assert (len(first.calls), len(second.calls)) == (0, 8)


async def test_the_last_replica_that_works_stays_until_another_does(first):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        loading = f"http://127.0.0.1:{unused.getsockname()[1]}"
        async with running(name="a", backends=[first.url, loading]) as app:
            with pytest.raises(NotAnswering):
                await app.apply(name="a", backends=[loading])
            assert (await app.chat()).status_code == 200


async def test_a_keys_use_outlives_its_secret_and_its_limit(first):
    def keys(secret, limit):
        return [{"name": "team", "key": secret, "requests_per_minute": limit}]

    async with running(backend=first.url, keys=keys("old", 1)) as app:
        assert [(await app.chat(key="old")).status_code for _ in range(2)] == [200, 429]
        await app.apply(backend=first.url, keys=keys("new", 2))
        statuses = [(await app.chat(key=key)).status_code for key in ("old", "new", "new")]
        assert statuses == [401, 200, 429]


async def test_the_queue_counts_requests_from_before_the_swap(first):
    first.play_each([gate := Gate(), "slow"], ["quick"])
    async with running(backend=first.url, max_in_flight=5, max_queue=0) as app:
        pending = asyncio.create_task(app.chat("first"))
        await asyncio.to_thread(gate.wait_until_reached)
        for places, status in ((1, 429), (2, 200), (1, 429)):
            await app.apply(backend=first.url, max_in_flight=places, max_queue=0, cache="off")
            assert (await app.chat()).status_code == status
        gate.open()
        assert [(await pending).status_code, (await app.chat()).status_code] == [200, 200]


async def test_wrong_settings_change_nothing(first, tmp_path):
    async with running(backend=first.url) as app:
        with pytest.raises(SetupError, match="tokenizer"):
            await app.apply(backend=first.url, api_key="new", tokenizer=str(tmp_path))
        assert (await app.chat()).status_code == 200


async def test_a_model_stays_ready_while_its_backend_is_away(first):
    async with running(backend=first.url, health_interval=0.02) as app:
        await app.chat()
        await asyncio.to_thread(first.stop)
        await app.apply(backend=first.url, health_interval=0.02, max_queue=1)
        assert (await app.client.get("/readyz")).status_code == 200
        assert (await app.chat()).headers["x-cache"] == "hit"


async def test_swaps_take_turns_and_outlive_their_callers(first):
    async with running(backend=first.url) as app:
        swaps = [asyncio.create_task(app.apply(backend=first.url, retries=n)) for n in range(3)]
        await asyncio.sleep(0)
        swaps[0].cancel()
        await asyncio.gather(*swaps[1:])
        assert app.gateway.settings.retries == 2 and (await app.chat()).status_code == 200
