"""A real small model, on both builds of llama.cpp's server."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from gateway.local import DEFAULT_MODEL
from tests.support.programs import program
from tests.support.weights import real_weights

SLOTS = 2
CONTEXT = 1024

# The wheel's server with its own defaults and no key, as someone else would run it.
WHEEL_SERVER = """
import sys, xllamacpp
params = xllamacpp.CommonParams()
params.model.path = sys.argv[1]
params.port, params.n_parallel, params.n_ctx = map(int, sys.argv[2:])
params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
server = xllamacpp.Server(params)
sys.stdin.read()
"""


@pytest.fixture(scope="session")
def real_model():
    return real_weights(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def gguf_path(real_model):
    return real_model.gguf


@pytest.fixture(scope="session")
def tokenizer_path(real_model):
    return real_model.tokenizer


@pytest.fixture(scope="session", params=["xllamacpp", "llama-server"])
def llamacpp_build(request):
    return request.param


@pytest.fixture(scope="session")
def start_llamacpp(llamacpp_build, tmp_path_factory):
    """`with start_llamacpp(gguf) as url` serves a file with CONTEXT tokens in each slot."""

    @contextmanager
    def start(gguf):
        port = _free_port()
        log = tmp_path_factory.mktemp("llamacpp") / "log"
        command = _command(llamacpp_build, str(gguf), str(port))
        with (
            log.open("wb") as output,
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output
            ) as server,
        ):
            try:
                url = f"http://127.0.0.1:{port}"
                _wait_until_loaded(server, url, log)
                yield url
            finally:
                server.kill()

    return start


@pytest.fixture(scope="session")
def llamacpp_url(start_llamacpp, gguf_path):
    with start_llamacpp(gguf_path) as url:
        yield url


def _command(build, gguf, port):
    slots, total = str(SLOTS), str(SLOTS * CONTEXT)
    if build == "xllamacpp":
        return [sys.executable, "-c", WHEEL_SERVER, gguf, port, slots, total]
    options = ["--port", port, "--parallel", slots, "--ctx-size", total, "--threads", "1"]
    return [program("llama-server"), "--model", gguf, *options]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_until_loaded(server, url, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).status_code == 200:
                return
        time.sleep(0.1)
    pytest.fail(f"llama.cpp did not start:\n{log.read_text(errors='replace')[-4000:]}")
