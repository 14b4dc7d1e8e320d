"""The cache and the limits on every kind of Redis, and through each one's failures."""

import itertools
import uuid
from contextlib import ExitStack, contextmanager

import pytest
import trustme

from gateway.cache.redis import RedisLink
from gateway.core.errors import SetupError
from gateway.telemetry.metrics import Metrics
from tests.fleet.replicas import serve_models, several
from tests.support.redis import free_port, run_redis
from tests.support.waiting import eventually

PASSWORD = "p@ss/word"
LOGIN = ":p%40ss%2Fword@"
KEYS = [
    {"name": "free", "key": "free"},
    *({"name": f"key{n}", "key": f"key{n}", "requests_per_minute": 1} for n in range(12)),
]


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "own")
    return folder


class Layout:
    """Starts servers. Each has a plain port for the test, and with TLS a second for all else."""

    def __init__(self, stack, certificates):
        self._stack = stack
        self._certificates = certificates
        self.scheme = "rediss" if certificates else "redis"
        self.query = f"?ssl_ca_certs={certificates / 'ca.pem'}" if certificates else ""

    def start(self, *args, config=None, password=None):
        port = free_port()
        if folder := self._certificates:
            args += ("--tls-port", port, "--tls-auth-clients", "no", "--tls-cluster", "yes")
            args += ("--tls-cert-file", folder / "own", "--tls-key-file", folder / "own")
            args += ("--tls-ca-cert-file", folder / "ca.pem", "--tls-replication", "yes")
        if password:
            args += ("--requirepass", password)
        server = self._stack.enter_context(run_redis(*args, config=config))
        server.client.connection_pool.reset()
        server.client.connection_pool.connection_kwargs["password"] = password
        server.public_port = port if self._certificates else server.port
        return server

    def url(self, mode, servers, path="", login=""):
        hosts = ",".join(f"127.0.0.1:{server.public_port}" for server in servers)
        return f"{self.scheme}{mode}://{login}{hosts}{path}{self.query}"


@pytest.fixture(params=["plain", "tls"])
def layout(request, certificates):
    with ExitStack() as stack:
        yield Layout(stack, certificates if request.param == "tls" else None)


@contextmanager
def serve_on(url):
    with serve_models({"model": several(1)}, redis=url, cache="all", keys=KEYS) as models:
        served = models["model"]
        served.headers = {"authorization": "Bearer free"}
        served.unused_keys = (f"key{n}" for n in itertools.count())
        yield served
        assert not any(one in served.gateway.output for one in ("p%40ss", PASSWORD, "watcher"))


def wait_until_caching(served, count=1):
    """Every request is answered meanwhile."""

    def cached():
        text = uuid.uuid4().hex
        answers = [served.chat(text), served.chat(text)]
        assert [answer.text for answer in answers] == ["Hello world"] * 2
        return answers[1].cache == "hit"

    served.gateway.wait_for(lambda: all(cached() for _ in range(count)), "the cache to work")


def check_limits(served, *servers):
    """One key is refused, and its count is on one of these servers."""
    key = next(served.unused_keys)
    headers = {"authorization": f"Bearer {key}"}
    assert [served.chat(headers=headers).status for _ in range(2)] == [200, 429]
    return any(server.client.keys(f"gateway:use:{key}") for server in servers)


def test_one_server(layout):
    server = layout.start(password=PASSWORD)
    with serve_on(layout.url("", [server], login=LOGIN)) as served:
        wait_until_caching(served)
        assert check_limits(served, server)


def test_a_unix_socket(tmp_path_factory):
    path = tmp_path_factory.mktemp("unix") / "s"
    with run_redis("--unixsocket", path) as server, serve_on(f"unix://{path}?db=3") as served:
        wait_until_caching(served)
        assert "db3" in server.client.info("keyspace")


