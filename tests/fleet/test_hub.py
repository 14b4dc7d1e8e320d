"""The Hub hangs or refuses, with and without cached files."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support.backends.tgi import Tgi
from tests.support.gateway import run_gateway
from tests.support.model import tiny_model
from tests.support.served import Served
from tests.support.waiting import DEADLINE

REPOSITORY, OLD, NEW = "acme/tiny", "a" * 40, "b" * 40
FILES = {path.name: path.read_bytes() for path in tiny_model().folder.iterdir()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = urlsplit(self.path).path, self.server
        if hub.state == "hangs" or (hub.state == "hangs in a file" and "/resolve/" in path):
            return hub.closing.wait()
        if hub.state == "refuses":
            return self.reply(503, b"", {})
        commit = NEW if NEW in path else OLD
        if "/resolve/" in path:
            data = FILES[path.rpartition("/")[2]]
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
            return self.reply(200, data, headers)
        listing = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": f} for f in FILES]}
        return self.reply(200, json.dumps(listing).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.state, server.closing = "answers", threading.Event()
        server.env = {
            "HF_HOME": tmp_path,
            "HF_HUB_CACHE": tmp_path / "hub",
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "unused",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def backend():
    with Tgi() as backend:
        backend.info = {"model_id": REPOSITORY, "model_sha": OLD}
        yield backend


def gateway_for(backend, hub, *flags, **options):
    flags = ("--backend", backend.url, "--cache", "off", "--health-interval", 0.1, *flags)
    return run_gateway(*flags, env=hub.env, **options)


@pytest.mark.parametrize(
    ("state", "flags"), [("hangs", ()), ("hangs in a file", ("--tokenizer", REPOSITORY))]
)
def test_cached_files_serve_while_it_hangs_and_the_gateway_still_ends(hub, backend, state, flags):
    cached = hub.env["HF_HUB_CACHE"] / "models--acme--tiny" / "snapshots" / OLD
    shutil.copytree(tiny_model().folder, cached)
    hub.state = state
    with gateway_for(backend, hub, *flags) as gateway:
        assert Served(gateway, backend).chat().text == "Hello world"
        assert "Its cached files are used until the Hub answers" in gateway.stderr
        gateway.process.terminate()
        assert gateway.process.wait(DEADLINE) == 0


@pytest.mark.parametrize("flags", [(), ("--tokenizer", REPOSITORY)], ids=["found", "named"])
def test_with_nothing_cached_chat_is_a_503_until_it_answers(hub, backend, flags):
    hub.state = "refuses"
    with gateway_for(backend, hub, *flags, ready=not flags) as gateway:
        served = Served(gateway, backend)
        answer = served.chat()
        assert answer.failure == (503, "backend_unavailable") and "retry-after" in answer.headers
        assert gateway.is_ready() == (served.complete().status == 200) == (not flags)
        hub.state = "answers"
        gateway.wait_for(lambda: served.chat().status == 200, "the template", 60)


def test_a_new_revision_is_served_with_the_old_files_and_readiness_is_true(hub, backend):
    with gateway_for(backend, hub) as gateway:
        served = Served(gateway, backend)
        assert served.chat().status == 200
        hub.state, backend.info["model_sha"] = "hangs", NEW
        gateway.wait_for(lambda: not gateway.is_ready(), "the change")
        gateway.wait_until_ready()
        assert served.chat().text == "Hello world"
