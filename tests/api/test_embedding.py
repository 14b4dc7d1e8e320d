"""`gateway.create_app`, under other people's servers and applications."""

import json
import socket
import subprocess
import sys
from importlib.resources import files

import httpx
import pytest
import yaml
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from gateway import create_app
from gateway.core.errors import SetupError
from tests.support.backends.script import Gate
from tests.support.backends.tgi import Tgi
from tests.support.gateway import REPOSITORY
from tests.support.redis import run_redis
from tests.support.served import CHAT, user
from tests.support.waiting import DEADLINE, eventually

ASK = {"messages": [user("Hi")]}
SERVER = """
import sys, uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from gateway import create_app

app = create_app({"backend": sys.argv[1]})
uvicorn.run(Starlette(routes=[Mount("/llm", app)]) if sys.argv[3] else app, fd=int(sys.argv[2]))
"""


@pytest.fixture
def backend():
    with Tgi() as backend:
        yield backend


def mounted(config):
    return Starlette(routes=[Mount("/llm", create_app(config))])


def text_of(reply):
    assert reply.status_code == 200, reply.text
    if not reply.text.startswith("data: "):
        return reply.json()["choices"][0]["message"]["content"]
    events = [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {")]
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events)


def expect_a_gateway(client, prefix):
    replies = [client.post(prefix + CHAT, json=ASK | {"stream": how}) for how in (False, True)]
    assert [text_of(reply) for reply in replies] == ["Hello world"] * 2
    assert [reply.headers["x-cache"] for reply in replies] == ["miss", "hit"]
    assert text_of(client.post(prefix + CHAT, json=ASK | {"stream": True, "n": 1})) == "Hello world"
    assert client.post(f"{prefix}/", json={"inputs": "Hi"}).json()[0]["generated_text"]
    assert client.get(f"{prefix}/readyz").status_code == 200
    assert client.get(f"{prefix}/nowhere").json()["error"]["code"] == "not_found"


@pytest.mark.parametrize("prefix", ["", "/llm"])
@pytest.mark.parametrize("with_lifespan", [False, True])
def test_under_starlettes_test_client(backend, prefix, with_lifespan):
    """Without a lifespan, each request runs on an event loop of its own."""
    client = TestClient((mounted if prefix else create_app)({"backends": [backend.url]}))
    if with_lifespan:
        with client:
            expect_a_gateway(client, prefix)
    else:
        expect_a_gateway(client, prefix)
    eventually(lambda: not backend.connections, "the connections to close")


def test_a_backend_that_comes_up_late_is_found(backend):
    backend.stop()
    client = TestClient(create_app({"backend": backend.url}))
    assert client.post(CHAT, json=ASK).status_code == 503
    backend.start()
    assert text_of(client.post(CHAT, json=ASK)) == "Hello world"


def test_redis_is_reached_from_every_event_loop(backend):
    with run_redis() as redis:
        client = TestClient(mounted({"backend": backend.url, "redis": redis.url}))
        for _ in range(3):
            assert text_of(client.post(f"/llm{CHAT}", json=ASK)) == "Hello world"
        assert "gateway_redis_up 1" in client.get("/llm/metrics").text
        assert len(backend.calls) == len(redis.client.keys("gateway:1:*")) == 1


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_under_a_stock_uvicorn(backend, prefix):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", SERVER, backend.url, str(listener.fileno()), prefix]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = {"pass_fds": [listener.fileno()], "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=REPOSITORY, **options) as server:
            try:
                with httpx.Client(base_url=url, timeout=4 * DEADLINE, trust_env=False) as client:
                    expect_a_gateway(client, prefix)
                    backend.play("Hello", Gate())
                    with client.stream(
                        "POST", prefix + CHAT, json=ASK | {"stream": True, "seed": 1}
                    ):
                        pass
                backend.calls[-1].wait_for_hang_up()
            finally:
                server.terminate()
            log = server.stderr.read()
    assert "Application shutdown complete" in log and "Traceback" not in log


def test_two_apps_share_nothing(backend):
    first, second = (TestClient(create_app({"backend": backend.url})) for _ in range(2))
    with first, second:
        assert first.post(CHAT, json=ASK).headers["x-cache"] == "miss"
        assert CHAT in first.get("/metrics").text and CHAT not in second.get("/metrics").text
        assert second.post(CHAT, json=ASK).headers["x-cache"] == "miss"


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: yaml.safe_load(path.open())])
def test_a_file_and_its_content_mean_the_same(backend, tmp_path, monkeypatch, form):
    monkeypatch.setenv("SECRET", "sesame")
    monkeypatch.setenv("GATEWAY_NAME", "belongs to the command")
    path = tmp_path / "gateway.yaml"
    path.write_text(f"api-key: ${{SECRET}}\nmodels:\n  mine:\n    backend: {backend.url}\n")
    client = TestClient(create_app(form(path)))
    assert client.post(CHAT, json=ASK).status_code == 401
    reply = client.post(CHAT, json=ASK, headers={"authorization": "Bearer sesame"})
    assert reply.json()["model"] == "mine"


def test_a_wrong_setting_is_named_at_once():
    with pytest.raises(SetupError, match="did you mean backend"):
        create_app({"backnd": "http://127.0.0.1:1"})


def test_a_websocket_is_refused(backend):
    client = TestClient(create_app({"backend": backend.url}))
    with pytest.raises(WebSocketDisconnect), client.websocket_connect(CHAT):
        pass


def test_the_package_says_that_it_is_typed():
    assert files("gateway").joinpath("py.typed").is_file()