async def test_an_untrusted_server_is_not_used(certificates, caplog):
    with ExitStack() as stack:
        server = Layout(stack, certificates).start()
        link = RedisLink(f"rediss://127.0.0.1:{server.public_port}", timeout=5, metrics=Metrics())
        assert await link.run("SET", "name", "value") is None
        assert not link.up and not server.client.keys()
        assert "certificate verify failed" in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@host:port",
        "redis://:hunter2@host?nonsense=1",
        "redis+sentinel://:hunter2@host/service?nonsense=1",
        "redis+sentinel://:hunter2@host/service/first",
        "redis+cluster://:hunter2@host:1,host:two",
        "redis+cluster://:hunter2@host/3",
        "redis+cluster://:hunter2@host?nonsense=1",
    ],
)
def test_a_wrong_url_stops_start_up_without_showing_its_password(url):
    with pytest.raises(SetupError, match=r"redis\+sentinel://") as raised:
        RedisLink(url, timeout=1, metrics=Metrics())
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "url", ["redis+sentinel://a,b:1", "rediss+sentinel://[::1]:1/name/1", "redis+cluster://a,b:1/0"]
)
def test_a_url_needs_no_login(url):
    assert RedisLink(url, timeout=1, metrics=Metrics()).address == url


def test_sentinel_failover(layout):
    options = ("--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0)
    primary = layout.start(*options, password=PASSWORD)
    standby = layout.start(
        *options, "--replicaof", "127.0.0.1", primary.public_port, password=PASSWORD
    )
    eventually(lambda: standby.client.info()["master_link_status"] == "up", "replication")
    config = (
        f"sentinel monitor cache 127.0.0.1 {primary.public_port} 1\n"
        f"sentinel auth-pass cache {PASSWORD}\n"
        "sentinel down-after-milliseconds cache 1000\n"
        "sentinel failover-timeout cache 2000\n"
    )
    deaf, sentinel = layout.start(), layout.start("--sentinel", config=config, password="watcher")
    deaf.freeze()
    url = layout.url("+sentinel", [deaf, sentinel], "/cache/2", LOGIN)
    with serve_on(url + ("&" if "?" in url else "?") + "sentinel_password=watcher") as served:
        wait_until_caching(served)
        served.chat("Before the failover")
        eventually(lambda: served.chat("Before the failover").cache == "hit")
        eventually(lambda: sentinel.client.sentinel_slaves("cache"), "the standby to be known")
        eventually(lambda: keys_on(primary) == keys_on(standby), "replication")
        primary.kill()
        wait_until_caching(served)
        assert standby.client.info()["role"] == "master"
        assert served.chat("Before the failover").cache == "hit"
        standby.client.select(2)
        assert check_limits(served, standby)


def keys_on(server):
    return server.client.info().get("db2", {}).get("keys")


def start_cluster(layout):
    buses = [free_port() for _ in range(3)]
    options = ("--cluster-enabled", "yes", "--cluster-node-timeout", 2000)
    nodes = [layout.start(*options, "--cluster-port", bus) for bus in buses]
    for node, bus, (first, last) in zip(
        nodes, buses, [(0, 5460), (5461, 10922), (10923, 16383)], strict=True
    ):
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last)
        nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.public_port, bus)
    return nodes


def test_a_cluster_that_loses_a_node(layout):
    nodes = start_cluster(layout)
    with serve_on(layout.url("+cluster", nodes[:2])) as served:
        wait_until_caching(served, 10)
        eventually(lambda: wait_until_caching(served) or all(n.client.dbsize() for n in nodes))
        assert all(check_limits(served, *nodes) for _ in range(3))
        nodes[0].kill()
        for number in range(20):
            assert served.chat(f"Question {number}").text == "Hello world"
        for _ in range(3):
            check_limits(served)
        eventually(lambda: not served.gateway.metric("gateway_redis_up"), "the gauge to fall")
        nodes[0].start()
        wait_until_caching(served, 10)
        assert check_limits(served, *nodes)
