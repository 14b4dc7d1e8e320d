"""`gateway cache flush` deletes answers, and nothing else."""

from asyncio import to_thread
from contextlib import ExitStack
from hashlib import sha256

import pytest
import redis

from tests.fleet.test_redis_layouts import Layout, start_cluster
from tests.fleet.test_swapping import running
from tests.support.backends.tgi import Tgi
from tests.support.commands import run_command
from tests.support.redis import free_port
from tests.support.waiting import eventually

HASH = sha256().hexdigest()
OTHERS = {f"gateway:item:{HASH}", "gateway:use:team", "gateway:1:notes", f"app:gateway:1:{HASH}"}


@pytest.fixture
def layout():
    with ExitStack() as stack:
        yield Layout(stack, None)


def one_server(layout):
    server = layout.start()
    return server.url, server.client, [server]


def sentinel(layout):
    server = layout.start()
    watcher = layout.start("--sentinel", config=f"sentinel monitor m 127.0.0.1 {server.port} 1\n")
    return layout.url("+sentinel", [watcher], "/m"), server.client, [server]


def cluster(layout):
    nodes = start_cluster(layout)
    for node in nodes:
        eventually(lambda n=node: n.client.cluster("info")["cluster_state"] == "ok", "the cluster")
    return layout.url("+cluster", nodes[:1]), redis.RedisCluster("127.0.0.1", nodes[0].port), nodes


@pytest.mark.parametrize("start", [one_server, sentinel, cluster])
def test_every_answer_goes_and_all_else_stays(layout, start):
    url, client, servers = start(layout)
    with client, client.pipeline(transaction=False) as many:
        for key in (*OTHERS, *(f"gateway:1:{number:064x}" for number in range(1200))):
            many.set(key, "value")
        many.execute()
    assert run_command("cache", "flush", "--redis", url).stdout == "Deleted 1200 cached answers.\n"
    assert {key.decode() for server in servers for key in server.client.scan_iter()} == OTHERS


async def test_the_gateways_own_entry_goes_and_its_limit_stays(layout, tmp_path):
    server, keys = layout.start(), [{"name": "team", "key": "none", "requests_per_minute": 2}]
    (tmp_path / "gateway.yaml").write_text(f"redis: {server.url}\napi_key: ${{UNSET}}\n")
    with Tgi() as backend:
        async with running(
            backend=backend.url, redis=server.url, redis_timeout=9, keys=keys
        ) as app:
            await app.chat()
            await to_thread(eventually, lambda: server.client.dbsize() == 2)
            flushed = await to_thread(
                run_command, "cache", "flush", "--config", tmp_path / "gateway.yaml"
            )
            assert "Deleted 1 cached answer.\n" in flushed.stdout
            assert (await app.chat()).headers["x-cache"] == "miss"
            assert (await app.chat()).status_code == 429


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "change its cache_version"),
        (("--redis", f"redis://:hunter2@127.0.0.1:{free_port()}"), "after 0 answers"),
        (("--redis", f"redis+cluster://:hunter2@127.0.0.1:{free_port()}"), "after 0 answers"),
        (("--redis", f"redis+sentinel://:hunter2@127.0.0.1:{free_port()}"), "after 0 answers"),
        (("--redis", "redis://:hunter2@127.0.0.1:port"), "a wrong port"),
    ],
    ids=["none", "away", "cluster", "sentinel", "wrong"],
)
def test_it_fails_when_it_cannot_flush(flags, message):
    result = run_command("cache", "flush", *flags)
    assert result.exit_code == 1 and message in result.stderr and "hunter2" not in result.stderr
