"""Nothing outside stops the gateway: the log's reader, DNS, Redis, a flood or a lack of files."""

import asyncio
import json
import re
import resource
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from time import monotonic

import httpx
import pytest

from gateway.core.errors import Unreachable
from gateway.upstream import dialing
from gateway.upstream.transport import Endpoint
from tests.fleet.replicas import serve_models, several
from tests.support.backends.tgi import Tgi
from tests.support.gateway import COMMAND, REPOSITORY, environment
from tests.support.redis import free_port, run_redis
from tests.support.served import OFFLINE, serve
from tests.support.waiting import DEADLINE, eventually

# Loaded by the gateway's interpreter, so that a few hundred requests overflow the buffer.
SMALL_BUFFER = "from gateway.telemetry import outlet; outlet._MOST_BYTES = 8192"


def test_an_unread_log_drops_lines_and_delays_neither_requests_nor_the_exit(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SMALL_BUFFER)
    port, env = free_port(), environment(OFFLINE | {"PYTHONPATH": f"{tmp_path}:{REPOSITORY}"})
    with (
        Tgi() as backend,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        flags = ["--backend", backend.url, "--port", str(port), "--health-interval", "0.1"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen([*COMMAND, "serve", *flags], env=env, **pipes)

        def page(path):
            with suppress(httpx.TransportError):
                return http.get(path, timeout=DEADLINE).text
            return ""

        try:
            eventually(lambda: '"ready"' in page("/readyz"), "readiness", 120)
            for _ in range(700):
                assert http.get("/v1/models", timeout=DEADLINE).status_code == 200
            backend.stop()  # which it warns of, on the same full pipe
            eventually(lambda: 'state="unhealthy"} 1' in page("/metrics"))
            dropped = float(re.search(r'dropped_total{stream="stdout"} (\S+)', page("/metrics"))[1])
            process.terminate()
            assert process.wait(DEADLINE) == 0
        finally:
            process.kill()
            written = process.communicate()[0].decode()
    assert 0 < dropped <= 700 - written.count("route=/v1/models") < 700
    assert written.endswith("\n")


@pytest.fixture
def name_server(monkeypatch):
    """Knows backend.test, and hangs while `answers` is clear."""

    class NameServer:
        answers, asked = threading.Event(), 0

    def getaddrinfo(name, *args, **options):
        assert name == "backend.test"
        NameServer.asked += 1
        NameServer.answers.wait(DEADLINE)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(dialing, "_FRESH_SECONDS", 0)
    yield NameServer
    NameServer.answers.set()


async def test_dns_that_hangs_takes_one_thread_and_its_last_answer_stands(name_server):
    with Tgi() as backend:
        endpoint = Endpoint(f"http://backend.test:{backend.port}", None, 0.2)
        calls = [endpoint.post("/", b"", b"", monotonic() + DEADLINE) for _ in range(100)]
        faults = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(one, Unreachable) and "resolved" in one.message for one in faults)
        assert name_server.asked == 1
        name_server.answers.set()
        await asyncio.sleep(0.2)
        while isinstance(reply := await _asked(endpoint), Unreachable):
            await asyncio.sleep(0.01)
        name_server.answers.clear()
        assert reply[0] == (await endpoint.ask("/info", None, DEADLINE))[0] == 200


async def _asked(endpoint):
    try:
        return await endpoint.ask("/info", None, DEADLINE)
    except Unreachable as fault:
        return fault


class Flooding(Tgi):
    """Answers a call with `opening`, and then `piece` for as long as it is read."""

    opening, piece = "", None

    async def generate(self, call, tokens, exchange):
        if self.piece is None:
            return await super().generate(call, tokens, exchange)
        self.written = 0
        await exchange.send_chunk(self.opening)
        block = self.piece * (1 + 65536 // len(self.piece))
        while True:
            await exchange.send_chunk(block)
            self.written += len(block)
            while exchange._transport.get_write_buffer_size() > 2**20:
                await asyncio.sleep(0.001)


def event(text):
    token = {"id": 9, "text": text, "logprob": -1, "special": False}
    return f"data: {json.dumps({'token': token})}\n\n"


@pytest.fixture(scope="module")
def models():
    listed = {
        "brief": several(1, Flooding, total_timeout=0.5),
        "patient": several(1, Flooding),
        "files": several(2),
        "revised": several(1, cache="all", health_interval=1),
    }
    with serve_models(listed, retries=0, log_format="json") as served:
        yield served


@pytest.mark.parametrize("piece", [": ping\n\n", "\n", "data: [DONE]\n\n", event("")])
def test_a_flood_of_nothing_ends_at_the_deadline(models, piece):
    served = models["brief"]
    served.backend.piece = piece
    assert served.chat(stream=True).failure == (504, "backend_timeout")


@pytest.mark.parametrize(
    ("stream", "opening", "piece"),
    [
        (False, '{"generated_text": "', "x"),
        (True, "data: ", "x"),
        (True, "", "data: x\n"),
        (True, "", event("x" * 2**20)),
        (True, "", event("")),
    ],
    ids=["reply", "line", "record", "huge tokens", "empty tokens"],
)
def test_a_reply_is_bounded_by_what_the_call_asked_for(models, stream, opening, piece):
    served = models["patient"]
    served.backend.opening, served.backend.piece = opening, piece
    answer = served.chat(stream=stream, max_tokens=100)
    assert "too large" in answer.error["message"]
    assert served.backend.written < 64 * 2**20  # the bound, and the sockets' buffers


@pytest.mark.skipif(sys.platform != "linux", reason="it changes another process's limit")
def test_a_lack_of_file_descriptors_is_named_and_no_replica_is_blamed(models):
    served = models["files"].wait_for_healthy()
    gateway, home = served.gateway, served.home_of()
    limits = resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE)
    body = json.dumps(served.body({"prompt": "Hi", "n": 8}))
    with httpx.Client(base_url=gateway.url, trust_env=False, timeout=DEADLINE) as http:
        http.get("/healthz")
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            replies = [http.post("/v1/completions", content=body) for _ in range(4)]
            gateway.wait_for(lambda: "run out of file descriptors" in gateway.stderr, "a warning")
        finally:
            resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, limits)
    assert all(one.status_code == 503 and "file descriptors" in one.text for one in replies)
    assert served.home_of() is home
    assert f"Waiting for {home.url}" not in gateway.stderr


