"""Real engines on loopback, each for as long as its block lasts."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.programs import program

# The wheel's server with its own defaults and no key, as someone else would run it.
_WHEEL_SERVER = """
import sys, xllamacpp
params = xllamacpp.CommonParams()
params.model.path, params.mmproj.path = sys.argv[1:3]
params.port, params.n_parallel, params.n_ctx = map(int, sys.argv[3:])
params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
if params.mmproj.path:  # on a CPU it makes a picture take several times as long
    params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
server = xllamacpp.Server(params)
sys.stdin.read()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, port, log, ready_path="/health", env=None):
    """Gives its URL, once that answers."""
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(url + ready_path, trust_env=False).status_code == 200

    with log.open("wb") as output:
        options = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output, "env": env}
        with subprocess.Popen([*map(str, command)], start_new_session=True, **options) as server:
            try:
                while not answers():
                    if server.poll() is not None or time.monotonic() > deadline:
                        pytest.fail(f"no start:\n{log.read_text(errors='replace')[-4000:]}")
                    time.sleep(0.1)
                yield url
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)  # its runners too


def llama_server(folder, gguf, *flags):
    port = free_port()
    command = [program("llama-server"), "--model", gguf, "--port", port, "--threads", 1, *flags]
    return running(command, port, folder / f"llama-server-{port}.log")


def wheel_server(folder, gguf, slots, context, projector=""):
    port = free_port()
    command = [sys.executable, "-c", _WHEEL_SERVER, gguf, projector, port, slots, context]
    return running(command, port, folder / f"xllamacpp-{port}.log")


@contextmanager
def ollama(home, models):
    """`models` has the GGUF files of each name."""
    port = free_port()
    env = os.environ | {"HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    env |= {"OLLAMA_HOST": f"http://127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with running([program("ollama"), "serve"], port, home / "log", "/", env) as url:
        for name, files in models.items():
            sources = "".join(f"FROM {file}\n" for file in files)
            (home / "Modelfile").write_text(f"{sources}PARAMETER num_thread 1\n")
            create = [program("ollama"), "create", name]
            subprocess.run(create, cwd=home, env=env, check=True, capture_output=True)
        yield url
    shutil.rmtree(home / "models")