def test_a_new_revisions_answer_is_not_served_as_the_old_ones(models):
    served = models["revised"]
    backend, texts = served.backend, iter(map(str, range(10**6)))

    def switch(revision):
        """Gives what is asked between the change and the check that finds it."""
        checks = backend.paths.count("/info")
        eventually(lambda: backend.paths.count("/info") > checks)
        served.chat(next(texts))
        backend.info["model_sha"] = revision * 40
        backend.play(revision)
        served.chat(text := next(texts))
        eventually(lambda: served.chat("witness").text_so_far == revision)
        return text

    backend.play("start")
    served.chat("witness")
    switch("a")
    early = switch("b")
    switch("a")
    assert served.chat("witness").cache == "hit"
    assert served.chat(early).text == "a"


@pytest.fixture(scope="module")
def with_redis():
    keys = [{"name": "ann", "key": "ann", "requests_per_minute": 10**6}]
    settings = {"keys": keys, "redis_timeout": 5, "headers": {"authorization": "Bearer ann"}}
    with run_redis() as redis, serve(Tgi(), "--redis", redis.url, **settings) as served:
        yield redis, served


@pytest.mark.parametrize(
    ("fail", "mend", "said"),
    [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "Redis is full"),
        ("REPLICAOF 127.0.0.1 {closed}", "REPLICAOF NO ONE", "Redis is read-only"),
        ("ACL SETUSER default -eval", "ACL SETUSER default +eval", "Redis refuses EVAL"),
    ],
    ids=["full", "read-only", "no scripts"],
)
def test_a_redis_that_refuses_is_reported_truly_and_once(with_redis, fail, mend, said):
    redis, served = with_redis
    gateway, start = served.gateway, len(served.gateway.stderr)

    def pings():
        return redis.client.info("commandstats")["cmdstat_ping"]["calls"]

    redis.client.execute_command(*fail.format(closed=free_port()).split())
    try:
        before = pings()
        while pings() < before + 2:
            assert served.chat().text == "Hello world"
            assert gateway.metric("gateway_redis_up") == 0 or pings() == before
    finally:
        redis.client.execute_command(*mend.split())
    gateway.wait_for(lambda: "Redis is back" in gateway.stderr[start:], "its return")
    warning, back = gateway.stderr[start:].splitlines()
    assert said in warning and back == "Redis is back"
    assert gateway.metric("gateway_redis_up") == 1
    assert not redis.client.keys("*probe*")
